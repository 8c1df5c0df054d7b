"""Writing a dataset to a file."""

import dataclasses
from collections.abc import Callable, Iterable

import torch

from gpuloader._errors import naming, naming_samples
from gpuloader._field import Field
from gpuloader._ingest.table import labeller
from gpuloader._saved import atomic, container, description, objects
from gpuloader._saved.file import SavedFile
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column, verify
from gpuloader._storage.scattered import Values
from gpuloader._storage.stored import Stored


def save(
    stored: Stored,
    path: str,
    *,
    overwrite: bool = True,
    blocks_of: Callable[[str], Iterable[bytes]] | None = None,
    part: description.Part | None = None,
) -> None:
    """Write `stored` to `path`. If `blocks_of` is given, it supplies each array field's bytes in its column's place."""
    store, schema = stored.store, stored.schema
    store.check_usable()
    verify(*store.columns().values())
    fields = {name: _portable(name, schema) for name in schema.fields}
    outputs = _by_name(schema)
    streams = {f"{name}/values": blocks_of(name) for name in schema.specs} if blocks_of else {}
    with naming(f"cannot save {path}"):
        described = description.Description(
            store.count, schema.structure, fields, schema.types, outputs, part, schema.sample_rates
        )
        text, tensors = description.encode(described), _tensors(stored)
        with atomic.replacing(path, overwrite=overwrite) as file:
            container.write(file, text, tensors, streams)
            SavedFile(file, path)  # A file that is over one of the reader's limits must not replace a good one.


def _by_name(schema: Schema) -> tuple[str, ...] | dict[str, str] | None:
    """Return the outputs with names for positions, and as a mapping only if one is renamed."""
    names = schema.named_outputs
    return tuple(names) if names is not None and list(names) == list(names.values()) else names


def _portable(name: str, schema: Schema) -> Field:
    """Return the options to save. A field that is held because of its source's device gets `device="cpu"`."""
    field, spec = schema.fields[name], schema.specs.get(name)
    held_unasked = spec is not None and spec.target.held and field.device is None
    return dataclasses.replace(field, device="cpu") if held_unasked else field


def _tensors(stored: Stored) -> dict[str, Values]:
    columns, tensors = stored.store.columns(), {}
    for name in stored.schema.fields:
        if isinstance(column := columns[name], Column):
            tensors[f"{name}/values"] = column.values
            parts = [("offsets", column.offsets), ("sizes", column.sizes)]
        else:
            with naming_samples(labeller(columns)):
                parts = list(objects.encode(name, column).items())
        tensors |= {f"{name}/{part}": torch.from_numpy(array).reshape(-1) for part, array in parts if array is not None}
    return tensors
