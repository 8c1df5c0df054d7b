"""Lists of built-in transforms over fields in any layout, and what they should give, one sample at a time."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
from tests.support import oracle

LAYOUTS = [{}, {"pad_side": "left"}, {"batch_first": False}, {"batch_first": False, "pad_side": "left"}]
PAD, SEED = -11.5, 5
MEANS = [Normalize("x", variance=False), Normalize("x", mean=2, variance=False)]


class Case(NamedTuple):
    samples: list
    axis: int
    layout: dict
    steps: list
    in_a_lambda: bool = False


@st.composite
def cases(draw):
    step = draw(st.lists(st.sampled_from([1, 2, 3, 9]), max_size=2))
    axis, lengths = draw(st.integers(0, len(step))), draw(st.lists(st.integers(0, 70), min_size=1, max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    samples = [(torch.randn(length, *step, generator=generator) * 3 + 2).movedim(0, axis) for length in lengths]
    given = Normalize(
        "x", mean=torch.randn(step[-1:], generator=generator), std=torch.rand(step, generator=generator) + 1
    )
    masks = st.builds(
        functools.partial(SpecAugment, "x"),
        freq_masks=st.integers(0, 3 * bool(step)),
        freq_width=st.integers(0, 4),
        time_masks=st.integers(0, 3),
        time_width=st.integers(0, 40),
        time_ratio=st.sampled_from([0.2, 1.0]),
        value=st.sampled_from([0.0, -7.0]),
    )
    steps = draw(st.lists(st.sampled_from([Normalize("x", eps=0.01), given, *MEANS]) | masks, min_size=1, max_size=3))
    return Case(samples, axis, draw(st.sampled_from([*LAYOUTS, {"layout": "packed"}])), steps, draw(st.booleans()))


def plain_loop(samples, steps):
    """Each of `samples`, which are time first, after `steps`, as in a loader's first batch under `SEED`."""
    samples, number = [sample.double().clone() for sample in samples], 0
    for step in steps:
        if isinstance(step, Normalize):
            for x in samples:
                mean, std = step._given or (x.mean(0), ((x - x.mean(0)).square().mean(0) + step._eps).sqrt())
                x.sub_(mean).div_(std if step._variance else 1)
            continue
        number += 1
        shape = (2, len(samples), step.time_masks + step.freq_masks)
        widths, firsts = np.random.default_rng([number, SEED, 0, 0, 0]).integers(0, 2**62, shape).tolist()
        for x, own_widths, own_firsts in zip(samples, widths, firsts, strict=True):
            for mask, (width, first) in enumerate(zip(own_widths, own_firsts, strict=True)):
                longest = min(step.time_width, len(x) * round(step.time_ratio * 2**20) // 2**20)
                axis, widest = (0, longest) if mask < step.time_masks else (-1, min(step.freq_width, x.shape[-1]))
                width %= widest + 1
                x.narrow(axis, first % (x.shape[axis] - width + 1), width).fill_(step.value)
    return [sample.float() for sample in samples]


def check(case, device, tolerance=1e-4):
    samples, axis, layout, steps, in_a_lambda = case
    field = Field(axis=axis, **layout, **({} if "layout" in layout else {"pad_value": PAD}))
    data = GPUDataset([{"x": sample} for sample in samples], {"x": field}, device=device)
    transform = (lambda batch: functools.reduce(lambda x, step: step(x), steps, batch)) if in_a_lambda else steps
    (batch,) = DataLoader(data, len(samples), seed=SEED, transform=transform)
    rows = [each.movedim(0, axis) for each in plain_loop([sample.movedim(axis, 0) for sample in samples], steps)]
    if "layout" in layout:
        expected = oracle.pack(rows, axis)
    else:
        expected = oracle.pad(rows, (axis,), PAD, left="pad_side" in layout, batch_first="batch_first" not in layout)
    torch.testing.assert_close(batch.x.cpu(), expected, atol=tolerance, rtol=tolerance)
