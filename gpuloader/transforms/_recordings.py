"""`Recordings`: the dataset of noise or of impulse responses that a transform draws from."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpuloader import _members
from gpuloader._dtypes import from_storage
from gpuloader._errors import DataError
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Shaping
from gpuloader._gather.windows import ColumnWindows
from gpuloader._kernels.staging import Staging
from gpuloader._ops.seq import SeqSpec
from gpuloader._schema.outputs import Output
from gpuloader._schema.spec import RAGGED
from gpuloader._storage.column import verify
from gpuloader._storage.stored import owners_of
from gpuloader._types import Ints

_PLAINLY_PADDED = {"pad_to": None, "pad_to_multiple": 1, "pad_side": "right", "batch_first": True, "packed": False}


class Recordings:
    """A resident dataset with one sequence field, which holds waveforms of one channel.

    Attributes:
        lengths: The length of each recording.
    """

    def __init__(self, dataset: Any, argument: str) -> None:
        """Check the dataset. Errors call it by the name of the transform's `argument`."""
        self._argument, self._name = argument, _waveforms_in(dataset, argument)
        self._view = _members.view_of(dataset)
        self.lengths = self._view.lengths(self._name)
        if not self.lengths.all():
            raise DataError(f"sample {self.lengths.argmin()} of the {argument} is empty; leave it out")

    def check_rate(self, spec: SeqSpec) -> None:
        """Refuse a field that is known to have another sample rate than the recordings."""
        for rate in (each.schema.sample_rates.get(self._name) for each in self._view.members):
            if spec.sample_rate and rate and rate != spec.sample_rate:
                raise DataError(
                    f"field {spec.name!r} was recorded at {spec.sample_rate:,} Hz, but the {self._argument} at "
                    f"{rate:,}. Read the {self._argument} with read(..., sample_rate={spec.sample_rate})."
                )

    def windows(self, chosen: Ints, width: int, seed: int, reader: torch.device | None) -> torch.Tensor | ColumnWindows:
        """Return a random window of each chosen recording, as `[chosen, width]`, padded on the right.

        If the recordings lie on the device `reader`, whose kernels will read them, nothing is copied.
        """
        program, _ = self._gatherer.ready()
        is_there = program.devices[program.schema.specs[self._name].target.device] == reader
        request = Request(Shaping({self._name: width}), (seed,), Staging(), left_in_columns=(self._name,) * is_there)
        windows: torch.Tensor | ColumnWindows = self._gatherer.batch(self._view.locate(chosen), request)[0]
        return windows

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Yield each recording as flat float32 on the host. Nothing is uploaded."""
        columns: dict[Any, Any] = {member: member.store.columns()[self._name] for member in self._view.members}
        verify(*columns.values())
        for member, at in owners_of(self._view.members, self._view.locate(np.arange(len(self.lengths)))):
            yield from_storage(columns[member].sample(at).cpu(), torch.float32).flatten()

    @property
    def device(self) -> torch.device | None:
        """Where the dataset delivers its recordings, or None for the default."""
        return self._view.schema.specs[self._name].target.device

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        """A gatherer of the recordings alone, as `[B, T]` padded on the right, whatever the dataset's own options."""
        name, schema = self._name, self._view.schema
        spec = dataclasses.replace(schema.specs[name], shape=(RAGGED,), **_PLAINLY_PADDED)  # type: ignore[arg-type]
        alone = dataclasses.replace(schema, specs={name: spec}, tree=Output(name, "array", name, spec.target))
        return Gatherer(self._view.members, alone, rereads=True)


def _waveforms_in(dataset: Any, argument: str) -> str:
    """Return the name of the dataset's one sequence field."""
    members = _members.members(dataset)
    if not members or not len(dataset) or not _members.is_unchanged(dataset):
        raise DataError(
            f"{argument} must be a GPUDataset of recordings, as in GPUDataset(read(folder, audio=True)), "
            "or a Subset or ConcatDataset of such, with no __getitem__ of your own"
        )
    first, *others = (each._stored.schema for each in members)
    sequences = {name: spec for name, spec in first.specs.items() if spec.axes}
    if len(sequences) != 1:
        raise DataError(
            f"{argument} needs exactly one sequence field; found {list(sequences)}. "
            "If its recordings are equally long, or there is only one, declare the field with Field(axis=0)."
        )
    ((name, spec),) = sequences.items()
    if not spec.dtype.is_floating_point or math.prod(spec.shape) != RAGGED or len(spec.axes) != 1:
        raise DataError(f"the {argument} must be floats of one channel; found {first.types[name]}")
    for other in (other for other in others if other.types.get(name) != first.types[name]):
        found = other.types.get(name)
        raise DataError(
            f"the datasets of the {argument} have {name!r} as {first.types[name]}, stored as {spec.storage_dtype}, "
            f"in one, but {f'as {found}, stored as {found.storage_dtype},' if found else 'no such array'} in another. "
            "Give each the same name and options, as in "
            f"fields={{{name!r}: Field(axis=0, storage_dtype={spec.storage_dtype})}}."
        )
    return name
