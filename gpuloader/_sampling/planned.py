"""The batch sampler of a loader with `seed` or batching by length: its order follows from seed and epoch."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from gpuloader._sampling.buckets import Buckets
from gpuloader._sampling.clock import Clock
from gpuloader._sampling.ranks import share_of, wrapped_by

_ORDER = 0


class PlannedBatches:
    """Has the attributes by which Lightning and Accelerate rebuild, shard and drive a batch sampler.

    Lightning rebuilds it from a sampler, `batch_size` and `drop_last` alone, and hands it to a new loader, which
    calls `plan`. Accelerate needs `batch_size` to be None unless only the last batch can be short. So the size that
    the user asked for lives on a cached subclass, where it survives both.
    """

    asked_size: ClassVar[int | None] = None

    def __init__(self, sampler: Any, batch_size: int | None = None, drop_last: bool = False) -> None:
        self.source, self.drop_last = sampler, drop_last
        self.batch_size = self.asked_size
        self.clock = Clock(sampler, drives_sampler=True)
        self.sampler: Any = self.clock
        """Where frameworks look for `set_epoch`."""
        self.places: list[tuple[int, int]] = []
        """The epoch and position of the batch just given to another loader, until the collate takes them."""
        self._seed = 0
        self._buckets: Buckets | None = None

    def plan(self, seed: int, buckets: Buckets | None) -> None:
        self._seed, self._buckets = seed, buckets
        self.batch_size = self.asked_size if buckets is None else None

    def __len__(self) -> int:
        return len(self._batched(self.source) if self._buckets is None else self._buckets)

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.clock.prepare()
        self.clock.tick()
        for position, batch in enumerate(self.of_epoch(epoch)):
            self.places[:] = [(epoch, position)]
            yield batch if isinstance(batch, list) else batch.tolist()

    def of_epoch(self, epoch: int) -> Iterator[Any]:
        generator = np.random.default_rng([_ORDER, self._seed, epoch])
        if self._buckets is not None:
            return self._buckets.batches(generator)
        share = share_of(self.source)
        if share is None:
            return iter(self._batched(_reseeded(self.source, generator)))
        samples: Any = self.source.dataset if isinstance(self.source, DistributedSampler) else self.source
        count = len(samples)
        order = generator.permutation(count) if share.shuffle else np.arange(count)
        if share.in_step:  # As DistributedSampler does, repeat or drop a few so that the ranks come out even.
            order = np.resize(order, len(self.source) * share.ranks)
        mine, size = order[share.rank :: share.ranks].astype(np.int64), self.asked_size or 1
        return (mine[start : start + size] for start in range(0, len(self) * size, size))

    def _batched(self, sampler: Any) -> BatchSampler:
        return BatchSampler(sampler, self.asked_size or 1, self.drop_last)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.asked_size,), vars(self)


@functools.cache
def planned_class(batch_size: int | None) -> type[PlannedBatches]:
    return type(PlannedBatches.__name__, (PlannedBatches,), {"asked_size": batch_size, "__module__": __name__})


def _blank(batch_size: int | None) -> PlannedBatches:
    return object.__new__(planned_class(batch_size))


def _reseeded(sampler: Any, generator: np.random.Generator) -> Any:
    """A copy of a sampler that takes a `generator`, seeded for this epoch. Any other keeps its own order."""
    if (inner := wrapped_by(sampler)) is not None:
        wrapper = copy.copy(sampler)
        wrapper.dataset = type(sampler.dataset)(_reseeded(inner, generator))
        return wrapper
    if type(sampler) is BatchSampler:  # Given as `sampler`, for a dataset that takes a list of indices.
        return BatchSampler(_reseeded(sampler.sampler, generator), sampler.batch_size, sampler.drop_last)
    if not isinstance(getattr(sampler, "generator", False), torch.Generator | None):
        return sampler
    twin = copy.copy(sampler)
    twin.generator = torch.Generator().manual_seed(int(generator.integers(2**63)))
    return twin
