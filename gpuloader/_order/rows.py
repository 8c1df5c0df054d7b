"""Packing whole samples into rows.

Samples are ranked longest first and cut into classes of one length, or nearly. The rows are packed once, as slots
that each take any sample of one class. An epoch shuffles the samples within each class, and then deals the rows out to
batches. That is why the number of batches never changes, while every sample gets new neighbours.

A batch is only its indices, from which the gather finds the rows again: a sample that does not fit begins a new row.
A row is closed only when no class that is left fits it, and a batch has its rows in the order they were packed, so
the gather finds the planned rows. The exception is a row whose samples fall short of their classes by enough to take
in the first of the next row. That can save a row, but never add one.
"""

import array
import bisect
import collections
import itertools
import math
import operator
from collections.abc import Iterator

import numpy as np

from gpuloader._order.buckets import Ranked, longest_first
from gpuloader._order.plan import EpochPlan, Share
from gpuloader._types import Ints

_TOLERANCE = 0.008
"""A class that is too small to mix takes in samples that are at most this much shorter than its longest."""
_ENOUGH_TO_MIX = 16
_MOST_FULL_CLASSES = 4096
"""A class is full at `_ENOUGH_TO_MIX` samples, or at one part in this many of a large corpus."""
_PAIRS_TRIED = 24
_WORTH_LESS_MIXING = 0.01
"""The share of rows that packing the longest first must save."""
_SAMPLES_TO_A_COPY = 50_000
"""A row is used once for every so many samples that are left, which bounds the work for a large corpus."""


class PackedRows:
    """No length may exceed `row_length`, and there must be a sample."""

    def __init__(self, lengths: Ints, row_length: int, batch_size: int, share: Share, *, drop_last: bool) -> None:
        self._share, self._drop_last = share, drop_last
        self._ranked, ranked = longest_first(lengths)
        cuts = _class_cuts(ranked, row_length)
        self._classes = list(itertools.pairwise([*cuts, len(ranked)]))  # The last has the empty samples, if any.
        classes, sizes = _pack([ranked[cut] for cut in cuts[:-1]], np.diff(cuts).tolist(), row_length)

        batches = _batch_count(max(len(sizes), 1), batch_size, share, drop_last)
        empty = len(ranked) - cuts[-1]
        sizes = _split(sizes, max(batches, 1), empty)
        if empty:  # Spread evenly, at the ends of rows.
            hosts = len(sizes) - 1 - np.arange(empty) % len(sizes)
            classes = np.insert(classes, sizes.cumsum()[hosts], len(cuts) - 1)
            sizes += np.bincount(hosts, minlength=len(sizes))
        self._slots = np.empty_like(self._ranked)
        """Row after row, each slot's place in the ranking."""
        self._slots[np.argsort(classes, kind="stable")] = np.arange(len(classes), dtype=self._slots.dtype)
        narrow = np.min_scalar_type(-1 - len(ranked))
        self._sizes, self._starts = sizes.astype(narrow), (sizes.cumsum() - sizes).astype(narrow)

        # Rows are ranked by their number of samples and cut into tiers, and a batch takes one row of each tier.
        # So all batches have about as many samples, and `most_sequences` is close to the mean.
        self._rows = np.argsort(-self._sizes, kind="stable").astype(narrow)
        if share.in_step and len(sizes) < batches:  # There are fewer samples than batches.
            self._rows = np.resize(self._rows, batches)
        elif not drop_last:  # The row that was packed last may be nearly empty. It stays in the last batch.
            batches, last = min(batches, len(sizes)), len(sizes) - 1
            self._rows = np.insert(self._rows[self._rows != last], batches - 1, last)
        self._heights = _heights(len(self._rows), batches, batch_size, share.ranks)
        tiers = batches - np.bincount(self._heights).cumsum()[:-1]
        self._tiers = list(itertools.pairwise([0, *tiers.cumsum().tolist()]))
        self.most_sequences = sum(int(self._sizes[self._rows[start:stop]].max()) + 1 for start, stop in self._tiers)
        """Samples plus rows, in any batch of any epoch on any rank."""

    def __len__(self) -> int:
        return len(range(self._share.rank, len(self._heights), self._share.ranks))

    @property
    def sizes(self) -> Ints:
        """The number of samples in each row."""
        return self._sizes

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        """This rank's batches for one epoch. Every rank must be given a generator in the same state."""
        rows, heights = self.deal(generator)
        order = self._ranked.copy()
        for start, stop in self._classes if self._share.shuffle else ():
            generator.shuffle(order[start:stop])
        sizes = self._sizes[rows]
        bounds = np.concatenate([[0], sizes.cumsum()])
        slots = np.repeat((self._starts[rows] - bounds[:-1]).astype(sizes.dtype), sizes)
        slots += np.arange(len(slots), dtype=slots.dtype)
        bounds = bounds[np.concatenate([[0], heights.cumsum()])]
        return EpochPlan(order[self._slots[slots]], bounds[:-1], np.diff(bounds))

    def deal(self, generator: np.random.Generator) -> tuple[Ints, Ints]:
        """The rows of this rank's batches, end to end, and how many each batch has."""
        shuffle, rank, ranks, _ = self._share
        rows, heights = self._rows.copy(), self._heights
        if shuffle and self._drop_last:  # Dropping a row only moves emptier ones up a tier.
            rows = np.delete(rows, generator.choice(len(rows), len(rows) - heights.sum(), replace=False))
        unused = len(self._sizes)
        table = np.full((len(heights), len(self._tiers)), unused, rows.dtype)
        for tier, (start, stop) in enumerate(self._tiers):
            if shuffle:
                generator.shuffle(rows[start : stop - (tier == 0 and not self._drop_last)])
            table[: stop - start, tier] = rows[start:stop]
        mine = np.sort(table[rank::ranks])
        return mine[mine != unused], heights[rank::ranks]


