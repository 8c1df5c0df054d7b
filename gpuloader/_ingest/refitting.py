"""Giving stored columns another `Format`. Values are copied only if the dtype that they are stored in changes."""

import dataclasses
from collections.abc import Mapping

from gpuloader._errors import DataError
from gpuloader._field import Field, array_options
from gpuloader._ingest.axes import declared_axes, find_axes
from gpuloader._ingest.converting import with_dtypes
from gpuloader._schema import declared
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Columns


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
    shapes = column.shapes(count)
    axes = find_axes(name, shapes, range(count), field, is_sequence=is_sequence, infer=True)
    return dataclasses.replace(Column.of(column.values, column.dtype, shapes, axes, None), checks=column.checks)
