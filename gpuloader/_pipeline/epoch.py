"""One pass over an epoch: its batches from where it resumes, and what must not change while it lasts."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gpuloader._order import checksums
from gpuloader._order.plan import known_length
from gpuloader._order.progress import Position
from gpuloader._order.ranks import process_group
from gpuloader._order.replay import Replay
from gpuloader._order.sampled import own_samplers
from gpuloader._order.seeded import SeededOrder
from gpuloader._pipeline.ordering import Fixed, Ordering
from gpuloader._pipeline.ready_made import FlatBatch
from gpuloader._pipeline.sources import BatchSource
from gpuloader._pipeline.unpadded import UnpaddedBatch
from gpuloader._storage.column import Column


class Epoch:
    """Gives an iterator its batches' indices.

    The order is planned as late as can be, since a framework makes the iterator before its hooks change a `Subset`.
    An `Epoch` must not hold the batch source, whose persistent workers hold the `Epoch`: they would outlive the loader.
    """

    def __init__(self, ordering: Ordering, position: Position) -> None:
        self._ordering, self._order, self._position = ordering, ordering.order, position

    @functools.cached_property
    def fixed(self) -> Fixed:
        """The order and what goes with it, as they are when first needed."""
        return self._ordering.fixed(self._position)

    def lengths(self) -> tuple[int | None, int | None]:
        """Return the position at which this pass ends, and the number of batches in a whole epoch, if known."""
        whole = known_length(self.fixed.whole)
        return self._position.end or whole, whole

    def fetch(self, source: BatchSource, loader: DataLoader[Any]) -> Iterator[Any]:
        """Return what the batch source fetches, from the first batch that has not been delivered."""
        first = self._position.batch
        fetch = functools.partial(source.fetch, loader, functools.partial(self._indices, first))
        if not isinstance(loader.dataset, IterableDataset):
            return fetch()
        return self._replay(fetch, [loader.dataset, loader], first, _checksum_of_fetched)

    def _indices(self, first: int) -> Iterator[Any]:
        order, position = self._order, self._position
        if isinstance(order, SeededOrder) and (order.is_planned or position.end):
            plans = (self.fixed.order.batches(position.epoch, position.draws) for _ in range(1))
            batches: Iterator[Any] = itertools.chain.from_iterable(plans)
        elif owners := own_samplers(order):
            start = functools.partial(order.batches, position.epoch, position.draws)
            batches = self._replay(start, owners, first, checksums.of_indices)
            return batches if position.stop is None else itertools.islice(batches, max(position.stop - first, 0))
        else:
            batches = order.batches(position.epoch, position.draws)
        return itertools.islice(batches, first, position.stop) if first or position.stop is not None else batches

    def _replay(self, start: Callable[[], Iterator[Any]], owners: list[Any], first: int, checksum: Any) -> Replay:
        ranks = [process_group()[0], *(getattr(owner, "__dict__", {}).get("rank") for owner in owners)]
        rank = [each for each in ranks if type(each) is int]
        return Replay(start, owners, self._position.draws, first, rank, checksum)


def _checksum_of_fetched(entry: tuple[Any, Any], checksum: int) -> int:
    fetched = entry[1]
    if not isinstance(fetched, UnpaddedBatch):
        return checksums.of_batch(fetched.values if isinstance(fetched, FlatBatch) else fetched, checksum)
    columns = list(fetched.columns.values())
    columns = list(filter(_is_exact, columns)) or columns  # Signals are not copied together unless they count.
    values = [
        (each.joined() if each.samples else each).values if isinstance(each, Column) else each for each in columns
    ]
    return checksums.of_batch(values, checksum)


def _is_exact(column: Any) -> bool:
    if isinstance(column, Column):
        return column.values.dtype in (torch.int32, torch.int64)
    return len(column) > 0 and isinstance(column[0], str)
