"""`View`: the samples of a resident dataset, however subsets and concatenations number them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._kernels.measuring import all_below
from gpuloader._storage.store import Store, joined_schema
from gpuloader._types import Ints

_INT64 = np.dtype(np.int64)
_SAMPLER_ADVICE = " If a sampler gives lists of indices, pass it to the loader as batch_sampler=, not sampler=."


class View:
    """Stores with one schema, and which of their samples each index stands for."""

    def __init__(self, stores: Sequence[Store], mapping: Ints | None = None, numbers: Ints | None = None) -> None:
        """`mapping` numbers the samples one store after another. None is all of them, in order.

        If the stores are shards, `numbers` has each sample's number in the stores that they were taken from.
        """
        self.stores, self.schema, self.mapping = tuple(stores), joined_schema(stores), mapping
        self.numbers = numbers
        self.count = sum(store.count for store in stores) if mapping is None else len(mapping)

    def subset(self, indices: Any) -> "View":
        return View(self.stores, self.locate(indices).copy())

    @staticmethod
    def join(views: Sequence["View"]) -> "View":
        """The views end to end. They have one schema, and a store that recurs is counted once."""
        firsts: dict[Store, int] = {}
        total = 0
        for store in (store for view in views for store in view.stores if store not in firsts):
            firsts[store], total = total, total + store.count
        mappings = []
        for view in views:
            own = [np.arange(firsts[store], firsts[store] + store.count, dtype=np.int64) for store in view.stores]
            mappings.append(np.concatenate(own)[slice(None) if view.mapping is None else view.mapping])
        return View(list(firsts), np.concatenate(mappings))

    def locate(self, indices: Any) -> Ints:
        """The stores' own numbers for these samples."""
        is_usual = type(indices) is np.ndarray and indices.dtype is _INT64 and indices.strides == (8,)
        if not (is_usual and all_below(indices, self.count)):
            indices = checked_indices(indices, self.count)
        return indices if self.mapping is None else self.mapping.take(indices)  # type: ignore[no-any-return]

    def lengths(self, name: str) -> Ints:
        """Every sample's stored length in a sequence field. Nothing is uploaded."""
        each = [store.column(name).lengths() for store in self.stores]
        lengths = each[0] if len(each) == 1 else np.concatenate(each)
        return lengths if self.mapping is None else lengths.take(self.mapping, axis=0)


def checked_indices(indices: Any, count: int) -> Ints:
    """`indices` as a flat array in `[0, count)`. Negative ones count from the end. The kernels trust it."""
    array = indices if type(indices) is np.ndarray else _as_array(indices)
    if array.dtype is not _INT64 or array.strides != (8,):
        array = _as_int64(array, count)
    if all_below(array, count):
        return array
    outside = (array < -count) | (array >= count)
    if outside.any():
        raise _out_of_range(array[outside.argmax()], count)
    return np.asarray(array % count)


def checked_index(index: Any, count: int) -> int:
    try:
        position = operator.index(index)
    except TypeError:
        raise TypeError(
            f"a GPUDataset is indexed by one integer, not by {type(index).__name__}. "
            "Use .batch(indices) for a batch, or torch.utils.data.Subset for a part of the dataset."
            + _SAMPLER_ADVICE
            * isinstance(index, list | np.ndarray | torch.Tensor)
        ) from None
    if not -count <= position < count:
        raise _out_of_range(position, count)
    return position % count


def _as_array(indices: Any) -> np.ndarray[Any, Any]:
    if isinstance(indices, torch.Tensor):
        return indices.cpu().numpy()
    return np.asarray(indices if isinstance(indices, list | tuple | range) else list(indices))


def _as_int64(array: np.ndarray[Any, Any], count: int) -> Ints:
    huge = array.dtype == object and all(isinstance(index, int) for index in array.flat)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu" and not huge):
        problem = f"indices must be a flat sequence of integers; found {array.dtype} {list(array.shape)}."
        raise TypeError(problem + _SAMPLER_ADVICE * (array.ndim == 2))
    if array.size and abs(farthest := max(int(array.min()), int(array.max()), key=abs)) > count:
        raise _out_of_range(farthest, count)
    return array.astype(np.int64)


def _out_of_range(index: int, count: int) -> IndexError:
    return IndexError(f"index {index} is out of range for a dataset of {count} samples")
