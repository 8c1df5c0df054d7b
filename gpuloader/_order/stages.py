"""An epoch is planned in four stages, each a pure function of the lengths and the epoch's random numbers.

    draw.py   which items the epoch has
    group.py  which items may take one another's place
    fit.py    the batches, of which every epoch has the same number
    deal.py   which rank takes which batch, and when

To add a stage, write it in its file, and list it in `plain`, `buckets` or `rows` below. Ranks, shards, `len` and
resuming then work with it. Stored states pin the random numbers that the present stages take, and their order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuloader._order.deal import Deal, EqualSteps, Shuffler, Steps, halved, rotate_ranks, shuffle_steps
from gpuloader._order.draw import Draw, Items, Weighted
from gpuloader._order.fit import BucketBatches, Fit, PlainBatches, RowBatches, WeightedBatches
from gpuloader._order.group import Buckets, Limits, Rows
from gpuloader._order.plan import EpochPlan, Share
from gpuloader._types import Ints


class Stages(NamedTuple):
    """One way of planning an epoch. `fit` is given what `group` returns."""

    draws: Sequence[Draw]
    group: Callable[[Items], Any]
    fit: Callable[[Any, EqualSteps], Fit]
    deals: Sequence[Deal]


def plain(batch_size: int, taken: int | None = None) -> Stages:
    """Return the stages of batches that ignore lengths."""
    return Stages([], lambda items: items, functools.partial(PlainBatches, batch_size=batch_size, taken=taken), [])


def buckets(limits: Limits, weighted: Weighted | None = None, *, exact: bool = False) -> Stages:
    """Return the stages of batches of similar lengths, or with `exact` of equal lengths."""
    group = functools.partial(Buckets, limits=limits, exact=exact)
    if weighted is None:
        return Stages([], group, BucketBatches, [shuffle_steps])
    return Stages([weighted], group, WeightedBatches, [shuffle_steps, rotate_ranks])


def rows(row_length: int, batch_size: int) -> Stages:
    """Return the stages of batches of rows."""
    fit = functools.partial(RowBatches, batch_size=batch_size)
    return Stages([], functools.partial(Rows, row_length=row_length), fit, [])


class Planner:
    """Runs the stages: draw, group and fit once, and the rest for each epoch.

    Args:
        shares: With `shard=True`, the numbers of the items that each rank keeps to. Each share is then drawn, grouped
            and fitted as if it were the whole dataset. Every rank does so for all shares, to know the number of steps.
    """

    def __init__(self, stages: Stages, items: Items, equal: EqualSteps, shares: Sequence[Ints] | None = None) -> None:
        self._deals, self._equal, self._is_sharded = stages.deals, equal, shares is not None
        each = equal if shares is None else EqualSteps(Share(equal.share.shuffle), equal.drop_last)
        self._items: list[Items] = []
        self.fits: list[Fit] = []
        """The fit of all the items, or of each share."""
        for own in [items] if shares is None else map(items.take, shares):
            self._items.append(functools.reduce(lambda items, draw: draw(items), stages.draws, own))
            self.fits.append(stages.fit(stages.group(self._items[-1]), each))
        batches, counts = [fit.count for fit in self.fits], list(map(len, self._items))
        if shares is None:
            batches, counts = equal.in_turn(batches[0]), equal.in_turn(counts[0])
        self._steps = equal.steps(batches, counts)

    def __len__(self) -> int:
        """Return the number of this rank's batches in an epoch."""
        return self._steps

    @property
    def sizes(self) -> Ints:
        """Counts that tell this plan from another."""
        return np.concatenate([fit.sizes for fit in self.fits])

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        """Return this rank's batches for one epoch. Every rank must pass a generator in the same state."""
        shuffle, rank, _, _ = self._equal.share
        table, batches, items = self._dealt(generator if shuffle else None, rank)
        plan = batches.take(table[:, rank % table.shape[1]])
        return plan._replace(indices=items.samples(plan.indices))

    def _dealt(self, generator: Shuffler, rank: int) -> Steps:
        if not self._is_sharded:
            (fit,), (items,) = self.fits, self._items
            table, batches = self._equal.table(fit.fill(generator), fit.count, self._steps, generator)
            return self._deal(Steps(table, batches, items), generator)
        # A share is filled from a generator of its own, so that `generator` stays in step with the other ranks'.
        own = generator and np.random.default_rng([int(generator.integers(2**63)), rank])
        fit, items = self.fits[rank], self._items[rank]
        table, batches, _ = self._deal(Steps(np.arange(fit.count)[:, None], fit.fill(own), items), own)
        kept = np.sort((table[:, 0] if own is None else own.permutation(table[:, 0]))[: self._steps])
        batches = halved(batches.take(kept), self._steps)
        return self._deal(Steps(np.arange(self._steps)[:, None], batches, items), generator)

    def _deal(self, steps: Steps, generator: Shuffler) -> Steps:
        for deal in self._deals:
            steps = deal(steps, generator)
        return steps
