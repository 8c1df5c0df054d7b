"""The batches that torch's loader would draw, with the same random numbers drawn at the same moments."""

import base64
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from gpuloader._types import Ints

Draws: TypeAlias = dict[str, Any]
"""What an epoch's order can be drawn from again, filled in as it is first drawn. See `as_json`."""


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def peek_seed(generator: torch.Generator | None) -> int:
    """A number that follows from the generator's state, which is left as it is."""
    return zlib.crc32(_state(generator or torch.default_generator))


def index_batches(sampler: Iterable[Any], draws: Draws) -> Iterator[Any]:
    """`iter(sampler)`, but torch's two default batch samplers give slices of one array, not lists."""
    source = sampler.sampler if type(sampler) is BatchSampler else sampler
    if type(sampler) is BatchSampler and is_default(source):
        batches: Iterator[Any] = _slices(source, sampler.batch_size, sampler.drop_last, draws)
        generator = getattr(source, "generator", None)
    else:
        batches = iter(sampler)
        generator = (source.generator or torch.default_generator) if hasattr(source, "generator") else None
    return _repeatable(batches, generator, draws) if isinstance(generator, torch.Generator) else batches


def draws_ahead(sampler: Any) -> Draws:
    """The draws of an epoch that has not begun, as far as the sampler has a generator of its own."""
    generator = getattr(sampler.sampler if type(sampler) is BatchSampler else sampler, "generator", None)
    return {"generator": _state(generator)} if isinstance(generator, torch.Generator) else {}


def is_default(sampler: Any) -> bool:
    """Whether it gives every index once, as `shuffle=True` and `shuffle=False` do."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def _slices(sampler: Any, batch_size: int, drop_last: bool, draws: Draws) -> Iterator[Ints]:
    count, shared = len(sampler), getattr(sampler, "generator", None)
    if type(sampler) is SequentialSampler:
        order = np.arange(count, dtype=np.int64)
    elif shared is not None:
        order = _permutation(count, shared)
    else:
        if "seed" not in draws:
            draws["seed"] = str(draw_seed(None))  # As text, since JSON readers may round so large a number.
        order = _permutation(count, torch.Generator().manual_seed(int(draws["seed"])))
    full = count - count % batch_size
    for start in range(0, full, batch_size):
        yield order[start : start + batch_size]
    if shared is not None:  # RandomSampler shuffles once more as it runs out, and throws that away.
        _permutation(count, shared)
    if full < count and not drop_last:
        yield order[full:]


def _permutation(count: int, generator: torch.Generator) -> Ints:
    return torch.randperm(count, generator=generator, device=generator.device).cpu().numpy()


def _repeatable(batches: Iterator[Any], generator: torch.Generator, draws: Draws) -> Iterator[Any]:
    """Note the generator's state as the sampler first draws from it, or put back the state that was noted."""
    borrowed = None
    if "generator" in draws:
        # torch's samplers are done with the global generator after their first index, and it is not ours to keep.
        borrowed = generator.get_state() if generator is torch.default_generator else None
        generator.set_state(torch.frombuffer(bytearray(draws["generator"]), dtype=torch.uint8))
    else:
        draws["generator"] = _state(generator)
    first = list(itertools.islice(batches, 1))
    if borrowed is not None:
        generator.set_state(borrowed)
    yield from first
    yield from batches


def _state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def as_json(draws: Draws) -> dict[str, Any]:
    """A generator's state is compressed only now, since most epochs are never saved."""
    if "generator" not in draws:
        return dict(draws)
    return {**draws, "generator": base64.b64encode(zlib.compress(draws["generator"], 1)).decode()}


def from_json(values: Mapping[str, Any]) -> Draws:
    if "generator" not in values:
        return dict(values)
    return {**values, "generator": zlib.decompress(base64.b64decode(values["generator"]))}
