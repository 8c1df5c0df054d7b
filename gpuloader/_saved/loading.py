"""A store over a mapped file, with the caller's options laid over the saved ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuloader._dtypes import from_storage, is_pcm
from gpuloader._errors import DataError, naming, naming_samples
from gpuloader._field import Field, array_options, given, overridden
from gpuloader._ingest.axes import declared_axes, find_axes
from gpuloader._ingest.checks import schema_of
from gpuloader._saved.container import BLOCK_BYTES
from gpuloader._saved.file import Saved
from gpuloader._schema import casts, declared
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Columns, verify
from gpuloader._storage.sharding import ShardedStore
from gpuloader._storage.store import Store

_VERIFIED_AT_ONCE = 16 << 20
"""A dataset of up to so many bytes is verified when it is loaded, which takes a few milliseconds."""


def load(
    file: Saved,
    fields: declared.Fields,
    *,
    names: Sequence[str] | None,
    outputs: Outputs | None,
    device: torch.device | None,
    memory_limit: int | float,
) -> Store:
    saved = file.description
    if file.nbytes <= _VERIFIED_AT_ONCE:
        file.verify()
    with naming(file.path), naming_samples(file.label):
        if names is not None and (saved.structure.kind != "tuple" or tuple(names) != saved.structure.keys):
            raise DataError(f"its fields were named when it was saved, as {list(saved.fields)}. Leave names out.")
        if not saved.samples:  # As for an empty source, there is nothing to match these to.
            fields, outputs = {}, None
        merged = dict(saved.fields)
        for name, override in declared.by_name(fields, saved.structure).items():
            if given(override):
                is_audio = name in saved.arrays and is_pcm(saved.arrays[name].storage_dtype, saved.arrays[name].dtype)
                with naming(f"field {name!r}"):
                    merged[name] = _merged(merged[name], override, is_audio=is_audio)
        columns = _fitted(file, merged)
        schema = schema_of(saved.structure, merged, columns, saved.outputs if outputs is None else outputs, device)
    schema = schema.at_rates(saved.sample_rates)
    schema.warn_of_labels_padded_with_a_class()
    return (ShardedStore if file.shard else Store)(schema, columns, saved.samples, memory_limit, file.origin)


def mapped_again(file: Saved, identity: Any, schema: Schema) -> Columns:
    """The columns of a dataset that was loaded from this file before, maybe in another process."""
    with naming(file.path), naming_samples(file.label):
        if file.origin[1] != identity:
            raise DataError("it was replaced after this dataset was loaded from it. Load it again.")
        return _fitted(file, schema.fields)


def _merged(saved: Field, override: Field, *, is_audio: bool) -> Field:
    suits = casts.can_store if is_audio else casts.is_narrower  # Narrow integers do not become audio.
    if saved.storage_dtype and override.dtype and not suits(saved.storage_dtype, override.dtype):
        saved = dataclasses.replace(saved, storage_dtype=None)
    return overridden(saved, override)


def _fitted(file: Saved, fields: Mapping[str, Field]) -> Columns:
    """The columns as reading the samples with `fields` would have made them. Raises `BadSample`."""
    sequences, columns = declared.sequences(fields), dict(file.columns)
    for name, column in file.columns.items():
        if isinstance(column, Column):
            column = _with_axes(name, column, fields[name], file.description.samples, is_sequence=name in sequences)
            columns[name] = with_dtypes(name, column, fields[name])
        elif (options := array_options(fields[name])) or name in sequences:
            raise DataError(
                f"field {name!r} holds objects, which can only ride along in a list. "
                f"Drop {', '.join(options) or 'the alignment with it'}."
            )
    return columns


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
    step, clipped = BLOCK_BYTES // column.dtype.itemsize, 0
    for start in range(0, len(values), step):

        def sample_at(position: int, start: int = start) -> int:
            return int(column.samples_at(start + position))

        block = from_storage(column.values[start : start + step], column.dtype)
        block = casts.cast(block, dtype, name, "dtype", sample_at)
        values[start : start + step], count = casts.to_storage(block, storage_dtype, name, sample_at)
        clipped += count
    casts.warn_of_clipping(name, clipped)
    return dataclasses.replace(column, values=values, dtype=dtype)
