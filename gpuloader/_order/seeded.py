"""The order of a loader with `seed` or batching by length: a function of the seed and the epoch alone."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, SupportsInt

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpuloader._order.plan import Draws, EpochPlan, Order, Planner, Share
from gpuloader._order.ranks import process_group
from gpuloader._order.sampled import is_default
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.weighted import WeightedBuckets
from gpuloader._types import Ints

_ORDER = 0
"""The first number of the order's random key. Crops and transforms count on from 1."""


def share_of(sampler: Any) -> Share | None:
    """None for a sampler that chooses or weighs samples in a way of its own."""
    if is_default(sampler):
        return Share(isinstance(sampler, RandomSampler))
    if type(sampler) is DistributedSampler:
        return Share(sampler.shuffle, sampler.rank, sampler.num_replicas)
    return None


def drawn_by(sampler: Any, count: int) -> Ints | None:
    """The samples that a sampler is known to give, sooner or later, or None for all `count` of them."""
    drawn = np.empty(0, np.int64)
    if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        samples: Any = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler.data_source
        covered = len(samples)
        return None if covered == count else np.arange(min(covered, count))
    if type(sampler) is WeightedRandomSampler:
        drawn = np.flatnonzero(sampler.weights.cpu().numpy())
    elif type(sampler) is SubsetRandomSampler:
        drawn = np.asarray(sampler.indices, np.int64)
    return drawn[(drawn >= 0) & (drawn < count)]


def reseeded(sampler: Any, generator: np.random.Generator) -> Any:
    """A copy of a sampler that takes a `generator`, seeded for this epoch. Any other keeps its own order."""
    if type(sampler) is BatchSampler:  # Given as `sampler`, for a dataset that takes a list of indices.
        return BatchSampler(reseeded(sampler.sampler, generator), sampler.batch_size, sampler.drop_last)
    if not isinstance(getattr(sampler, "generator", False), torch.Generator | None):
        return sampler
    twin = copy.copy(sampler)
    twin.generator = torch.Generator().manual_seed(int(generator.integers(2**63)))
    return twin


@dataclasses.dataclass(eq=False)
class SeededOrder:
    """Takes the place of a sampler that has a `share`. Any other is followed, after `reseed`."""

    sampler: Any
    batch_size: int | None
    drop_last: bool
    share: Share | None
    reseed: Callable[[Any, np.random.Generator], Any] = reseeded
    seed: SupportsInt = 0
    buckets: Callable[[], Planner] | None = None
    """For batching by length: those of the dataset as it is now."""
    weighted: WeightedRandomSampler | None = None
    """`sampler`, or the one that it wraps, if that is torch's weighted one. Batching by length takes its place too."""
    splits_draw: bool = True
    """Whether the ranks of the process group each take a part of a weighted draw by length."""
    shares: Callable[[], list[Ints]] | None = None
    """For sharded data: the samples that each rank keeps to. `buckets` then plans the batches, by length or not."""

    @property
    def is_batched(self) -> bool:
        return self.batch_size is not None or self.buckets is not None

    def __len__(self) -> int:
        return len(self._batched(self.sampler) if self.buckets is None else self._planner(self.buckets()))

    def fixed(self) -> "SeededOrder":
        """This order for the samples and weights as they are now, with a seed on which the ranks agree."""
        if self.buckets is None:
            return self
        self.agree_on_seed(*rank_of(self))
        buckets = self.buckets()
        return dataclasses.replace(self, buckets=lambda: buckets)

    def agree_on_seed(self, rank: int, ranks: int) -> None:
        if isinstance(self.seed, DefaultSeed) and (self.share is None or self.share.shuffle):
            self.seed.agree(rank, ranks)

    def plan(self, epoch: int) -> EpochPlan:
        """The batches of an order that has `buckets`."""
        assert self.buckets is not None
        return self._planner(self.buckets()).plan(self._generator(epoch))

    def batches(self, epoch: int, draws: Draws) -> Iterator[Any]:
        if self.buckets is not None:
            return self.plan(epoch).batches()
        generator = self._generator(epoch)
        if self.share is None:
            sampler = self.reseed(self.sampler, generator)
            return iter(self._batched(sampler) if self.is_batched else sampler)
        plan = self._plan(self.share, generator)
        return plan.batches() if self.is_batched else iter(plan.indices.data)

    def draws_ahead(self) -> Draws:
        return {}

    def _generator(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng([_ORDER, int(self.seed), epoch])

    def _planner(self, buckets: Planner) -> Planner:
        # Asked each time, since a loader may be made before the process group is.
        return buckets.for_rank(*rank_of(self)) if isinstance(buckets, WeightedBuckets) else buckets

    def _plan(self, share: Share, generator: np.random.Generator) -> EpochPlan:
        samples: Any = self.sampler.dataset if isinstance(self.sampler, DistributedSampler) else self.sampler
        order = generator.permutation(len(samples)) if share.shuffle else np.arange(len(samples))
        if share.in_step:  # As DistributedSampler does, repeat or drop a few so that the ranks come out even.
            order = np.resize(order, len(self.sampler) * share.ranks)
        mine = order[share.rank :: share.ranks].astype(np.int64)
        return EpochPlan.in_batches_of(self.batch_size or 1, mine, len(self))

    def _batched(self, sampler: Any) -> BatchSampler:
        return BatchSampler(sampler, self.batch_size or 1, self.drop_last)


def rank_of(order: Order) -> tuple[int, int]:
    """Which rank takes this order, and of how many."""
    if isinstance(order.sampler, DistributedSampler):
        return getattr(order.sampler, "rank", 0), int(
            getattr(order.sampler, "num_replicas", 1)
        )  # A subclass may lack them.
    # torch has no distributed form of its weighted sampler, so only the process group can say.
    splits = isinstance(order, SeededOrder) and order.splits_draw and None not in (order.buckets, order.weighted)
    return process_group() if splits else (0, 1)
