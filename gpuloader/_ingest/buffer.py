"""Where a column's bytes gather while it is read."""

import contextlib
import mmap
import sys

import numpy as np
import torch

from gpuloader._dtypes import from_bytes

_HUGE_PAGE = 2 << 20
_LARGE = 4 * _HUGE_PAGE


class Buffer:
    """Holds a column's bytes. They grow in place, by `realloc` or `mremap`, so they are never in memory twice.

    On Linux a large column asks for huge pages, which are quicker both to fill and to gather from.
    """

    def __init__(self) -> None:
        self._data: bytearray | mmap.mmap = bytearray()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def expect(self, nbytes: int) -> None:
        """Raise `MemoryError` now if so many bytes, about to come in blocks, cannot fit. No page is touched.

        Linux grants any number of small requests, and kills the process when they are used. It refuses a hopeless one.
        """
        np.empty(min(nbytes, sys.maxsize), np.uint8)

    def append(self, data: memoryview) -> None:
        end = self._size + len(data)
        if end > max(len(self._data), _LARGE) and sys.platform == "linux":
            try:
                self._reserve(end + end // 8)
            except OSError as error:
                raise MemoryError(error) from error
        self._data[self._size : end] = data
        self._size = end

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat view of the bytes, which may be written to. The view is valid until the next `append`."""
        if isinstance(self._data, bytearray):
            return from_bytes(self._data, dtype)
        return torch.frombuffer(self._data, dtype=dtype, count=self._size // dtype.itemsize)

    def _reserve(self, nbytes: int) -> None:
        nbytes += -nbytes % _HUGE_PAGE
        if isinstance(self._data, mmap.mmap):
            self._data.resize(nbytes)
            return
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        pages[: self._size] = self._data
        self._data = pages
