"""Measuring a batch: from sample indices to each sequence field's windows, on the host and without a loop."""

import math
from collections.abc import Sequence

import numpy as np

from gpuloader._kernels.description import Windows
from gpuloader._store.column import Column
from gpuloader._store.spec import Spec
from gpuloader._types import Ints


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

    def measure(self, indices: Ints, part: Ints | None, measured: dict[str, Windows]) -> Windows:
        """The field's windows. `measured` has those of the fields that others are aligned with."""
        start = self._begins.take(indices)
        length = self._ends.take(indices) - start
        width = self._padded(length)
        return Windows(start, part, width, length, None, width - length if self._left else None)

    def lengths(self, windows: Windows, indices: Ints) -> Ints:
        """A new array of the lengths to report."""
        assert windows.length is not None
        return windows.length.copy()

    def _padded(self, length: Ints) -> int:
        if self.spec.pad_to is not None:
            return self.spec.pad_to
        longest = length.item(length.argmax()) if len(length) else 0  # A quarter of the cost of max().
        return longest + -longest % self.spec.pad_to_multiple


class AlignedRuler(Ruler):
    """Measures a field that follows another's windows."""

    def measure(self, indices: Ints, part: Ints | None, measured: dict[str, Windows]) -> Windows:
        leader, rate = measured[self.spec.aligned_with or ""], self.spec.rate
        if rate == 1:  # The lengths are equal, and so the offsets are too.
            return leader
        assert leader.length is not None
        start = self._begins.take(indices)
        extent = self._ends.take(indices) - start
        length = np.minimum(extent, leader.length * rate)
        lead = None if leader.lead is None else leader.lead * rate
        return Windows(start, part, leader.width * rate, length, extent, lead)


class TwoAxisRuler(Ruler):
    """Measures a field with two ragged axes. The first of them, with any axes between the two, makes rows."""

    def __init__(self, spec: Spec, columns: Sequence[Column]) -> None:
        super().__init__(spec, columns)
        self._sizes = _joined([column.sizes for column in columns if column.sizes is not None])
        self.between = math.prod(spec.shape[spec.axes[0] + 1 : spec.axes[1]])

    def measure(self, indices: Ints, part: Ints | None, measured: dict[str, Windows]) -> Windows:
        first, length = self._sizes.take(indices, axis=0).T.copy()
        width, height, rows = self._padded(length), self._padded(first) * self.between, first * self.between
        lead, top = (width - length, height - rows) if self._left else (None, None)
        return Windows(self._begins.take(indices), part, width, length, None, lead, height, rows, top)

    def lengths(self, windows: Windows, indices: Ints) -> Ints:
        return self._sizes.take(indices, axis=0)

    def padded_sizes(self, indices: Ints) -> tuple[int, int]:
        first, second = self._sizes.take(indices, axis=0).T
        return self._padded(first), self._padded(second)


def ruler_for(spec: Spec, columns: Sequence[Column]) -> Ruler:
    if len(spec.axes) == 2:
        return TwoAxisRuler(spec, columns)
    return (Ruler if spec.aligned_with is None else AlignedRuler)(spec, columns)
