"""Allocating a batch's tensors, from recycled or reused memory where that pays."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import increment_version

from gpuloader._dtypes import short_name
from gpuloader._kernels import host
from gpuloader._runtime import CPU

_WORTH_RECYCLING = 128 << 10
_BLOCKS = 8
"""Blocks to keep: for the batch in use, the next, and one that a framework fetched ahead, each in a few sizes."""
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
        self._dtype, self._itemsize = dtype, dtype.itemsize
        self._is_known = dtype.itemsize > 2 and dtype != torch.complex32  # numpy lacks most of the narrow floats.
        self._numpy_dtype = np.dtype(short_name(dtype) if self._is_known else f"i{dtype.itemsize}")
        self._new_empty = torch.empty(0, dtype=dtype, device=CPU).new_empty
        self._lent: list[list[Any]] = []
        """Each block, and a function that gives its lease or None."""
        self._lock = threading.Lock()

    def empty(self, *size: int) -> torch.Tensor:
        # Never wait: after a fork, the thread that holds the lock may not exist.
        if (nbytes := math.prod(size) * self._itemsize) < _WORTH_RECYCLING or not self._lock.acquire(False):
            return self._new_empty(*size)
        try:
            for entry in self._lent:  # A batch that is kept holds its whole block, so none is far too large.
                if entry[1]() is None and nbytes <= len(entry[0]) <= 2 * nbytes:
                    break
            else:
                entry = self._fresh(nbytes)
            lease = np.ndarray(size, self._numpy_dtype, entry[0])
            entry[1] = weakref.ref(lease)
        finally:
            self._lock.release()
        return torch.from_numpy(lease) if self._is_known else torch.from_numpy(lease).view(self._dtype)

    def _fresh(self, nbytes: int) -> list[Any]:
        """Add a block, and drop the idle blocks that were a little too short."""
        kept = [each for each in self._lent if each[1]() is not None or not nbytes // 2 <= len(each[0]) < nbytes]
        # With room to spare, which costs nothing until it is touched, so that longer batches fit too.
        fresh = np.empty(nbytes + nbytes // 8 + _CACHE_LINE, np.uint8)
        self._lent = [*kept[1 - _BLOCKS :], [fresh[-fresh.ctypes.data % _CACHE_LINE :], type(None)]]
        return self._lent[-1]


class Allocation(NamedTuple):
    """How one output's tensor is made. module.c reads it too."""

    places: tuple[int, ...]
    """Where each axis of the tensor's shape is among a batch's sizes."""
    small: Callable[..., torch.Tensor]
    """Makes an empty tensor of a shape."""
    large: Callable[..., torch.Tensor]
    fewest: float
    """The number of elements from which `large` makes the tensor, and not `small`."""

    @classmethod
    def of(cls, places: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Allocation":
        small = torch.empty(0, dtype=dtype, device=device).new_empty  # It costs less than torch.empty.
        large = Recycler(dtype).empty if device == CPU and len(places) > 1 else small
        return cls(tuple(places), small, large, _WORTH_RECYCLING / dtype.itemsize)

    def shape(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(sizes.__getitem__, self.places))


def _allocate(allocations: list[Allocation], sizes: tuple[int, ...]) -> list[Any]:
    return [each.large(*each.shape(sizes)) for each in allocations]


allocate = host.extension.allocate if host.BUILT else _allocate
"""Returns an empty tensor for each output of a batch that has these sizes."""


def _mark_each(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        increment_version(tensor)


_mark_overwritten: Callable[[list[torch.Tensor]], None] = (
    increment_version if torch.__version__ >= "2.6" else _mark_each
)


class ReusedBuffers:
    """One loader's outputs under `reuse_buffers`, each at one address for each of its shapes.

    An output's shapes use one block, so that many shapes cost no more than the largest few. A shape that does not fit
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
        """Return the tensors for a batch with these `sizes`. `key` is those of the sizes that the shapes depend on."""
        if allocations is not self._allocations:
            self._allocations, self._blocks, self._recent = allocations, {}, {}
        if (views := self._recent.get(key)) is None:
            if len(self._recent) == _MOST_REMEMBERED:
                self._recent.clear()
            views = self._recent[key] = [self._view(at, each.shape(sizes)) for at, each in enumerate(allocations)]
        _mark_overwritten(views)  # So that a backward pass through an earlier batch raises.
        # Aliases, so that what is done to a batch's shapes or flags does not reach the next one.
        return list(map(torch.Tensor.detach, views))

    def holding(self, sample_index: torch.Tensor) -> torch.Tensor:
        """Return `sample_index`, the one output that no executor writes, in a buffer that is reused too."""
        with torch.inference_mode(False):
            buffer = self._sample_indices.setdefault(sample_index.shape, sample_index.clone())
        return buffer.copy_(sample_index).detach()

    def _view(self, output: int, shape: tuple[int, ...]) -> torch.Tensor:
        """Return a tensor of this shape in the first block that it fits, so that later blocks do not move it."""
        blocks, elements = self._blocks.setdefault(output, []), math.prod(shape)
        with torch.inference_mode(False):
            if not blocks or blocks[-1].numel() < elements:
                blocks.append(self._allocations[output].large(max(elements, 2 * blocks[-1].numel() if blocks else 0)))
            return next(block for block in blocks if block.numel() >= elements)[:elements].view(shape)
