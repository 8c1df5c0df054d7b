"""Giving stored columns another `Format`. Values are copied only if the dtype that they are stored in changes."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from gpuloader._dtypes import from_storage, is_pcm
from gpuloader._errors import DataError
from gpuloader._field import Field, array_options
from gpuloader._ingest.axes import declared_axes, find_axes
from gpuloader._schema import casts, declared
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Columns, verify

_BLOCK_BYTES = 4 << 20


def fitted(columns: Columns, fields: Mapping[str, Field], count: int) -> Columns:
    """The columns as reading their `count` samples with `fields` would have made them. Raises `BadSample`."""
    sequences, result = declared.sequences(fields), dict(columns)
    for name, column in columns.items():
        if isinstance(column, Column):
            column = _with_axes(name, column, fields[name], count, is_sequence=name in sequences)
            result[name] = with_dtypes(name, column, fields[name])
        elif (options := array_options(fields[name])) or name in sequences:
            raise DataError(
                f"field {name!r} holds objects, which can only ride along in a list. "
                f"Drop {', '.join(options) or 'the alignment with it'}."
            )
    return result


def _with_axes(name: str, column: Column, field: Field, count: int, *, is_sequence: bool) -> Column:
    """Each sample is stored in C order whichever axes are ragged, so the values stay as they are."""
    axes = ragged_axes(column.shape)
    if field.axis is None:
        if not axes and not is_sequence:
            return column
    elif axes == declared_axes(name, field.axis, len(column.shape)):
        return column
    shapes = column.shapes(count)
    axes = find_axes(name, shapes, range(count), field, is_sequence=is_sequence, infer=True)
    return dataclasses.replace(Column.of(column.values, column.dtype, shapes, axes, None), checks=column.checks)


def with_dtypes(name: str, column: Column, field: Field) -> Column:
    dtype = field.dtype or column.dtype
    storage_dtype = field.storage_dtype or dtype
    casts.check_storage(name, storage_dtype, dtype)
    same_scale = is_pcm(storage_dtype, dtype) == is_pcm(column.values.dtype, column.dtype)
    if storage_dtype == column.values.dtype and same_scale and (dtype == column.dtype or dtype.is_signed):
        return dataclasses.replace(column, dtype=dtype)  # Widening loses nothing.
    verify(column)
    values = torch.empty(len(column.values), dtype=storage_dtype, device="cpu")
    step, clipped = _BLOCK_BYTES // column.dtype.itemsize, 0

    def blocks() -> Iterator[torch.Tensor]:
        for start in range(0, len(values), step):
            yield from_storage(column.values[start : start + step].cpu(), column.dtype)

    for number, block in enumerate(blocks()):

        def sample_at(position: int, start: int = number * step) -> int:
            return int(column.samples_at(start + position))

        block = casts.cast(block, dtype, name, "dtype", sample_at)
        values[number * step : (number + 1) * step], count = casts.to_storage(block, storage_dtype, name, sample_at)
        clipped += count
    if clipped:
        samples = np.arange(column.samples_at(len(values) - 1) + 1)
        casts.check_clipping(name, blocks(), column.elements_at(samples), samples)
    return dataclasses.replace(column, values=values, dtype=dtype)
