"""The plain values that a pickled dataset holds. They name no private class, and carry a version."""

from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import to_bytes
from gpuloader._errors import check_version
from gpuloader._ingest.checks import twins_in
from gpuloader._ingest.rates import stored_rates
from gpuloader._saved import loading, parts
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import ArrayType, Target
from gpuloader._schema.structure import Node
from gpuloader._schema.twins import Twins
from gpuloader._storage.column import Column, Columns, verify
from gpuloader._storage.stored import Stored

VERSION = 1


def state_of(stored: Stored) -> dict[str, Any]:
    """Return a dataset's state. That of a loaded one has only the file's path and identity, and no values."""
    store = stored.store
    columns = {} if store.file or store.closed else store.columns()
    verify(*columns.values())
    return {
        "version": VERSION,
        "samples": store.count,
        "memory_limit": store.memory_limit,
        "closed": store.closed,
        "file": store.file,
        "shard": stored.is_shardable,
        "sample_rates": dict(stored.schema.sample_rates),
        "columns": {name: _plain(column) for name, column in columns.items()},
        **plain_schema(stored.schema),
    }


def stored_from(state: dict[str, Any]) -> Stored:
    """Rebuild a dataset from its state. It starts on the host, and goes to the devices of the process that uses it."""
    check_version("pickled dataset", state["version"], VERSION)
    schema = schema_from(state)
    types = schema.types
    columns: Columns = {
        name: _column(types[name], *each) if name in types else each for name, each in state["columns"].items()
    }
    if state["file"] and not state["closed"]:
        path, identity = state["file"]
        columns = loading.mapped_again(parts.open_saved(path, schema.fields), identity, schema)
    if not state["closed"]:
        schema = schema_from(state, twins_in(schema.fields, columns))
    schema = schema.at_rates(stored_rates(state.get("sample_rates", {}), columns))
    stored = Stored.of(
        schema, columns, state["samples"], state["memory_limit"], state["file"], shard=state.get("shard", False)
    )
    stored.store.closed = state["closed"]
    return stored


def plain_schema(schema: Schema) -> dict[str, Any]:
    return {
        "structure": _plain_structure(schema.structure),
        "fields": dict(schema.fields),
        "types": {name: (each.dtype, each.storage_dtype, each.shape) for name, each in schema.specs.items()},
        "targets": {name: (each.target.device, each.target.held) for name, each in schema.specs.items()},
        "outputs": schema.outputs,
        "device": schema.device,
    }


def schema_from(state: dict[str, Any], twins: Twins = ()) -> Schema:
    types = {name: ArrayType(*each) for name, each in state["types"].items()}
    targets = {name: Target(*each) for name, each in state["targets"].items()}
    structure = _structure(*state["structure"])
    return Schema.of(structure, state["fields"], types, targets, state["outputs"], state["device"], twins)


def _plain(column: Any) -> Any:
    """Return a column with its values as bytes. Sending a tensor to a process would move it into shared memory."""
    if not isinstance(column, Column):
        return column if isinstance(column, np.ndarray) else column.take(np.arange(len(column)))
    return np.frombuffer(to_bytes(column.values[:].cpu()), np.uint8), column.offsets, column.sizes


def _column(array: ArrayType, raw: Any, offsets: Any, sizes: Any) -> Column:
    values = torch.empty(len(raw) // array.storage_dtype.itemsize, dtype=array.storage_dtype, device="cpu")
    to_bytes(values)[:] = raw.data
    return Column(values, array.dtype, array.shape, offsets, sizes)


def _plain_structure(node: Node) -> tuple[Any, ...]:
    return node.name, node.kind, node.keys, [_plain_structure(child) for child in node.children], node.container


def _structure(name: str, kind: Any, keys: tuple[Any, ...], children: list[Any], container: Any) -> Node:
    return Node(name, kind, keys, tuple(_structure(*child) for child in children), container)
