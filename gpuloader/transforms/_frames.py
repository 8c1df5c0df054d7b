"""Cutting padded waveforms into frames by torch operations, with each waveform's own ends."""

from collections.abc import Callable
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
    """
    if not counts.any():
        return out
    size, hop, first, *_ = framing
    extended = _extended(waveforms, _runtime.send(lengths.copy(), out.device)[:, None], framing)
    frames = extended.view(-1)[max(first, 0) :].unfold(0, size, hop)
    sample = np.arange(len(counts)).repeat(counts)
    number = np.arange(len(sample)) - (counts.cumsum() - counts)[sample]
    places = _runtime.send(np.outer([extended.shape[1] // hop, out.shape[1]], sample) + number, out.device)
    at_once = max(1, _CACHED_ELEMENTS // size) if frames.is_cpu and not frames.requires_grad else len(sample)
    for read, written in places.split(at_once, 1):
        out.flatten(0, 1).index_copy_(0, written, change(frames.index_select(0, read)))
    return out


def _extended(waveforms: torch.Tensor, lengths: torch.Tensor, framing: Framing) -> torch.Tensor:
    """Return the waveforms with the steps that frames read beyond each one's ends, and a whole number of hops wide."""
    size, hop, first, edges, extent = framing
    before, offsets = max(-first, 0), torch.arange(min(first, 0), size, device=lengths.device)
    steps = beyond = torch.where(offsets < 0, offsets, offsets + lengths)
    if edges != "zeros":  # A very short waveform is reflected more than once.
        repeats = int(edges == "mirror")
        period = (2 * ((torch.full_like(lengths, extent) if extent else lengths) - 1 + repeats)).clamp_(min=1)
        steps = torch.minimum(beyond % period, period - repeats - beyond % period)
    is_silent = (steps < 0) | (steps >= lengths)
    ends = waveforms.gather(1, steps.masked_fill(is_silent, 0)).masked_fill(is_silent, 0)
    after = size + -(before + waveforms.shape[1] + size) % hop
    return torch.nn.functional.pad(waveforms, (before, after)).scatter_(1, beyond + before, ends)
