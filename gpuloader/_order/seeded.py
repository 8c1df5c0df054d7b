"""The order of a loader with `seed` or batching by length, which depends on the seed and the epoch alone."""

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

from gpuloader._order import stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items
from gpuloader._order.plan import Draws, EpochPlan, Order, Share
from gpuloader._order.ranks import process_group
from gpuloader._order.sampled import is_default
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.stages import Planner
from gpuloader._types import Ints

_ORDER = 0
"""The first number of the order's random key. Crops and transforms count on from 1."""


def share_of(sampler: Any) -> Share | None:
    """Return the share that a sampler gives, or None if the sampler chooses or weighs samples in a way of its own."""
    if is_default(sampler):
        return Share(isinstance(sampler, RandomSampler))
    if type(sampler) is DistributedSampler:
        return Share(sampler.shuffle, sampler.rank, sampler.num_replicas)
    return None


def samples_of(sampler: Any) -> int:
    """Return the size of the dataset that a sequential, random or distributed sampler was made for."""
    samples: Any = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler.data_source
    return len(samples)


def drawn_by(sampler: Any, count: int) -> Ints | None:
    """Return the samples that a sampler is known to give, sooner or later, or None for all `count` of them."""
    drawn = np.empty(0, np.int64)
    if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        return None if samples_of(sampler) == count else np.arange(min(samples_of(sampler), count))
    if type(sampler) is WeightedRandomSampler:
        drawn = np.flatnonzero(sampler.weights.cpu().numpy())
    elif type(sampler) is SubsetRandomSampler:
        drawn = np.asarray(sampler.indices, np.int64)
    return drawn[(drawn >= 0) & (drawn < count)]


def reseeded(sampler: Any, generator: np.random.Generator) -> Any:
    """Return a copy of a sampler that takes a `generator`, seeded for this epoch. Any other keeps its own order."""
    if type(sampler) is BatchSampler:  # Given as `sampler`, for a dataset that takes a list of indices.
        return BatchSampler(reseeded(sampler.sampler, generator), sampler.batch_size, sampler.drop_last)
    if not isinstance(getattr(sampler, "generator", False), torch.Generator | None):
        return sampler
    twin = copy.copy(sampler)
    twin.generator = torch.Generator().manual_seed(int(generator.integers(2**63)))
    return twin


@dataclasses.dataclass(eq=False)
class SeededOrder:
    """An order that depends on the seed and the epoch alone.

    If the sampler has a `share`, this order plans each epoch in its place. Any other sampler is reseeded and followed.
    """

    sampler: Any
    batch_size: int | None
    drop_last: bool
    share: Share | None
    reseed: Callable[[Any, np.random.Generator], Any] = reseeded
    seed: SupportsInt = 0
    planner: Callable[[Share], Planner] | None = None
    """For batching by length and for shards: gives a rank's planner for the dataset as it is now."""
    weighted: WeightedRandomSampler | None = None
    """torch's weighted sampler, if `sampler` is or wraps one. A `planner` takes its place too."""
    splits_draw: bool = True
    """Whether the ranks of the process group each take a share of a weighted draw."""
    by_length: bool = False
    is_sharded: bool = False
    fixed_planner: Planner | None = None
    """The planner of one pass over an epoch, whatever happens to the dataset meanwhile."""

    @property
    def is_batched(self) -> bool:
        return self.batch_size is not None or self.by_length

    @property
    def is_planned(self) -> bool:
        """Whether the whole epoch is planned at once, with no help from the sampler."""
        return any(each is not None for each in (self.share, self.planner, self.fixed_planner))

    @property
    def planned_share(self) -> Share:
        """The share that is planned. With weights it can change, as a loader may be older than the process group."""
        return self.share or Share(True, *rank_of(self))

    def __len__(self) -> int:
        has_planner = self.planner is not None or self.fixed_planner is not None
        return len(self.current_planner() if has_planner else self._batched(self._own_turns(self.sampler)))

    def current_planner(self) -> Planner:
        """Return this rank's planner, for an order that `is_planned`."""
        if self.fixed_planner is not None:
            return self.fixed_planner
        return (self.planner or self._plain)(self.planned_share)

    def agree_on_seed(self, rank: int, ranks: int) -> None:
        if isinstance(self.seed, DefaultSeed) and self.planned_share.shuffle:
            self.seed.agree(rank, ranks)

    def plan(self, epoch: int) -> EpochPlan:
        """Return this rank's batches for an order that `is_planned`."""
        return self.current_planner().plan(self.generator(epoch))

    def batches(self, epoch: int, draws: Draws) -> Iterator[Any]:
        if not self.is_planned:
            sampler = self._own_turns(self.reseed(self.sampler, self.generator(epoch)))
            return iter(self._batched(sampler) if self.is_batched else sampler)
        plan = self.plan(epoch)
        return plan.batches() if self.is_batched else iter(plan.indices[plan.starts].data)

    def draws_ahead(self) -> Draws:
        return {}

    def generator(self, epoch: int) -> np.random.Generator:
        """Return the random numbers of an epoch's order, from their start."""
        return np.random.default_rng([_ORDER, int(self.seed), epoch])

    def _plain(self, share: Share) -> Planner:
        # A DistributedSampler's length says how many samples it repeats or drops, for the ranks to come out even.
        plain = stages.plain(self.batch_size or 1, len(self.sampler) * share.ranks if share.in_step else None)
        return Planner(plain, Items.unmeasured(samples_of(self.sampler)), EqualSteps(share, self.drop_last))

    def _own_turns(self, sampler: Any) -> Any:
        """Return this rank's share of what torch's weighted sampler draws, and any other sampler as it is."""
        rank, ranks = rank_of(self)
        return _Turns(sampler, rank, ranks) if ranks > 1 and self.sampler is self.weighted else sampler

    def _batched(self, sampler: Any) -> BatchSampler:
        return BatchSampler(sampler, self.batch_size or 1, self.drop_last)


@dataclasses.dataclass
class _Turns:
    """One rank's share of a sampler's indices, dealt in turn. The first indices fill up the last round."""

    sampler: Any
    rank: int
    ranks: int

    def __len__(self) -> int:
        return -(-len(self.sampler) // self.ranks)

    def __iter__(self) -> Iterator[int]:
        drawn = np.resize(np.fromiter(self.sampler, np.int64), len(self) * self.ranks)
        return map(int, drawn[self.rank :: self.ranks])


def rank_of(order: Order) -> tuple[int, int]:
    """Return the rank that takes this order, and the number of ranks."""
    if isinstance(sampler := order.sampler, DistributedSampler):  # A subclass may lack these attributes.
        return getattr(sampler, "rank", 0), int(getattr(sampler, "num_replicas", 1))
    # torch has no distributed form of its weighted sampler, so only the process group can say.
    if isinstance(order, SeededOrder) and order.weighted is not None:
        return process_group() if order.is_sharded or order.splits_draw else (0, 1)
    return 0, 1
