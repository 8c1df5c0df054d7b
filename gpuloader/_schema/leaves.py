"""What one value of a sample is: an array of numbers, or an object that rides along."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gpuloader import _dtypes
from gpuloader._errors import DataError

EXACT_IN_FLOAT64 = 2**53
MAX_DEPTH = 32
TOO_DEEP = f"found a list that is nested more than {MAX_DEPTH} deep, or that holds itself. Flatten it."
_NUMBERS = (int, float, complex, np.number, np.bool_)


class BadValue(DataError):
    """A sample's value holds numbers that cannot be stored as they are."""


class Array(NamedTuple):
    """A value's numbers, on the host."""

    bits: npt.NDArray[Any]
    """The numbers, in native byte order and with any strides. Integers stand in for dtypes that numpy lacks."""
    dtype: torch.dtype
    loose: bool = False
    """Whether the numbers were Python's, whose ints may join floats."""
    requires_grad: bool = False
    """Whether the numbers came from a tensor that requires grad."""


def as_array(value: Any) -> Array | None:
    """Return the numbers in `value`, or None if it is an object that rides along."""
    if isinstance(value, torch.Tensor):
        return _from_tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    if isinstance(value, int | float | complex):
        return _from_numbers([value], ())
    if isinstance(value, list):
        return _from_list(value)
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of one sample's value, which is `()` for a value that is no array."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    with contextlib.suppress(BadValue):  # It is raised again, with its sample, when the value is stored.
        if (found := as_array(value)) is not None:
            return tuple(found.bits.shape)
    return ()


def describe(value: Any) -> str:
    """Describe a value in a few words, for an error."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"a {str(value.dtype).removeprefix('torch.')} array of shape {list(value.shape)}"
    if value is None:
        return "None"
    text = repr(value)
    return f"a {type(value).__name__} ({text if len(text) <= 60 else text[:57] + '...'})"


def inexact_in_float64(number: int) -> str:
    return (
        f"the integer {number} is among floats, and float64 cannot hold it exactly. "
        "Keep such integers in a field of their own."
    )


def _only_numbers(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | tuple):
        if depth > MAX_DEPTH:
            raise BadValue(TOO_DEEP)
        return all(map(_only_numbers, value, itertools.repeat(depth + 1)))
    return isinstance(value, _NUMBERS) or (isinstance(value, torch.Tensor) and value.ndim == 0)


def _from_tensor(tensor: torch.Tensor) -> Array:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise BadValue("found a sparse, quantized, nested or meta tensor. Make it an ordinary dense tensor.")
    try:
        return Array(tensor.cpu().numpy(force=True), tensor.dtype, False, tensor.requires_grad)
    except TypeError:  # numpy lacks the dtype.
        bits = _dtypes.as_bits(tensor.detach().cpu().resolve_conj().resolve_neg()).numpy()
        return Array(bits, tensor.dtype, False, tensor.requires_grad)


def _from_numpy(value: npt.NDArray[Any] | np.generic) -> Array | None:
    if value.dtype.kind not in "biufc":
        return None
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise BadValue("found a masked array, whose mask would be lost. Call .filled() on it.")
    dtype = _dtypes.from_numpy(value.dtype)
    if dtype is None:
        raise BadValue(f"torch has no dtype for {value.dtype}. Convert it with .astype().")
    bits = np.asarray(value)
    return Array(bits if bits.dtype.isnative else bits.astype(bits.dtype.newbyteorder("=")), dtype)


def _from_list(value: list[Any]) -> Array | None:
    shape, first, items = [len(value)], value, value
    while first and isinstance(first := first[0], list | tuple):
        shape.append(len(first))
        if len(shape) > MAX_DEPTH:
            raise BadValue(TOO_DEEP)
    for size in shape[1:]:
        if not all(isinstance(item, list | tuple) and len(item) == size for item in items):
            return _irregular(value)
        items = list(itertools.chain.from_iterable(items))
    return _from_numbers(items, tuple(shape)) or _irregular(value)


def _irregular(value: list[Any]) -> Array | None:
    """Return None for a list that holds objects. Raise `BadValue` for a list of numbers that is not rectangular."""
    if _only_numbers(value):
        raise BadValue(
            f"found {describe(value)} whose inner lists differ in length, so it is not an array. "
            "Give each inner list a field of its own, or flatten them and keep their lengths in another field."
        )
    return None


def _from_numbers(items: list[Any], shape: tuple[int, ...]) -> Array | None:
    kinds = set(map(type, items))
    if kinds <= {int}:
        try:
            return Array(np.array(items, np.int64).reshape(shape), torch.int64, loose=True)
        except OverflowError:
            raise BadValue(f"{max(items, key=abs)} does not fit in int64. Keep it as a string.") from None
    if kinds <= {int, float, complex}:
        if int in kinds:
            _check_exact(items)
        if complex in kinds:
            return Array(np.array(items, np.complex128).reshape(shape), torch.complex128)
        return Array(np.array(items, np.float64).reshape(shape), torch.float64, loose=True)
    if kinds == {bool}:
        return Array(np.array(items, np.bool_).reshape(shape), torch.bool)
    if any(issubclass(kind, list | tuple) for kind in kinds) or not _only_numbers(items):
        return None
    return _from_scalars(items, shape)


def _from_scalars(items: list[Any], shape: tuple[int, ...]) -> Array | None:
    """Convert numpy's or torch's scalars. They keep their dtype if all have the same, and else become Python's."""
    typed = [as_array(item) for item in items if hasattr(item, "dtype")]
    arrays = [array for array in typed if array is not None]
    requires_grad = any(array.requires_grad for array in arrays)
    if len(arrays) == len(items) and len({array.dtype for array in arrays}) == 1:
        return Array(np.array([array.bits for array in arrays]).reshape(shape), arrays[0].dtype, False, requires_grad)
    plain = [item.item() if hasattr(item, "dtype") else item for item in items]
    if any(isinstance(item, bool) for item in plain):
        raise BadValue("found booleans among other numbers. Convert them with int().")
    kinds: tuple[Any, ...] = (int, float, complex)
    found = _from_numbers([next(kind(x) for kind in kinds if isinstance(x, kind)) for x in plain], shape)
    return found and found._replace(requires_grad=requires_grad)


def _check_exact(items: list[Any]) -> None:
    for item in items:
        if type(item) is int and abs(item) > EXACT_IN_FLOAT64 and (item.bit_length() > 1023 or float(item) != item):
            raise BadValue(inexact_in_float64(item))
