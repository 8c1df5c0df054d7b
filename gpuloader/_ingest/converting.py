"""Giving values the dtypes and axes that their `Field` asks for, whether they are being read or already stored."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch

from gpuloader._dtypes import from_storage, is_pcm
from gpuloader._errors import BadSample, DataError
from gpuloader._field import Field, array_options
from gpuloader._ingest import table
from gpuloader._ingest.axes import declared_axes, find_axes
from gpuloader._schema import casts, declared, leaves
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Columns, verify
from gpuloader._types import Ints


def converted(
    name: str,
    blocks: Callable[[], Iterable[torch.Tensor]],
    dtype: torch.dtype,
    storage: torch.dtype,
    sizes: Callable[[], Ints],
    first: int = 0,
) -> Iterator[torch.Tensor]:
    """Yield each flat block as a field of `dtype` stores it in `storage`. Raises `BadSample` if a value would change.

    Args:
        blocks: Gives the elements of successive samples. It is called again if some are clipped.
        sizes: Gives how many elements each of those samples has.
        first: The index of the first sample.
    """
    start = clipped = 0

    def sample_at(position: int) -> int:
        return first + int(sizes().cumsum().searchsorted(start + position, side="right"))

    for block in blocks():
        values = casts.cast(block, dtype, name, "dtype", sample_at)
        if (block.dtype, dtype) == (torch.int64, torch.float64):
            for at in ((values >= 2.0**63) | (values.long() != block)).nonzero()[:1, 0].tolist():
                raise BadSample(name, sample_at(at), leaves.inexact_in_float64(int(block[at])))
        stored, count = casts.to_storage(values, storage, name, sample_at)
        start, clipped = start + len(block), clipped + count
        yield stored
    if clipped:
        counts = sizes()
        casts.check_clipping(name, (block.real for block in blocks()), counts, first + np.arange(len(counts)))


def with_dtypes(name: str, column: Column, dtype: torch.dtype, storage: torch.dtype | None, first: int = 0) -> Column:
    """Return the column as a field of `dtype` stores it. The values are copied only if their bits change."""
    storage = storage or dtype
    casts.check_storage(name, storage, dtype)
    same_scale = is_pcm(storage, dtype) == is_pcm(column.values.dtype, column.dtype)
    if storage == column.values.dtype and same_scale and (dtype == column.dtype or dtype.is_signed):
        return dataclasses.replace(column, dtype=dtype)  # Widening loses nothing.
    verify(column)
    values = torch.empty(len(column.values), dtype=storage, device="cpu")
    step = table.MAX_BYTES // column.dtype.itemsize + 1
    starts = range(0, len(values), step)

    def blocks() -> Iterator[torch.Tensor]:
        return (from_storage(column.values[start : start + step].cpu(), column.dtype) for start in starts)

    def sizes() -> Ints:
        return column.elements_at(np.arange(column.samples_at(len(values) - 1) + 1))

    for start, block in zip(starts, converted(name, blocks, dtype, storage, sizes, first), strict=True):
        values[start : start + step] = block
    return dataclasses.replace(column, values=values, dtype=dtype)


def fitted(columns: Columns, fields: Mapping[str, Field], count: int) -> Columns:
    """Return the columns as reading their `count` samples with `fields` would have made them. Raises `BadSample`."""
    sequences, result = declared.sequences(fields), dict(columns)
    for name, column in columns.items():
        if isinstance(column, Column):
            column = _with_axes(name, column, fields[name], count, is_sequence=name in sequences)
            result[name] = with_dtypes(name, column, fields[name].dtype or column.dtype, fields[name].storage_dtype)
        elif (options := array_options(fields[name])) or name in sequences:
            raise DataError(
                f"field {name!r} holds objects, which can only ride along in a list. "
                f"Drop {', '.join(options) or 'the alignment with it'}."
            )
    return result


def _with_axes(name: str, column: Column, field: Field, count: int, *, is_sequence: bool) -> Column:
    """Return the column with the ragged axes of `field`. Samples are in C order, so the values stay as they are."""
    axes = ragged_axes(column.shape)
    if field.axis is None:
        if not axes and not is_sequence:
            return column
    elif axes == declared_axes(name, field.axis, len(column.shape)):
        return column
    shapes = column.shapes_at(np.arange(count))
    axes = find_axes(name, shapes, range(count), field, is_sequence=is_sequence, infer=True)
    return dataclasses.replace(Column.of(column.values, column.dtype, shapes, axes, None), checks=column.checks)
