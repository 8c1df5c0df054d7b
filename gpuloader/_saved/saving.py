"""Writing a store to a file."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import to_bytes
from gpuloader._errors import naming, naming_samples
from gpuloader._field import Field
from gpuloader._ingest.chunk import label_in
from gpuloader._saved import atomic, container, description, objects
from gpuloader._saved.container import Section
from gpuloader._saved.file import SavedFile
from gpuloader._schema.declared import name_of
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column
from gpuloader._storage.store import Store


def save(
    store: Store, path: str, *, overwrite: bool = True, blocks_of: Callable[[str], Iterable[bytes]] | None = None
) -> None:
    """`blocks_of` is another way to an array field's bytes than through its column."""
    store.check_usable()
    with naming(f"cannot save {path}"):
        described = description.encode(_description(store))
        sections = dict(_sections(store, blocks_of))
        with atomic.replacing(path, overwrite=overwrite) as file:
            container.write(file, described, sections)
            SavedFile(file, path)  # A file that is over one of the reader's limits must not replace a good one.


def _description(store: Store) -> description.Description:
    schema = store.schema
    return description.Description(
        store.count,
        schema.structure,
        {name: _portable(name, schema) for name in schema.fields},
        schema.types,
        schema.outputs and tuple(name_of(key, schema.structure) for key in schema.outputs),
    )


def _portable(name: str, schema: Schema) -> Field:
    """Where the source's tensors were is not saved, so a field that is held for that reason has to say so."""
    field, spec = schema.fields[name], schema.specs.get(name)
    held_unasked = spec is not None and spec.target.held and field.device is None
    return dataclasses.replace(field, device="cpu") if held_unasked else field


def _sections(store: Store, blocks_of: Callable[[str], Iterable[bytes]] | None) -> Iterator[tuple[str, Section]]:
    columns = store.columns()
    others = {name: column for name, column in columns.items() if not isinstance(column, Column)}
    for name in store.schema.fields:
        parts: dict[str, Any]
        if not isinstance(column := columns[name], Column):
            with naming_samples(lambda index: label_in({key: each[index] for key, each in others.items()})):
                parts = objects.encode(name, column)
        else:
            values, parts = column.values, {"offsets": column.offsets, "sizes": column.sizes}
            blocks = _blocks(values) if blocks_of is None else blocks_of(name)
            yield f"{name}/values", Section(values.dtype, values.nbytes, blocks)
        for part, array in parts.items():
            if array is not None:
                dtype = torch.int64 if array.dtype == np.int64 else torch.uint8
                yield f"{name}/{part}", Section(dtype, array.nbytes, [array.reshape(-1).data])


def _blocks(values: torch.Tensor) -> Iterator[memoryview]:
    """A field on a device never needs room on the host all at once."""
    step = container.BLOCK_BYTES // values.dtype.itemsize
    return (to_bytes(values[start : start + step].cpu()) for start in range(0, len(values), step))
