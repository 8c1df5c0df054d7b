"""Facts about dtypes, and moving tensors as raw bits."""

import functools
from typing import Any

import numpy as np
import torch

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
PCM_SCALE = 32768


class Pcm(np.ndarray[Any, np.dtype[np.int16]]):
    """A streamed recording that is still in 16 bits. It stands for float32 values, times `PCM_SCALE`."""

    def widened(self) -> np.ndarray[Any, np.dtype[np.float32]]:
        return np.asarray(self) * np.float32(1 / PCM_SCALE)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_pcm(storage: torch.dtype, dtype: torch.dtype) -> bool:
    """Tell whether `storage` holds floats of `dtype` as 16-bit audio: times `PCM_SCALE`, and rounded."""
    return storage == torch.int16 and dtype.is_floating_point and dtype.itemsize > 1


def from_storage(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return stored values as they are delivered, in `dtype`. Values that have that dtype are not copied."""
    return values.float().div_(PCM_SCALE).to(dtype) if is_pcm(values.dtype, dtype) else values.to(dtype)


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def wider(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """Return the dtype to suggest for a field that has both dtypes. It may round floats, but integers must fit."""
    if is_integer(first) and is_integer(second) and first.is_signed != second.is_signed:
        return torch.int64

    def reach(dtype: torch.dtype) -> tuple[int, ...]:
        size = min(dtype.itemsize, 4) if dtype.is_floating_point else dtype.itemsize
        return dtype.is_complex, dtype.is_floating_point, dtype != torch.bool, size

    return max((first, second), key=reach)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as signed integers, which every operation supports and none rounds. complex128 gives pairs."""
    dtype = _INTEGER_OF_SIZE[tensor.dtype.itemsize]
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> torch.dtype | None:
    """Return torch's dtype for a numeric numpy dtype of either byte order, or None if torch has none."""
    found = getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) else None


def from_bytes(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    """View `data` as a flat CPU tensor, without a copy."""
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def to_bytes(values: torch.Tensor) -> memoryview:
    """View a flat, contiguous CPU tensor as bytes, without a copy."""
    return values.view(torch.uint8).numpy().data if values.numel() else memoryview(bytearray())
