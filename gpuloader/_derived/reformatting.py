"""Giving stored columns another `Format`: for a new dataset, or for one loader's batches."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, final

import torch

from gpuloader import _runtime
from gpuloader._dtypes import is_pcm
from gpuloader._errors import DataError, naming_samples
from gpuloader._field import Field, given
from gpuloader._gather.gatherer import Gatherer
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.converting import fitted
from gpuloader._ingest.table import labeller
from gpuloader._schema import casts, declared
from gpuloader._schema.format import Format
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column, Columns, unattached
from gpuloader._storage.store import Store
from gpuloader._storage.stored import Stored


def reformatted(
    old: Stored,
    fields: declared.Fields,
    outputs: Outputs | None,
    device: torch.device | None,
    memory_limit: int | float,
) -> Stored:
    """Return a new dataset with the columns, file and sharding of `old`, and the given options laid over its own."""
    old.store.check_usable()
    like, stored = old.schema, old.store.columns()
    if device is not None:  # It moves every field but the held ones.
        like = dataclasses.replace(like, specs={name: each for name, each in like.specs.items() if each.target.held})
    new = Format.of(old.schema).overridden(fields, outputs, old.schema.types)
    with naming_samples(labeller(stored)):
        columns = fitted({name: unattached(column) for name, column in stored.items()}, new.fields, old.count)
        schema = schema_of(new.structure, new.fields, columns, new.outputs, device or like.device, like)
    return derived(old, schema.at_rates(like.sample_rates), columns, unconverted(columns, stored), memory_limit)


@final
class LoaderFormat:
    """A loader's own `fields` and `outputs`, by which it gathers from its datasets' stores. Nothing is copied."""

    def __init__(self, fields: declared.Fields, outputs: Outputs | None) -> None:
        self._fields, self._outputs = dict(fields), copy.copy(outputs)
        self._schemas: weakref.WeakKeyDictionary[Store, Schema] = weakref.WeakKeyDictionary()
        self._gatherers: weakref.WeakKeyDictionary[Gatherer, Gatherer] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderFormat, (self._fields, self._outputs)

    def schema_of(self, stored: Stored) -> Schema:
        """Return the schema of the loader's batches of `stored`.

        Raises:
            DataError: An option would change how a field is stored, or does not fit the samples.
        """
        if (schema := self._schemas.get(stored.store)) is None:
            schema = self._schemas[stored.store] = _schema_for_loader(stored, self._fields, self._outputs)
            stored.store.loader_schemas[repr((self._fields, self._outputs))] = schema
        return schema

    def gatherer_for(self, own: Gatherer) -> Gatherer:
        """Return a gatherer of the loader's batches, over the same stores as a dataset's `own` gatherer."""
        if own not in self._gatherers:
            self._gatherers[own] = Gatherer(own.members, Schema.joined(list(map(self.schema_of, own.members))))
        return self._gatherers[own]


def _schema_for_loader(stored: Stored, fields: declared.Fields, outputs: Outputs | None) -> Schema:
    old, store = stored.schema, stored.store
    if not stored.count:
        return old
    columns: Columns = {**{name: store.column(name) for name in old.specs}, **store.objects}
    asked = declared.by_name(fields, old.structure)
    for name in old.specs:
        if (option := _option_about_storage(stored, name, asked[name])) is not None:
            raise _storage_error(name, f"{option}={getattr(asked[name], option)!r}", asked)
    # Whatever dtype is delivered, the values stay in the one that they are stored in.
    as_stored = {
        name: dataclasses.replace(field, storage_dtype=old.specs[name].storage_dtype)
        for name, field in asked.items()
        if name in old.specs and field.dtype not in (None, old.specs[name].dtype)
    }
    new = Format.of(old).overridden(asked | as_stored, outputs, old.types)
    with naming_samples(labeller(columns)):
        columns = fitted(columns, new.fields, stored.count)
        for name, column in columns.items():
            if isinstance(column, Column) and column.shape != old.specs[name].shape:
                raise _storage_error(name, "a new ragged axis", asked)
        return schema_of(new.structure, new.fields, columns, new.outputs, old.device, old).at_rates(old.sample_rates)


def _option_about_storage(stored: Stored, name: str, field: Field) -> str | None:
    """Return the first option of `field` that would convert or move the stored values. Restating one is harmless."""
    spec, wish = stored.schema.specs[name], stored.store.wishes[name]
    dtype, storage = field.dtype or spec.dtype, spec.storage_dtype
    same_scale = is_pcm(storage, dtype) == is_pcm(storage, spec.dtype)
    device = wish.device if field.device is None else _runtime.parse_device(field.device)
    changes = {
        "storage_dtype": field.storage_dtype not in (None, storage),
        "home": field.home not in (None, wish.home),
        "dtype": dtype != spec.dtype and not (casts.can_store(storage, dtype) and same_scale and dtype.is_signed),
        "device": device != wish.device and not device == _runtime.CPU == _runtime.concrete(wish.device),
    }
    return next((option for option, changed in changes.items() if changed), None)


def _storage_error(name: str, cause: str, fields: Mapping[str, Field]) -> DataError:
    options = {key: field for key, field in fields.items() if given(field)}
    return DataError(
        f"field {name!r}: {cause} changes how the field is stored, which a loader cannot do. Give it to the dataset, "
        f"as in GPUDataset(data, fields={options!r}), which keeps the dataset's other options."
    )


def derived(old: Stored, schema: Schema, columns: Columns, shared: set[str], memory_limit: int | float) -> Stored:
    """Return a new dataset of `columns`, of which the `shared` ones use the memory of `old`."""
    new = Stored.of(schema, columns, old.count, memory_limit, shard=old.is_shardable)
    old.store.note_shared(new.store, shared)
    new.store.file = old.store.file if shared == columns.keys() == old.schema.fields.keys() else None
    return new


def unconverted(columns: Columns, before: Columns) -> set[str]:
    """Return the names of those `columns` for which `fitted` kept the values that they had `before`."""
    return {name for name in columns if getattr(columns[name], "values", None) is getattr(before[name], "values", None)}
