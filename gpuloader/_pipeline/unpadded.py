"""A list of samples as unpadded columns. A streaming worker makes the columns, and a gather program pads them."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import Pcm
from gpuloader._errors import BadSample
from gpuloader._field import Field, array_options
from gpuloader._ingest.axes import find_axes
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._kernels import host
from gpuloader._runtime import CPU
from gpuloader._schema.spec import RAGGED, ArrayType
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, Objects, objects_of

_EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_WORTH_A_COPY = 256 << 10
_INTEGER = ArrayType(torch.int64, torch.int64, ())
_KIND = operator.attrgetter("dtype", "device", "ndim", "layout", "is_nested")
_SHAPE = operator.attrgetter("shape")


@dataclasses.dataclass
class UnpaddedBatch:
    """A batch's samples as one column for each field, on their way from `prepare` to `finish`."""

    structure: Node
    count: int
    columns: dict[str, Column | Objects]
    staying: frozenset[str] = frozenset()
    """The fields that are delivered on the CPU."""
    pinned: tuple[str, ...] = ()
    detached: tuple[str, ...] = ()
    """The fields in which some sample required grad."""
    loose: tuple[str, ...] = ()
    """The fields made from Python numbers, which have no dtype of their own."""
    refusal: tuple[BadSample, object] | None = None
    """A bad sample and its label, sent back to be reported where its index in the dataset is known."""

    @property
    def on_host(self) -> bool:
        return all(column.values.is_cpu for column in self.columns.values() if isinstance(column, Column))

    def join(self, keeping: Container[str] = ()) -> "UnpaddedBatch":
        """Copy each field's samples into one buffer, but for the fields that a kernel can read in place."""
        for name, column in self.columns.items():
            if isinstance(column, Column) and column.samples and (name not in keeping or column.addresses is None):
                self.columns[name] = column.joined()
        return self

    def follow(self, name: str, field: Field, like: ArrayType) -> None:
        """Give Python numbers and empty lists the stream's type, which their worker may not have seen."""
        column = self.columns[name]
        assert isinstance(column, Column)
        if is_blank(column) and column.shape in ((RAGGED,), like.shape):
            values: list[Any] = [[]] * self.count
        elif name in self.loose and column.shape == like.shape and not field.storage_dtype:
            values = [column.sample(at).tolist() for at in range(self.count)]
        else:
            return
        self.columns[name] = _column(name, values, field, RAGGED in like.shape, like)

    def pin_memory(self) -> "UnpaddedBatch":
        """Pin the large fields; the small are staged together later. torch calls this, on any pinning thread."""
        for name, column in self.columns.items():
            if not isinstance(column, Column) or name in self.staying:
                continue
            if column.values.is_cpu and column.values.nbytes >= _WORTH_A_COPY:
                column.values = column.tensor.pin_memory()
                self.pinned += (name,)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.join()
        return vars(self)


def columns_of(
    samples: Sequence[Any],
    structure: Node,
    fields: Mapping[str, Field],
    sequences: Container[str],
    types: Mapping[str, ArrayType | None],
) -> tuple[dict[str, Column | Objects], tuple[str, ...], tuple[str, ...]]:
    """Return the columns, the fields in which some sample requires grad, and the fields of Python numbers.

    One batch cannot reveal a sequence, so `sequences` names the fields that are sequences.
    `types` is what earlier batches held.
    """
    columns: dict[str, Column | Objects] = {}
    detached, loose = [], []
    for (name, field), values in zip(fields.items(), structure.transposed(samples), strict=True):
        like = types.get(name)
        column = _as_before(values, field, like) if like is not None and type(values[0]) is torch.Tensor else None
        columns[name] = column or _column(name, values, field, name in sequences, like)
        if column is None and isinstance(columns[name], Column):
            kinds = set(map(type, values))
            if kinds <= {int, float, list}:
                loose.append(name)
            if not kinds <= {int, float} and any(map(_requires_grad, values)):
                detached.append(name)
    return columns, tuple(detached), tuple(loose)


