"""What an order is, and the arrays in which a planned order gives an epoch's batches."""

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


class EpochPlan(NamedTuple):
    """Batches as arrays: batch `b` is the `sizes[b]` entries of `indices` that begin at `starts[b]`."""

    indices: Ints
    """May be narrower than int64."""
    starts: Ints
    sizes: Ints

    def take(self, numbers: Ints | slice) -> "EpochPlan":
        """Return the batches that have these numbers, in that order."""
        return self._replace(starts=self.starts[numbers], sizes=self.sizes[numbers])

    def batches(self) -> Iterator[Ints]:
        """Yield each batch's indices, as int64."""
        batches = map(self.indices.__getitem__, map(slice, self.starts.data, (self.starts + self.sizes).data))
        return batches if self.indices.dtype == np.int64 else (batch.astype(np.int64) for batch in batches)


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
