"""Cutting padded waveforms into frames by torch operations, with each waveform's own ends."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._kernels.recipe import Edges
from gpuloader._types import Ints

_CACHED_ELEMENTS = 1 << 19
"""On a CPU, frames are worked on in blocks of this size, which stay in the cache from one operation to the next."""


class Framing(NamedTuple):
    """Frame `t` is the `size` steps from `first + t * hop`. `edges` and `extent` are as in a `Recipe`."""

    size: int
    hop: int
    first: int
    edges: Edges = "zeros"
    extent: int = 0


def map_frames(
    change: Callable[[torch.Tensor], torch.Tensor],
    waveforms: torch.Tensor,
    lengths: Ints,
    framing: Framing,
    counts: Ints,
    out: torch.Tensor,
) -> torch.Tensor:
    """Set `out[b, t]` to `change` of frame `t` of waveform `b`, for each `t` below `counts[b]`, and return `out`.

    `change` gets frames as `[frames, size]`, which it may overwrite. Every frame must begin before its waveform's end.
    What the waveforms' padding holds does not matter.
    """
    if not counts.any():
        return out
    sample = np.arange(len(counts)).repeat(counts)
    number = np.arange(len(sample)) - (counts.cumsum() - counts)[sample]
    cut = _in_blocks if waveforms.is_cpu and not waveforms.requires_grad else _at_once
    for frames, places in cut(waveforms.contiguous(), lengths, framing, sample, number, sample * out.shape[1] + number):
        out.flatten(0, 1).index_copy_(0, places, change(frames))
    return out


def _at_once(
    waveforms: torch.Tensor, lengths: Ints, framing: Framing, sample: Ints, number: Ints, places: Ints
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield all the frames and their `places`, from a copy that is a whole number of hops wide, for quick gradients."""
    (size, hop, first, *_), (count, width), device = framing, waveforms.shape, waveforms.device
    starts, ends = _runtime.send(np.stack([np.arange(count) * width, lengths]), device)[:, :, None]
    before, offsets = max(-first, 0), torch.arange(min(first, 0), size, device=device)
    beyond = torch.where(offsets < 0, offsets, offsets + ends)
    extended = torch.nn.functional.pad(waveforms, (before, size + -(before + width + size) % hop))
    extended.scatter_(1, beyond + before, _values_at(beyond, waveforms, starts, ends, framing))
    read, written = _runtime.send(np.stack([sample * (extended.shape[1] // hop) + number, places]), device)
    yield extended.view(-1)[max(first, 0) :].unfold(0, size, hop).index_select(0, read), written


def _in_blocks(
    waveforms: torch.Tensor, lengths: Ints, framing: Framing, sample: Ints, number: Ints, places: Ints
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield blocks of frames and their `places`, with no copy of the waveforms. Frames that cross an end come last."""
    size, hop, first, *_ = framing
    starts, begins, at_once = sample * waveforms.shape[1], first + number * hop, max(1, _CACHED_ELEMENTS // size)
    inside = (begins >= 0) & (begins + size <= lengths[sample])
    if inside.any():
        windows = waveforms.view(-1).unfold(0, size, 1)
        for read, written in torch.from_numpy(np.stack([(starts + begins)[inside], places[inside]])).split(at_once, 1):
            yield windows.index_select(0, read), written
    if not inside.all():
        crossing = torch.from_numpy(np.stack([starts, begins, lengths[sample], places])[:, ~inside, None])
        for start, begin, length, written in crossing.split(at_once, 1):
            steps = begin + torch.arange(size, device=_runtime.CPU)
            yield _values_at(steps, waveforms, start, length, framing), written[:, 0]


def _values_at(
    steps: torch.Tensor, waveforms: torch.Tensor, starts: torch.Tensor, lengths: torch.Tensor, framing: Framing
) -> torch.Tensor:
    """Return the values at `steps`, which may lie beyond the ends. Each line has its waveform's start and length."""
    if framing.edges != "zeros":  # A very short waveform is reflected more than once.
        repeats = int(framing.edges == "mirror")
        extents = torch.full_like(lengths, framing.extent) if framing.extent else lengths
        period = (2 * (extents - 1 + repeats)).clamp_(min=1)
        steps = steps % period
        steps = torch.minimum(steps, period - repeats - steps)
    is_silent = (steps < 0) | (steps >= lengths)
    read = (steps + starts).masked_fill_(is_silent, 0)
    return waveforms.view(-1).index_select(0, read.flatten()).view(read.shape).masked_fill(is_silent, 0)
