"""The loader's iterator, which takes an epoch from the order, and each batch from the batch source."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, cast

from torch.utils.data import DataLoader, IterableDataset

from gpuloader import _runtime
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import PLAIN_REQUEST, Request
from gpuloader._gather.shaping import Shaping
from gpuloader._kernels.staging import Staging
from gpuloader._ops.context import context_of
from gpuloader._order.plan import Order, Pieces
from gpuloader._order.progress import Position, Progress
from gpuloader._order.sampled import peek_seed
from gpuloader._order.seeded import rank_of
from gpuloader._pipeline.epoch import Epoch
from gpuloader._pipeline.ordering import Ordering
from gpuloader._pipeline.read_ahead import is_foreseeable
from gpuloader._pipeline.sources import BatchSource, GatherSource, as_list
from gpuloader._pipeline.transforming import transformed
from gpuloader._pipeline.workers import WorkerSource
from gpuloader._storage.store import Store

_Delivery: TypeAlias = tuple[Any, Request, tuple[Any, BatchInfo | None], Any]
"""A batch's indices and request, what the source delivered, and an event if the side stream is making the batch."""


class BatchIterator(Iterator[Any]):
    """Delivers one epoch. Like torch's iterator, it has a length, and carries on after a batch fails.

    A batch counts as delivered only as it is returned. A batch that was interrupted, as by Ctrl-C, is made again.

    The iterator has no thread. Where batches must cross to a GPU, the next batch is queued on a side stream before
    the current batch is returned, so that the copy runs while the GPU trains.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        ordering: Ordering,
        progress: Progress,
        source: BatchSource,
        on_begin: Callable[[Position, Order, int | None], list[Any] | None],
    ) -> None:
        """`on_begin` is called at the first batch, with the epoch's position, order and length.

        If `on_begin` returns a list, each batch's indices are added to that list, in the order in which the batch has
        its samples.
        """
        self._loader, self._ordering, self._progress, self._source = loader, ordering, progress, source
        self._prefetcher, self._on_begin = source.prefetcher, on_begin
        self._ahead: list[_Delivery | Exception] = []
        self._again: tuple[int, Any, Any] | None = None
        """The count of writes as the early batch was made, and what it takes to make the batch again after a write."""
        self._is_running = False
        self._open()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._is_running:
            self._begin()
        position = self._position
        if self._uses_cuda:
            _runtime.refuse_capture()
        try:
            try:
                indices, request, (batch, info), event = (
                    self._take() if self._ahead else self._deliver(*next(self._fetched))
                )
            except StopIteration:
                position.over = True
                raise
            finally:
                self._cursor += 1
            if event is not None and self._gpu is not None:
                self._prefetcher.hand_over(batch, event, self._gpu)
            if self._transforms:
                batch = transformed(self._transforms, batch, context_of(info, request, indices))
            if self._record is not None:
                indices = list(as_list(indices) or ())
                places = None if info is None else info.sorted_from
                self._record.append(indices if places is None or not indices else [indices[at] for at in places])
            if self._gpu is not None and self._source.may_run_ahead:
                self._look_ahead()
        except Exception:
            raise
        except BaseException:
            self._note_interruption()
            raise
        position.batch = self._cursor
        if position.batch == self._length:
            position.over = True
        return batch

    def _note_interruption(self) -> None:
        if isinstance(self._source, WorkerSource) and self._source.collation is None:
            self._cursor -= self._loader.num_workers > 0  # torch's own iterator goes on: workers keep their batch.
        else:
            self._is_running = False

    def _open(self) -> None:
        """Start the epoch's order and any workers, as torch does when its iterator is made."""
        self._position = self._progress.next_pass()
        self._epoch = Epoch(self._ordering, self._position)
        self._started = self._epoch.fetch(self._source, self._loader)
        self._progress.note_sampler()

    def _begin(self) -> None:
        """Fix the epoch at its first batch, since it may be set, or a state loaded, after the iterator was made."""
        if self._position.begun:  # A batch was interrupted.
            self._started, self._ahead = self._epoch.fetch(self._source, self._loader), []
        elif self._progress.is_stale(self._position):
            self._open()
        position, source, loader = self._position, self._source, self._loader
        (order, whole, shaping, shard), (length, batches) = self._epoch.fixed, self._epoch.lengths()
        # Each worker of an iterable dataset may end with a short batch, which its length does not count.
        self._length = None if isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1 else length
        if loader.num_workers and not getattr(loader, "in_order", True):
            position.draws["out of order"] = True
        self._request = self._epochs_request(shaping)._replace(staging=Staging(), buffers=source.buffers)
        self._transforms = () if source.collation is None else source.collation.transforms
        # Samplers draw random numbers as they run out, so the last batch is never asked for early.
        foreseeable = (self._length or 0) - 1 if is_foreseeable(order) else 0
        self._cursor = position.batch
        self._fetched = source.begin(loader, self._started, self._request, position.batch, foreseeable, shard)
        # A batch that was made early would overwrite the one in use, if both have the same buffers.
        self._gpu = source.prefetch_device() if self._length != 0 and source.buffers is None else None
        self._uses_cuda = self._length != 0 and source.uses_cuda()
        self._record = self._on_begin(position, whole, batches)
        if not position.begun:
            self._progress.begin(position)
        self._is_running = True

    def _epochs_request(self, shaping: Shaping | None) -> Request:
        """Return the request for all of the epoch's batches. Its random key still lacks a batch's position."""
        collation, position = self._source.collation, self._position
        if collation is None:
            return PLAIN_REQUEST
        if not collation.is_random:
            return collation.request((), shaping)
        seed = collation.seed
        if seed is None:
            seed = position.draws.setdefault("augmentation", peek_seed(self._loader.generator))
        return collation.request((int(seed), position.epoch, rank_of(self._ordering.order)[0]), shaping)

    def _deliver(self, indices: Any, fetched: Any) -> _Delivery:
        request = self._request
        if request.key:
            request = request.at(self._cursor)
        if type(indices) is Pieces:
            indices, request = request.for_batch(indices)
        if self._gpu is None or not self._source.can_prefetch(fetched):
            return indices, request, self._source.deliver(indices, fetched, request), None
        return indices, request, *self._prefetcher.start(self._gpu, self._source.deliver, indices, fetched, request)

    def _look_ahead(self) -> None:
        # The last batch is not made early: samplers draw random numbers as they run out, and the order of later
        # epochs depends on whether they did.
        if self._length is None or self._cursor + 1 < self._length:
            try:
                indices, fetched = next(self._fetched)
                self._again = (Store.writes, indices, fetched) if isinstance(self._source, GatherSource) else None
                self._ahead.append(self._deliver(indices, fetched))
            except Exception as error:  # The error belongs to the next batch, and is raised in its turn.
                self._ahead.append(error)

    def _take(self) -> _Delivery:
        """Return the batch that was made early, or raise the error that making it raised."""
        if isinstance(self._ahead[0], tuple):
            early = cast(_Delivery, self._ahead.pop())
            return early if self._again is None or self._again[0] == Store.writes else self._deliver(*self._again[1:])
        raise cast(Exception, self._ahead.pop())  # In no variable, or its traceback would keep this iterator alive.