def _class_cuts(ranked: Ranked, row_length: int) -> list[int]:
    """Where each class begins in the ranking, and then where the empty samples do."""
    enough, cuts, end = max(_ENOUGH_TO_MIX, len(ranked) // _MOST_FULL_CLASSES), [0], ranked.count_from(1)
    while (start := cuts[-1]) < end:
        longest = ranked[start]
        one_more_fits = row_length // (row_length // longest + 1)  # Lengths up to this must not be rounded past it.
        shortest = max(ranked[min(start + enough, end) - 1], math.ceil(longest * (1 - _TOLERANCE)), one_more_fits + 1)
        cuts.append(ranked.count_from(shortest))
    return cuts


def _pack(widths: list[int], counts: list[int], row_length: int) -> tuple[Ints, Ints]:
    """Random rows mix best. But where only a few samples fit a row, they can use up the short ones too soon."""
    mixed = _Packer(widths, counts, row_length, at_random=True).rows()
    worth_it = len(mixed[1]) * (1 - _WORTH_LESS_MIXING)
    if sum(map(operator.mul, widths, counts)) >= worth_it * row_length:
        return mixed
    greedy = _Packer(widths, counts, row_length, at_random=False).rows()
    return greedy if len(greedy[1]) < worth_it else mixed


class _Packer:
    """A row begins with the longest sample left, takes random ones, and ends with the one or two that fit best.

    Unless `at_random`, it always takes the longest that fits. The packer sees only how many samples there are of each
    width, and its draws are fixed, so the lengths alone decide the rows.
    """

    def __init__(self, widths: list[int], counts: list[int], row_length: int, *, at_random: bool) -> None:
        self._row_length, self._widths = row_length, widths
        self._choose = self._mixing_choice if at_random else self._longest_within
        self._left = dict(zip(widths, counts, strict=True))
        self._rising = widths[::-1]
        """The widths of which some are left."""
        self._count = sum(counts)
        self._random = self._draws()

    def rows(self) -> tuple[Ints, Ints]:
        """Each slot's class, row after row, and each row's number of slots."""
        numbers = {width: number for number, width in enumerate(self._widths)}
        classes, sizes = array.array("H"), array.array("q")
        while self._rising:
            row, copies = self._row(), 1
            if (wanted := self._count // _SAMPLES_TO_A_COPY) > 1:
                uses = collections.Counter(row).items()
                copies = min(wanted, *(1 + self._left[width] // times for width, times in uses))
                for width, times in uses if copies > 1 else ():
                    self._take(width, times * (copies - 1))
            classes += array.array("H", map(numbers.__getitem__, row)) * copies
            sizes += array.array("q", [len(row)]) * copies
        return np.asarray(classes), np.asarray(sizes)

    def _row(self) -> list[int]:
        row = [self._take(self._rising[-1])]
        room = self._row_length - row[0]
        while self._rising and room >= self._rising[0]:
            row.append(self._take(self._choose(room)))
            room -= row[-1]
        return row

    def _mixing_choice(self, room: int) -> int:
        """A random width, or near a row's end the one that fills `room` best, alone or with one more."""
        if room > 2 * self._rising[-1]:
            return next(self._random)
        best = self._longest_within(room)
        least = room - best
        for width in itertools.islice(self._random, _PAIRS_TRIED if least else 0):
            if width < room and (rest := room - width - self._longest_within(room - width)) < least:
                best, least = width, rest
                if not least:
                    break
        return best

    def _longest_within(self, room: int) -> int:
        at = bisect.bisect_right(self._rising, room)
        return self._rising[at - 1] if at else 0

    def _take(self, width: int, count: int = 1) -> int:
        self._left[width] -= count
        self._count -= count
        if not self._left[width]:
            del self._rising[bisect.bisect_left(self._rising, width)]
        return width

    def _draws(self) -> Iterator[int]:
        """The widths of random samples among those that are left."""
        generator = np.random.default_rng(0)
        while True:
            counts = np.array([self._left[width] for width in self._rising])
            drawn = generator.choice(self._rising, min(self._count + 64, 4096), p=counts / self._count)
            yield from filter(self._left.__getitem__, drawn.tolist())


def _batch_count(rows: int, batch_size: int, share: Share, drop_last: bool) -> int:
    """Over all ranks."""
    step = share.ranks if share.in_step else 1
    if drop_last:
        return rows // (batch_size * step) * step
    return max(math.ceil(rows / (batch_size * step)) * step, share.ranks)  # Lightning refuses a rank with no batch.


def _split(sizes: Ints, wanted: int, empty: int) -> Ints:
    """Row sizes, with the last rows split until there are `wanted`. Failing that, empty samples get rows to fill."""
    if len(sizes) >= wanted:
        return sizes
    is_end = np.zeros(sizes.sum() + 1, bool)
    is_end[0] = is_end[sizes.cumsum()] = True
    is_end[np.flatnonzero(~is_end)[len(sizes) - wanted :]] = True
    sizes = np.diff(np.flatnonzero(is_end))
    return np.pad(sizes, (0, min(wanted - len(sizes), empty)))


def _heights(rows: int, batches: int, batch_size: int, ranks: int) -> Ints:
    """Each batch's number of rows, never rising. The fewest last steps that can do so share what is left evenly."""
    heights = np.full(batches, batch_size)
    if rows < batches * batch_size:
        full = max(batches - ranks, 0)
        while rows - full * batch_size < batches - full:
            full = max(full - ranks, 0)
        height, taller = divmod(rows - full * batch_size, batches - full)
        heights[full:] = height + (np.arange(batches - full) < taller)
    return heights
