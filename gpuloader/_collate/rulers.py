"""Measuring a batch: from sample indices to each sequence field's windows, on the host and without a loop."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuloader._kernels.description import Windows
from gpuloader._store.column import Column
from gpuloader._store.spec import Spec
from gpuloader._types import Ints


class Cut(NamedTuple):
    """What a loader fixes of one field in one batch."""

    sizes: Sequence[int] | None = None
    """The padded length of each ragged axis."""
    window: int | None = None
    generator: np.random.Generator | None = None
    """Places the windows."""


UNCUT = Cut()


def padded_length(length: Ints, window: int | None, pad_to: int | None, multiple: int) -> Ints:
    """The width of a batch whose longest sample has each of these lengths. `Ruler` must agree."""
    if (fixed := pad_to or window) is not None:
        length = np.full_like(length, fixed)
    return length if multiple == 1 else length + -length % multiple


def _joined(arrays: Sequence[Ints]) -> Ints:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class Ruler:
    """Measures a field with one ragged axis. `columns` has its column in each store, in order."""

    def __init__(self, spec: Spec, columns: Sequence[Column]) -> None:
        self.spec = spec
        offsets = [column.offsets for column in columns if column.offsets is not None]
        self._begins = _joined([each[:-1] for each in offsets])
        self._ends = _joined([each[1:] for each in offsets])
        self._left = spec.pad_side == "left"

    def measure(self, indices: Ints, part: Ints | None, measured: Mapping[str, Windows], cut: Cut = UNCUT) -> Windows:
        """The field's windows. `measured` has those of the fields that others are aligned with."""
        start = self._begins[indices]
        length = self._ends[indices] - start
        extent = skip = None
        if cut.window is not None and cut.generator is not None:
            extent, length = length, np.minimum(length, cut.window)
            skip = (cut.generator.random(len(length)) * (extent - length + 1)).astype(np.int64)
        width = cut.sizes[0] if cut.sizes else self._padded(length, cut.window)
        return Windows(start, part, width, length, extent, width - length if self._left else None, skip=skip)

    def lengths(self, windows: Windows, indices: Ints) -> Ints:
        """A new array of the lengths to report."""
        assert windows.length is not None
        return windows.length.copy()

    def _padded(self, length: Ints, window: int | None = None) -> int:
        if self.spec.pad_to is not None:
            return self.spec.pad_to
        longest = window or (length.item(length.argmax()) if len(length) else 0)  # A quarter of max()'s cost.
        return longest + -longest % self.spec.pad_to_multiple


class AlignedRuler(Ruler):
    """Measures a field that follows another's windows."""

    def measure(self, indices: Ints, part: Ints | None, measured: Mapping[str, Windows], cut: Cut = UNCUT) -> Windows:
        leader, rate = measured[self.spec.aligned_with or ""], self.spec.rate
        if rate == 1:  # The lengths are equal, and so the offsets are too.
            return leader
        assert leader.length is not None
        start = self._begins[indices]
        extent = self._ends[indices] - start
        skip = None if leader.skip is None else np.minimum(leader.skip * rate, extent)
        length = np.minimum(extent if skip is None else extent - skip, leader.length * rate)
        lead = None if leader.lead is None else leader.lead * rate
        return Windows(start, part, leader.width * rate, length, extent, lead, skip=skip)


class TwoAxisRuler(Ruler):
    """Measures a field with two ragged axes. The first of them, with any axes between the two, makes rows."""

    def __init__(self, spec: Spec, columns: Sequence[Column]) -> None:
        super().__init__(spec, columns)
        self._sizes = _joined([column.sizes for column in columns if column.sizes is not None])
        self._between = math.prod(spec.shape[spec.axes[0] + 1 : spec.axes[1]]) or 1

    def measure(self, indices: Ints, part: Ints | None, measured: Mapping[str, Windows], cut: Cut = UNCUT) -> Windows:
        first, length = self._sizes.take(indices, axis=0).T.copy()
        tallest, width = cut.sizes or (self._padded(first), self._padded(length))
        height, rows = tallest * self._between, first * self._between
        lead, top = (width - length, height - rows) if self._left else (None, None)
        return Windows(self._begins[indices], part, width, length, None, lead, height, rows, top)

    def lengths(self, windows: Windows, indices: Ints) -> Ints:
        return self._sizes.take(indices, axis=0)


def ruler_for(spec: Spec, columns: Sequence[Column]) -> Ruler:
    if len(spec.axes) == 2:
        return TwoAxisRuler(spec, columns)
    return (Ruler if spec.aligned_with is None else AlignedRuler)(spec, columns)
