"""Where a column's bytes gather while it is read."""

import torch

from gpuloader._dtypes import from_bytes


class Buffer:
    """The bytes grow in place, by `realloc`, so reading never needs room for the data twice."""

    def __init__(self) -> None:
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data)

    def append(self, data: memoryview) -> None:
        self._data += data

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """A flat view of the bytes, which may be written to. It is valid until the next `append`."""
        return from_bytes(self._data, dtype)
