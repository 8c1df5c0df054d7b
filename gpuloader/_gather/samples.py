"""Unpadded samples from one gather, for a `collate_fn` of the user's."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._gather.gatherer import Gatherer
from gpuloader._kernels.description import windows_of
from gpuloader._schema.outputs import Group, Output
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import RAGGED, Spec
from gpuloader._storage.store import Store
from gpuloader._types import Ints

_DATA = operator.attrgetter("data")


class SampleGatherer:
    """Each field's samples are copied end to end into a new tensor, and then are views of it that do not overlap."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores, self._gatherer = tuple(stores), Gatherer(stores, _end_to_end(stores[0].schema))
        self._alike = len({_containers(store.schema.structure) for store in stores}) == 1

    def samples(self, indices: Ints) -> list[Any]:
        """`indices` number the samples one store after another."""
        schema = self.stores[0].schema
        if not (self._alike and schema.fields) or any(len(spec.axes) == 2 for spec in schema.specs.values()):
            return self._one_by_one(indices)
        batch, info = self._gatherer.batch(indices)
        columns = dict(batch.items())
        for name, spec in schema.specs.items():
            if spec.axes:
                lengths = windows_of(info.measures, info.program.sequence_of[name]).length.tolist()
                columns[name] = _split(columns[name], spec, lengths)
            else:
                columns[name] = _rows(columns[name])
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


def _split(runs: torch.Tensor, spec: Spec, lengths: list[int]) -> Sequence[torch.Tensor]:
    before, _, after = spec.fixed_axes
    if not before:
        return runs.unsafe_split_with_sizes(lengths)
    step = math.prod(before + after)
    pieces = runs.view(-1).unsafe_split_with_sizes([length * step for length in lengths])
    return [piece.view(*before, length, *after) for piece, length in zip(pieces, lengths, strict=True)]


def _rows(batch: torch.Tensor) -> Sequence[torch.Tensor]:
    """Unlike `unbind`, it gives each its own version, so that to edit one does not spoil a gradient through another."""
    return list(map(_DATA, batch.unbind()))


def _containers(node: Any) -> tuple[Any, ...]:
    return node.container, node.keys, *map(_containers, node.children)
