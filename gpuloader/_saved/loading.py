"""A store over a mapped file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuloader._errors import DataError, naming_samples
from gpuloader._saved import overrides
from gpuloader._saved.container import naming
from gpuloader._saved.file import SavedFile
from gpuloader._store import declared
from gpuloader._store.column import Column, Objects
from gpuloader._store.schema import Schema
from gpuloader._store.store import Store

_CALLER = 4
"""The stack level of the user's call, seen from `load`."""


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
        schema = Schema.of(saved.structure, merged, columns, saved.outputs if outputs is None else outputs, device)
    schema.warn_of_labels_padded_with_a_class(_CALLER)
    return MappedStore(file, schema, columns, memory_limit)


class MappedStore(Store):
    """It pickles as its file's path and identity, so that every process maps the same pages."""

    def __init__(
        self, file: SavedFile, schema: Schema, columns: Mapping[str, Column | Objects], memory_limit: int | float
    ) -> None:
        super().__init__(schema, columns, file.description.samples, memory_limit)
        self._path, self._identity = os.path.realpath(file.path), file.container.identity

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "arrays": {}, "objects": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.closed:
            return
        file = SavedFile.open(self._path)
        with naming(self._path), naming_samples(file.label):
            if file.container.identity != self._identity:
                raise DataError("it was replaced after this dataset was loaded from it. Load it again.")
            columns = overrides.fitted(file.columns, self.schema.fields, self.count)
        Store.__init__(self, self.schema, columns, self.count, self.memory_limit)
