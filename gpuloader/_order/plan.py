"""What an order is, and the arrays in which a planned order gives an epoch's batches."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpuloader._types import Ints

Draws: TypeAlias = dict[str, Any]
"""The random states and seeds from which an epoch's order can be made again. An order adds them as it first draws."""

NEXT_EPOCH_ADVICE = "To go on with the next epoch instead, call loader.set_epoch(state['epoch'] + 1)."


class Share(NamedTuple):
    """Says which share of an epoch this rank takes."""

    shuffle: bool
    rank: int = 0
    ranks: int = 1
    in_step: bool = True
    """Whether all ranks must take the same number of steps. They need not when Lightning predicts."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """A batch with `split_long`: piece `n` is the `lengths[n]` steps of sample `indices[n]` from `starts[n]` on."""

    indices: Ints
    starts: Ints
    lengths: Ints
    wholes: Ints
    """The length that the plan took each piece's whole sample to have."""

    def __len__(self) -> int:
        return len(self.indices)


class EpochPlan(NamedTuple):
    """Batches as arrays: batch `b` is the `sizes[b]` entries of `indices` that begin at `starts[b]`."""

    indices: Ints
    """May be narrower than int64."""
    starts: Ints
    sizes: Ints
    pieces: tuple[Ints, Ints, Ints] | None = None
    """With `split_long`, the other arrays of `Pieces`, with an entry for each of `indices`."""

    def take(self, numbers: Ints | slice) -> "EpochPlan":
        """Return the batches that have these numbers, in that order."""
        return self._replace(starts=self.starts[numbers], sizes=self.sizes[numbers])

    def joined(self) -> Ints:
        """Return the indices of all the batches, end to end."""
        count = int(self.sizes.sum())
        narrow = np.min_scalar_type(-1 - max(count, len(self.indices)))
        places = np.repeat((self.starts - self.sizes.cumsum() + self.sizes).astype(narrow), self.sizes)
        places += np.arange(count, dtype=narrow)
        return np.asarray(self.indices[places])

    def batches(self) -> Iterator[Any]:
        """Yield each batch's indices as int64, or with `pieces` its `Pieces`."""
        if self.pieces is None:
            return self._cut(self.indices)
        return map(Pieces, *map(self._cut, (self.indices, *self.pieces)))

    def _cut(self, values: Ints) -> Iterator[Ints]:
        batches = map(values.__getitem__, map(slice, self.starts.data, (self.starts + self.sizes).data))
        return batches if values.dtype == np.int64 else (batch.astype(np.int64) for batch in batches)


class Order(Protocol):
    """Says which samples make up each batch. `SamplerOrder` follows a sampler, and `SeededOrder` plans for itself."""

    sampler: Any
    """The sampler that gives single indices."""
    batch_size: int | None
    drop_last: bool

    def __len__(self) -> int:
        """Return the number of batches in an epoch. Raise `TypeError` if the number is not known."""

    def batches(self, epoch: int, draws: Draws) -> Iterator[Any]:
        """Yield each batch's indices, or each single index if the loader does not batch."""

    def draws_ahead(self) -> Draws:
        """Return the draws of an epoch that has not begun, as far as they are fixed already."""


def known_length(order: Order) -> int | None:
    try:
        return len(order)
    except TypeError:
        return None
