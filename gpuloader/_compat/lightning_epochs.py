"""Following the epochs that Lightning announces, whose numbers cannot be trusted once Lightning has resumed.

Fabric counts from 0 again. After an epoch-end checkpoint with `max_steps`, the `Trainer` runs a spurious epoch of one
batch or none. So a loaded state says where the loader is, and Lightning only says when to move on. Tested by
tests/frameworks/test_resume.py.
"""

import copy
import weakref
from typing import Any

from gpuloader._compat import callers, lightning_count
from gpuloader._order.plan import known_length
from gpuloader._order.progress import Position, Progress
from gpuloader._pipeline.planner import Planning

_listeners: "weakref.WeakKeyDictionary[Any, dict[Any, EpochListener]]" = weakref.WeakKeyDictionary()
"""For each fit loop, the listener of each of its loaders."""
_prefetchers: "weakref.WeakKeyDictionary[EpochListener, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
"""For each listener whose loader a `Trainer` reads ahead, the object that holds those batches."""


class EpochListener:
    """Stands where frameworks look for a sampler's `set_epoch`, and turns their epochs into the loader's."""

    def __init__(self, progress: Progress, planner: Planning | None) -> None:
        self._progress, self._planner = progress, planner
        self._announced = 0
        self._lead = 0
        """By how much the framework's numbers exceed the loader's."""
        self._resumed: int | None = None
        """The epoch of the loaded state, until that epoch is finished."""

    def set_epoch(self, epoch: int) -> None:
        """Begin the framework's next epoch: the rest of a resumed epoch, or else the loader's next."""
        fitting = callers.BEGIN_EPOCH.running() or {}
        loop: Any = fitting.get("self")  # The Trainer's fit loop.
        if getattr(loop, "total_batch_idx", -1) >= 0 and hasattr(loop, "_load_combined_loader_states"):
            reads_ahead = self in _prefetchers
            loop._load_combined_loader_states()  # Still undone if `estimated_stepping_batches` was read.
            if reads_ahead and self not in _prefetchers:  # The batch that it holds is from before the state.
                iter(loop._data_fetcher)
        if hasattr(loop, "_combined_loader"):
            listeners = _listeners.setdefault(loop, {})
            self._take_over(listeners.get(fitting.get("i"), self))
            listeners[fitting.get("i")] = self
        if epoch < self._announced:
            self._lead = 0
        self._announced = epoch
        if (ours := self._carry_on(loop, fitting.get("dl"))) is not None:
            self._lead = epoch - ours
        self._progress.set_epoch(epoch - self._lead)

    def takes_epoch(self, epoch: int) -> bool:
        """Handle a call of a sampler's own `set_epoch` if Lightning made the call, and return whether Lightning did."""
        if is_lightnings := callers.SET_SAMPLER_EPOCH.running() is not None:
            self.set_epoch(epoch)
        return is_lightnings

    def on_first_batch(self) -> bool:
        """Return whether a `Trainer` is asking for the batch, and will ask for the next before it uses the first."""
        fetcher: Any = (callers.FETCH.running() or {}).get("self")
        _prefetchers.pop(self, None)
        if reads_ahead := callers.PREFETCHER.is_type_of(fetcher) and fetcher.length is None:
            _prefetchers[self] = weakref.ref(fetcher)
        return reads_ahead

    def waiting(self) -> int:
        """Return how many batches a `Trainer` has taken and not yet used."""
        if self not in _prefetchers:
            return 0
        loop: Any = (callers.SAVE_LOOP.running() or {}).get("self")
        if loop is not None and loop._data_fetcher is None:  # `fit` has ended, and dropped the batch that it held.
            return int(not loop.epoch_loop.batch_progress.is_last_batch)
        return 0 if (fetcher := _prefetchers[self]()) is None else len(fetcher.batches)

    def on_load(self, epoch: int) -> None:
        self._resumed = epoch
        _prefetchers.pop(self, None)

    def on_iter(self) -> None:
        if self._progress.current is not None and self._progress.current.over:
            self._resumed = None

    def _take_over(self, earlier: "EpochListener") -> None:
        """Go on from where the loader before this one was, under `reload_dataloaders_every_n_epochs`."""
        if earlier is self or self._resumed is not None:
            return
        if self._planner is not None and earlier._planner is not None:
            self._planner.take_over(earlier._planner)
        self._announced, self._lead, self._resumed = earlier._announced, earlier._lead, earlier._resumed
        last = earlier._progress.loaded or earlier._progress.current
        if last is not None and last.epoch == self._resumed:
            self._progress.carry_on_from(copy.deepcopy(last))

    def _carry_on(self, loop: Any, loader: Any) -> int | None:
        """Prepare to go on after the last batch, and return that position's epoch. None after the resumed epoch."""
        last = self._progress.loaded or self._progress.current
        if last is None or last.epoch != self._resumed:
            return None
        if self.waiting():  # The Trainer began this pass before it announced the epoch.
            return last.epoch
        length = known_length(loader)
        stop = None if loop is None else _stop_of(last, loop, length)
        finished = last.begun if stop is None else last.over or last.batch >= stop
        if finished and last.begun:
            self._resumed = None
            return last.epoch + 1
        position = Position(last.epoch + 1) if finished else Position(last.epoch, last.batch, last.draws)
        stop = _stop_of(position, loop, length) if finished else stop
        position.stop = stop if isinstance(stop, int) else None  # The Trainer may have lost count.
        if lightning_count.can_recount(loop, length, is_resized=last.end is not None):
            if position.batch and position.stop is not None:
                lightning_count.go_on(loop, left=position.stop - position.batch)
            else:
                lightning_count.end_epoch(loop, is_resized=last.end is not None)
        self._progress.carry_on_from(position)
        self._resumed = position.epoch
        return position.epoch


def _stop_of(position: Position, loop: Any, length: int | None) -> int | float:
    """Return the position at which a `Trainer` ends the epoch of a loader that has this length."""
    steps: int | float = loop.max_batches  # `limit_train_batches` makes them fewer than the loader's.
    if position.end is None:
        return steps
    if position.stop is not None:
        return position.stop
    if length is None or length <= steps:
        return position.end
    return min(position.end, position.batch + max(steps - lightning_count.batches_done(loop), 0))


def resuming_loop() -> Any:
    """Return the fit loop that is setting up its loaders for a checkpoint, or None. It may never load their states."""
    setting_up = callers.SET_UP_DATA.running()
    return setting_up["self"] if setting_up is not None and setting_up["self"].trainer.ckpt_path is not None else None
