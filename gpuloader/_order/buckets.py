"""Batching by length.

Samples are ranked longest first and cut, once, into buckets of whole batches. A bucket's batch size suits its
longest sample, so any of its samples may share a batch. An epoch shuffles the samples within each bucket, and
then the steps. That is why the number of batches never changes and the cap on their size always holds.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from gpuloader._order.plan import EpochPlan, Share
from gpuloader._types import Ints

_TOLERANCE = 0.025
"""A bucket takes in every sample that is at most this much shorter than its longest."""
_MOST_REQUIRED_BATCHES = 6
"""In a bucket of n batches, about one in n batch-mates meet again in the next epoch."""


class Limits(NamedTuple):
    max_tokens: int | None
    max_count: int | None

    def batch_size(self, width: int) -> int:
        by_tokens = None if self.max_tokens is None else self.max_tokens // max(width, 1)
        return min(limit for limit in (by_tokens, self.max_count) if limit is not None)


@dataclasses.dataclass
class _Bucket:
    """The ranked samples `[start, stop)`. Its batches lie end to end from `start`."""

    start: int
    stop: int
    sizes: Ints

    @classmethod
    def of(cls, start: int, stop: int, size: int, drop_last: bool) -> "_Bucket":
        full, rest = divmod(stop - start, size)
        short = [rest] if rest and not drop_last else []
        return cls(start, stop, np.concatenate([np.full(full, size), short]).astype(np.int64))


class Buckets:
    """`widths` is each sample's padded length. With `exact`, only samples of one width share a bucket.

    Where there are too few samples to give the ranks equal steps, some repeat, or unless `may_repeat` are left out.
    """

    def __init__(
        self, widths: Ints, limits: Limits, share: Share, *, drop_last: bool, exact: bool, may_repeat: bool = True
    ) -> None:
        self._share, self._drop_last = share, drop_last
        self._ranked, ranked = longest_first(widths)
        buckets = _by_width(ranked, limits, drop_last) if exact else _by_closeness(ranked, limits, drop_last)
        evening = share.in_step and not drop_last
        if evening and _rounded_up(_batches(buckets), share.ranks) > len(ranked):
            buckets = _cut(ranked, limits, drop_last, tolerance=0, required=1)  # The fewest batches there can be.
        repeats = _split_tail(buckets, -_batches(buckets) % share.ranks) * may_repeat if evening else 0
        if not share.in_step and 0 < _batches(buckets) < share.ranks:  # Lightning refuses a rank with no batch.
            _split_tail(buckets, share.ranks - _batches(buckets))

        self._buckets = [(bucket.start, bucket.stop) for bucket in buckets]
        self._ties = _ties_across(ranked, [bucket.stop for bucket in buckets])
        # Dropping samples from anywhere only moves shorter ones up, so the loss need not fall on the shortest.
        self._dropped = 0 if exact else len(ranked) - sum(int(bucket.sizes.sum()) for bucket in buckets)
        starts = [bucket.start + bucket.sizes.cumsum() - bucket.sizes for bucket in buckets]
        self._starts = np.concatenate([*starts, len(ranked) - 1 - np.arange(repeats) % max(len(ranked), 1)])
        self._sizes = np.concatenate([*(bucket.sizes for bucket in buckets), np.ones(repeats, np.int64)])

    def __len__(self) -> int:
        _, rank, ranks, in_step = self._share
        return len(self._sizes) // ranks if in_step else len(range(rank, len(self._sizes), ranks))

    @property
    def sizes(self) -> Ints:
        """Of all ranks' batches, longest samples first."""
        return self._sizes

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        """This rank's batches for one epoch. Every rank must be given a generator in the same state."""
        shuffle, rank, ranks, in_step = self._share
        order, batches = self._ranked, np.arange(len(self._sizes))
        surplus = len(batches) % ranks if in_step else 0
        if shuffle:
            order = self._shuffled(generator)
            batches = np.delete(batches, generator.choice(len(batches), surplus, replace=False))
        mine = batches[: len(self._sizes) - surplus][rank::ranks]  # Neighbours in length share a step.
        if shuffle:
            generator.shuffle(mine)
        return EpochPlan(order, self._starts[mine], self._sizes[mine])

    def _shuffled(self, generator: np.random.Generator) -> Ints:
        order = self._ranked.copy()
        for start, stop in self._ties:
            generator.shuffle(order[start:stop])
        if self._dropped:
            order = np.delete(order, generator.choice(len(order), self._dropped, replace=False))
        for start, stop in self._buckets:
            generator.shuffle(order[start:stop])
        return order


