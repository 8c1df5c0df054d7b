"""Building a loader's order from its samplers and options."""

import dataclasses
from typing import Any, NamedTuple, SupportsInt

import torch
from torch.utils.data import BatchSampler

from gpuloader._errors import DataError
from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Order
from gpuloader._order.progress import Position
from gpuloader._order.ranks import process_group
from gpuloader._order.sampled import SamplerOrder
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._order.state import EARLIER_RUNS, Run
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.planner import Planned, Planning


class Fixed(NamedTuple):
    """The order of one pass over an epoch, for the dataset as it was when the pass began."""

    order: Order
    whole: Order
    """The order of a whole epoch. `order` differs only for the rest of an epoch that other settings began."""
    shaping: Shaping | None = None
    """The shaping that a plan asks for."""
    shard: View | None = None
    """With `shard=True`, a view that has only this rank's samples."""


class Ordering(NamedTuple):
    """A loader's order, with the object that keeps the order in step with the dataset."""

    order: Order
    planner: Planning | None = None
    """Set if the loader can plan epochs itself."""

    @property
    def is_sharded(self) -> bool:
        """Whether each rank keeps to its own stored samples."""
        return isinstance(self.order, SeededOrder) and self.order.is_sharded

    def fixed(self, position: Position | None = None) -> Fixed:
        """Return the order of the pass that begins at `position`, or else of a whole epoch."""
        order, planning = self.order, self.planner
        if planning is None or not isinstance(order, SeededOrder):
            return Fixed(order, order)
        runs = position and position.draws.get(EARLIER_RUNS)
        if position is not None and not runs:
            planning.forget_rest()
        fixed = Fixed(order, order)
        if order.planner is not None:
            order.agree_on_seed(*rank_of(order))
            planner, shaping, shard = planning.planned(order.planned_share)
            order = dataclasses.replace(order, fixed_planner=planner)
            fixed = Fixed(order, order, shaping, shard)
        if position is None or not runs:
            return fixed
        if len((rest := self.rest(position.epoch, runs)).planner) != position.end:
            raise DataError(f"the dataset has changed since the state was loaded. {NEXT_EPOCH_ADVICE}")
        return Fixed(dataclasses.replace(order, fixed_planner=rest.planner), order, rest.shaping, rest.shard)

    def rest(self, epoch: int, runs: list[Run]) -> Planned:
        """Return the plan of what `runs` left of an epoch."""
        assert self.planner is not None
        assert isinstance(self.order, SeededOrder)
        return self.planner.rest(self.order, epoch, runs)

    def finished(self, collation: Collation) -> Collation:
        """Return `collation` with its shaping checked, and with the seed and the shaping of any plan by length."""
        if self.planner is None or not isinstance(self.order, SeededOrder) or not self.order.by_length:
            return dataclasses.replace(collation, shaping=collation.resolved(collation.shaping))
        shaping = self.planner.planned(self.order.planned_share).shaping
        return dataclasses.replace(collation, shaping=shaping, seed=self.order.seed)


def build_ordering(
    dataset: Any,
    info: DatasetInfo,
    collation: Collation | None,
    *,
    followed: SamplerOrder,
    seeded: SeededOrder | None,
    generator: torch.Generator | None,
    earlier_seed: DefaultSeed | None,
) -> Ordering:
    """Return the order in which a loader gives its samples.

    Args:
        followed: The order that follows the loader's samplers as torch would.
        seeded: An order that can replace those samplers, or None if the user's batch sampler or an iterable dataset
            forms the batches.
        generator: The loader's `generator`.
        earlier_seed: The default seed of the loader from which a framework is rebuilding this loader.
    """
    options = info.options
    order = seeded if options.is_seeded else None
    if any(info.shardable) and _is_split(followed, seeded):
        if seeded is None or (seeded.share is None and seeded.weighted is None):
            kind = type(followed.given if seeded is None else seeded.sampler).__name__
            raise _cannot_shard(
                f"it cannot follow a {kind}. Use torch's DistributedSampler or WeightedRandomSampler, or "
                "under Lightning shuffle="
            )
        if seeded.batch_size is None and not options.by_length:
            raise _cannot_shard("it needs batches. Give a batch_size")
        if info.view_of is None or not all(info.shardable) or not info.are_alike:
            raise _cannot_shard(
                "the datasets that are joined must be alike, and all have it. Load them all in the same way"
            )
        if not info.is_unchanged:
            raise _cannot_shard("it would bypass your own __getitem__. Use a transform")
        order = dataclasses.replace(seeded, is_sharded=True)
    if order is None and options.by_length:
        raise DataError(
            "batching by length makes the batches itself, so it needs a map-style dataset and no "
            "batch_sampler. Wrap an iterable in GPUDataset, and give batch_size or max_tokens."
        )
    if order is None:
        return Ordering(followed)
    seed: SupportsInt | None = options.seed
    if seed is None:
        is_drawn = options.by_length or order.weighted is not None
        seed = DefaultSeed.of(order.sampler, generator, earlier_seed) if is_drawn else int(order.sampler.seed) % 2**64
    order = dataclasses.replace(order, seed=seed, by_length=options.by_length)
    if order.share is None and order.weighted is None and not order.by_length:
        return Ordering(order)
    planning = Planning(options, order, collation, dataset, info.view_of)
    is_planned = order.by_length or order.is_sharded
    return Ordering(dataclasses.replace(order, planner=planning.planner if is_planned else None), planning)


def _is_split(followed: SamplerOrder, seeded: SeededOrder | None) -> bool:
    """Tell whether the samples are split among several ranks."""
    given: Order = followed if seeded is None else seeded
    if isinstance(given.sampler, BatchSampler):  # Given as `sampler`, it hides the sampler that has the rank.
        given = SamplerOrder(None, given.sampler)
    is_weighted = seeded is not None and seeded.weighted is not None
    return rank_of(given)[1] > 1 or (is_weighted and process_group()[1] > 1)


def _cannot_shard(problem: str) -> DataError:
    return DataError(f"shard=True keeps each rank to its own stored samples, so {problem}, or drop shard=True.")
