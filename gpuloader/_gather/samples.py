"""Unpadded samples from one gather, for a `collate_fn` of the user's."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gpuloader._dtypes import as_bits
from gpuloader._gather.gatherer import Gatherer
from gpuloader._kernels.description import windows_of
from gpuloader._schema.outputs import Branch, Output
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import RAGGED, Spec
from gpuloader._storage.stored import Stored, owners_of
from gpuloader._types import Ints


class SampleGatherer:
    """Makes a list of samples: it gathers each field end to end into a new tensor, and takes that apart."""

    def __init__(self, members: Sequence[Stored], schema: Schema | None = None) -> None:
        """`schema` is for `padded`, which gives whole batches. The samples are always the datasets' own."""
        self.members, self.padded = tuple(members), Gatherer(members, schema)
        self._gatherer = Gatherer(members, _end_to_end(members[0].schema), rereads=True)
        kinds = {tuple((node.container, node.keys) for node in each.schema.structure.nodes()) for each in members}
        self._alike = len(kinds) == 1

    def samples(self, indices: Ints) -> list[Any]:
        """Return the samples at `indices`, which number them one dataset after another."""
        schema = self.members[0].schema
        if not (self._alike and schema.fields) or any(len(spec.axes) == 2 for spec in schema.specs.values()):
            return self._one_by_one(indices)
        batch, info = self._gatherer.batch(indices)
        columns = dict(batch.items())
        for name, spec in schema.specs.items():
            lengths = windows_of(info.measures, info.program.sequence_of[name]).length.tolist() if spec.axes else None
            columns[name] = _apart(columns[name], spec, lengths)
        return schema.structure.rebuild_all(columns, len(indices))

    def _one_by_one(self, indices: Ints) -> list[Any]:
        for member in self.members:
            member.upload()
        return [member.sample(at) for member, at in owners_of(self.members, indices)]


def _end_to_end(schema: Schema) -> Schema:
    """Return a schema that copies each sample just as it is stored, by reading it as `[T, *fixed axes]`, packed."""

    def as_run(spec: Spec) -> Spec:
        shape = (RAGGED, *(size for size in spec.shape if size != RAGGED))
        plain = {"pad_to": None, "pad_side": "right", "batch_first": True, "aligned_with": None, "rate": 1}
        return dataclasses.replace(spec, shape=shape, packed=True, **plain) if spec.axes else spec  # type: ignore[arg-type]

    specs = {name: as_run(spec) for name, spec in schema.specs.items()}
    outputs = tuple(
        Output(name, "array", name, specs[name].target) if name in specs else Output(name, "objects", name)
        for name in schema.fields
    )
    return dataclasses.replace(schema, specs=specs, tree=Branch("mapping", tuple(schema.fields), outputs))


def _apart(runs: torch.Tensor, spec: Spec, lengths: list[int] | None) -> list[torch.Tensor]:
    """Split `runs` into a tensor for each sample, each with its own storage, so that no change reaches another."""
    before, _, after = spec.fixed_axes
    if not runs.is_cpu:
        shapes = [after] * len(runs) if lengths is None else [(*before, length, *after) for length in lengths]
        samples = [runs.new_empty(shape) for shape in shapes]
        if runs.numel():
            flat = [sample.view(-1) for sample in samples]
            torch.split_with_sizes_copy(runs.view(-1), list(map(math.prod, shapes)), out=flat)
        return samples
    # On the host a storage can be a part of other memory, which saves a second copy.
    carrier = runs if runs.dtype.itemsize > 2 and runs.dtype != torch.complex32 else as_bits(runs)
    memory = carrier.numpy()
    if lengths is None:
        pieces: Iterable[Any] = [memory[at, ...] for at in range(len(memory))]
    else:
        ends = list(itertools.accumulate(lengths))
        pieces = map(memory.__getitem__, map(slice, [0, *ends], ends))
    if before:
        pieces = [piece.reshape(*before, len(piece), *after) for piece in pieces]
    samples = list(map(torch.from_numpy, pieces))
    return samples if carrier.dtype == runs.dtype else [sample.view(runs.dtype) for sample in samples]
