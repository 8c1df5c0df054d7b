"""Giving stored columns another `Format`: for a new dataset, or for one loader's batches."""

import dataclasses
from collections.abc import Callable

import torch

from gpuloader._errors import naming_samples
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.chunk import label_in
from gpuloader._ingest.refitting import fitted
from gpuloader._schema import declared
from gpuloader._schema.format import Format
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column, Columns, unattached
from gpuloader._storage.stored import Stored


def reformatted(
    old: Stored,
    fields: declared.Fields,
    outputs: Outputs | None,
    device: torch.device | None,
    memory_limit: int | float,
) -> Stored:
    """Return a new dataset with these options laid over those of `old`. It keeps the columns, file and sharding."""
    old.store.check_usable()
    like, stored = old.schema, old.store.columns()
    if device is not None:  # It moves every field but the held ones.
        like = dataclasses.replace(like, specs={name: each for name, each in like.specs.items() if each.target.held})
    new = Format.of(old.schema).overridden(fields, outputs)
    with naming_samples(labeller(stored)):
        columns = fitted({name: unattached(column) for name, column in stored.items()}, new.fields, old.count)
        schema = schema_of(new.structure, new.fields, columns, new.outputs, device or like.device, like)
    return derived(old, schema.at_rates(like.sample_rates), columns, unconverted(columns, stored), memory_limit)


def derived(old: Stored, schema: Schema, columns: Columns, shared: set[str], memory_limit: int | float) -> Stored:
    """Return a new dataset of `columns`, of which the `shared` ones use the memory of `old`."""
    new = Stored.of(schema, columns, old.count, memory_limit, shard=old.is_shardable)
    old.store.share_with(new.store, shared)
    new.store.file = old.store.file if shared == columns.keys() == old.schema.fields.keys() else None
    return new


def unconverted(columns: Columns, before: Columns) -> set[str]:
    """Return the names of those `columns` for which `fitted` kept the values that they had `before`."""
    return {name for name in columns if getattr(columns[name], "values", None) is getattr(before[name], "values", None)}


def labeller(columns: Columns) -> Callable[[int], object]:
    """Return a function from a sample's index to its file or name, for an error."""
    return lambda index: label_in({name: each[index] for name, each in columns.items() if not isinstance(each, Column)})
