"""Progress through epochs that a framework announces, in numbers that cannot be trusted once it has resumed.

Fabric counts from 0 again. Lightning's `Trainer` numbers the rest of an epoch that `max_steps` cut short as the next
one, and after an epoch-end checkpoint with `max_steps` it runs a spurious epoch of one batch or none. So a loaded
state says where we are, and the framework only says when to move on.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from gpuloader._loading.progress import Progress, Run
from gpuloader._sampling.clock import Clock


class Announced(Progress):
    """It stands where frameworks look for a sampler's `set_epoch`."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._announced = 0
        self._lead = 0
        """By how much the framework's numbers exceed ours."""
        self._resumed: int | None = None
        """The epoch of the loaded state, until it is finished."""
        self._steps: int | float | None = None
        """The batches in each of a `Trainer`'s epochs, which `limit_train_batches` makes fewer than ours."""

    def set_epoch(self, epoch: int) -> None:
        loop = _called_from("on_advance_start")  # The Trainer's fit loop.
        self._steps = getattr(loop, "max_batches", None)
        if getattr(loop, "total_batch_idx", -1) >= 0 and hasattr(loop, "_load_combined_loader_states"):
            loop._load_combined_loader_states()  # Still undone if `estimated_stepping_batches` was read.
        if epoch < self._announced:
            self._lead = 0
        self._announced = epoch
        if (ours := self._carry_on()) is not None:
            self._lead = epoch - ours
        self.clock.set_epoch(epoch - self._lead)

    def load(self, state: Any, settings: Mapping[str, Any], *, can_skip: bool) -> Run:
        if _called_from("_load_state_dicts") is not None and isinstance(state, Mapping) and not state.get("position"):
            settings = {}  # Between epochs a Trainer may change them, as its Tuner does.
        run = super().load(state, settings, can_skip=can_skip)
        self._resumed = run.epoch
        return run

    def prepare(self) -> Run:
        if self._run is not None and self._run.over:
            self._resumed = None
        return super().prepare()

    def stop_of(self, epoch: int) -> int | None:
        """Where the resumed epoch ends, since the `Trainer` has lost count of its batches."""
        return self._steps if epoch == self._resumed and isinstance(self._steps, int) else None

    def _carry_on(self) -> int | None:
        """While the resumed epoch lasts, make ready to go on from the last batch, and return that place's epoch."""
        run = self._loaded or self._run
        if run is None or run.epoch != self._resumed:
            return None
        finished = run.begun if self._steps is None else run.over or run.position >= self._steps
        if finished and run.begun:
            self._resumed = None
            return run.epoch + 1
        self._loaded = Run(run.epoch + 1) if finished else Run(run.epoch, run.position, run.draws)
        self._run, self._resumed = None, self._loaded.epoch
        return self._resumed


def _called_from(method: str) -> Any:
    """The object whose `method` called our caller's caller, or None. Lightning shows a loader nothing of itself."""
    frame = inspect.currentframe()
    for _ in range(3):
        frame = frame.f_back if frame else None
    return frame.f_locals.get("self") if frame and frame.f_code.co_name == method else None
