"""Unpadded samples from one gather, for a `collate_fn` of the user's."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import as_bits
from gpuloader._gather.gatherer import Gatherer
from gpuloader._kernels.description import windows_of
from gpuloader._schema.outputs import Group, Output
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import RAGGED, Spec
from gpuloader._storage.store import Store
from gpuloader._types import Ints


class SampleGatherer:
    """Each field's samples are copied end to end into a new tensor, which is then taken apart."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores, self._gatherer = tuple(stores), Gatherer(stores, _end_to_end(stores[0].schema))
        self.padded = Gatherer(stores)
        self._alike = len({_containers(store.schema.structure) for store in stores}) == 1

    def samples(self, indices: Ints) -> list[Any]:
        """`indices` number the samples one store after another."""
        schema = self.stores[0].schema
        if not (self._alike and schema.fields) or any(len(spec.axes) == 2 for spec in schema.specs.values()):
            return self._one_by_one(indices)
        batch, info = self._gatherer.batch(indices)
        columns = dict(batch.items())
        for name, spec in schema.specs.items():
            lengths = windows_of(info.measures, info.program.sequence_of[name]).length.tolist() if spec.axes else None
            columns[name] = _apart(columns[name], spec, lengths)
        return schema.structure.rebuild_all(columns, len(indices))

    def _one_by_one(self, indices: Ints) -> list[Any]:
        for store in self.stores:
            store.upload()
        firsts = np.cumsum([0, *(store.count for store in self.stores)])
        parts = firsts.searchsorted(indices, side="right") - 1
        return [
            self.stores[part].sample(at) for part, at in zip(parts, (indices - firsts[parts]).tolist(), strict=True)
        ]


def _end_to_end(schema: Schema) -> Schema:
    """A stored sample is one run of memory. Read as `[T, *fixed axes]` and packed, it is copied as it lies."""

    def as_run(spec: Spec) -> Spec:
        shape = (RAGGED, *(size for size in spec.shape if size != RAGGED))
        plain = {"pad_to": None, "pad_side": "right", "batch_first": True, "aligned_with": None, "rate": 1}
        return dataclasses.replace(spec, shape=shape, packed=True, **plain) if spec.axes else spec  # type: ignore[arg-type]

    specs = {name: as_run(spec) for name, spec in schema.specs.items()}
    outputs = tuple(
        Output(name, "array", name, specs[name].target) if name in specs else Output(name, "objects", name)
        for name in schema.fields
    )
    return dataclasses.replace(schema, specs=specs, tree=Group("mapping", tuple(schema.fields), outputs))


def _apart(runs: torch.Tensor, spec: Spec, lengths: list[int] | None) -> list[torch.Tensor]:
    """A tensor for each sample, with a storage of its own, so that nothing done to it can reach another."""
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


def _containers(node: Any) -> tuple[Any, ...]:
    return node.container, node.keys, *map(_containers, node.children)
