"""Asking the operating system for just the pages of a mapped file that are about to be read.

Left alone, Linux answers each fault by reading up to megabytes around it, and the reader waits for one fault at a time.
"""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gpuloader._types import Ints

Spans: TypeAlias = tuple[Ints, Ints]
"""Runs of memory: their addresses, and their sizes in bytes."""

CAN_ASK = hasattr(mmap, "MADV_WILLNEED")
_MOST_BYTES = 128 << 10
"""The most to ask for at once. Linux cuts a request short at the disk's read-ahead, which is this by default."""

if CAN_ASK:
    import resource

    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def ask_for(spans: Sequence[Spans]) -> None:
    """Start reading the pages of `spans`, without waiting. An address that is not mapped does no harm."""
    if not (CAN_ASK and spans):
        return
    addresses, sizes = map(np.concatenate, zip(*spans, strict=True))
    if not len(addresses := addresses[sizes > 0]):
        return
    order = addresses.argsort()
    starts, ends = addresses[order] & -mmap.PAGESIZE, np.maximum.accumulate((addresses + sizes[sizes > 0])[order])
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    for start, end in zip(starts[np.append(0, gaps + 1)].tolist(), ends[np.append(gaps, -1)].tolist(), strict=True):
        for address in range(start, end, _MOST_BYTES):
            _madvise(address, min(end - address, _MOST_BYTES), mmap.MADV_WILLNEED)


def spans_of(column: Any, indices: Ints) -> list[Spans]:
    """Return where these samples of a column lie in memory. Plain Python objects give nothing."""
    return column.spans(indices) if hasattr(column, "spans") else []


def waits() -> int:
    """Return how often this process has waited for a page to be read."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def reads() -> int:
    """Return how many blocks have been read from the disk for this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
