"""The first stage, draw: which items an epoch has.

A draw is a callable from `Items` to `Items`. It runs once, when a plan is made, and not in each epoch.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import WeightedRandomSampler

from gpuloader._errors import DataError
from gpuloader._types import Ints

Floats: TypeAlias = npt.NDArray[np.float64]


@dataclasses.dataclass(frozen=True, eq=False)
class Items:
    """The samples that an epoch is made of. The later stages know an item only by its number here."""

    lengths: Ints
    """Each item's length, with padding if it goes into a bucket. All are 0 unless the loader batches by length."""
    indices: Ints | None = None
    """Each item's index in the dataset. None if the items are the whole dataset, in order."""
    chances: Floats | None = None
    """With weights, each item's chance in one random draw. Without, every item comes once."""
    num_samples: int = 0
    """With weights, the number of random draws in an epoch."""

    @classmethod
    def of(cls, lengths: Ints) -> "Items":
        """Return the items of a whole dataset. Their lengths are stored narrow, since a plan keeps them."""
        return cls(narrowed(lengths))

    @classmethod
    def unmeasured(cls, count: int) -> "Items":
        """Return the items of a whole dataset whose lengths do not matter."""
        return cls(np.broadcast_to(np.int8(0), count))

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, numbers: Ints) -> "Items":
        """Return the items that have these numbers."""
        chances = None if self.chances is None else self.chances[numbers]
        return Items(self.lengths[numbers], narrowed(self.samples(numbers)), chances, self.num_samples)

    def samples(self, numbers: Ints) -> Ints:
        """Return the dataset's indices of the items that have these numbers."""
        return numbers if self.indices is None else self.indices[numbers]


Draw: TypeAlias = Callable[[Items], Items]


class Weighted:
    """Gives each item its chance under torch's weighted sampler, and leaves out the items that have none."""

    def __init__(self, sampler: WeightedRandomSampler, count: int) -> None:
        """Check the sampler's weights against a dataset of `count` samples."""
        weights = weights_of(sampler)
        if not sampler.replacement:
            raise DataError(
                "batching by length cannot follow a WeightedRandomSampler with replacement=False, since the number of "
                "batches would change from draw to draw. Pass replacement=True; to leave samples out, use a Subset."
            )
        if len(weights) != count:
            raise DataError(f"the sampler has {len(weights)} weights for {count} samples; give each sample one weight")
        if (bad := ~np.isfinite(weights) | (weights < 0)).any():
            at = bad.argmax()
            raise DataError(f"sample {at} has the weight {weights[at]}; give finite weights from 0 up")
        if not weights.any():
            raise DataError("the sampler has no weight above 0, so there is nothing to draw; give some sample a weight")
        self._chances = weights / weights.max()  # The weights' own sum could overflow.
        self._chances /= self._chances.sum()
        self._num_samples = sampler.num_samples

    def __call__(self, items: Items) -> Items:
        chances = self._chances if items.indices is None else self._chances[items.indices]
        items = dataclasses.replace(items, chances=chances, num_samples=self._num_samples)
        return items if chances.all() else items.take(np.flatnonzero(chances))


def weights_of(sampler: WeightedRandomSampler) -> Floats:
    return torch.as_tensor(sampler.weights, dtype=torch.float64, device="cpu").detach().contiguous().numpy()


def even_shares(lengths: Ints, ranks: int) -> list[Ints]:
    """Return the rising numbers of the samples that each rank keeps to, with `shard=True`.

    Of every `ranks` samples that are neighbours in length, each rank gets one at random. So the shares' counts differ
    by one at most, and their total lengths by no more than the longest sample.
    """
    generator = np.random.default_rng(ranks)
    order = generator.permutation(len(lengths))
    order = order[longest_first(narrowed(lengths)[order])]
    rounds = np.append(order, np.full(-len(order) % ranks, -1)).reshape(-1, ranks)
    return [np.sort(each[each >= 0]) for each in generator.permuted(rounds, axis=1).T]


def longest_first(lengths: Ints) -> Ints:
    """Return the positions of `lengths`, from the longest to the shortest. Equal lengths keep their order."""
    keys = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))  # numpy sorts 16-bit keys by radix.
    return narrowed(np.argsort(~keys, kind="stable"))


def narrowed(values: Ints) -> Ints:
    """Return numbers from 0 up in the smallest signed type that holds them: ten million indices are 40 MB, not 80."""
    return values.astype(np.min_scalar_type(-1 - int(values.max(initial=0))), copy=False)
