"""Measuring a batch: from sample indices to each sequence field's windows, on the host and without a loop."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuloader._kernels.description import Windows
from gpuloader._schema.spec import Spec
from gpuloader._storage.column import Column
from gpuloader._types import Ints


class Offsets(NamedTuple):
    """Where every sample of a sequence field lies in its store. They stay on the host, wherever the values live."""

    begins: Ints
    ends: Ints
    sizes: Ints | None
    """`[N, 2]` for two ragged axes."""

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Offsets":
        offsets = [column.offsets for column in columns if column.offsets is not None]
        sizes = [column.sizes for column in columns if column.sizes is not None]
        begins, ends = _joined([each[:-1] for each in offsets]), _joined([each[1:] for each in offsets])
        return cls(begins, ends, _joined(sizes) if sizes else None)


def _joined(arrays: Sequence[Ints]) -> Ints:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def padded_length(length: Ints, window: int | None, pad_to: int | None, multiple: int) -> Ints:
    """The width of a batch whose longest sample has each of these lengths. `_width` must agree."""
    if (fixed := pad_to or window) is not None:
        length = np.full_like(length, fixed)
    return length if multiple == 1 else length + -length % multiple


def _width(spec: Spec, length: Ints, window: int | None = None) -> int:
    if spec.pad_to is not None:
        return spec.pad_to
    longest = window or (length.item(length.argmax()) if len(length) else 0)  # A quarter of max()'s cost.
    return longest + -longest % spec.pad_to_multiple


def measure(
    spec: Spec,
    offsets: Offsets,
    indices: Ints,
    part: Ints | None = None,
    fixed: Sequence[int] | None = None,
    crop: tuple[int, np.random.Generator] | None = None,
) -> Windows:
    """The windows of a field that is ragged on its own. `fixed` has the padded length of each ragged axis."""
    start, left = offsets.begins[indices], spec.pad_side == "left"
    if offsets.sizes is not None:  # The first ragged axis, with any axes between the two, makes rows.
        first, length = offsets.sizes.take(indices, axis=0).T.copy()
        tallest, width = fixed or (_width(spec, first), _width(spec, length))
        between = math.prod(spec.shape[spec.axes[0] + 1 : spec.axes[1]]) or 1
        height, rows = tallest * between, first * between
        lead, top = (width - length, height - rows) if left else (None, None)
        return Windows(start, part, width, length, None, lead, height, rows, top)
    length = offsets.ends[indices] - start
    extent = skip = window = None
    if crop is not None:
        window, generator = crop
        extent, length = length, np.minimum(length, window)
        skip = (generator.random(len(length)) * (extent - length + 1)).astype(np.int64)
    width = fixed[0] if fixed else _width(spec, length, window)
    return Windows(start, part, width, length, extent, width - length if left else None, skip=skip)


def follow(leader: Windows, rate: int, offsets: Offsets, indices: Ints) -> Windows:
    """The windows of a field that is aligned with another."""
    if rate == 1:  # The lengths are equal, and so the offsets are too.
        return leader
    assert leader.length is not None
    start = offsets.begins[indices]
    extent = offsets.ends[indices] - start
    skip = None if leader.skip is None else np.minimum(leader.skip * rate, extent)
    length = np.minimum(extent if skip is None else extent - skip, leader.length * rate)
    lead = None if leader.lead is None else leader.lead * rate
    return Windows(start, leader.part, leader.width * rate, length, extent, lead, skip=skip)
