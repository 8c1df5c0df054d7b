"""The third stage, fit: from groups to batches.

A fit is made once, from a group and the ranks' `EqualSteps`, and fixes the number and the sizes of all ranks' batches.
Each epoch then has it `fill` those batches with items.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from gpuloader._order.deal import EqualSteps, Filled, Shuffler, halved
from gpuloader._order.draw import Items, narrowed
from gpuloader._order.group import Bucket, Buckets, CrossBuckets, Rows
from gpuloader._order.plan import EpochPlan
from gpuloader._types import Ints

_STEPS_APART = 6
"""On several ranks, weighted buckets are dealt together until their items would fill this many steps."""


class Pools(NamedTuple):
    """Sets of items, such that every batch of every epoch is some `sizes[n]` items, or fewer, of set `n`."""

    members: EpochPlan
    """Has a batch for each set."""
    sizes: Ints

    @classmethod
    def of(cls, order: Ints, buckets: Iterable[tuple[int, int, int]]) -> "Pools":
        """Return the pools of `order`'s buckets, each given as a start, a stop and a batch size."""
        starts, stops, sizes = np.array([each for each in buckets if each[2]]).T
        return cls(EpochPlan(order, starts, stops - starts), sizes)


class Fit(Protocol):
    """Batches of which every epoch has the same number."""

    count: int
    """The number of batches, over all ranks."""
    sizes: Ints
    """Counts that tell this fit from another. A loader's state has their checksum."""

    def fill(self, generator: Shuffler) -> Filled:
        """Return one epoch's batches. Those that should be in one step have consecutive numbers."""

    def pools(self) -> Pools:
        """Return which items can meet in a batch, for `largest_batches`. There must be at least one batch."""


