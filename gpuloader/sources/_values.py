"""A source's values, held in flat arrays.

Python objects would take ten times the memory, and every forked worker would copy the pages that it reads them from.
"""

import array
import functools
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gpuloader._saved.objects import CODEC, JSON, TEXT
from gpuloader._schema.leaves import EXACT_IN_FLOAT64


class Values(Sequence[Any]):
    """A column that gives Python values, from the arrays that a saved dataset would have for it.

    With `values` alone, each cell is a number or a fixed number of them. With `offsets`, each is a list of numbers.
    With `types` too, each is text or JSON.
    """

    def __init__(
        self, values: npt.NDArray[Any], offsets: npt.NDArray[Any] | None = None, types: npt.NDArray[Any] | None = None
    ) -> None:
        self.values, self.offsets, self.types = values, offsets, types

    def __len__(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    def __getitem__(self, row: Any) -> Any:
        if self.offsets is None:
            return self.values.item(row) if self.values.ndim == 1 else self.values[row].tolist()
        start, stop = self.offsets.item(row), self.offsets.item(row + 1)
        if self.types is None:
            return self.values[start:stop].tolist()
        text = str(self.values.data[start:stop], *CODEC)
        return text if self.types.item(row) == TEXT else json.loads(text)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


def compact(cells: Sequence[Any]) -> Values:
    """Return JSON values as arrays. Among floats, an int becomes a float and None becomes NaN."""
    if isinstance(cells, Values):
        return cells
    if isinstance(cells, np.ndarray):
        return Values(cells)
    if (numbers := _numbers(cells, kinds := set(map(type, cells)))) is not None:
        return Values(numbers)
    if kinds == {list}:
        items = functools.reduce(operator.iadd, cells, list[Any]())
        if len(kinds := set(map(type, items))) == 1 and (numbers := _numbers(items, kinds)) is not None:
            return Values(numbers, _offsets(cells))
    encoded = [(cell if type(cell) is str else json.dumps(cell, ensure_ascii=False)).encode(*CODEC) for cell in cells]
    types = np.array([TEXT if type(cell) is str else JSON for cell in cells], np.uint8)
    return Values(np.frombuffer(bytearray().join(encoded), np.uint8), _offsets(encoded), types)


def blank(count: int) -> Values:
    """Return a column of empty texts."""
    return Values(np.zeros(0, np.uint8), np.zeros(count + 1, np.int64), np.full(count, TEXT, np.uint8))


def _numbers(cells: Sequence[Any], kinds: set[type]) -> npt.NDArray[Any] | None:
    """Return cells of these types as an array that holds them exactly, or None. Integers take the fewest bytes."""
    if kinds == {bool}:
        return np.array(cells, bool)
    if kinds == {int}:
        try:
            numbers = np.frombuffer(array.array("q", cells), np.int64)
        except OverflowError:
            return None
        largest = max(int(numbers.max()), ~int(numbers.min()))
        return numbers.astype("i2" if largest < 2**15 else "i4" if largest < 2**31 else "i8", copy=False)
    if float not in kinds or not kinds <= {float, int, type(None)}:
        return None
    is_exact = int not in kinds or all(abs(cell) <= EXACT_IN_FLOAT64 for cell in cells if type(cell) is int)
    return np.array(cells, np.float64) if is_exact else None


def _offsets(cells: Sequence[Any]) -> npt.NDArray[np.int64]:
    return np.fromiter(itertools.accumulate(map(len, cells), initial=0), np.int64, len(cells) + 1)


def joined(parts: Sequence[Values]) -> Values:
    """Return several columns end to end, as `compact` would hold all their cells."""
    if len({(part.values.dtype.kind, part.offsets is None, part.types is None) for part in parts}) != 1:
        return compact([cell for part in parts for cell in part])
    values = np.concatenate([part.values for part in parts])
    if parts[0].offsets is None:
        return Values(values)
    starts = itertools.accumulate((len(part.values) for part in parts), initial=0)
    ends = [part.offsets[1:] + start for part, start in zip(parts, starts, strict=False) if part.offsets is not None]
    types = [part.types for part in parts if part.types is not None]
    return Values(values, np.concatenate([np.zeros(1, np.int64), *ends]), np.concatenate(types) if types else None)
