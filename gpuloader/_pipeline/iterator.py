"""The loader's iterator: it takes an epoch from the order, and each batch from the batch source."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, cast

from torch.utils.data import DataLoader

from gpuloader import _runtime
from gpuloader._gather.buffers import ReusedBuffers
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import PLAIN_REQUEST, Request
from gpuloader._kernels.staging import Staging
from gpuloader._ops.context import context_of
from gpuloader._order.plan import Order, known_length
from gpuloader._order.progress import Position, Progress
from gpuloader._order.sampled import peek_seed
from gpuloader._order.seeded import rank_of
from gpuloader._pipeline.prefetch import Prefetcher
from gpuloader._pipeline.read_ahead import is_foreseeable
from gpuloader._pipeline.sources import BatchSource, GatherSource, as_list
from gpuloader._pipeline.transforming import transformed
from gpuloader._storage.store import Store

_Delivery: TypeAlias = tuple[Any, Request, tuple[Any, BatchInfo | None], Any]
"""A batch's indices and request, what the source delivered, and an event if that is being made on the side stream."""


class BatchIterator(Iterator[Any]):
    """Like torch's iterator, and unlike a generator, it has a length and carries on after a batch fails.

    It has no thread. Where a batch must cross to a GPU, the next one is queued on a side stream before this one
    is returned, so that it is copied while the GPU trains.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        progress: Progress,
        source: BatchSource,
        prefetcher: Prefetcher,
        buffers: ReusedBuffers | None,
        on_begin: Callable[[], list[Any] | None],
    ) -> None:
        """`on_begin` gives a list for each batch's indices, in the order of its rows, if anyone wants them."""
        self._loader, self._order, self._progress, self._source = loader, order, progress, source
        self._prefetcher, self._buffers, self._on_begin = prefetcher, buffers, on_begin
        self._ahead: list[_Delivery | Exception] = []
        self._again: tuple[int, Any, Any] | None = None
        """What it takes to make the early batch again, should the data be written to meanwhile."""
        self._open()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._position.begun:
            self._begin()
        position = self._position
        if self._uses_cuda:
            _runtime.refuse_capture()
        try:
            indices, request, (batch, info), event = (
                self._take() if self._ahead else self._deliver(*next(self._fetched))
            )
        except StopIteration:
            position.over = True
            raise
        finally:
            position.batch += 1
            position.over = position.over or position.batch == self._length
        if event is not None and self._gpu is not None:
            self._prefetcher.hand_over(batch, event, self._gpu)
        if self._transforms:
            batch = transformed(self._transforms, batch, context_of(info, request, indices))
        if self._record is not None:
            indices = list(as_list(indices) or ())
            rows = None if info is None else info.sorted_from
            self._record.append(indices if rows is None or not indices else [indices[row] for row in rows])
        if self._gpu is not None and self._source.may_run_ahead:
            self._look_ahead()
        return batch

    def _open(self) -> None:
        self._position = self._progress.next_pass()
        start = functools.partial(_rest_of_epoch, self._order, self._position, self._position.batch)
        self._fetched = self._source.fetch(self._loader, start)
        self._progress.note_sampler()

    def _begin(self) -> None:
        """Fix the order only now: the epoch may be set, or a state loaded, after the iterator was made."""
        if self._progress.is_stale(self._position):
            self._open()
        position, collation = self._position, self._source.collation
        self._length = known_length(self._order)
        # A batch that was made early would overwrite the one in use, if they share their buffers.
        self._gpu = self._source.prefetch_device() if self._length != 0 and self._buffers is None else None
        self._uses_cuda = self._length != 0 and self._source.uses_cuda()
        self._record = self._on_begin()
        self._transforms = () if collation is None else collation.transforms
        key: tuple[int, ...] = ()
        if collation is not None and collation.is_random:
            seed = collation.seed
            if seed is None:
                seed = position.draws.setdefault("augmentation", peek_seed(self._loader.generator))
            key = (seed, position.epoch, rank_of(self._order)[0])
        request = PLAIN_REQUEST if collation is None else collation.request(key)
        self._request = request._replace(staging=Staging(), buffers=self._buffers)
        # Samplers draw random numbers as they run out, so the last batch is never asked for early.
        foreseeable = (self._length or 0) - 1 if is_foreseeable(self._order) else 0
        self._fetched = self._source.reading_ahead(self._fetched, self._request, position.batch, foreseeable)
        self._progress.begin(position)

    def _deliver(self, indices: Any, fetched: Any) -> _Delivery:
        request = self._request
        if request.key:
            request = request.at(self._position.batch)
        if self._gpu is None or not self._source.can_prefetch(fetched):
            return indices, request, self._source.deliver(indices, fetched, request), None
        return indices, request, *self._prefetcher.start(self._gpu, self._source.deliver, indices, fetched, request)

    def _look_ahead(self) -> None:
        # The last batch is not made early: samplers draw random numbers as they run out, and the order of later
        # epochs depends on whether they did.
        if self._length is None or self._position.batch + 1 < self._length:
            try:
                indices, fetched = next(self._fetched)
                self._again = (Store.writes, indices, fetched) if isinstance(self._source, GatherSource) else None
                self._ahead.append(self._deliver(indices, fetched))
            except Exception as error:  # It belongs to the next batch, and is raised in its turn.
                self._ahead.append(error)

    def _take(self) -> _Delivery:
        if isinstance(self._ahead[0], tuple):
            early = cast(_Delivery, self._ahead.pop())
            return early if self._again is None or self._again[0] == Store.writes else self._deliver(*self._again[1:])
        raise cast(Exception, self._ahead.pop())  # In no variable, or its traceback would keep this iterator alive.


def _rest_of_epoch(order: Order, position: Position, first: int) -> Iterator[Any]:
    batches = order.batches(position.epoch, position.draws)
    return itertools.islice(batches, first, position.stop) if first or position.stop is not None else batches
