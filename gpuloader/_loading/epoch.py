"""The loader's iterator."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from gpuloader import _runtime
from gpuloader._collate.staging import Staging
from gpuloader._collate.turn import Turn
from gpuloader._loading.feed import Feed, as_list
from gpuloader._loading.order import Order
from gpuloader._loading.prefetch import InFlight, SideStreams
from gpuloader._sampling.torch_order import peek_seed


class _Made(NamedTuple):
    indices: Any
    batch: Any
    turn: Turn


class Epoch(Iterator[Any]):
    """Like torch's iterator, and unlike a generator, it has a length and carries on after a batch fails.

    It has no thread. Where a batch must cross to a GPU, the next one is queued on a side stream before this one
    is delivered, so that it is copied while the GPU trains.
    """

    def __init__(self, loader: Any, order: Order, feed: Feed, streams: SideStreams) -> None:
        self._loader, self._order, self._feed, self._streams = loader, order, feed, streams
        self._staging = Staging()
        self._ahead: list[_Made | Exception] = []
        self._open()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._run.begun:
            self._begin()
        run = self._run
        if self._side is not None:
            _runtime.refuse_capture()
        try:
            made = self._take() if self._ahead else self._make()
        except StopIteration:
            run.over = True
            raise
        finally:
            run.position += 1
            run.over = run.over or run.position == self._length
        batch = self._streams.hand_over(made.batch) if isinstance(made.batch, InFlight) else made.batch
        if self._flow.collate is not None and self._flow.collate.transform is not None:
            batch = self._flow.collate.transformed(batch, made.turn)
        if self._seen is not None:
            self._seen.append(_delivered(made))
        if self._side is not None and self._flow.may_run_ahead:
            self._look_ahead()
        return batch

    def _open(self) -> None:
        self._run = run = self._order.progress.prepare()
        first, draws = run.position, run.draws

        def start(order: Order = self._order, epoch: int = run.epoch) -> Iterator[Any]:
            batches = order.batches(epoch, draws)
            return itertools.islice(batches, first, None) if first else batches

        self._flow = self._feed.open(self._loader, start, self._order)

    def _begin(self) -> None:
        """Fix the order. On resuming, Lightning makes the iterator first and sets the epoch afterwards."""
        if self._order.progress.is_stale(self._run):
            self._open()
        run, collate = self._run, self._flow.collate
        self._length = self._order.known_length()
        self._side = self._flow.side_device() if self._length != 0 else None
        self._seen = self._order.start_recording()
        self._key: tuple[int, ...] = ()
        if collate is not None and collate.is_random:
            seed = collate.seed
            if seed is None:
                seed = run.draws.setdefault("augmentation", peek_seed(self._loader.generator))
            self._key = (seed, run.epoch, self._order.rank)
        self._order.progress.begin(run)

    def _take(self) -> _Made:
        if isinstance(self._ahead[0], _Made):
            return cast(_Made, self._ahead.pop())
        raise cast(Exception, self._ahead.pop())  # In no variable, or its traceback would keep this iterator alive.

    def _look_ahead(self) -> None:
        # The last batch is not made early: samplers draw random numbers as they run out, and the order of later
        # epochs depends on whether they did.
        if self._length is None or self._run.position + 1 < self._length:
            try:
                self._ahead.append(self._make())
            except Exception as error:  # It belongs to the next batch, and is raised in its turn.
                self._ahead.append(error)

    def _make(self) -> _Made:
        indices, fetched = next(self._flow.items)
        turn = Turn((*self._key, self._run.position), self._staging)
        # What a dataset left on the GPU was queued on the consumer's stream, so that is where we go on with it.
        if self._side is None or not (fetched is None or fetched.on_host):
            return _Made(indices, self._flow.make(indices, fetched, turn), turn)
        make = functools.partial(self._flow.make, indices, fetched, turn)
        return _Made(indices, self._streams.start(self._side, make), turn)


def _delivered(made: _Made) -> list[Any]:
    """The indices in the order of the batch's rows."""
    indices = list(as_list(made.indices) or ())
    return indices if made.turn.order is None or not indices else [indices[row] for row in made.turn.order]