def is_blank(column: Column) -> bool:
    """Tell whether `column` is a sequence with one ragged axis, and no steps in any sample."""
    return column.offsets is not None and column.sizes is None and not column.offsets[-1]


def _requires_grad(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and type(value[0]) not in (int, float) and any(map(_requires_grad, value))
    return getattr(value, "requires_grad", False) is True


def _column(
    name: str, values: Sequence[Any], field: Field, is_sequence: bool, like: ArrayType | None
) -> Column | Objects:
    """Return one field's column. The usual kinds take a short cut, and any other is checked as a dataset's is."""
    types, plain = set(map(type, values)), not (is_sequence or field.dtype or field.storage_dtype)
    if (types == {Pcm} or (types == {np.ndarray} and _are_floats(values))) and not (field.dtype or field.storage_dtype):
        shapes = np.array([value.shape for value in values], np.int64)
        axes = find_axes(name, shapes, range(len(values)), field, is_sequence=is_sequence, infer=False)
        return Column.of(torch.from_numpy(np.concatenate(values, axis=None)), torch.float32, shapes, axes, None)
    if Pcm in types:
        values = [value.widened() if type(value) is Pcm else value for value in values]
    if types == {str} and plain and field.device is None:
        return objects_of(list(values))
    # Empty lists could be lists of anything, but only lists of text need no declaring.
    if types <= {list, tuple} and plain and like is None and not any(values) and not array_options(field):
        return objects_of([[] for _ in values])
    if types == {int} and like == _INTEGER and plain:
        with contextlib.suppress(OverflowError):  # The long way round gives the error.
            return Column(torch.from_numpy(np.fromiter(values, np.int64, len(values))), torch.int64, ())
    if all(issubclass(each, torch.Tensor) for each in types):
        column = _of_tensors(name, values, field, is_sequence)
        if column is not None:
            return column
    builder = ColumnBuilder(name, field)
    builder.append_values(values)
    return builder.finish(is_sequence=is_sequence, infer=False, like=like)


def _are_floats(arrays: Sequence[Any]) -> bool:
    """Tell whether the arrays are float32 of one rank, and none is empty, as decoded recordings are."""
    return all(each.dtype == np.float32 and each.size and each.ndim == arrays[0].ndim for each in arrays)


def _as_before(values: Sequence[Any], field: Field, like: ArrayType) -> Column | None:
    """Return the column of host tensors that all have the type `like`, as one call to C tells, or else None."""
    dtype, storage_dtype, shape = like
    ragged = shape.count(RAGGED)
    if not host.BUILT or ragged > 1 or dtype.is_complex or storage_dtype != dtype or field.storage_dtype:
        return None
    samples = tuple(values)
    if (found := host.extension.scan(samples, torch.Tensor, dtype, shape, _EXCHANGE)) is None:
        return None
    words = np.frombuffer(found, np.int64)
    addresses, offsets = words[: len(samples)], words[len(samples) :] if ragged else None
    return Column(_no_values(dtype), dtype, shape, offsets, None, CPU, {}, samples, addresses)


@functools.cache
def _no_values(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=CPU)


def _of_tensors(name: str, tensors: Sequence[torch.Tensor], field: Field, is_sequence: bool) -> Column | None:
    """Return a column that leaves the tensors where they are, or None if they differ or must be converted."""
    kinds = set(map(_KIND, tensors))
    dtype, device, rank, layout, is_nested = kinds.pop()
    if kinds or layout != torch.strided or is_nested or field.storage_dtype or field.dtype not in (None, dtype):
        return None
    sizes = itertools.chain.from_iterable(map(_SHAPE, tensors))
    shapes = np.fromiter(sizes, np.int64, len(tensors) * rank).reshape(len(tensors), rank)
    if rank and not np.count_nonzero(shapes):
        return None
    axes = find_axes(name, shapes, range(len(tensors)), field, is_sequence=is_sequence, infer=False)
    column = Column.of(torch.empty(0, dtype=dtype, device=device), dtype, shapes, axes, device)
    column.samples = tuple(tensors)
    return column
