"""The description of a gather, which all three executors carry out.

A stored sample is `planes` planes of `rows` lines of `extent` steps, and a step is `inner` elements in a
row. A mel `[80, T]` is 80 planes of one line; `[T, 80]` is one line whose steps hold 80 elements; only a
field with two ragged axes has several lines to a plane. For sample `b`, plane `p`, `r < height` and
`t < width`, counting in steps:

    row, step = r - top[b], t - lead[b]
    real = 0 <= row < rows[b] and 0 <= step < length[b]
    source_at = start[b] * unit + (p * rows[b] + row) * extent[b] + skip[b] + step
    out[b * strides[0] + (p * height + r) * strides[1] + t * strides[2]] = (
        sources[part[b]][source_at] if real else pad
    )

With `position` the output is packed: sample `b` begins at step `position[b]` instead of `b * strides[0]`, and
only its real steps are written.

With no sources the gather is a fill: real steps take the value `start[b]`. That makes masks and lengths.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gpuloader._types import Ints


class Form(NamedTuple):
    """What stays the same for an output from batch to batch."""

    dtype: torch.dtype
    source_dtype: torch.dtype | None
    """None for a fill."""
    pad: bytes
    """One element of `dtype`."""
    planes: int = 1
    inner: int = 1
    unit: int = 1
    """Steps for each count of `start`."""


@dataclass(slots=True, eq=False)
class Windows:
    """Which part of each sample is read, and where it sits in the padding. Arrays are contiguous `[B]`."""

    start: Ints
    part: Ints | None = None
    """None: the first source."""
    width: int = 1
    length: Ints | None = None
    """None: `width`."""
    extent: Ints | None = None
    """None: `length`."""
    lead: Ints | None = None
    """None: 0."""
    height: int = 1
    rows: Ints | None = None
    """None: `height`."""
    top: Ints | None = None
    """None: 0."""
    skip: Ints | None = None
    """None: 0."""
    position: Ints | None = None
    """The running sum of `length`, from 0. None: the output is padded."""

    def packed(self) -> tuple["Windows", int]:
        """These windows end to end, and their total length."""
        assert self.length is not None
        ends = self.length.cumsum()
        return replace(self, lead=None, position=ends - self.length), ends.item(-1) if len(ends) else 0


class Gather(NamedTuple):
    """One output tensor to write in full. Executors trust it: every window must lie inside its source."""

    form: Form
    sources: tuple[torch.Tensor, ...]
    """Contiguous, and flat unless the C kernel is to read them."""
    windows: Windows
    out: torch.Tensor
    """Contiguous and not empty."""
    strides: tuple[int, int, int]
    """Steps between samples, lines and steps of `out`."""
