"""Checking sample indices, which the executors trust."""

import operator
from typing import Any

import numpy as np
import torch

from gpuloader._types import Ints


def checked_indices(indices: Any, count: int) -> Ints:
    """`indices` as a flat array in `[0, count)`. Negative ones count from the end."""
    array = indices if type(indices) is np.ndarray else _as_array(indices)
    if array.dtype != np.int64 or array.ndim != 1:
        array = _as_int64(array, count)
    if not len(array):
        return array
    unsigned = array.view(np.uint64)  # Negative indices look huge, so one comparison covers both ends.
    if unsigned.item(unsigned.argmax()) < count:
        return np.ascontiguousarray(array)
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
        raise TypeError(f"indices must be a flat sequence of integers; found {array.dtype} {list(array.shape)}")
    if array.size and abs(farthest := max(int(array.min()), int(array.max()), key=abs)) > count:
        raise _out_of_range(farthest, count)
    return array.astype(np.int64)


def _out_of_range(index: int, count: int) -> IndexError:
    return IndexError(f"index {index} is out of range for a dataset of {count} samples")
