"""Arrays that are already padded, seen as a source of unpadded samples."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field
from gpuloader._ingest.axes import declared_axes

_SIDE_CHECKS = 64


class Padded:
    """Sample `i` is row `i` of each array, without its padding."""

    def __init__(self, arrays: Mapping[str, Any], lengths: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
        if not isinstance(arrays, Mapping) or not isinstance(lengths, Mapping) or not arrays:
            raise DataError("from_padded takes two dicts keyed by field, as in ({'mel': mels}, {'mel': lengths})")
        self._arrays = dict(arrays)
        self._count = _common_count(arrays)
        self.fields = dict(fields)
        """As given, plus the axis of each field that has lengths."""
        self._cuts: dict[str, _Cut] = {}
        for name in lengths:
            if name not in arrays:
                raise DataError(f"lengths has an {unknown_name('field', name, arrays)}")
            if not isinstance(arrays[name], torch.Tensor | np.ndarray):
                raise DataError(f"field {name!r} has lengths, so it must be a tensor or a numpy array")
            self.fields[name] = _with_axis(name, self.fields.get(name, Field()), arrays[name].ndim - 1)
        for name, given in lengths.items():
            leader = self.fields.get(str(self.fields[name].aligned_with), self.fields[name])
            self._cuts[name] = _Cut(name, arrays[name], given, self.fields[name], leader.pad_side == "left")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            name: self._cuts[name].real(index) if name in self._cuts else array[index]
            for name, array in self._arrays.items()
        }


class _Cut:
    """Takes the padding off the rows of one array."""

    def __init__(self, name: str, array: Any, lengths: Any, field: Field, left: bool) -> None:
        assert field.axis is not None
        self._array, self._left = array, left
        self._axes = declared_axes(name, field.axis, array.ndim - 1)
        self._widths = [array.shape[1 + axis] for axis in self._axes]
        found = np.asarray(lengths.cpu() if isinstance(lengths, torch.Tensor) else lengths)
        expected = [len(array)] if len(self._axes) == 1 else [len(array), 2]
        if list(found.shape) != expected or (found.size and found.dtype.kind not in "iu"):
            raise DataError(
                f"field {name!r}: lengths must be integers of shape {expected}; "
                f"found {found.dtype} of shape {list(found.shape)}"
            )
        self._lengths = found.reshape(len(array), len(self._axes))
        outside = ((self._lengths < 0) | (self._lengths > self._widths)).any(axis=1)
        if outside.any():
            index = int(outside.argmax())
            raise DataError(
                f"field {name!r}, sample {index}: its length is {found[index]}, but the array is padded to "
                f"{', '.join(map(str, self._widths))}. Correct the length, or the axis."
            )
        if len(self._axes) == 1:
            self._check_side(name, field.pad_value or 0)

    def real(self, index: int) -> Any:
        sizes = zip(self._lengths[index].tolist(), self._widths, strict=True)
        return self._part(index, [slice(w - n, w) if self._left else slice(n) for n, w in sizes])

    def _part(self, index: int, spans: list[slice]) -> Any:
        where = dict(zip(self._axes, spans, strict=True))
        return self._array[(index, *(where.get(axis, slice(None)) for axis in range(self._array.ndim - 1)))]

    def _check_side(self, name: str, pad_value: complex) -> None:
        """Refuse to cut off data where the padding is plainly at the other end."""
        (width,), lengths = self._widths, self._lengths[:, 0]
        short = np.flatnonzero((lengths > 0) & (lengths < width))[:_SIDE_CHECKS].tolist()
        heads = [self._part(index, [slice(width - int(lengths[index]))]) for index in short]
        tails = [self._part(index, [slice(int(lengths[index]), width)]) for index in short]
        dropped, other = (heads, tails) if self._left else (tails, heads)
        padding, lost = _only_value(other), _only_value(dropped)
        evident = lost is None and sum(math.prod(part.shape) for part in other) > 1
        if padding is not None and (evident or (padding == pad_value and lost not in (None, pad_value))):
            side = "right" if self._left else "left"
            raise DataError(
                f"field {name!r} is padded on the {side}, as in sample {short[0]}, so its data would be cut. "
                f"Here pad_side tells how the arrays are padded too, so pass Field(pad_side={side!r})."
            )


def _only_value(parts: list[Any]) -> Any:
    """The one value that all of these arrays hold, or None. NaN counts as a value."""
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
