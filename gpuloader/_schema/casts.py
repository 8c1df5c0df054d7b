"""Changing a dtype only where the values survive. A float may be rounded; nothing else may change."""

import cmath

import torch

from gpuloader._dtypes import as_bits, is_integer, to_bytes


class Misfit(Exception):
    """The element at `position` has no counterpart in the dtype asked for."""

    def __init__(self, position: int, value: complex) -> None:
        super().__init__(position, value)
        self.position, self.value = position, value


def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Flat `values` in `dtype`. Raises `Misfit` on overflow, or if a fraction or imaginary part would go."""
    if values.dtype == dtype:
        return values
    if values.is_complex() and not dtype.is_complex:
        _refuse(values.imag != 0, values)
        values = values.real.clone(memory_format=torch.contiguous_format)
    result = values.to(dtype)
    if dtype.is_complex or dtype.is_floating_point:
        _refuse(_overflowed(values, result), values)
    elif values.is_floating_point():
        wide = values.double()
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        _refuse(~((wide == wide.trunc()) & (wide >= float(low)) & (wide < float(high + 1))), values)
    else:
        _refuse((result.to(values.dtype) != values) | (_negative(result) != _negative(values)), values)
    return result


def element(value: complex, dtype: torch.dtype) -> bytes | None:
    """The bytes of a number in `dtype`, or None if it does not fit. A float may be rounded, but not to zero."""
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        wide = torch.int64 if value < 2**63 else torch.uint64
    else:
        wide = torch.complex128 if isinstance(value, complex) else torch.float64
    try:
        result = cast(torch.tensor([value], dtype=wide, device="cpu"), dtype)
    except (Misfit, OverflowError):
        return None
    kept = result.item()
    if (kept == 0) != (value == 0) or cmath.isinf(kept) != cmath.isinf(value) or (type(value) is int and kept != value):
        return None
    return bytes(to_bytes(result))


def is_narrower(storage: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether `dtype` may be stored as `storage`."""
    floats = storage.is_floating_point and dtype.is_floating_point
    integers = is_integer(storage) and is_integer(dtype)
    return storage == dtype or ((floats or integers) and storage.itemsize < dtype.itemsize)


def _overflowed(values: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if values.dtype.itemsize == 1:  # float8 has few operations of its own.
        values = values.float()
    if result.dtype.itemsize == 1:  # It may also saturate, or lack an infinity.
        wide = values.double()
        lost_infinity = wide.isinf() & ~result.float().isinf()
        return lost_infinity | (wide.isfinite() & (wide.abs() > torch.finfo(result.dtype).max))
    return ~result.isfinite() & values.isfinite()


def _negative(values: torch.Tensor) -> torch.Tensor:
    signed = values.dtype != torch.bool and values.dtype.is_signed
    return as_bits(values) < 0 if signed else torch.zeros_like(values, dtype=torch.bool)


def _refuse(bad: torch.Tensor, values: torch.Tensor) -> None:
    if bad.any():
        position = int(bad.byte().argmax())
        raise Misfit(position, values[position].item())
