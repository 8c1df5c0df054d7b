"""Changing a dtype only where the values survive. A float may be rounded; nothing else may change."""

import cmath
from collections.abc import Callable, Iterable

import numpy as np
import torch

from gpuloader._dtypes import PCM_SCALE, as_bits, is_integer, is_pcm, to_bytes
from gpuloader._errors import BadSample, DataError
from gpuloader._types import Ints

LOUDEST = 2
"""Resampling and decoding overshoot ±1 a little. Values beyond this are on another scale."""
_MOST_ENERGY_CLIPPED = 0.01
"""The fraction of its energy that a sample may lose by being stored as 16-bit audio."""


def cast(
    values: torch.Tensor, dtype: torch.dtype, name: str = "", option: str = "", sample_at: Callable[[int], int] = int
) -> torch.Tensor:
    """Convert flat `values` to `dtype`. Raise `BadSample` on overflow, or if a fraction or imaginary part is lost.

    The error gives the field's `name`, the `option` that asked for `dtype`, and the sample that `sample_at` finds.
    """
    result, lost = converted(values, dtype)
    if lost is not None and lost.any():
        position = int(lost.byte().argmax())
        problem = f"the value {values[position].item()} does not fit {option}={dtype}."
        raise BadSample(name, sample_at(position), f"{problem} Choose a {option} that holds it, or correct the value.")
    return result


def converted(values: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `values` in `dtype`, and a mask of the lost values, or None if none can be. No device is waited for."""
    if values.dtype == dtype or (values.dtype.itemsize > 1 and dtype.is_signed and is_narrower(values.dtype, dtype)):
        return values.to(dtype), None
    if values.is_complex() and not dtype.is_complex:
        result, lost = converted(values.real.clone(memory_format=torch.contiguous_format), dtype)
        return result, values.imag != 0 if lost is None else lost | (values.imag != 0)
    result = values.to(dtype)
    if dtype.is_complex or dtype.is_floating_point:
        return result, _overflowed(values, result)
    if values.is_floating_point():
        wide = values.double()
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return result, ~((wide == wide.trunc()) & (wide >= float(low)) & (wide < float(high + 1)))
    return result, (result.to(values.dtype) != values) | (_negative(result) != _negative(values))


def to_pcm(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return floats as 16-bit audio, a mask of those far out of range, and the number clipped, without waiting."""
    scaled = values.to(torch.promote_types(values.dtype, torch.float32)).mul(PCM_SCALE).round_()
    clipped = scaled.clamp(-PCM_SCALE, PCM_SCALE - 1)
    return clipped.to(torch.int16), ~(values.abs() <= LOUDEST), (clipped != scaled).sum()


def to_storage(
    values: torch.Tensor, storage: torch.dtype, name: str, sample_at: Callable[[int], int]
) -> tuple[torch.Tensor, int]:
    """Return flat `values` as they are stored, and the number clipped. Raise `BadSample` as `cast` does."""
    if not is_pcm(storage, values.dtype):
        return cast(values, storage, name, "storage_dtype", sample_at), 0
    if values.dtype.itemsize >= 4 and len(values) and -1 <= values.min() <= values.max() <= 1 - 1 / PCM_SCALE:
        return values.mul(PCM_SCALE).round_().to(storage), 0
    stored, lost, clipped = to_pcm(values)
    if lost.any():
        position = int(lost.byte().argmax())
        raise BadSample(
            name,
            sample_at(position),
            f"the value {values[position].item()} does not fit storage_dtype=torch.int16, which stores floats as "
            f"16-bit audio from -1 to 1. Scale the waveform, or use storage_dtype=torch.float16 for other values.",
        )
    return stored, int(clipped)


def check_clipping(name: str, blocks: Iterable[torch.Tensor], sizes: Ints, samples: Ints) -> None:
    """Raise `BadSample` for heavy clipping. The flat `blocks` hold `samples` end to end, with `sizes` elements each."""
    lost, is_heavy = clipping(blocks, torch.from_numpy(sizes.cumsum()))
    for at in np.flatnonzero(is_heavy.numpy())[:1].tolist():
        raise BadSample(
            name,
            int(samples[at]),
            f"storage_dtype=torch.int16 stores audio from -1 to 1, and clipping to that would take {lost[at]:.1%} of "
            f"its energy; the limit is {_MOST_ENERGY_CLIPPED:.0%}. Scale it down, or pass "
            f"fields={{{name!r}: Field(storage_dtype=torch.float16)}}.",
        )


def clipping(blocks: Iterable[torch.Tensor], ends: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the fraction of each sample's energy that lies beyond ±1, and whether that is too much.

    The flat `blocks` hold the samples end to end, and `ends` is where each stops. No device is waited for.
    """
    energies, start = ends.new_zeros((2, len(ends)), dtype=torch.float64), 0
    for block in blocks:
        owners = torch.searchsorted(ends, torch.arange(start, start + len(block), device=ends.device), right=True)
        squares, start = block.double().square(), start + len(block)
        energies.index_add_(1, owners, torch.stack([squares, (squares - 1).clamp(min=0)]))
    lost = energies[1] / energies[0]
    return lost, lost > _MOST_ENERGY_CLIPPED


def element(value: complex, dtype: torch.dtype) -> bytes | None:
    """Return a number's bytes in `dtype`, or None if it does not fit. A float may be rounded, but not to zero."""
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        wide = torch.int64 if value < 2**63 else torch.uint64
    else:
        wide = torch.complex128 if isinstance(value, complex) else torch.float64
    try:
        result = cast(torch.tensor([value], dtype=wide, device="cpu"), dtype)
    except (BadSample, OverflowError):
        return None
    kept = result.item()
    if (kept == 0) != (value == 0) or cmath.isinf(kept) != cmath.isinf(value) or (type(value) is int and kept != value):
        return None
    return bytes(to_bytes(result))


def is_narrower(storage: torch.dtype, dtype: torch.dtype) -> bool:
    """Tell whether `storage` is `dtype`, or a narrower dtype of the same kind."""
    floats = storage.is_floating_point and dtype.is_floating_point
    integers = is_integer(storage) and is_integer(dtype)
    return storage == dtype or ((floats or integers) and storage.itemsize < dtype.itemsize)


def can_store(storage: torch.dtype, dtype: torch.dtype) -> bool:
    return is_narrower(storage, dtype) or is_pcm(storage, dtype)


def check_storage(name: str, storage: torch.dtype | None, dtype: torch.dtype) -> None:
    if storage is not None and not can_store(storage, dtype):
        raise DataError(
            f"field {name!r} is {dtype}, which cannot have storage_dtype={storage}: floats are stored "
            "as narrower floats or as int16 audio, and integers as narrower integers. To convert the field, use dtype."
        )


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
