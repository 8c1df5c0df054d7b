"""Host memory for large outputs, used again once nothing refers to it.

malloc tends to hand blocks of this size back to the system, and faulting their pages in again costs more than
the gather that fills them.
"""

import collections
import math
import threading
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._runtime import CPU

WORTH_RECYCLING = 128 << 10
_BLOCKS = 3
"""The batch in use, the one being made, and one that a framework fetched ahead."""
_CACHE_LINE = 64


class Recycler:
    """Lends blocks for one output.

    A tensor's storage owns a *lease*, which is a view of a block. Every alias of the tensor keeps that storage
    and so the lease alive, and the block is lent again only once the lease is gone.
    """

    def __init__(self) -> None:
        self._lent: collections.deque[tuple[npt.NDArray[np.uint8], weakref.ref[Any]]]
        self._lent = collections.deque(maxlen=_BLOCKS)
        self._lock = threading.Lock()

    def empty(self, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(size) * dtype.itemsize
        # Never wait: after a fork, the thread that holds the lock may not exist.
        if not self._lock.acquire(blocking=False):
            return torch.empty(size, dtype=dtype, device=CPU)
        try:
            block = self._take(nbytes)
            lease = block[:nbytes]
            self._lent.append((block, weakref.ref(lease)))
        finally:
            self._lock.release()
        return torch.frombuffer(lease, dtype=dtype).resize_(*size)

    def _take(self, nbytes: int) -> npt.NDArray[np.uint8]:
        for position, (block, lease) in enumerate(self._lent):
            if lease() is None:
                del self._lent[position]
                if len(block) >= nbytes:
                    return block
                break
        # With room to spare, which costs nothing until it is touched, so that longer batches fit too.
        fresh = np.empty(nbytes + nbytes // 4 + _CACHE_LINE, np.uint8)
        return fresh[-fresh.ctypes.data % _CACHE_LINE :]
