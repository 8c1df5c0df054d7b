"""`View`: the samples of a resident dataset, however subsets and concatenations number them."""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._kernels.measuring import all_below
from gpuloader._schema.schema import Schema
from gpuloader._storage.store import Store
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints

_INT64 = np.dtype(np.int64)
_SAMPLER_ADVICE = " If a sampler gives lists of indices, pass it to the loader as batch_sampler=, not sampler=."


class View:
    """Resident datasets that can be gathered from together, and the stored sample that each index stands for."""

    def __init__(
        self,
        members: Sequence[Stored],
        mapping: Ints | None = None,
        numbers: Ints | None = None,
        schema: Schema | None = None,
    ) -> None:
        """Describe the samples.

        Args:
            members: The datasets, whose samples are numbered one dataset after another.
            mapping: The stored sample for each index. None is all of them, in order.
            numbers: If the members are shards, each sample's number in the datasets that they were taken from.
            schema: What batches hold; by default, what the members' own hold.
        """
        self.members, self.mapping, self.numbers = tuple(members), mapping, numbers
        self.schema = schema or Schema.joined([member.schema for member in members])
        self.count = sum(member.count for member in members) if mapping is None else len(mapping)

    @property
    def stores(self) -> tuple[Store, ...]:
        return tuple(member.store for member in self.members)

    def key(self) -> tuple[Any, ...]:
        """Return a value that is equal for views of the same samples."""
        return self.members, None if self.mapping is None else hashlib.blake2b(self.mapping.data).digest()

    def subset(self, indices: Any) -> "View":
        return View(self.members, self.locate(indices).copy(), schema=self.schema)

    @staticmethod
    def join(views: Sequence["View"]) -> "View":
        """Return the views end to end. A dataset that recurs becomes one member."""
        firsts: dict[Stored, int] = {}
        total = 0
        for member in (member for view in views for member in view.members if member not in firsts):
            firsts[member], total = total, total + member.count
        mappings = []
        for view in views:
            own = [np.arange(firsts[member], firsts[member] + member.count, dtype=np.int64) for member in view.members]
            mappings.append(np.concatenate(own)[slice(None) if view.mapping is None else view.mapping])
        return View(list(firsts), np.concatenate(mappings), schema=Schema.joined([view.schema for view in views]))

    def locate(self, indices: Any) -> Ints:
        """Check `indices`, and return the numbers of the stored samples that they stand for."""
        is_usual = type(indices) is np.ndarray and indices.dtype is _INT64 and indices.strides == (8,)
        if not (is_usual and all_below(indices, self.count)):
            indices = checked_indices(indices, self.count)
        return indices if self.mapping is None else self.mapping.take(indices)  # type: ignore[no-any-return]

    def lengths(self, name: str) -> Ints:
        """Return every sample's stored length in a sequence field. Nothing is uploaded."""
        each = [store.column(name).lengths() for store in self.stores]
        lengths = each[0] if len(each) == 1 else np.concatenate(each)
        return lengths if self.mapping is None else lengths.take(self.mapping, axis=0)


def checked_indices(indices: Any, count: int) -> Ints:
    """Return `indices` as a flat array in `[0, count)`, which kernels may trust. Negative ones count from the end."""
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
