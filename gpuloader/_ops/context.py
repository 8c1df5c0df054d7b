"""What a loader tells the transforms of one batch: its random numbers, and what the gather knows of the batch."""

import contextvars
import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._batch import Geometry
from gpuloader._field import Field
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import PLAIN_REQUEST, Request
from gpuloader._kernels.description import lengths_of, windows_of
from gpuloader._types import Ints


class Draws(NamedTuple):
    """The random numbers of one use of a transform. Each call of a method starts them over."""

    request: Request
    number: int

    def generator(self) -> np.random.Generator:
        return self.request.generator(self.number)

    def words(self, count: int) -> bytes:
        """Return the bytes of the first `count` uint64s behind `generator()`."""
        return self.request.random_words(self.number, count)


class Steps(NamedTuple):
    """A `Seq` without its values: which steps of a tensor are real."""

    lengths: Any
    starts: Any
    sample_rate: int | None


class Made(NamedTuple):
    """A sequence to which a built-in transform gave new lengths. `map` cuts its samples by those lengths."""

    name: str
    tensor: weakref.ref[torch.Tensor]
    shape: torch.Size
    lengths: Ints
    field: Field | None
    """For a new field, how a dataset would store it and give the same batches."""


@dataclasses.dataclass(slots=True)
class Context:
    """What the transforms of one batch of a loader have in common."""

    info: BatchInfo | None
    """What the gather knows of the batch, or None if no gather made it."""
    indices: Any
    """The samples' indices in the loader's dataset, before any sorting, if they are known."""
    request: Request
    numbers: Iterator[int]
    """The numbers of the next random transforms' `Draws`."""
    geometries: dict[str, Geometry]
    """Each value's geometry by name, for when the user's code has put the values in a plain dict."""
    delivered: Any = None
    """The batch as the first transform of the user's got it."""
    results: list[tuple[weakref.ref[torch.Tensor], Steps]] = dataclasses.field(default_factory=list)
    made: list[Made] = dataclasses.field(default_factory=list)
    held: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The held tensors by id. They are kept alive, so that no new tensor takes such an id."""

    def gathered(self, geometry: Geometry) -> Steps | None:
        """Return the real steps that the gather gave a field."""
        if self.info is None or geometry.field not in self.info.program.schema.measured:
            return None
        program, measures, starts = self.info.program, self.info.measures, None
        sequence = program.sequence_of[geometry.field]
        if geometry.in_rows or (geometry.left and geometry.rate > 1):
            windows = windows_of(measures, sequence)
            starts = windows.place if geometry.in_rows else windows.lead
        return Steps(lengths_of(measures, sequence), starts, program.schema.sample_rates.get(geometry.field))

    def as_long_as(self, geometry: Geometry) -> list[str]:
        """Return the fields that are as long as the given one in all batches so far, which shows a stream's twins."""
        if self.info is None or geometry.leader not in (schema := self.info.program.schema).measured:
            return []
        names = [name for name in schema.measured if schema.fields[name].aligned_with is None]
        if geometry.leader not in names or len(names) == 1:
            return []
        extents = {name: windows_of(self.info.measures, self.info.program.sequence_of[name]).extent for name in names}
        own, unequal = extents[geometry.leader], self.info.program.unequal
        unequal.update((geometry.leader, name) for name in names if not np.array_equal(extents[name], own))
        return [name for name in names if own.any() and (geometry.leader, name) not in unequal]

    def index_of(self, at: int) -> Any:
        """Return the dataset's index of the sample at a position of the gathered batch, or None."""
        if not isinstance(self.indices, np.ndarray | list | tuple | range) or self.info is None:
            return None
        return self.indices[at if self.info.sorted_from is None else self.info.sorted_from[at]]

    def latest(self, name: str, tensor: Any) -> Made | None:
        """Return the record of this tensor, or else the last under its name. A batch's views may each have one."""
        named = [each for each in reversed(self.made) if each.name == name]
        return next((each for each in named if each.tensor() is tensor), named[0] if named else None)


running: contextvars.ContextVar[Context | None] = contextvars.ContextVar("gpuloader_transform", default=None)


def context_of(info: BatchInfo | None, request: Request, indices: Any = None) -> Context:
    numbers = itertools.count(2 if request.shaping.crop else 1)
    return Context(info, indices, request, numbers, {} if info is None else info.program.schema.geometries)


def next_draws(context: Context | None) -> Draws:
    if context is not None:
        return Draws(context.request, next(context.numbers))
    return Draws(PLAIN_REQUEST, int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def rng() -> np.random.Generator:
    """Return a new numpy generator, for your own transform.

    Inside a loader's transform, the generator follows from the seed, the epoch, the batch's position and the rank, so
    a resumed run draws the same numbers. Elsewhere it is seeded from torch's random state.
    """
    return next_draws(running.get()).generator()
