"""What a loader tells the transforms of one batch: its random numbers, and what the gather knows of the batch."""

import contextvars
import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._batch import Layout
from gpuloader._field import Field
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._kernels.description import windows_of
from gpuloader._types import Ints


class Steps(NamedTuple):
    """Which steps of one tensor are real, as `Seq` has it."""

    lengths: Any
    starts: Any
    sample_rate: int | None


class Made(NamedTuple):
    """A sequence to which a built-in transform gave new lengths. `map` stores it by them."""

    name: str
    tensor: weakref.ref[torch.Tensor]
    shape: torch.Size
    lengths: Ints
    field: Field | None
    """For a new field, how a dataset would store it and give the same batches."""


@dataclasses.dataclass(slots=True)
class Context:
    info: BatchInfo | None
    """None if the batch was not gathered."""
    indices: Any
    """Of the samples in the loader's dataset, before any sorting, if they are known."""
    generators: Iterator[np.random.Generator]
    layouts: dict[str, Layout]
    """By name. They serve when the user's code has put the values in a plain dict."""
    delivered: Any = None
    """The batch as the first transform of the user's got it."""
    results: list[tuple[weakref.ref[torch.Tensor], Steps]] = dataclasses.field(default_factory=list)
    made: list[Made] = dataclasses.field(default_factory=list)
    held: dict[int, Any] = dataclasses.field(default_factory=dict)
    """Held tensors by id. They are kept, so that no new one takes an id of theirs."""

    def gathered(self, layout: Layout) -> Steps | None:
        """The real steps that the gather gave a field."""
        if self.info is None or layout.field not in self.info.program.schema.measured:
            return None
        windows = windows_of(self.info.measures, self.info.program.sequence_of[layout.field])
        starts = windows.place if layout.in_rows else windows.lead if layout.left and layout.rate > 1 else None
        return Steps(windows.length.copy(), starts, self.info.program.schema.sample_rates.get(layout.field))

    def index_of(self, row: int) -> Any:
        """Of the sample in one row of the gathered batch, or None."""
        if not isinstance(self.indices, np.ndarray | list | tuple | range) or self.info is None:
            return None
        return self.indices[row if self.info.sorted_from is None else self.info.sorted_from[row]]

    def latest(self, name: str, tensor: Any) -> Made | None:
        """Of this very tensor, since a user's transform may make several views of a batch. Else of its name."""
        named = [each for each in reversed(self.made) if each.name == name]
        return next((each for each in named if each.tensor() is tensor), named[0] if named else None)


running: contextvars.ContextVar[Context | None] = contextvars.ContextVar("gpuloader_transform", default=None)


def context_of(info: BatchInfo | None, request: Request, indices: Any = None) -> Context:
    generators = map(request.generator, itertools.count(2 if request.shaping.crop else 1))
    return Context(info, indices, generators, {} if info is None else info.program.schema.layouts)


def rng() -> np.random.Generator:
    """A numpy generator for your own transform. Each call gives a new one.

    Inside a loader's transform it follows from the seed, the epoch, the batch's position and the rank, so a resumed
    run draws the same numbers. Elsewhere it is seeded from torch's random state.
    """
    if (context := running.get()) is not None:
        return next(context.generators)
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
