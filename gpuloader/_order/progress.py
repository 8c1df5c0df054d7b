"""Which epoch a loader is in, and how far that epoch has come."""

import copy
import dataclasses
from typing import Any

from torch.utils.data import DistributedSampler

from gpuloader._errors import DataError
from gpuloader._order.epoch_hook import EpochHook
from gpuloader._order.plan import Draws

_Counted = int
"""For stored data only: checkpoints with a pickled sampler name this type for the sampler's epoch."""


@dataclasses.dataclass
class Position:
    """A place in one pass over an epoch. A state holds `epoch`, `batch` and `draws`."""

    epoch: int
    batch: int = 0
    """How many batches were delivered. Prefetched batches do not count."""
    draws: Draws = dataclasses.field(default_factory=dict)
    stop: int | None = None
    """Where the pass ends, if that is before the epoch ends."""
    begun: bool = False
    over: bool = False

    @property
    def end(self) -> int | None:
        """The position after the last batch of an epoch that was resumed with other settings, or else None."""
        return self.draws.get("end")


class Progress:
    """The one owner of a loader's place. The epoch is the last one set on the loader or its sampler, or a count."""

    is_handed_over = False
    """Whether Accelerate's loader delivers the batches in the place of ours."""
    _readings = 0
    """How often the batch sampler alone was iterated, since the loader's place last changed."""

    def __init__(self, sampler: Any, *, drives_sampler: bool) -> None:
        """Unless `drives_sampler`, the sampler's epoch changes only when the user sets it, as in torch."""
        self._sampler, self._drives_sampler = sampler, drives_sampler
        self._sampler_has_epoch = isinstance(sampler, DistributedSampler) and hasattr(sampler, "epoch")
        self._epoch_left = getattr(sampler, "epoch", None)
        """The sampler's `epoch` as we left it."""
        self._epoch_set: int | None = None
        self._epoch_counted = self._epoch_loaded = 0
        self.loaded: Position | None = None
        """Where the next iterator is to begin."""
        self.current: Position | None = None
        """The newest iterator's position."""
        hook = EpochHook.put_on(sampler) if self._sampler_has_epoch and drives_sampler else None
        if hook is not None and sampler.epoch == 0:
            hook.counted = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch_set = epoch
        self._tell_sampler(epoch)

    def next_pass(self) -> Position:
        """Return the pass that would begin now. Nothing is used up, since frameworks make iterators and drop them."""
        epoch, loaded = self._prepare_epoch(), self.loaded
        self.current = copy.deepcopy(loaded) if loaded is not None and loaded.epoch == epoch else Position(epoch)
        return self.current

    def is_stale(self, position: Position) -> bool:
        """Tell whether the epoch was set, or a state loaded, since `position` was prepared."""
        return self._told() not in (None, position.epoch) or (self.current is None and self.loaded is not None)

    def note_sampler(self) -> None:
        """Note that the sampler's present epoch is not the user's choice. Some samplers count on as they start."""
        self._epoch_left = getattr(self._sampler, "epoch", None)

    def begin(self, position: Position) -> None:
        """Note that a pass is giving its first batch. That uses up a loaded state, and counts the epoch."""
        if position.epoch < self._epoch_loaded:
            raise DataError(
                f"the loaded state is in epoch {self._epoch_loaded}, but the epoch was then set to {position.epoch}, "
                "which would repeat epochs. Count on from the state, as in range(state['epoch'], epochs); to start "
                "over, build a new loader."
            )
        position.begun, self.loaded, self._epoch_loaded, self._readings = True, None, 0, 0
        self.note_sampler()
        if self._drives_sampler or not self._sampler_has_epoch:
            self._epoch_counted = self._upcoming() + 1

    def begin_untracked(self) -> Position:
        """Begin a pass whose batches another loader delivers. Only Accelerate's moves this loader's own place."""
        if self.is_handed_over:
            self.begin(position := self.next_pass())
            return position
        epoch = self._prepare_epoch(ahead=self._readings)
        self._readings += 1
        resumes = self.loaded is not None and self.loaded.epoch == epoch and self._readings == 1
        return copy.deepcopy(self.loaded) if self.loaded and resumes else Position(epoch)

    def carry_on_from(self, position: Position) -> None:
        """Make the next iterator of `position.epoch` begin at `position`."""
        self.loaded, self.current = position, None

    def load(self, position: Position) -> None:
        """Carry on from a state's position, and count epochs on from there until one is set."""
        self.carry_on_from(position)
        self._epoch_set, self._epoch_counted, self._epoch_loaded = None, position.epoch, position.epoch
        self._readings = 0
        self._tell_sampler(position.epoch, is_counted=True)

    def place(self, waiting: int = 0) -> Position:
        """Return where a state would go on. The caller's framework holds `waiting` batches that it has not used yet."""
        position = self.current or self.loaded
        if position is None or self._told() not in (None, position.epoch):
            return Position(self._upcoming())
        if waiting:
            return Position(position.epoch, max(position.batch - waiting, 0), position.draws)
        return Position(position.epoch + 1) if position.over else position

    def _told(self) -> int | None:
        """Return the epoch that was last set, if any was."""
        if self._sampler_has_epoch:
            hook = EpochHook.of(self._sampler)
            if hook is None or hook.counted != self._sampler.epoch:
                return int(self._sampler.epoch)
        return self._epoch_set

    def _upcoming(self) -> int:
        told = self._told()
        return self._epoch_counted if told is None else told

    def _prepare_epoch(self, ahead: int = 0) -> int:
        """Return the upcoming epoch, and set a sampler that we drive to it. `ahead` is added to a counted epoch."""
        if not self._drives_sampler or self._told() is not None:
            return self._upcoming()
        self._follow_own_sampler()
        self._tell_sampler(self._epoch_counted + ahead, is_counted=True)
        return self._epoch_counted + ahead

    def _follow_own_sampler(self) -> None:
        """Count on from an epoch that the user has set on a sampler of their own."""
        if not self._sampler_has_epoch and callable(getattr(self._sampler, "set_epoch", None)):
            epoch = getattr(self._sampler, "epoch", None)
            if isinstance(epoch, int) and epoch >= 0 and epoch != self._epoch_left:
                self._epoch_counted = int(epoch)

    def _tell_sampler(self, epoch: int, *, is_counted: bool = False) -> None:
        if (hook := EpochHook.of(self._sampler)) is not None:
            hook.pass_on(epoch)
            hook.counted = getattr(self._sampler, "epoch", None) if is_counted and self._drives_sampler else None
        elif callable(getattr(self._sampler, "set_epoch", None)):
            self._sampler.set_epoch(epoch)
        self.note_sampler()
