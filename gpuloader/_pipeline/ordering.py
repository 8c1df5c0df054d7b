"""Building a loader's order from its samplers and options."""

import dataclasses
from typing import Any, NamedTuple, SupportsInt

import torch
from torch.utils.data import BatchSampler

from gpuloader._errors import DataError
from gpuloader._gather.shaping import Shaping
from gpuloader._order.plan import Order
from gpuloader._order.ranks import process_group
from gpuloader._order.sampled import SamplerOrder
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.options import Options
from gpuloader._pipeline.planner import Planning


class Ordering(NamedTuple):
    """A loader's order, with the objects that keep the order in step with the dataset."""

    order: Order
    planner: Planning | None
    """Set if the loader batches by length, or has shards."""
    sharding: Planning | None
    """`planner` again, if each rank keeps to its own stored samples."""

    def fixed(self) -> tuple[Order, Shaping | None]:
        """Return the order for the dataset as it is now, and the shaping of its plan if it has a planner."""
        order = self.order.fixed() if isinstance(self.order, SeededOrder) else self.order
        return order, None if self.planner is None else self.planner.shaping()

    def finished(self, collation: Collation) -> Collation:
        """Return `collation` with its shaping checked, and with the seed and the shaping of any plan by length."""
        if self.planner is None or not collation.by_length or not isinstance(self.order, SeededOrder):
            return dataclasses.replace(collation, shaping=collation.resolved(collation.shaping))
        return dataclasses.replace(collation, shaping=self.planner.shaping(), seed=self.order.seed)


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
    seed: SupportsInt | None = options.seed
    order = seeded if options.is_seeded else None
    if any(info.shardable) and _is_split(followed, seeded, options):
        if seeded is None or seeded.share is None:
            kind = type(followed.given if seeded is None else seeded.weighted or seeded.sampler).__name__
            raise _cannot_shard(
                f"it cannot follow a {kind}. Use torch's DistributedSampler, or under Lightning shuffle="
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
        seed = int(seeded.sampler.seed) % 2**64 if seed is None else seed
    if options.by_length:
        if order is None:
            raise DataError(
                "batching by length makes the batches itself, so it needs a map-style dataset and no "
                "batch_sampler. Wrap an iterable in GPUDataset, and give batch_size or max_tokens."
            )
        if options.seed is None:
            seed = DefaultSeed.of(order.sampler, generator, earlier_seed)
    if order is None:
        return Ordering(followed, None, None)
    order = dataclasses.replace(order, seed=seed or 0)
    if not (options.by_length or order.is_sharded):
        return Ordering(order, None, None)
    planning = Planning(options, order, collation, dataset, info.view_of)
    order = dataclasses.replace(order, planner=planning.planner)
    return Ordering(order, planning, planning if order.is_sharded else None)


def _is_split(followed: SamplerOrder, seeded: SeededOrder | None, options: Options) -> bool:
    """Tell whether the samples are split among several ranks."""
    given: Order = followed if seeded is None else seeded
    if isinstance(given.sampler, BatchSampler):  # Given as `sampler`, it hides the sampler that has the rank.
        given = SamplerOrder(None, given.sampler)
    draws_by_length = seeded is not None and seeded.weighted is not None and options.by_length
    return rank_of(given)[1] > 1 or (draws_by_length and process_group()[1] > 1)


def _cannot_shard(problem: str) -> DataError:
    return DataError(f"shard=True keeps each rank to its own stored samples, so {problem}, or drop shard=True.")
