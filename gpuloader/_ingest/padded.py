"""Arrays that are already padded, seen as a source of unpadded samples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field
from gpuloader._ingest.axes import declared_axes
from gpuloader._schema import twins
from gpuloader._types import Ints

_SIDE_CHECKS = 64


class Padded:
    """The source behind `from_padded`: sample `i` is entry `i` of each array, without its padding."""

    def __init__(self, arrays: Mapping[str, Any], lengths: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
        if not isinstance(arrays, Mapping) or not isinstance(lengths, Mapping) or not arrays:
            raise DataError("from_padded takes two dicts keyed by field, as in ({'mel': mels}, {'mel': lengths})")
        self._arrays = dict(arrays)
        self._count = _common_count(arrays)
        self.fields = dict(fields)
        """The fields as given, plus the axis of each field that has lengths."""
        self._unpadded: dict[str, Callable[[int], Any]] = {}
        for name in lengths:
            if name not in arrays:
                raise DataError(f"lengths has an {unknown_name('field', name, arrays)}")
            if not isinstance(arrays[name], torch.Tensor | np.ndarray):
                raise DataError(f"field {name!r} has lengths, so it must be a tensor or a numpy array")
            self.fields[name] = _with_axis(name, self.fields.get(name, Field()), arrays[name].ndim - 1)
        sizes = {name: np.asarray(each.cpu() if torch.is_tensor(each) else each) for name, each in lengths.items()}
        lefts = [sizes[name] for name in sizes if self.fields[name].pad_side == "left" and self._is_dependent(name)]
        for name, own in sizes.items():
            leader = str(self.fields[name].aligned_with)
            leader = leader if leader in self.fields else name
            is_twin = twins.follows(self.fields[leader]) and any(
                np.array_equal(sizes.get(leader, own), x) for x in lefts
            )
            left = is_twin or self.fields[leader].pad_side == "left"
            self._unpadded[name] = _unpadding(name, arrays[name], own, self.fields[name], left)

    def _is_dependent(self, name: str) -> bool:
        return self.fields[name].aligned_with is not False and not isinstance(self.fields[name].axis, tuple)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            name: self._unpadded[name](index) if name in self._unpadded else array[index]
            for name, array in self._arrays.items()
        }


def _unpadding(name: str, array: Any, found: Any, field: Field, left: bool) -> Callable[[int], Any]:
    """Check the lengths, and return the function that gives a sample of `array` without its padding."""
    assert field.axis is not None
    axes = declared_axes(name, field.axis, array.ndim - 1)
    widths = [array.shape[1 + axis] for axis in axes]
    expected = [len(array)] if len(axes) == 1 else [len(array), 2]
    if list(found.shape) != expected or (found.size and found.dtype.kind not in "iu"):
        raise DataError(
            f"field {name!r}: lengths must be integers of shape {expected}; "
            f"found {found.dtype} of shape {list(found.shape)}"
        )
    sizes = found.reshape(len(array), len(axes))
    outside = ((sizes < 0) | (sizes > widths)).any(axis=1)
    if outside.any():
        index = int(outside.argmax())
        raise DataError(
            f"field {name!r}, sample {index}: its length is {found[index]}, but the array is padded to "
            f"{', '.join(map(str, widths))}. Correct the length, or the axis."
        )
    if len(axes) == 1 and (odd := padded_on_the_other_side(array, axes[0], found, field.pad_value or 0, left)):
        side = "right" if left else "left"
        raise DataError(
            f"field {name!r} is padded on the {side}, as in sample {odd[0]}, so its data would be cut. "
            f"Here pad_side tells how the arrays are padded too, so pass Field(pad_side={side!r})."
        )
    return functools.partial(_unpadded_sample, array, axes, sizes, left)  # Not a closure: workers may be spawned.


def _unpadded_sample(array: Any, axes: tuple[int, ...], sizes: Ints, left: bool, index: int) -> Any:
    spans = [slice(None)] * (array.ndim - 1)
    for axis, size in zip(axes, sizes[index].tolist(), strict=True):
        spans[axis] = slice(array.shape[1 + axis] - size, None) if left else slice(size)
    return array[(index, *spans)]


def padded_on_the_other_side(array: Any, axis: int, lengths: Ints, pad_value: complex, left: bool) -> list[int]:
    """Return some samples whose data would be cut off, if `array` is plainly not padded on the side `left` names."""
    width, earlier_axes = array.shape[1 + axis], [slice(None)] * axis
    short = np.flatnonzero((lengths > 0) & (lengths < width))[:_SIDE_CHECKS].tolist()
    heads = [array[(index, *earlier_axes, slice(width - int(lengths[index])))] for index in short]
    tails = [array[(index, *earlier_axes, slice(int(lengths[index]), width))] for index in short]
    dropped, other = (heads, tails) if left else (tails, heads)
    padding, lost = _only_value(other), _only_value(dropped)
    evident = lost is None and sum(math.prod(part.shape) for part in other) > 1
    plain = padding is not None and (evident or (padding == pad_value and lost not in (None, pad_value)))
    return short if plain else []


def _only_value(parts: list[Any]) -> Any:
    """Return the one value that all of these arrays hold, or None. NaN counts as a value."""
    flat = [part.reshape(-1) for part in parts if math.prod(part.shape)]
    if not flat:
        return None
    first = flat[0][0].item()
    same = all(bool((part == first if first == first else part != part).all()) for part in flat)
    return first if same else None


def _common_count(arrays: Mapping[str, Any]) -> int:
    counts = {}
    for name, array in arrays.items():
        if isinstance(array, str) or not hasattr(array, "__len__") or getattr(array, "ndim", 1) == 0:
            raise DataError(f"field {name!r} must be an array or a list with one entry for each sample")
        counts[name] = len(array)
    if len(set(counts.values())) > 1:
        raise DataError(f"the fields hold different numbers of samples, {counts}; the first axis must count them")
    return next(iter(counts.values()))


def _with_axis(name: str, field: Field, rank: int) -> Field:
    if field.axis is not None:
        return field
    if rank != 1:
        raise DataError(
            f"field {name!r} has lengths and its samples have {rank} axes, so say which one is padded, "
            f"as in fields={{{name!r}: Field(axis=-1)}}"
        )
    return dataclasses.replace(field, axis=0)
