"""Laying the caller's options over the saved ones, and making the saved columns fit the result."""

import contextlib
import dataclasses
from collections.abc import Mapping

import torch

from gpuloader._errors import BadSample, DataError, naming
from gpuloader._field import Field, array_options, given
from gpuloader._ingest.axes import declared_axes, find_axes
from gpuloader._ingest.builder import check_storage, misfit_problem
from gpuloader._saved.container import BLOCK_BYTES
from gpuloader._schema import casts, declared
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Objects

_YIELDING = ("pad_value", "pad_to", "pad_to_multiple", "pad_side", "batch_first", "mask", "lengths_device")
"""None means "as saved", so nothing can unset these. They give way to an option that rules them out."""


def merged(saved: Mapping[str, Field], overrides: Mapping[str, Field]) -> dict[str, Field]:
    fields = {}
    for name, field in saved.items():
        with naming(f"field {name!r}"):
            fields[name] = _merged(field, overrides[name]) if given(overrides[name]) else field
    return fields


def _merged(saved: Field, override: Field) -> Field:
    kept = {option: value for option, value in given(saved).items() if option not in given(override)}
    if "storage_dtype" in kept and override.dtype and not casts.is_narrower(kept["storage_dtype"], override.dtype):
        del kept["storage_dtype"]
    field = dataclasses.replace(override, **{option: kept[option] for option in kept if option not in _YIELDING})
    for option in (option for option in _YIELDING if option in kept):
        with contextlib.suppress(DataError):
            field = dataclasses.replace(field, **{option: kept[option]})
    return field


def fitted(
    columns: Mapping[str, Column | Objects], fields: Mapping[str, Field], count: int
) -> dict[str, Column | Objects]:
    """The columns as reading the samples with `fields` would have made them. Raises `BadSample`."""
    sequences = declared.sequences(fields)
    result = dict(columns)
    for name, column in columns.items():
        if isinstance(column, Column):
            column = _with_axes(name, column, fields[name], count, is_sequence=name in sequences)
            result[name] = _with_dtypes(name, column, fields[name])
        else:
            _check_rides_along(name, fields[name], is_sequence=name in sequences)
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
    return Column.of(column.values, column.dtype, shapes, axes, None)


def _with_dtypes(name: str, column: Column, field: Field) -> Column:
    dtype = field.dtype or column.dtype
    storage_dtype = field.storage_dtype or dtype
    check_storage(name, storage_dtype, dtype)
    if storage_dtype == column.values.dtype and (dtype == column.dtype or dtype.is_signed):  # Widening loses nothing.
        return dataclasses.replace(column, dtype=dtype)
    values = torch.empty(len(column.values), dtype=storage_dtype, device="cpu")
    step = BLOCK_BYTES // column.dtype.itemsize
    for start in range(0, len(values), step):
        block = column.values[start : start + step].to(column.dtype)
        for option, target in (("dtype", dtype), ("storage_dtype", storage_dtype)):
            try:
                block = casts.cast(block, target)
            except casts.Misfit as misfit:
                index = int(column.samples_at(start + misfit.position))
                raise BadSample(name, index, misfit_problem(misfit, option, target)) from None
        values[start : start + step] = block
    return dataclasses.replace(column, values=values, dtype=dtype)


def _check_rides_along(name: str, field: Field, *, is_sequence: bool) -> None:
    options = array_options(field)
    if options or is_sequence:
        raise DataError(
            f"field {name!r} holds objects, which can only ride along in a list. "
            f"Drop {', '.join(options) or 'the alignment with it'}."
        )
