"""The first stage, draw: which items an epoch has.

A draw is a callable from `Items` to `Items`. It runs once, when a plan is made, and not in each epoch.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import WeightedRandomSampler

from gpuloader._errors import DataError
from gpuloader._types import Ints

Floats: TypeAlias = npt.NDArray[np.float64]

_AT_A_TIME = 1 << 20
"""Random draws are made so many at a time, to bound the memory that they take."""


@dataclasses.dataclass(frozen=True, eq=False)
class Items:
    """The samples, or pieces of samples, that an epoch is made of. The later stages know an item by its number here."""

    lengths: Ints
    """Each item's length, with padding if it goes into a bucket. All are 0 unless the loader batches by length.

    With budgets on several fields, there is a column for each field.
    """
    indices: Ints | None = None
    """Each item's sample in the dataset. None if the items are the whole dataset, in order."""
    starts: Ints | None = None
    """If the items are pieces, the step of its sample at which each begins."""
    chances: Floats | None = None
    """With weights, each item's chance in one random draw. Without, every item comes once."""
    num_samples: int = 0
    """With weights, the number of random draws in an epoch."""
    pick: "Callable[[np.random.Generator], Items] | None" = None
    """If the items only stand in for others, gives an epoch's own: as many, and none longer than its stand-in."""

    @classmethod
    def of(cls, lengths: Ints) -> "Items":
        """Return the items of a whole dataset. Their lengths are stored narrow, since a plan keeps them."""
        return cls(narrowed(lengths))

    @classmethod
    def unmeasured(cls, count: int) -> "Items":
        """Return the items of a whole dataset whose lengths do not matter."""
        return cls(np.broadcast_to(np.int8(0), count))

    @classmethod
    def joined(cls, parts: Sequence["Items"]) -> "Items":
        """Return the results of `take` end to end, each to come once."""
        columns = ([getattr(part, name) for part in parts] for name in ("lengths", "indices", "starts"))
        lengths, indices, starts = (None if each[0] is None else np.concatenate(each) for each in columns)
        assert lengths is not None
        return cls(lengths, indices, starts)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, numbers: Ints) -> "Items":
        """Return the items that have these numbers."""
        chances = None if self.chances is None else self.chances[numbers]
        starts = None if self.starts is None else self.starts[numbers]
        return Items(self.lengths[numbers], narrowed(self.samples(numbers)), starts, chances, self.num_samples)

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
                "batching by length and shard=True cannot follow a WeightedRandomSampler with replacement=False, since "
                "the number of batches would change from draw to draw. Pass replacement=True; to leave samples out, "
                "use a Subset."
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


