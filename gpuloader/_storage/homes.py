"""Copying a field's values to their home on the device or in page-locked memory."""

import mmap
import os
import weakref

import torch

from gpuloader import _runtime
from gpuloader._storage.scattered import Values
from gpuloader._types import Ints

_CHUNK_BYTES = 64 << 20
_readable: dict[int, bool | None] = {}
"""Each page-locked field by its address, with whether kernels can read it there, or None if nobody has asked."""


def copied(values: Values, device: torch.device) -> torch.Tensor:
    return _filled(torch.empty(len(values), dtype=values.dtype, device=device), values)


def _filled(home: torch.Tensor, values: Values) -> torch.Tensor:
    """Copy `values` in chunks, so that Ctrl-C is heard and a mapped file need not be in memory all at once."""
    step = _CHUNK_BYTES // values.dtype.itemsize
    for start in range(0, len(values), step):
        home[start : start + step].copy_(values[start : start + step])
    return home


def on_device(values: Values, device: torch.device) -> torch.Tensor:
    """Copy `values` to `device`, and wait for the copy, so that any stream may read it."""
    home = copied(values, device)
    if not values.is_cpu:  # Between devices, a copy is only queued.
        _runtime.synchronize(device)
    return home


def offsets_on_device(
    offsets: Ints, sizes: Ints | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    def uploaded(array: Ints) -> torch.Tensor:
        return on_device(torch.from_numpy(array.flatten()), device)  # Those of a mapped file are read-only.

    return uploaded(offsets), None if sizes is None else uploaded(sizes)


def pinned(values: Values, device: torch.device) -> torch.Tensor:
    """Return a page-locked copy of exactly the values' size. torch's pinning would round it up to a power of two."""
    if not values.nbytes:
        return values[:]
    try:
        pages = mmap.mmap(-1, values.nbytes)
    except OSError as error:
        raise MemoryError(error) from error
    home = _filled(torch.frombuffer(pages, dtype=values.dtype), values)
    address = home.data_ptr()
    if (refusal := _runtime.page_lock(pages, address, device)) is not None:
        raise MemoryError(f"CUDA could not pin {values.nbytes:,} bytes ({refusal})")
    _readable[address] = None
    weakref.finalize(home, _unpin, address, os.getpid()).atexit = False
    return home


def is_pinned(values: Values) -> bool:
    return values.data_ptr() in _readable


def kernel_can_read(values: Values, device: torch.device) -> bool:
    """Tell whether the CUDA kernel can gather straight from these values on the host."""
    address = values.data_ptr()
    if _readable.get(address, False) is None:
        _readable[address] = _runtime.has_same_address_on_device(address, device)
    return bool(_readable.get(address))


def _unpin(address: int, owner: int) -> None:
    del _readable[address]
    if os.getpid() == owner:  # CUDA is unusable in a forked child.
        _runtime.page_unlock(address)
