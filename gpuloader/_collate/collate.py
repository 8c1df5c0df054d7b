"""The collate object. It carries the fast path and the loader's additions, so a rebuilt loader keeps them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.data import get_worker_info

from gpuloader._collate.samples import Samples
from gpuloader._collate.shaping import UNSHAPED, Shaping
from gpuloader._collate.transforming import transformed
from gpuloader._collate.turn import Turn
from gpuloader._collate.view import View
from gpuloader._store.declared import Fields
from gpuloader._store.schema import Schema
from gpuloader._types import Ints


class Steps(Protocol):
    """Collating in two steps: a `Padder`, or `ReadyMade`."""

    fields: Fields
    device: torch.device | None

    def pack(self, samples: Any) -> Any:
        """The step that may run in a worker."""

    def finish(self, packed: Any, turn: Turn, shaping: Shaping, /) -> Any:
        """The batch, on its devices."""


@dataclasses.dataclass(eq=False, repr=False)
class Collate:
    """A `collate_fn`. Our loader takes its steps one by one; any other just calls it."""

    steps: Steps
    """For samples that are not gathered straight from a store."""
    schema: Schema | None = None
    """Of the stores that it gathers from."""
    shaping: Shaping = UNSHAPED
    transform: Callable[[Any], Any] | None = None
    seed: int | None = None
    replaces: tuple[Callable[[Any], Any] | None] | None = None
    """If a loader made this, the `collate_fn` that it was given."""
    additions: Any = None
    """And, if it plans its batches, its additions."""
    places: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Where that loader's batch sampler leaves the epoch and position of a batch that it gives to another."""
    _calls: int = 0

    def __call__(self, samples: Any) -> Any:
        turn = Turn(self._next_key())
        if isinstance(samples, Samples) and samples.view is not None and self.serves(samples.view):
            batch = self.gather(samples.view, samples.view.locate(samples.indices), turn)
        else:
            batch = self.steps.finish(self.steps.pack(samples), turn, self.shaping)
        return self.transformed(batch, turn)

    def serves(self, view: View) -> bool:
        return self.schema is not None and (view.schema is self.schema or not self.schema.difference(view.schema))

    def gather(self, view: View, located: Ints, turn: Turn) -> Any:
        return view.engine().batch(located, turn, self.shaping)

    def transformed(self, batch: Any, turn: Turn) -> Any:
        return batch if self.transform is None else transformed(self.transform, batch, turn)

    @property
    def is_random(self) -> bool:
        return bool(self.shaping.crop) or self.transform is not None

    def _next_key(self) -> tuple[int, ...]:
        """Another loader tells us neither epoch nor position, so we ask our batch sampler, or else count calls."""
        if not self.is_random:
            return ()
        self._calls += 1
        worker = get_worker_info()  # A worker's count starts over in each epoch, but its seed is new.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        seed = torch.initial_seed() if self.seed is None else self.seed
        if self.places and worker is None:
            epoch, position = self.places.pop()
            return seed, epoch, rank, position
        return seed, self._calls, worker.seed if worker else 0, rank
