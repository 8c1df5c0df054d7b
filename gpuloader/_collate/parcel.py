"""A list of samples as unpadded columns. A streaming worker makes these, and the one engine pads them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._errors import BadSample
from gpuloader._field import Field
from gpuloader._store import declared, leaves
from gpuloader._store.axes import find_axes
from gpuloader._store.builder import ColumnBuilder
from gpuloader._store.chunk import FieldChunk
from gpuloader._store.column import Column, Kind, Objects
from gpuloader._store.structure import Node


class Refusal(NamedTuple):
    """A bad sample, sent back to be reported where its index in the dataset is known."""

    bad: BadSample
    label: object


@dataclasses.dataclass
class Parcel:
    structure: Node
    count: int
    columns: dict[str, Column | Objects]
    staying: frozenset[str] = frozenset()
    """The fields that are delivered on the CPU."""
    refusal: Refusal | None = None

    @property
    def on_host(self) -> bool:
        return all(column.values.is_cpu for column in self.columns.values() if isinstance(column, Column))

    def pin_memory(self) -> "Parcel":
        """Called by torch, on its pinning thread if there are workers."""
        for name, column in self.columns.items():
            if isinstance(column, Column) and column.values.is_cpu and name not in self.staying:
                column.values = column.values.pin_memory()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Unlike a dataset's, these values travel as tensors, which torch passes in shared memory."""
        columns = {name: vars(each) if isinstance(each, Column) else each for name, each in self.columns.items()}
        return {**vars(self), "columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        columns = {name: Column(**each) if isinstance(each, dict) else each for name, each in state["columns"].items()}
        vars(self).update(state, columns=columns)


def columns_of(
    samples: Sequence[Any], structure: Node, fields: Mapping[str, Field], kinds: Mapping[str, Kind | None]
) -> dict[str, Column | Objects]:
    """One batch cannot reveal a sequence, so `fields` must declare them. `kinds` is what earlier batches held."""
    sequences = declared.sequences(fields)
    rows = [structure.flatten(sample, index, []) for index, sample in enumerate(samples)]
    return {
        name: _column(name, values, field, name in sequences, kinds.get(name))
        for (name, field), values in zip(fields.items(), zip(*rows, strict=True), strict=True)
    }


def _column(name: str, values: Sequence[Any], field: Field, is_sequence: bool, like: Kind | None) -> Column | Objects:
    if _are_like_tensors(values, field):  # These are joined where they are, with no trip to the host.
        shapes = np.array([value.shape for value in values], dtype=np.int64)
        axes = find_axes(name, shapes, range(len(values)), field, is_sequence=is_sequence, infer=False)
        flat = torch.cat([value.reshape(-1) for value in values]).detach()
        return Column.of(flat, flat.dtype, shapes, axes, flat.device)
    chunk = FieldChunk()
    for index, value in enumerate(values):
        try:
            chunk.add(index, value)
        except leaves.BadValue as bad:
            raise BadSample(name, index, str(bad)) from None
    builder = ColumnBuilder(name, field)
    builder.append(chunk, len(values))
    return builder.finish(is_sequence=is_sequence, infer=False, like=like)


def _are_like_tensors(values: Sequence[Any], field: Field) -> bool:
    if field.storage_dtype is not None or not all(isinstance(value, torch.Tensor) for value in values):
        return False
    (dtype, _, _, layout), *others = {(value.dtype, value.device, value.ndim, value.layout) for value in values}
    return not others and layout == torch.strided and field.dtype in (None, dtype) and any(map(torch.numel, values))
