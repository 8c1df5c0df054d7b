"""A list of samples as unpadded columns. A streaming worker makes these, and a gather program pads them."""

import dataclasses
import itertools
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._errors import BadSample
from gpuloader._field import Field
from gpuloader._ingest.axes import find_axes
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.chunk import FieldChunk
from gpuloader._schema import declared, leaves
from gpuloader._schema.spec import ArrayType
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, Objects, Scattered, objects_of

_WORTH_A_COPY = 256 << 10
_INTEGER = ArrayType(torch.int64, torch.int64, ())
_KIND = operator.attrgetter("dtype", "device", "ndim", "layout", "is_nested")
_SHAPE = operator.attrgetter("shape")


@dataclasses.dataclass
class UnpaddedBatch:
    structure: Node
    count: int
    columns: dict[str, Column | Objects]
    staying: frozenset[str] = frozenset()
    """The fields that are delivered on the CPU."""
    pinned: tuple[str, ...] = ()
    refusal: tuple[BadSample, object] | None = None
    """A bad sample and its label, sent back to be reported where its index in the dataset is known."""

    @property
    def on_host(self) -> bool:
        return all(column.values.is_cpu for column in self.columns.values() if isinstance(column, Column))

    def join(self, keeping: Container[str] = ()) -> "UnpaddedBatch":
        """Copy each field's samples into one buffer, but for the fields that a kernel can read in place."""
        for name, column in self.columns.items():
            if isinstance(column, Scattered) and not (name in keeping and column.is_plain_memory()):
                self.columns[name] = column.joined()
        return self

    def pin_memory(self) -> "UnpaddedBatch":
        """Called by torch, on its pinning thread if there are workers. Small fields cross in one copy, later."""
        for name, column in self.columns.items():
            large = isinstance(column, Column) and column.values.nbytes >= _WORTH_A_COPY
            if large and isinstance(column, Column) and column.values.is_cpu and name not in self.staying:
                column.values = column.values.pin_memory()
                self.pinned += (name,)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Unlike a dataset's, these values travel as tensors, which torch passes in shared memory."""
        self.join()
        columns = {name: vars(each) if isinstance(each, Column) else each for name, each in self.columns.items()}
        return {**vars(self), "columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        columns = {name: Column(**each) if isinstance(each, dict) else each for name, each in state["columns"].items()}
        vars(self).update(state, columns=columns)


def columns_of(
    samples: Sequence[Any], structure: Node, fields: Mapping[str, Field], types: Mapping[str, ArrayType | None]
) -> dict[str, Column | Objects]:
    """One batch cannot reveal a sequence, so `fields` must declare them. `types` is what earlier batches held."""
    sequences = declared.sequences(fields)
    return {
        name: _column(name, values, field, name in sequences, types.get(name))
        for (name, field), values in zip(fields.items(), structure.transposed(samples), strict=True)
    }


def _column(
    name: str, values: Sequence[Any], field: Field, is_sequence: bool, like: ArrayType | None
) -> Column | Objects:
    """The usual kinds of field are taken whole. Any other goes through the checks that a dataset's samples do."""
    types, plain = set(map(type, values)), not (is_sequence or field.dtype or field.storage_dtype)
    if types == {str} and plain and field.device is None:
        return objects_of(list(values))
    if types == {int} and like == _INTEGER and plain and -(2**63) <= min(values) <= max(values) < 2**63:
        return Column(torch.from_numpy(np.array(values, np.int64)), torch.int64, ())
    if all(issubclass(each, torch.Tensor) for each in types):
        column = _of_tensors(name, values, field, is_sequence)
        if column is not None:
            return column
    chunk = FieldChunk()
    for index, value in enumerate(values):
        try:
            chunk.add(index, value)
        except leaves.BadValue as bad:
            raise BadSample(name, index, str(bad)) from None
    builder = ColumnBuilder(name, field)
    builder.append(chunk, len(values))
    return builder.finish(is_sequence=is_sequence, infer=False, like=like)


def _of_tensors(name: str, tensors: Sequence[torch.Tensor], field: Field, is_sequence: bool) -> Column | None:
    """Tensors of one kind are left where they are, on any device. None if they differ or must be converted."""
    kinds = set(map(_KIND, tensors))
    dtype, device, rank, layout, is_nested = kinds.pop()
    if kinds or layout != torch.strided or is_nested or field.storage_dtype or field.dtype not in (None, dtype):
        return None
    sizes = itertools.chain.from_iterable(map(_SHAPE, tensors))
    shapes = np.fromiter(sizes, np.int64, len(tensors) * rank).reshape(len(tensors), rank)
    if rank and not np.count_nonzero(shapes):
        return None
    axes = find_axes(name, shapes, range(len(tensors)), field, is_sequence=is_sequence, infer=False)
    column = Scattered.of(torch.empty(0, dtype=dtype, device=device), dtype, shapes, axes, device)
    column.samples = tuple(tensors)
    return column
