"""Weighted draws, batched by length.

The buckets are those of the samples that can be drawn, and each has one batch size. An epoch has a fixed number of
batches. It gives them out to the buckets in proportion to weight over batch size, and fills each by weight from its
bucket. So a sample's expected count is proportional to its weight, however weight and length are related.
"""

import copy
import math
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import WeightedRandomSampler

from gpuloader._errors import DataError
from gpuloader._order.buckets import Limits, bucket_spans, longest_first
from gpuloader._order.plan import EpochPlan
from gpuloader._types import Ints

Floats: TypeAlias = npt.NDArray[np.float64]


class Draw(NamedTuple):
    """What a weighted sampler asks for."""

    indices: Ints
    """The samples whose weight is above 0."""
    shares: Floats
    """Their chances, which add up to 1."""
    num_samples: int


def weights_of(sampler: WeightedRandomSampler) -> Floats:
    return torch.as_tensor(sampler.weights, dtype=torch.float64, device="cpu").detach().contiguous().numpy()


def draw_of(sampler: WeightedRandomSampler, count: int) -> Draw:
    """The sampler's draw from `count` samples, once it is checked."""
    weights = weights_of(sampler)
    if not sampler.replacement:
        raise DataError(
            "batching by length cannot follow a WeightedRandomSampler with replacement=False, since the number of "
            "batches would change from draw to draw. Pass replacement=True; to leave samples out, use a Subset."
        )
    if len(weights) != count:
        raise DataError(f"the sampler has {len(weights)} weights for {count} samples; give each sample one weight")
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise DataError(f"sample {bad.argmax()} has the weight {weights[bad.argmax()]}; give finite weights from 0 up")
    if not weights.any():
        raise DataError("the sampler has no weight above 0, so there is nothing to draw; give some sample a weight")
    shares = weights / weights.max()  # Their own sum could overflow.
    shares /= shares.sum()
    indices = np.flatnonzero(shares)
    return Draw(indices.astype(np.min_scalar_type(count)), shares[indices], sampler.num_samples)


class WeightedBuckets:
    """`widths` has the padded length of each of `draw.indices`. With `exact`, a bucket has one width."""

    def __init__(self, widths: Ints, limits: Limits, draw: Draw, *, drop_last: bool, exact: bool) -> None:
        order, ranked = longest_first(widths)
        self._ranked, self._shares = draw.indices[order], draw.shares[order]
        self._spans = bucket_spans(ranked, limits, exact=exact)
        expected = draw.num_samples * np.add.reduceat(self._shares, [start for start, _ in self._spans])
        sizes = []
        for (start, stop), drawn in zip(self._spans, expected, strict=True):
            size = limits.batch_size(ranked[start])
            # A few short samples must not be copied until they fill the budget.
            needed = min(max(stop - start, math.ceil(drawn)), draw.num_samples)
            sizes.append(size if drop_last and size == limits.max_count else min(size, needed))
        self.sizes = np.array(sizes)
        """Each bucket's batch size."""
        self._batches = (expected / self.sizes).cumsum()
        self._rank, self._ranks = 0, 1

    def for_rank(self, rank: int, ranks: int) -> "WeightedBuckets":
        part = copy.copy(self)
        part._rank, part._ranks = rank, ranks
        return part

    def __len__(self) -> int:
        return max(round(float(self._batches[-1]) / self._ranks), 1)

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        """This rank's batches for one epoch. Every rank must be given a generator in the same state."""
        # With one random offset, each bucket's part is rounded up or down without bias, and the total is kept.
        total = len(self) * self._ranks
        ends = np.floor(self._batches / self._batches[-1] * total + generator.random())
        counts = np.diff(np.minimum(ends, total).astype(np.int64), prepend=0)
        drawn = [self._draw(bucket, counts[bucket], generator) for bucket in np.flatnonzero(counts).tolist()]
        sizes = np.repeat(self.sizes, counts)
        # Neighbours in length share a step, and the ranks take turns at its longest.
        steps = generator.permutation(len(self))
        mine = steps * self._ranks + (generator.integers(self._ranks, size=len(steps)) + self._rank) % self._ranks
        return EpochPlan(np.concatenate(drawn), (sizes.cumsum() - sizes)[mine], sizes[mine])

    def _draw(self, bucket: int, batches: int, generator: np.random.Generator) -> Ints:
        """So many batches, end to end. Copies of one sample mostly go to different ones."""
        start, stop = self._spans[bucket]
        members = start + generator.permutation(stop - start)
        shares = self._shares[members]
        times = generator.multinomial(batches * self.sizes[bucket], shares / shares.sum())
        rounds = np.repeat(self._ranked[members], times).reshape(-1, batches)  # Each gives every batch one sample.
        return generator.permuted(rounds, axis=1).T.ravel()
