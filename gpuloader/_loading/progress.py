"""How far a loader has come, and the state that lets another carry on from there."""

import copy
import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

from gpuloader._errors import DataError
from gpuloader._sampling.clock import Clock
from gpuloader._sampling.torch_order import Draws, as_json, from_json

VERSION = 1
_FORMAT = "gpuloader.DataLoader"
_DAMAGED = "the loader state is damaged; pass what state_dict() returned, unchanged"


@dataclasses.dataclass
class Run:
    """One pass over an epoch."""

    epoch: int
    position: int = 0
    """Batches delivered, not prefetched."""
    draws: Draws = dataclasses.field(default_factory=dict)
    begun: bool = False
    over: bool = False


class Progress:
    """Follows the loader's newest iterator."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._loaded: Run | None = None
        self._run: Run | None = None

    def prepare(self) -> Run:
        """The run that would begin now. Nothing is used up, since frameworks make iterators and drop them."""
        epoch = self.clock.prepare()
        resumes = self._loaded is not None and self._loaded.epoch == epoch
        self._run = copy.deepcopy(self._loaded) if resumes and self._loaded else Run(epoch)
        return self._run

    def begin(self, run: Run) -> None:
        run.begun, self._loaded = True, None
        self.clock.tick()

    def is_stale(self, run: Run) -> bool:
        """Whether the epoch was set, or a state loaded, since `run` was prepared."""
        return self.clock.told() not in (None, run.epoch) or (self._run is None and self._loaded is not None)

    def state(self, settings: Mapping[str, Any], draws_ahead: Draws) -> dict[str, Any]:
        run = self._run or self._loaded
        if run is None or self.clock.told() not in (None, run.epoch):
            run = Run(self.clock.upcoming(), draws=draws_ahead)
        elif run.over:
            run = Run(run.epoch + 1, draws=draws_ahead)
        place = {"epoch": int(run.epoch), "position": run.position, "draws": as_json(run.draws or draws_ahead)}
        return {"format": _FORMAT, "version": VERSION, **place, "settings": copy.deepcopy(dict(settings))}

    def load(self, state: Any, settings: Mapping[str, Any], *, can_skip: bool) -> Run:
        """Make the next iterator carry on from `state`, and return the run that the state describes."""
        run = _checked(state, settings)
        self._loaded, self._run = run if can_skip else Run(run.epoch), None
        self.clock.resume(run.epoch)
        return run


def _checked(state: Any, settings: Mapping[str, Any]) -> Run:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise DataError("this is not a gpuloader.DataLoader state; pass what state_dict() returned")
    if state.get("version") != VERSION:
        raise DataError(
            f"the loader state has version {state.get('version')!r}, but this release reads version {VERSION}; "
            "upgrade gpuloader"
        )
    epoch, position, draws, saved = (state.get(key) for key in ("epoch", "position", "draws", "settings"))
    counts_are_sound = all(type(count) is int and count >= 0 for count in (epoch, position))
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
    if state["position"] >= (settings.get("batches") or math.inf):
        raise DataError(_DAMAGED)
    try:
        return Run(state["epoch"], state["position"], from_json(draws))
    except (TypeError, ValueError, zlib.error):
        raise DataError(_DAMAGED) from None
