"""An epoch is planned in four stages, each a pure function of the lengths and the epoch's random numbers.

    draw.py   which items the epoch has
    group.py  which items may take one another's place
    fit.py    the batches, of which every epoch has the same number
    deal.py   which rank takes which batch, and when

To add a stage, write it in its file, and list it in `plain`, `buckets` or `rows` below. Ranks, shards, `len` and
resuming then work with it. Stored states pin the random numbers that the present stages take, and their order.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuloader._order.deal import Deal, EqualSteps, Shuffler, Steps, halved, rotate_ranks, shuffle_steps
from gpuloader._order.draw import Draw, Items, SplitLong, Weighted, stratified
from gpuloader._order.fit import BucketBatches, Fit, PlainBatches, Pools, RowBatches, WeightedBatches
from gpuloader._order.group import Buckets, CrossBuckets, Limits, Rows
from gpuloader._order.plan import EpochPlan, Share
from gpuloader._types import Ints


class Stages(NamedTuple):
    """One way of planning an epoch. `fit` is given what `group` returns."""

    draws: Sequence[Draw]
    group: Callable[[Items], Any]
    fit: Callable[[Any, EqualSteps], Fit]
    deals: Sequence[Deal]
    last_draw: Draw = lambda items: items
    """Runs after the other draws and, with `shard=True`, on each share alone."""

    def for_rest(self) -> "Stages":
        """Return the stages for what a resumed epoch has left. It is drawn already, but its rows may be shorter."""
        return self._replace(draws=[draw for draw in self.draws if isinstance(draw, SplitLong)])


def plain(batch_size: int, taken: int | None = None, weighted: Weighted | None = None) -> Stages:
    """Return the stages of batches that ignore lengths."""
    fit = functools.partial(PlainBatches, batch_size=batch_size, taken=taken)
    return Stages([weighted] if weighted else [], lambda items: items, fit, [], stratified)


def buckets(
    limits: Sequence[Limits], weighted: Weighted | None = None, *, exact: bool = False, apart: bool = True
) -> Stages:
    """Return the stages of batches of similar lengths.

    Args:
        limits: The caps on a batch, for each field in which the items have a length.
        exact: Whether a batch has items of one length only.
        apart: See `WeightedBatches`.
    """
    group: Callable[[Items], Any] = functools.partial(Buckets, limits=limits[0], exact=exact)
    if len(limits) > 1:
        group = functools.partial(CrossBuckets, limits=limits)
    if weighted is None:
        return Stages([], group, BucketBatches, [shuffle_steps])
    return Stages([weighted], group, functools.partial(WeightedBatches, apart=apart), [shuffle_steps, rotate_ranks])


def rows(
    row_length: int, batch_size: int, weighted: Weighted | None = None, *, split_long: bool = False, shares: int = 1
) -> Stages:
    """Return the stages of batches of rows. For `shares`, see `Rows`."""
    draws: list[Draw | None] = [weighted, SplitLong(row_length) if split_long else None]
    group = functools.partial(Rows, row_length=row_length, shares=shares)
    fit = functools.partial(RowBatches, batch_size=batch_size)
    return Stages([draw for draw in draws if draw], group, fit, [], stratified)


class Planner:
    """Runs the stages: draw, group and fit once, and the rest for each epoch.

    Args:
        share_out: With `shard=True`, gives the items that each rank keeps to. Each share is then grouped and fitted as
            if it were the whole dataset. Every rank does so for all shares, to know the number of steps.
        wholes: If the items may be cut into pieces, the length of each sample in the dataset.
    """

    first = 0
    """The position of the first batch. Only the plan of a resumed epoch's rest begins later than 0."""

    def __init__(
        self,
        stages: Stages,
        items: Items,
        equal: EqualSteps,
        share_out: Callable[[Items], list[Items]] | None = None,
        wholes: Ints | None = None,
    ) -> None:
        self._wholes = items.lengths if wholes is None else wholes
        self._deals, self._equal, self._is_sharded = stages.deals, equal, share_out is not None
        for draw in stages.draws:
            items = draw(items)
        shares = [items] if share_out is None else share_out(items)
        self.kept = shares[equal.share.rank].indices if self._is_sharded else None
        """With `shard=True`, the samples that this rank's batches come from."""
        self._items = list(map(stages.last_draw, shares))
        del items, shares
        each = EqualSteps(Share(equal.share.shuffle), equal.drop_last) if self._is_sharded else equal
        self.fits = [stages.fit(stages.group(own), each) for own in self._items]
        """The fit of all the items, or of each share."""
        batches, counts = [fit.count for fit in self.fits], list(map(len, self._items))
        if not self._is_sharded:
            batches, counts = equal.in_turn(batches[0]), equal.in_turn(counts[0])
        self._steps = equal.steps(batches, counts)

    def __len__(self) -> int:
        """Return the position after this rank's last batch."""
        return self.first + self._steps

    @property
    def sizes(self) -> Ints:
        """Counts that tell this plan from another."""
        return np.concatenate([fit.sizes for fit in self.fits])

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        """Return this rank's batches for one epoch. Every rank must pass a generator in the same state."""
        rank = self._equal.share.rank
        table, batches, items = self._dealt(generator, rank)
        own = self.plan_of(items, batches.take(table[:, rank % table.shape[1]]))
        return own._replace(starts=np.pad(own.starts, (self.first, 0)), sizes=np.pad(own.sizes, (self.first, 0)))

    def plan_of(self, items: Items, batches: EpochPlan) -> EpochPlan:
        """Return batches of items' numbers as batches of the dataset's samples, or of their pieces."""
        numbers, indices = batches.indices, items.samples(batches.indices)
        if items.starts is None:
            return batches._replace(indices=indices)
        pieces = items.starts[numbers], items.lengths[numbers], self._wholes[indices]
        return batches._replace(indices=indices, pieces=pieces)

    def pools(self) -> tuple[Items, Pools]:
        """Return the items that this rank's batches may have, and their pools."""
        own = self._equal.share.rank * self._is_sharded
        items = self._items[own]
        return items if items.pick is None else items.pick(np.random.default_rng(0)), self.fits[own].pools()

    def left_at(self, position: int, generator: np.random.Generator) -> Items:
        """Return the items of an epoch that no rank has had before this position."""
        parts, step = [], position - self.first
        for rank in range(len(self.fits)):
            table, batches, items = self._dealt(copy.deepcopy(generator), rank)
            if items.chances is None:  # Items that were dropped, and never dealt, are left too.
                is_left = np.ones(len(items), bool)
                is_left[batches.take(table[:step].ravel()).joined()] = False
                parts.append(items.take(np.flatnonzero(is_left)))
            else:
                parts.append(items.take(batches.take(table[step:].ravel()).joined()))
        return Items.joined(parts)

    def _dealt(self, epochs: np.random.Generator, rank: int) -> Steps:
        generator = own = epochs if self._equal.share.shuffle else None
        fit, items = self.fits[rank * self._is_sharded], self._items[rank * self._is_sharded]
        if self._is_sharded and generator:  # A share has its own, so that `generator` stays in step on all ranks.
            own = np.random.default_rng([int(generator.integers(2**63)), rank])
        if items.pick is not None and own is not None:
            items = items.pick(own)
        if not self._is_sharded:
            table, batches = self._equal.table(fit.fill(own), fit.count, self._steps, own)
        else:
            table, batches, _ = self._deal(Steps(np.arange(fit.count)[:, None], fit.fill(own), items), own)
            kept = np.sort((table[:, 0] if own is None else own.permutation(table[:, 0]))[: self._steps])
            table, batches = np.arange(self._steps)[:, None], halved(batches.take(kept), self._steps)
        return self._deal(Steps(table, batches, items), generator)

    def _deal(self, steps: Steps, generator: Shuffler) -> Steps:
        for deal in self._deals:
            steps = deal(steps, generator)
        return steps
