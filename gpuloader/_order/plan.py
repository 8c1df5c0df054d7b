"""What an order is: it says which samples make up each batch of an epoch."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpuloader._types import Ints

Draws: TypeAlias = dict[str, Any]
"""What an epoch's order can be drawn from again, filled in as it is first drawn."""

NEXT_EPOCH_ADVICE = "To go on with the next epoch instead, call loader.set_epoch(state['epoch'] + 1)."


class Share(NamedTuple):
    """One rank's share of every sample."""

    shuffle: bool
    rank: int = 0
    ranks: int = 1
    in_step: bool = True
    """Whether all ranks must take the same number of steps."""


class EpochPlan(NamedTuple):
    """An epoch as arrays: batch `b` is the `sizes[b]` indices from `starts[b]`."""

    indices: Ints
    """They may be stored narrower than int64."""
    starts: Ints
    sizes: Ints

    @classmethod
    def in_batches_of(cls, size: int, indices: Ints, count: int) -> "EpochPlan":
        """The first `count` batches of `indices`. The last may be short."""
        starts = np.arange(count, dtype=np.int64) * size
        return cls(indices, starts, np.minimum(size, len(indices) - starts))

    def in_steps(self, steps: int) -> "EpochPlan":
        """With the last batches halved until there are `steps`. Only if each is down to one sample do some repeat."""
        starts, sizes = self.starts.astype(np.int64), self.sizes.astype(np.int64)
        while len(sizes) < steps and len(halved := np.flatnonzero(sizes > 1)[len(sizes) - steps :]):
            moved = sizes[halved] // 2
            sizes[halved] -= moved
            starts = np.insert(starts, halved + 1, starts[halved] + sizes[halved])
            sizes = np.insert(sizes, halved + 1, moved)
        return EpochPlan(self.indices, np.resize(starts, steps), np.resize(sizes, steps))

    def batches(self) -> Iterator[Ints]:
        batches = map(self.indices.__getitem__, map(slice, self.starts.data, (self.starts + self.sizes).data))
        return batches if self.indices.dtype == np.int64 else (batch.astype(np.int64) for batch in batches)


class Planner(Protocol):
    """Batches by length, of which every epoch has the same number: `Buckets`, `WeightedBuckets` or `PackedRows`."""

    def __len__(self) -> int:
        """This rank's batches in an epoch."""

    @property
    def sizes(self) -> Ints:
        """Counts that tell one plan from another."""

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        """This rank's batches for one epoch. Every rank must be given a generator in the same state."""


class Order(Protocol):
    """`SamplerOrder` follows a sampler, as torch would. `SeededOrder` plans each epoch itself."""

    sampler: Any
    """The one that gives single indices."""
    batch_size: int | None
    drop_last: bool

    def __len__(self) -> int:
        """The batches in an epoch. Raises `TypeError` if that is not known."""

    def batches(self, epoch: int, draws: Draws) -> Iterator[Any]:
        """Each batch's indices, or each single index if the loader does not batch."""

    def draws_ahead(self) -> Draws:
        """The draws of an epoch that has not begun, as far as they are fixed already."""


def known_length(order: Order) -> int | None:
    try:
        return len(order)
    except TypeError:
        return None
