"""Which epoch it is and how far it has come, and the state that lets another loader carry on from there."""

import base64
import copy
import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from gpuloader._errors import DataError, check_version, warn
from gpuloader._order.plan import Draws

VERSION = 1
_FORMAT = "gpuloader.DataLoader"
_DAMAGED = "the loader state is damaged; pass what state_dict() returned, unchanged"


@dataclasses.dataclass
class Position:
    """A place in one pass over an epoch. A state holds the first three."""

    epoch: int
    batch: int = 0
    """Batches delivered, not prefetched."""
    draws: Draws = dataclasses.field(default_factory=dict)
    stop: int | None = None
    """Where the pass ends, if before the epoch does."""
    begun: bool = False
    over: bool = False


class _Counted(int):
    """An epoch that we put on a sampler. Any `set_epoch` there replaces it with a plain int, and so is seen."""


class Progress:
    """The one owner of a loader's place. The epoch is what `set_epoch` said, here or on the sampler, or a count."""

    def __init__(self, sampler: Any, *, drives_sampler: bool) -> None:
        """Unless `drives_sampler`, a sampler's epoch changes only when it is told to, as in torch."""
        self._sampler, self._drives_sampler = sampler, drives_sampler
        self._sampler_has_epoch = isinstance(sampler, DistributedSampler)
        self._epoch_left = getattr(sampler, "epoch", None)
        """The sampler's `epoch` as we left it."""
        self._epoch_set: int | None = None
        self._epoch_counted = self._epoch_loaded = 0
        self.loaded: Position | None = None
        """Where the next iterator is to begin."""
        self.current: Position | None = None
        """Of the newest iterator."""
        if self._sampler_has_epoch and sampler.epoch == 0:
            sampler.epoch = _Counted(0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch_set = epoch
        self._tell_sampler(epoch)

    def next_pass(self) -> Position:
        """The pass that would begin now. Nothing is used up, since frameworks make iterators and drop them."""
        epoch, loaded = self._prepare_epoch(), self.loaded
        self.current = copy.deepcopy(loaded) if loaded is not None and loaded.epoch == epoch else Position(epoch)
        return self.current

    def is_stale(self, position: Position) -> bool:
        """Whether the epoch was set, or a state loaded, since `position` was prepared."""
        return self._told() not in (None, position.epoch) or (self.current is None and self.loaded is not None)

    def note_sampler(self) -> None:
        """Whatever epoch it has now is not the user's choice. Some samplers count on each time they are started."""
        self._epoch_left = getattr(self._sampler, "epoch", None)

    def begin(self, position: Position) -> None:
        position.begun, self.loaded = True, None
        self.note_sampler()
        self._count_epoch()

    def begin_untracked(self) -> int:
        """Begin an epoch whose batches someone else delivers, and return its number."""
        epoch = self._prepare_epoch()
        self._count_epoch()
        return epoch

    def carry_on_from(self, position: Position) -> None:
        """Make the next iterator of that epoch begin there."""
        self.loaded, self.current = position, None

    def load(self, position: Position) -> None:
        """`carry_on_from`, and count epochs on from there until told otherwise."""
        self.carry_on_from(position)
        self._epoch_set, self._epoch_counted, self._epoch_loaded = None, position.epoch, position.epoch
        self._tell_sampler(_Counted(position.epoch))

    def state(self, settings: Mapping[str, Any], draws_ahead: Draws) -> dict[str, Any]:
        position = self.current or self.loaded
        if position is None or self._told() not in (None, position.epoch):
            position = Position(self._upcoming())
        elif position.over:
            position = Position(position.epoch + 1)
        draws = dict(position.draws or draws_ahead)
        if "generator" in draws:  # Compressed only now, since most epochs are never saved.
            draws["generator"] = base64.b64encode(zlib.compress(draws["generator"], 1)).decode()
        place = {"epoch": int(position.epoch), "position": position.batch, "draws": draws}
        return {"format": _FORMAT, "version": VERSION, **place, "settings": copy.deepcopy(dict(settings))}

    def _told(self) -> int | None:
        """The epoch that was last set, if any was."""
        if self._sampler_has_epoch and not isinstance(self._sampler.epoch, _Counted):
            return int(self._sampler.epoch)
        return self._epoch_set

    def _upcoming(self) -> int:
        told = self._told()
        return self._epoch_counted if told is None else told

    def _prepare_epoch(self) -> int:
        """The upcoming epoch, which a sampler that we drive is now set to."""
        if self._drives_sampler and self._told() is None:
            self._follow_own_sampler()
            self._tell_sampler(_Counted(self._epoch_counted))
        return self._upcoming()

    def _follow_own_sampler(self) -> None:
        """If the user has set the epoch on a sampler of their own, the count goes on from there."""
        if not self._sampler_has_epoch and callable(getattr(self._sampler, "set_epoch", None)):
            epoch = getattr(self._sampler, "epoch", None)
            if isinstance(epoch, int) and epoch >= 0 and epoch != self._epoch_left:
                self._epoch_counted = int(epoch)

    def _count_epoch(self) -> None:
        loaded, self._epoch_loaded = self._epoch_loaded, 0
        if self._upcoming() < loaded:
            warn(
                f"The loaded state is in epoch {loaded}, but the epoch was then set to {self._upcoming()}, so the "
                "state is not used. Carry on from state['epoch']; under Fabric, give the loader a seed."
            )
        if self._drives_sampler or not self._sampler_has_epoch:
            self._epoch_counted = self._upcoming() + 1

    def _tell_sampler(self, epoch: int) -> None:
        if callable(getattr(self._sampler, "set_epoch", None)):
            self._sampler.set_epoch(epoch)
        self.note_sampler()


def position_in(state: Any, settings: Mapping[str, Any]) -> Position:
    """The place that a state describes. It must have been saved under these settings."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise DataError("this is not a gpuloader.DataLoader state; pass what state_dict() returned")
    check_version("loader state", state.get("version"), VERSION)
    epoch, batch, draws, saved = (state.get(key) for key in ("epoch", "position", "draws", "settings"))
    counts_are_sound = all(type(count) is int and count >= 0 for count in (epoch, batch))
    if not (counts_are_sound and isinstance(draws, Mapping) and isinstance(saved, Mapping)):
        raise DataError(_DAMAGED)
    differences = [
        f"{name} is {value!r} here and {saved.get(name)!r} in the state"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
    if differences:
        raise DataError(
            f"the state is from another dataset or other settings: {'; '.join(differences)}. "
            "Build the loader as it was, or begin a new epoch with set_epoch instead of loading the state."
        )
    position = Position(state["epoch"], state["position"], dict(draws))
    if position.batch >= (settings.get("batches") or math.inf):
        raise DataError(_DAMAGED)
    try:
        if "generator" in draws:
            position.draws["generator"] = zlib.decompress(base64.b64decode(draws["generator"]))
    except (TypeError, ValueError, zlib.error):
        raise DataError(_DAMAGED) from None
    return position