@dataclasses.dataclass(frozen=True)
class SplitLong:
    """Cuts each item into pieces of `row_length`, and a last piece for what is left. A piece has its item's chance."""

    row_length: int

    def __call__(self, items: Items) -> Items:
        counts = np.maximum(-(-items.lengths.astype(np.int64) // self.row_length), 1)
        pieces = items.take(np.repeat(narrowed(np.arange(len(items))), counts))
        skipped = (np.arange(len(pieces)) - np.repeat(counts.cumsum() - counts, counts)) * self.row_length
        lengths = np.minimum(pieces.lengths - skipped, self.row_length)
        starts = skipped if pieces.starts is None else skipped + pieces.starts
        return dataclasses.replace(pieces, lengths=narrowed(lengths), starts=narrowed(starts))


def stratified(items: Items) -> Items:
    """Return a stand-in for each random draw of weighted items, so that a fit can treat every epoch alike.

    The items' chances are laid end to end, longest item first, and cut into equal strata, one for each draw. An epoch
    draws once from each stratum, so an item's expected count is proportional to its chance. A stand-in is as long as
    its stratum's longest item.
    """
    if items.chances is None:
        return items
    order = longest_first(items.lengths)
    ends, source = items.chances[order].cumsum(), dataclasses.replace(items, chances=None)
    count = max(round(items.num_samples * float(ends[-1])), 1)

    def at(offsets: Callable[[int], Floats]) -> Items:
        strata = (np.arange(first, min(first + _AT_A_TIME, count)) for first in range(0, count, _AT_A_TIME))
        points = ((each + offsets(len(each))) * (ends[-1] / count) for each in strata)
        return source.take(np.concatenate([order[ends[:-1].searchsorted(each, side="right")] for each in points]))

    return Items(at(np.zeros).lengths, pick=lambda generator: at(generator.random))


def weights_of(sampler: WeightedRandomSampler) -> Floats:
    return torch.as_tensor(sampler.weights, dtype=torch.float64, device="cpu").detach().contiguous().numpy()


def share_out(items: Items, sizes: Ints, ranks: int) -> list[Items]:
    """Return the items that each rank keeps to, with `shard=True`. `sizes` has the size of each of the samples."""
    if items.chances is None and len(items) < ranks:  # The rest of a resumed epoch may be that small.
        return [items.take(np.array([rank % len(items)])) for rank in range(ranks)]
    if items.chances is None and items.indices is None:
        return list(map(items.take, even_shares(sizes, ranks)))
    if items.chances is None and items.starts is None:  # The rest of a resumed epoch: ranks take turns, longest first.
        order = longest_first(sizes[items.indices])
        return [items.take(np.sort(order[rank::ranks])) for rank in range(ranks)]
    # Weights and pieces: the samples are put in random order, and cut where each rank has the same work.
    keys = narrowed(np.random.default_rng(ranks).permutation(len(sizes)))
    order = narrowed(np.argsort(keys if items.indices is None else keys[items.indices], kind="stable"))
    work = np.maximum(items.lengths[order], 1) if items.starts is not None else 1
    ends = np.cumsum(work if items.chances is None else work * items.chances[order], dtype=np.float64)
    cuts = np.linspace(0, ends[-1], ranks + 1)
    if items.chances is None:
        spare = np.clip(ends.searchsorted(cuts[1:-1], "right") - np.arange(1, ranks), 0, len(items) - ranks)
        return list(map(items.take, np.split(order, np.maximum.accumulate(spare) + np.arange(1, ranks))))
    shares = []
    # Both ranks keep an item that a cut divides, each with a part of its chance.
    for low, high in itertools.pairwise(cuts):
        first, last = ends.searchsorted(low, "right"), ends.searchsorted(high)
        share, own = items.take(order[first : last + 1]), np.diff(np.minimum(ends[first : last + 1], high), prepend=low)
        shares.append(dataclasses.replace(share, chances=own / (1 if share.starts is None else share.lengths.clip(1))))
    return shares


def even_shares(lengths: Ints, ranks: int) -> list[Ints]:
    """Return the rising numbers of the samples that each rank keeps to.

    Of every `ranks` samples that are neighbours in length, each rank gets one at random. So the shares' counts differ
    by one at most, and their total lengths by no more than the longest sample.
    """
    generator = np.random.default_rng(ranks)
    order = narrowed(generator.permutation(len(lengths)))
    order = order[longest_first(narrowed(lengths)[order])]
    rounds = np.append(order, np.full(-len(order) % ranks, -1, order.dtype)).reshape(-1, ranks)
    return [np.sort(each[each >= 0]) for each in generator.permuted(rounds, axis=1).T]


def longest_first(lengths: Ints) -> Ints:
    """Return the positions of `lengths`, from the longest to the shortest. Equal lengths keep their order."""
    keys = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))  # numpy sorts 16-bit keys by radix.
    return narrowed(np.argsort(~keys, kind="stable"))


def narrowed(values: Ints) -> Ints:
    """Return numbers from 0 up in the smallest signed type that holds them: ten million indices are 40 MB, not 80."""
    return values.astype(np.min_scalar_type(-1 - int(values.max(initial=0))), copy=False)
