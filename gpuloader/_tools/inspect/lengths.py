"""The spread of a field's lengths, and the padding that it leads to."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from gpuloader._order.buckets import Buckets, Limits
from gpuloader._order.plan import Share
from gpuloader._types import Ints

_BINS = 10


@dataclasses.dataclass
class Bin:
    first: int
    last: int
    samples: int


@dataclasses.dataclass
class Lengths:
    shortest: int
    median: int
    longest: int
    histogram: list[Bin]
    padding_shuffled: float
    """The share of an epoch's padded steps that are padding."""
    padding_by_length: float


def summarise(lengths: Ints, batch_size: int) -> Lengths:
    generator = np.random.default_rng(0)
    shuffled = np.split(generator.permutation(len(lengths)), range(batch_size, len(lengths), batch_size))
    buckets = Buckets(lengths, Limits(None, batch_size), Share(shuffle=True), drop_last=False, exact=False)
    shortest, median, longest = np.sort(lengths)[[0, (len(lengths) - 1) // 2, -1]].tolist()
    width = -(-(longest - shortest + 1) // _BINS)
    histogram = [
        Bin(first, min(first + width - 1, longest), samples)
        for first, samples in zip(
            range(shortest, longest + 1, width), np.bincount((lengths - shortest) // width).tolist(), strict=True
        )
    ]
    paddings = _padding(lengths, shuffled), _padding(lengths, buckets.plan(generator).batches())
    return Lengths(shortest, median, longest, histogram, *paddings)


def _padding(lengths: Ints, batches: Iterable[Ints]) -> float:
    padded = sum(len(batch) * int(lengths[batch].max()) for batch in batches)
    return 1 - int(lengths.sum()) / padded if padded else 0.0
