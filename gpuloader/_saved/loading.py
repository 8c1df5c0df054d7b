"""A store over a mapped file."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from gpuloader._errors import DataError, naming, naming_samples
from gpuloader._ingest.checks import schema_of
from gpuloader._saved import overrides
from gpuloader._saved.file import SavedFile
from gpuloader._schema import declared
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Columns
from gpuloader._storage.store import Store


def load(
    file: SavedFile,
    fields: declared.Fields,
    *,
    names: Sequence[str] | None,
    outputs: Sequence[Any] | None,
    device: torch.device | None,
    memory_limit: int | float,
) -> Store:
    saved = file.description
    with naming(file.path), naming_samples(file.label):
        if names is not None and (saved.structure.kind != "tuple" or tuple(names) != saved.structure.keys):
            raise DataError(f"its fields were named when it was saved, as {list(saved.fields)}. Leave names out.")
        if not saved.samples:  # As for an empty source, there is nothing to match these to.
            fields, outputs = {}, None
        merged = overrides.merged(saved.fields, declared.by_name(fields, saved.structure))
        columns = overrides.fitted(file.columns, merged, saved.samples)
        schema = schema_of(saved.structure, merged, columns, saved.outputs if outputs is None else outputs, device)
    schema.warn_of_labels_padded_with_a_class()
    return Store(schema, columns, saved.samples, memory_limit, (os.path.realpath(file.path), file.container.identity))


def mapped_again(path: str, identity: str, schema: Schema) -> Columns:
    """The columns of a dataset that was loaded from this file before, maybe in another process."""
    file = SavedFile.open(path)
    with naming(path), naming_samples(file.label):
        if file.container.identity != identity:
            raise DataError("it was replaced after this dataset was loaded from it. Load it again.")
        return overrides.fitted(file.columns, schema.fields, file.description.samples)
