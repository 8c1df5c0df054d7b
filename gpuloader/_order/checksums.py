"""Checksums of a state's settings, and running ones of what a sampler or an iterable dataset gives."""

import array
import contextlib
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_MOST_ELEMENTS, _MOST_ITEMS, _DEPTH = 256, 16, 8
"""How much is read of a batch's arrays and texts, of its lists, and of its nesting."""


def of_arrays(*arrays: Any) -> str:
    """Return the checksum of some integers, as a state's settings have it."""
    checksum = 0
    for values in arrays:
        integers = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
        checksum = zlib.crc32(np.ascontiguousarray(integers, "<i8").reshape(-1).data, checksum)
    return f"{checksum:08x}"


def of_indices(indices: Any, checksum: int) -> int:
    """Return `checksum` continued over a sampler's batch: over every index, if the indices are integers."""
    if isinstance(indices, np.ndarray | torch.Tensor):
        indices = indices.tolist()
    if isinstance(indices, list | tuple | range):
        with contextlib.suppress(TypeError, OverflowError):
            return zlib.crc32(array.array("q", indices), checksum)
    return of_batch(indices, checksum)


def of_batch(batch: Any, checksum: int) -> int:
    """Return `checksum` continued over some of a batch's wide integers and text.

    Other numbers count only in a batch that has neither, since augmentation and other machines change them.
    """
    exact: list[Any] = []
    signals: list[Any] = []
    _collect(batch, exact, signals, _DEPTH)
    for value in exact or signals:
        checksum = zlib.crc32(_some_bytes(value), checksum)
    return checksum


def _collect(value: Any, exact: list[Any], signals: list[Any], depth: int) -> None:
    items: Any = ()
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested:
            (exact if value.dtype in (torch.int32, torch.int64) else signals).append(value)
    elif isinstance(value, str | bytes | int | float):
        (signals if isinstance(value, float | bool) else exact).append(value)
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            items = value.flat[:: value.size // _MOST_ITEMS + 1]
        else:
            (exact if value.dtype.kind in "iuSU" and value.itemsize >= 4 else signals).append(value)
    elif isinstance(value, list | tuple):
        items = value[:: len(value) // _MOST_ITEMS + 1]
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    for item in items if depth else ():
        _collect(item, exact, signals, depth - 1)


def _some_bytes(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        try:
            value = value.numpy(force=True)
        except TypeError:  # numpy lacks its dtype.
            if value.is_quantized or value.itemsize > 2:
                return b""
            value = value.detach().view(torch.int16 if value.itemsize == 2 else torch.int8).numpy()
    if isinstance(value, np.ndarray | np.generic):
        # An odd step, so as not to stay in one column of a padded batch.
        return (value if value.size <= _MOST_ELEMENTS else value.flat[:: value.size // _MOST_ELEMENTS | 1]).tobytes()
    return ascii(value[:: len(value) // _MOST_ELEMENTS + 1] if isinstance(value, str | bytes) else value).encode()