class PlainBatches:
    """Batches of one size, whatever the items' lengths. The ranks take the items in turn, as with torch's sampler.

    Args:
        taken: How many items all ranks take together, if the last few are to be left out or the first few repeated.
    """

    def __init__(self, items: Items, equal: EqualSteps, batch_size: int, taken: int | None) -> None:
        self._items, self._batch_size = len(items), batch_size
        self.sizes = np.array([len(items) if taken is None else taken])
        self._shares = np.array(equal.in_turn(int(self.sizes[0])))
        self.count = int((self._shares // batch_size if equal.drop_last else -(-self._shares // batch_size)).sum())

    def fill(self, generator: Shuffler) -> EpochPlan:
        order = np.arange(self._items) if generator is None else generator.permutation(self._items)
        ranks, stops = len(self._shares), self._shares.cumsum()
        order = order if stops[-1] == len(order) else np.resize(order, stops[-1])
        step, rank = np.divmod(np.arange(self.count), ranks)
        starts = (stops - self._shares)[rank] + step * self._batch_size
        by_rank = np.concatenate([order[first::ranks] for first in range(ranks)])
        return EpochPlan(by_rank, starts, np.minimum(self._batch_size, stops[rank] - starts))

    def pools(self) -> Pools:
        return Pools.of(np.arange(self._items), [(0, self._items, min(self._batch_size, self._shares[0]))])


class _Cut(NamedTuple):
    """The ranking's places from `start` to `stop`, cut into batches that lie end to end from `start`."""

    start: int
    stop: int
    sizes: Ints


class BucketBatches:
    """Batches that take each item of each bucket once. To equal the ranks' steps, the shortest items are split up."""

    def __init__(self, group: Buckets | CrossBuckets, equal: EqualSteps) -> None:
        self._group, items = group, len(group.items)
        cuts = _cut_up(group.buckets, equal.drop_last)
        self._ties: list[tuple[int, int]] = []
        self._dropped = 0
        if isinstance(group, Buckets):  # One ranking orders all its items, so any item may move to an earlier bucket.
            if equal.total(_count(cuts)) > items:
                cuts = _cut_up(group.tightest(), equal.drop_last)
            total = equal.total(_count(cuts))
            _split_tail(cuts, total - _count(cuts))
            self._ties = group.ranking.ties_across([cut.stop for cut in cuts])
            # Dropping items from anywhere only moves shorter ones up, so the loss need not fall on the shortest.
            self._dropped = 0 if group.exact else items - sum(int(cut.sizes.sum()) for cut in cuts)
        else:
            total = equal.total(_count(cuts))
        self._buckets, none = [(cut.start, cut.stop) for cut in cuts], np.empty(0, np.int64)
        self._largest = [Bucket(cut.start, cut.stop, int(cut.sizes.max(initial=0))) for cut in cuts]
        starts = np.concatenate([none, *(cut.start + cut.sizes.cumsum() - cut.sizes for cut in cuts)])
        plan = EpochPlan(none, starts, np.concatenate([none, *(cut.sizes for cut in cuts)]))
        plan = halved(plan, max(min(total, items), len(starts)))
        repeats = np.arange(total - len(plan.sizes) if equal.may_repeat and equal.share.in_step else 0)
        self._starts = np.concatenate([plan.starts, items - 1 - repeats % max(items, 1)])
        self.sizes = np.concatenate([plan.sizes, np.ones_like(repeats)])
        self.count = len(self.sizes)

    def fill(self, generator: Shuffler) -> EpochPlan:
        order = self._group.order.copy()
        _shuffle_within(order, self._ties, generator)
        if self._dropped and generator is not None:
            order = np.delete(order, generator.choice(len(order), self._dropped, replace=False))
        _shuffle_within(order, self._buckets, generator)
        return EpochPlan(order, self._starts, self.sizes)

    def pools(self) -> Pools:
        return Pools.of(self._group.order, self._largest)


def _cut_up(buckets: list[Bucket], drop_last: bool) -> list[_Cut]:
    cuts = []
    for start, stop, size in buckets:
        full, rest = divmod(stop - start, size)
        cuts.append(_Cut(start, stop, np.repeat([size, rest], [full, rest > 0 and not drop_last])))
    return cuts


def _count(cuts: list[_Cut]) -> int:
    return sum(len(cut.sizes) for cut in cuts)


def _split_tail(cuts: list[_Cut], extra: int) -> None:
    """Spread the shortest items over `extra` more batches, or over as many as there are items for."""
    if extra <= 0:
        return
    tail = [cuts.pop()]
    while cuts and tail[0].stop - tail[-1].start < _count(tail) + extra:
        tail.append(cuts.pop())
    start, stop, wanted = tail[-1].start, tail[0].stop, _count(tail) + extra
    cuts.append(_Cut(start, stop, _evenly(stop - start, min(wanted, stop - start))))


class WeightedBatches:
    """Batches that are drawn by weight, each from one bucket.

    An epoch gives its batches out to the buckets in proportion to weight over batch size. So an item's expected count
    is proportional to its weight, however weight and length are related.

    Args:
        apart: Whether copies of an item are kept out of one step of several ranks. False only for stored states.
    """

    def __init__(self, group: Buckets | CrossBuckets, equal: EqualSteps, apart: bool) -> None:
        items, self._buckets, self._order = group.items, group.buckets, group.order
        self._ranks = equal.share.ranks if apart else 1
        assert items.chances is not None
        self._chances = items.chances
        expected = items.num_samples * np.add.reduceat(items.chances[self._order], [b.start for b in self._buckets])
        sizes = []
        for (start, stop, size), drawn in zip(self._buckets, expected, strict=True):
            # A few short items must not be copied until they fill the budget.
            needed = min(max(stop - start, math.ceil(drawn)), items.num_samples)
            sizes.append(size if equal.drop_last and size == group.limits.max_count else min(size, needed))
        self.sizes = np.array(sizes)
        """Each bucket's batch size."""
        self._ends = (expected / self.sizes).cumsum()
        self.count = equal.nearest_total(float(self._ends[-1]))

    def fill(self, generator: Shuffler) -> EpochPlan:
        assert generator is not None
        # With one random offset, each bucket's part is rounded up or down without bias, and the total is kept.
        ends = np.floor(self._ends / self._ends[-1] * self.count + generator.random())
        counts = np.diff(np.minimum(ends, self.count).astype(np.int64), prepend=0)
        sizes, ranks, cuts = np.repeat(self.sizes, counts), self._ranks, self._stretches(counts)
        steps = np.diff(cuts)[np.searchsorted(cuts[:-1], (counts.cumsum() - counts) // ranks, "right") - 1]
        drawn = [self._draw(at, counts[at], steps[at], generator) for at in np.flatnonzero(counts).tolist()]
        # A stretch's batches go to each of its steps in turn, so a step still has batches of neighbouring buckets.
        numbers = [np.arange(a * ranks, b * ranks).reshape(ranks, -1).T.ravel() for a, b in itertools.pairwise(cuts)]
        return EpochPlan(np.concatenate(drawn), sizes.cumsum() - sizes, sizes).take(np.concatenate(numbers))

    def pools(self) -> Pools:
        sized = zip(self._buckets, self.sizes, strict=True)
        return Pools.of(self._order, [(start, stop, size) for (start, stop, _), size in sized])

    def _stretches(self, counts: Ints) -> list[int]:
        """Cut the steps at the ends of buckets, into stretches that are long enough to keep copies apart."""
        worth = np.cumsum([stop - start for start, stop, _ in self._buckets] / self.sizes) / self._ranks
        ends = np.stack([counts.cumsum() // self._ranks, worth], axis=1)  # In steps: as drawn, and with each item once.
        cuts = [np.zeros(2)]
        for end in ends if self._ranks > 1 else ():
            if min(*(end - cuts[-1]), *(ends[-1] - end)) >= _STEPS_APART:
                cuts.append(end)
        return [int(cut[0]) for cut in (*cuts, ends[-1])]

    def _draw(self, bucket: int, batches: int, steps: int, generator: np.random.Generator) -> Ints:
        """Return so many batches of a bucket, end to end, to go to `steps` steps in turn.

        Copies of an item come one after another, and so mostly go to different steps.
        """
        start, stop, _ = self._buckets[bucket]
        members = self._order[start + generator.permutation(stop - start)]
        chances = self._chances[members]
        times = generator.multinomial(batches * self.sizes[bucket], chances / chances.sum())
        rounds = np.repeat(members, times).reshape(-1, batches)  # Each round gives every batch one item.
        if batches <= steps:
            return generator.permuted(rounds, axis=1).T.ravel()
        # A round visits the steps in one random order, again and again.
        visits = generator.permuted(np.tile(np.arange(steps), (len(rounds), 1)), axis=1)
        visits = visits[:, None] + np.arange(0, batches, steps)[:, None]
        places = visits[visits < batches].reshape(rounds.shape)
        return np.take_along_axis(rounds, places.argsort(axis=1), axis=1).T.ravel()


class RowBatches:
    """Batches of `batch_size` rows. To equal the ranks' steps, the last rows are spread over more batches.

    A batch is only its indices, from which the gather finds the rows again: an item that does not fit begins a new
    row. So a batch has its rows in the order in which they were found. A row whose items fall short of their slots may
    take in the first item of the next row. That can save a row, but never add one.
    """

    def __init__(self, group: Rows, equal: EqualSteps, batch_size: int) -> None:
        self._group, self._drop_last = group, equal.drop_last
        rows = max(len(group.sizes), 1)
        batches = equal.total(rows // batch_size if equal.drop_last else -(-rows // batch_size))
        empty = len(range(*group.classes[-1]))
        sizes, self._classes = _split_rows(group.sizes, max(batches, 1), empty), group.slots
        if empty:  # Empty items are spread evenly, at the ends of rows.
            hosts = len(sizes) - 1 - np.arange(empty) % len(sizes)
            self._classes = np.insert(group.slots, sizes.cumsum()[hosts], len(group.classes) - 1)
            sizes = sizes + np.bincount(hosts, minlength=len(sizes))
        self.sizes = narrowed(sizes)
        """The number of items in each row."""

        # Rows are ranked by their number of items and cut into tiers, and a batch takes one row of each tier.
        # So all batches have about as many items, and `most_sequences` is close to the mean.
        self._rows = narrowed(np.argsort(-self.sizes, kind="stable"))
        if equal.share.in_step and len(sizes) < batches:  # There are fewer items than batches.
            self._rows = np.resize(self._rows, batches)
        elif not equal.drop_last:  # The row that was found last may be nearly empty. It stays in the last batch.
            batches, last = min(batches, len(sizes)), len(sizes) - 1
            self._rows = np.insert(self._rows[self._rows != last], batches - 1, last)
        self.count, heights = batches, _heights(len(self._rows), batches, batch_size, equal.share.ranks)
        tiers = batches - np.bincount(heights).cumsum()[:-1]
        self._tiers, self._dropped = (
            list(itertools.pairwise([0, *tiers.cumsum().tolist()])),
            len(self._rows) - heights.sum(),
        )
        self.most_sequences = sum(int(self.sizes[self._rows[start:stop]].max()) + 1 for start, stop in self._tiers)
        """The most items plus rows that any batch has, in any epoch and on any rank."""

    @functools.cached_property
    def _places(self) -> Ints:
        """Each slot's place in the ranking, row after row."""
        places = np.empty(len(self._classes), np.min_scalar_type(-len(self._classes)))
        places[np.argsort(self._classes, kind="stable")] = np.arange(len(places), dtype=places.dtype)
        return places

    def fill(self, generator: Shuffler) -> "FilledRows":
        order, places, rows = self._group.ranking.order, self._places, self._rows.copy()
        if generator is not None and self._dropped:  # Dropping a row only moves emptier rows up a tier.
            rows = np.delete(rows, generator.choice(len(rows), self._dropped, replace=False))
        table = np.full((self.count, len(self._tiers)), -1, rows.dtype)
        for tier, (start, stop) in enumerate(self._tiers):
            _shuffle_within(rows, [(start, stop - (tier == 0 and not self._drop_last))], generator)
            table[: stop - start, tier] = rows[start:stop]
        order = order.copy()
        _shuffle_within(order, self._group.classes, generator)
        return FilledRows(table, self.sizes, places, order)

    def pools(self) -> Pools:
        """Return the unshuffled batches, which stand for all, and a batch of the row with most items in each tier."""
        filled, tiers = self.fill(None), (self._rows[start:stop] for start, stop in self._tiers)
        table = np.vstack([filled.rows, [tier[self.sizes[tier].argmax()] for tier in tiers]])
        batches = filled._replace(rows=table).take(np.arange(len(table)))
        return Pools(batches, batches.sizes)


class FilledRows(NamedTuple):
    """One epoch's batches of rows. Only the batches that a rank takes are written out."""

    rows: Ints
    """A line for each batch, with the numbers of its rows, and -1 for each row that the batch lacks."""
    sizes: Ints
    places: Ints
    order: Ints

    def take(self, numbers: Ints) -> EpochPlan:
        table = np.sort(self.rows[numbers])
        rows, heights = table[table >= 0], (table >= 0).sum(axis=1)
        starts, sizes = narrowed(self.sizes.cumsum() - self.sizes)[rows], self.sizes[rows]
        bounds = np.concatenate([[0], sizes.cumsum()[heights.cumsum() - 1]])
        return EpochPlan(self.order[EpochPlan(self.places, starts, sizes).joined()], bounds[:-1], np.diff(bounds))


def _split_rows(sizes: Ints, wanted: int, empty: int) -> Ints:
    """Return row sizes with the last rows split until there are `wanted`. Failing that, add rows for empty items."""
    if len(sizes) >= wanted:
        return sizes
    is_end = np.zeros(sizes.sum() + 1, bool)
    is_end[0] = is_end[sizes.cumsum()] = True
    is_end[np.flatnonzero(~is_end)[len(sizes) - wanted :]] = True
    sizes = np.diff(np.flatnonzero(is_end))
    return np.pad(sizes, (0, min(wanted - len(sizes), empty)))


def _heights(rows: int, batches: int, batch_size: int, ranks: int) -> Ints:
    """Return each batch's number of rows, never rising. The fewest last steps that can take what is left take it."""
    heights = np.full(batches, batch_size)
    if rows < batches * batch_size:
        full = max(batches - ranks, 0)
        while rows - full * batch_size < batches - full:
            full = max(full - ranks, 0)
        heights[full:] = _evenly(rows - full * batch_size, batches - full)
    return heights


def _evenly(total: int, parts: int) -> Ints:
    """Return `parts` numbers that add up to `total`, and fall by one at most."""
    return total // parts + (np.arange(parts) < total % parts)


def _shuffle_within(values: Ints, spans: Iterable[tuple[int, int]], generator: Shuffler) -> None:
    if generator is not None:
        for start, stop in spans:
            generator.shuffle(values[start:stop])
