"""The second stage, group: which items may take one another's place.

Items are ranked longest first, and the ranking is cut once, into buckets or into the classes that rows are made of.
An epoch shuffles only within a bucket or a class. That is why every epoch has the same number of batches.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuloader._order.draw import Items, longest_first, narrowed
from gpuloader._order.row_search import find_rows
from gpuloader._types import Ints

_BUCKET_TOLERANCE = 0.025
"""A bucket takes in every item that is at most this much shorter than its longest."""
_MOST_REQUIRED_BATCHES = 6
"""In a bucket of n batches, about one in n batch-mates meet again in the next epoch."""
_REQUIRED_ACROSS_FIELDS = 3
"""With several fields, each further batch in a bucket costs padding in all of them."""
_CLASS_TOLERANCE = 0.008
"""A class that is too small to mix takes in items that are at most this much shorter than its longest."""
_ENOUGH_TO_MIX = 16
_MOST_FULL_CLASSES = 4096
"""A class is full at `_ENOUGH_TO_MIX` items, or at one part in this many of a large corpus."""


class Ranking:
    """Lengths from the longest to the shortest, kept as runs of equal lengths. `ranking[place]` is a length."""

    def __init__(self, lengths: Ints) -> None:
        self._lengths = lengths
        self._rising, counts = np.unique(lengths.astype(np.promote_types(lengths.dtype, np.int32)), return_counts=True)
        self.run_ends: list[int] = counts[::-1].cumsum().tolist()

    @functools.cached_property
    def order(self) -> Ints:
        """The number of the item at each place. It is sorted late: of another rank's share, only the runs count."""
        return longest_first(self._lengths)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, place: int) -> int:
        return int(self._rising[-1 - bisect.bisect_right(self.run_ends, place)])

    def count_from(self, length: float) -> int:
        """Return how many items are at least this long."""
        runs = len(self._rising) - int(self._rising.searchsorted(math.ceil(length)))
        return self.run_ends[runs - 1] if runs else 0

    def ties_across(self, cuts: list[int]) -> list[tuple[int, int]]:
        """Return the start and stop of each run that one of `cuts` divides. Its items may fall on either side."""
        lengths = {self[cut] for cut in cuts if cut < len(self) and self[cut] == self[cut - 1]}
        return [(self.count_from(length + 1), self.count_from(length)) for length in sorted(lengths)]


class Limits(NamedTuple):
    """The caps on a batch. At least one is set."""

    max_tokens: int | None
    max_count: int | None
    by_length: Mapping[int, int] | None = None
    """With fixed shapes and budgets on further fields: the count that those budgets allow at each length."""

    def batch_size(self, length: int) -> int:
        """Return how many items fit a batch whose longest item has this length."""
        by_tokens = None if self.max_tokens is None else self.max_tokens // max(length, 1)
        by_others = None if self.by_length is None else self.by_length.get(length)
        return min(limit for limit in (by_tokens, by_others, self.max_count) if limit is not None)


class Bucket(NamedTuple):
    """The ranking's places from `start` to `stop`, of which any `batch_size` may make a batch."""

    start: int
    stop: int
    batch_size: int