class Ranked:
    """The widths, longest first, kept as runs of equal ones."""

    def __init__(self, widths: Ints) -> None:
        values, counts = np.unique(widths, return_counts=True)
        self._rising, self.ends = values, counts[::-1].cumsum()

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __getitem__(self, position: int) -> int:
        return int(self._rising[-1 - self.ends.searchsorted(position, side="right")])

    def count_from(self, width: float) -> int:
        """How many samples are at least this wide."""
        runs = len(self._rising) - int(self._rising.searchsorted(math.ceil(width)))
        return int(self.ends[runs - 1]) if runs else 0


def longest_first(widths: Ints) -> tuple[Ints, Ranked]:
    """The samples' indices in that order, and their widths."""
    # In the narrowest types: numpy sorts 16-bit keys by radix, and ten million indices are 40 MB, not 80.
    keys = widths.astype(np.min_scalar_type(widths.max(initial=0)))
    order = np.argsort(~keys, kind="stable").astype(np.min_scalar_type(len(widths)))
    return order, Ranked(keys.astype(np.promote_types(keys.dtype, np.int32)))


def bucket_spans(ranked: Ranked, limits: Limits, *, exact: bool) -> list[tuple[int, int]]:
    """Where each bucket starts and stops in the ranking."""
    return [(bucket.start, bucket.stop) for bucket in (_by_width if exact else _by_closeness)(ranked, limits, False)]


def _by_width(ranked: Ranked, limits: Limits, drop_last: bool) -> list[_Bucket]:
    stops = ranked.ends.tolist()
    spans = zip([0, *stops], stops, strict=False)
    return [_Bucket.of(start, stop, limits.batch_size(ranked[start]), drop_last) for start, stop in spans]


def _by_closeness(ranked: Ranked, limits: Limits, drop_last: bool) -> list[_Bucket]:
    """The smaller the corpus, the more padding each further batch in a bucket costs, so the fewer we require."""
    batches = len(ranked) / limits.batch_size(ranked[len(ranked) // 2]) if len(ranked) else 0
    required = min(max(round(math.sqrt(batches) / 2), 2), _MOST_REQUIRED_BATCHES)
    return _cut(ranked, limits, drop_last, _TOLERANCE, required)


def _cut(ranked: Ranked, limits: Limits, drop_last: bool, tolerance: float, required: int) -> list[_Bucket]:
    buckets, start, count = [], 0, len(ranked)
    while start < count:
        width = ranked[start]
        size = limits.batch_size(width)
        close = (ranked.count_from(width * (1 - tolerance)) - start) // size
        # An outlier must not impose its small batch size on samples that are under half its length.
        reach = count if size == limits.max_count else ranked.count_from(width / 2)
        stop = start + size * max(1, close, min(required, (reach - start) // size))
        if count - stop < size * (required > 1 and reach == count):  # Else the last few would never mix.
            stop = count
        buckets.append(_Bucket.of(start, min(stop, count), size, drop_last))
        start = stop
    return buckets


def _split_tail(buckets: list[_Bucket], extra: int) -> int:
    """Share the shortest samples among `extra` more batches. Returns how many there were no samples for."""
    if not extra:
        return 0
    tail = [buckets.pop()]
    while buckets and tail[0].stop - tail[-1].start < _batches(tail) + extra:
        tail.append(buckets.pop())
    start, stop, wanted = tail[-1].start, tail[0].stop, _batches(tail) + extra
    made = min(wanted, stop - start)
    size, larger = divmod(stop - start, made)
    buckets.append(_Bucket(start, stop, size + (np.arange(made) < larger)))
    return wanted - made


def _ties_across(ranked: Ranked, cuts: list[int]) -> list[tuple[int, int]]:
    """The runs of equal widths that a cut divides. Their samples may fall on either side."""
    widths = {ranked[cut] for cut in cuts if cut < len(ranked) and ranked[cut] == ranked[cut - 1]}
    return [(ranked.count_from(width + 1), ranked.count_from(width)) for width in sorted(widths)]


def _batches(buckets: list[_Bucket]) -> int:
    return sum(len(bucket.sizes) for bucket in buckets)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
