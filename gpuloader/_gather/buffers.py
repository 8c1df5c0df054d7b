"""Memory for outputs that is not asked of the allocator each time."""

import collections
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.autograd.graph import increment_version

from gpuloader._dtypes import short_name
from gpuloader._runtime import CPU

_WORTH_RECYCLING = 128 << 10
_BLOCKS = 8
"""For the batch in use, the one being made, and one that a framework fetched ahead, in a few sizes."""
_CACHE_LINE = 64
_MOST_REMEMBERED = 4096


class Recycler:
    """Host memory for one output, used again once nothing refers to it.

    malloc tends to hand large blocks back to the system, and faulting their pages in again costs more than the gather
    that fills them.

    A tensor's storage owns a *lease*, which is a view of a block. Every alias of the tensor keeps that storage
    and so the lease alive, and the block is lent again only once the lease is gone.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._fewest = dtype, _WORTH_RECYCLING // dtype.itemsize
        known = dtype.itemsize > 2 and dtype != torch.complex32  # numpy lacks most of the narrow floats.
        self._numpy_dtype = np.dtype(short_name(dtype) if known else f"i{dtype.itemsize}")
        self._new_empty = torch.empty(0, dtype=dtype, device=CPU).new_empty
        self._lent: collections.deque[tuple[npt.NDArray[np.uint8], weakref.ref[Any]]]
        self._lent = collections.deque(maxlen=_BLOCKS)
        self._lock = threading.Lock()

    def empty(self, *size: int) -> torch.Tensor:
        # Never wait: after a fork, the thread that holds the lock may not exist.
        if (elements := math.prod(size)) < self._fewest or not self._lock.acquire(False):
            return self._new_empty(*size)
        try:
            block = self._take(elements * self._dtype.itemsize)
            lease = np.ndarray(size, self._numpy_dtype, block)
            self._lent.append((block, weakref.ref(lease)))
        finally:
            self._lock.release()
        tensor = torch.from_numpy(lease)
        return tensor if tensor.dtype is self._dtype else tensor.view(self._dtype)

    def _take(self, nbytes: int) -> npt.NDArray[np.uint8]:
        for position, (block, lease) in enumerate(self._lent):
            if lease() is None and nbytes <= len(block) <= 2 * nbytes:  # A batch that is kept holds its whole block.
                del self._lent[position]
                return block
        kept = [each for each in self._lent if each[1]() is not None or not nbytes // 2 <= len(each[0]) < nbytes]
        self._lent = collections.deque(kept, _BLOCKS)  # The new block will serve for those that were a little short.
        # With room to spare, which costs nothing until it is touched, so that longer batches fit too.
        fresh = np.empty(nbytes + nbytes // 8 + _CACHE_LINE, np.uint8)
        return fresh[-fresh.ctypes.data % _CACHE_LINE :]


Allocation = tuple[Callable[..., torch.Tensor], Callable[[tuple[int, ...]], tuple[int, ...]]]
"""For one output: what makes an empty tensor of a shape, and what picks that shape from a batch's sizes."""


def _mark_each(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        increment_version(tensor)


_mark_overwritten: Callable[[list[torch.Tensor]], None] = (
    increment_version if torch.__version__ >= "2.6" else _mark_each
)


class ReusedBuffers:
    """One loader's outputs under `reuse_buffers`, each at one address for each of its shapes.

    An output's shapes share a block, so that many shapes cost no more than the largest few. A shape that does not fit
    gets a new block, at least twice as large, and the earlier shapes stay where they are.
    """

    def __init__(self) -> None:
        self._allocations: Sequence[Allocation] = ()
        self._blocks: dict[int, list[torch.Tensor]] = {}
        self._recent: dict[Any, list[torch.Tensor]] = {}
        self._sample_indices: dict[torch.Size, torch.Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReusedBuffers, ()

    def outputs(self, allocations: Sequence[Allocation], sizes: tuple[int, ...], key: Any) -> list[torch.Tensor]:
        """`key` is those of the sizes that the shapes depend on."""
        if allocations is not self._allocations:
            self._allocations, self._blocks, self._recent = allocations, {}, {}
        if (views := self._recent.get(key)) is None:
            if len(self._recent) == _MOST_REMEMBERED:
                self._recent.clear()
            views = self._recent[key] = [self._view(at, each[1](sizes)) for at, each in enumerate(allocations)]
        _mark_overwritten(views)  # So that a backward pass through an earlier batch raises.
        # Aliases, so that what is done to a batch's shapes or flags does not reach the next one.
        return list(map(torch.Tensor.detach, views))

    def holding(self, sample_index: torch.Tensor) -> torch.Tensor:
        """The one output that no executor writes."""
        with torch.inference_mode(False):
            buffer = self._sample_indices.setdefault(sample_index.shape, sample_index.clone())
        return buffer.copy_(sample_index).detach()

    def _view(self, output: int, shape: tuple[int, ...]) -> torch.Tensor:
        """In the first block that it fits, which later blocks do not change."""
        blocks, elements = self._blocks.setdefault(output, []), math.prod(shape)
        with torch.inference_mode(False):
            if not blocks or blocks[-1].numel() < elements:
                blocks.append(self._allocations[output][0](max(elements, 2 * blocks[-1].numel() if blocks else 0)))
            return next(block for block in blocks if block.numel() >= elements)[:elements].view(shape)