class Buckets:
    """Items in buckets of similar length. With `exact`, only items of one length have a bucket in common."""

    def __init__(self, items: Items, limits: Limits, *, exact: bool) -> None:
        self.items, self.limits, self.exact = items, limits, exact
        ranking = self.ranking = Ranking(items.lengths)
        if exact or not len(items):
            runs = itertools.pairwise([0, *ranking.run_ends])
            self.buckets = [Bucket(start, stop, limits.batch_size(ranking[start])) for start, stop in runs]
        else:  # The smaller the corpus, the more padding each further batch in a bucket costs.
            batches = len(ranking) / limits.batch_size(ranking[len(ranking) // 2])
            required = min(max(round(math.sqrt(batches) / 2), 2), _MOST_REQUIRED_BATCHES)
            self.buckets = _cut(ranking, limits, _BUCKET_TOLERANCE, required)

    @property
    def order(self) -> Ints:
        """The items' numbers, bucket after bucket."""
        return self.ranking.order

    def tightest(self) -> list[Bucket]:
        """Return the buckets that make the fewest batches there can be, however badly they mix."""
        return _cut(self.ranking, self.limits, tolerance=0, required=1)


class CrossBuckets:
    """Items in buckets of similar length in several fields, each of which has a budget.

    The items are cut into strips by the first field, each strip by the second field, and so on. The first field gets
    the least padding.
    """

    def __init__(self, items: Items, limits: Sequence[Limits]) -> None:
        self.items, self.limits, self._of_fields = items, limits[0], limits
        self.order = narrowed(np.arange(len(items)))
        """The items' numbers, bucket after bucket."""
        self.buckets = list(self._cut(0, items.lengths, self.limits.max_count))

    def _cut(self, start: int, lengths: Ints, most: int | None) -> Iterator[Bucket]:
        """Order the strip at `start` by the first field left in its `lengths`, and cut it into buckets."""
        members, later = self.order[start : start + len(lengths)], lengths.shape[1] - 1
        ranking, of_fields = Ranking(lengths[:, 0]), self._of_fields[-1 - later :]
        limits, members[:] = of_fields[0]._replace(max_count=most), members.take(ranking.order)
        if not later:
            for first, last, size in _cut(ranking, limits, _BUCKET_TOLERANCE, _REQUIRED_ACROSS_FIELDS):
                yield Bucket(start + first, start + last, size)
            return
        # Strips are measured in the batches that will come of them, which a later field's budget may keep smaller.
        means = np.array([max(column.mean(), 1) for column in lengths.T])
        typical = min([each.max_tokens or 0 for each in of_fields] / means)
        likely = Limits(max(round(typical * means[0]), ranking[0], 1), most)
        buckets = len(ranking) / likely.batch_size(ranking[len(ranking) // 2]) / _REQUIRED_ACROSS_FIELDS
        # A strip gets few buckets, since a later field varies less within a strip than this field does in all.
        required = _REQUIRED_ACROSS_FIELDS * max(round(buckets ** (later / (later + 1)) / 3), 1)
        lengths = lengths.take(ranking.order, axis=0)[:, 1:]
        for first, last, _ in _cut(ranking, likely, _BUCKET_TOLERANCE, required):
            yield from self._cut(start + first, lengths[first:last], limits.batch_size(ranking[first]))


def _cut(ranking: Ranking, limits: Limits, tolerance: float, required: int) -> list[Bucket]:
    """Cut a ranking into buckets of whole batches: at least `required`, and all that are within `tolerance`."""
    buckets, start, count = [], 0, len(ranking)
    while start < count:
        length = ranking[start]
        size = limits.batch_size(length)
        close = (ranking.count_from(length * (1 - tolerance)) - start) // size
        # An outlier must not impose its small batch size on items that are under half its length.
        reach = count if size == limits.max_count else ranking.count_from(length / 2)
        stop = start + size * max(1, close, min(required, (reach - start) // size))
        if count - stop < size * (required > 1 and reach == count):  # Else the last few would never mix.
            stop = count
        buckets.append(Bucket(start, min(stop, count), size))
        start = stop
    return buckets


class Rows:
    """Items in rows. A row is a list of slots, and a slot takes any item of one class of about equal lengths.

    No item may be longer than `row_length`. Empty items are the last class, and have no slots yet.
    If the items are one of several `shares`, the search is shortened, so that all together take no longer than one.
    """

    def __init__(self, items: Items, row_length: int, shares: int = 1) -> None:
        ranking = self.ranking = Ranking(items.lengths)
        cuts = _class_cuts(ranking, row_length)
        self.classes = list(itertools.pairwise([*cuts, len(ranking)]))
        """Where each class starts and stops in the ranking."""
        lengths, counts = [ranking[cut] for cut in cuts[:-1]], np.diff(cuts).tolist()
        self.slots, self.sizes = find_rows(lengths, counts, row_length, shares)
        """Each slot's class, row after row, and each row's number of slots."""


def _class_cuts(ranking: Ranking, row_length: int) -> list[int]:
    """Return where each class begins in the ranking, and then where the empty items do."""
    enough, cuts, end = max(_ENOUGH_TO_MIX, len(ranking) // _MOST_FULL_CLASSES), [0], ranking.count_from(1)
    while (start := cuts[-1]) < end:
        longest = ranking[start]
        one_more_fits = row_length // (row_length // longest + 1)  # Lengths up to this must not be rounded past it.
        close = math.ceil(longest * (1 - _CLASS_TOLERANCE))
        cuts.append(ranking.count_from(max(ranking[min(start + enough, end) - 1], close, one_more_fits + 1)))
    return cuts
