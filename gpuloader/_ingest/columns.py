"""Finding the columns of a source: through subsets and concatenations, down to tables and stored datasets.

A library is looked for among the modules already imported, since a source cannot come from any other.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader._dtypes import from_storage
from gpuloader._errors import DataError
from gpuloader._ingest import cells, table
from gpuloader._ingest.cells import Tables, tables_from
from gpuloader._ingest.table import Arrays, Piece
from gpuloader._schema import leaves
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, verify
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints

ColumnReader: TypeAlias = Callable[[Ints, Node], Tables]
"""Reads a source's rows with the given indices, in that order, as tables of the given structure.

A source of our own has one as its method `_read_columns`.
"""


def store_of(source: Any) -> Stored | None:
    """Return what a `GPUDataset` holds, or None for any other source, or a subclass that fetches in its own way."""
    return source._stored if is_stock(source, "gpuloader", "GPUDataset") else None


def inside(dataset: Any) -> list[Any]:
    """Return the datasets that a `Subset` or a `ConcatDataset` is made of. Any other dataset has none."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset) else []


def nested(dataset: Any) -> list[Any]:
    """Return a dataset and every dataset inside it, each before its own parts."""
    return [dataset, *(inner for part in inside(dataset) for inner in nested(part))]


def refuse_masks(dataset: Any) -> None:
    """Refuse a `Subset` whose indices are booleans, which torch would take for samples 0 and 1."""
    for first in (part.indices[0] for part in nested(dataset) if isinstance(part, Subset) and len(part.indices)):
        if isinstance(first, bool | np.bool_) or getattr(first, "dtype", None) is torch.bool:
            raise DataError("a Subset takes indices, not a mask. Pass torch.as_tensor(mask).nonzero()[:, 0].")


def as_rows(source: Any) -> Any:
    """Return the source, with each Arrow table or `DataFrame` in it wrapped so that an index gives a row."""
    if is_stock(source, "datasets.table", "Table"):
        return as_rows(source.table)
    if is_stock(source, "pyarrow", "RecordBatch"):
        return as_rows(sys.modules["pyarrow"].Table.from_batches([source]))
    if is_stock(source, "pyarrow", "Table"):
        from gpuloader._ingest.arrow import TableRows

        return TableRows(source)
    if is_stock(source, "pandas", "DataFrame"):
        from gpuloader._ingest.frames import FrameRows

        return FrameRows(source)
    if is_stock(source, "torch.utils.data", "Subset"):
        refuse_masks(source)
        rows = as_rows(source.dataset)
        return source if rows is source.dataset else Subset(rows, source.indices)
    if is_stock(source, "torch.utils.data", "ConcatDataset"):
        parts = [as_rows(part) for part in source.datasets]
        return source if list(map(id, parts)) == list(map(id, source.datasets)) else ConcatDataset(parts)
    return source


def reader_of(source: Any, *, decodes: bool) -> ColumnReader | None:
    """Return a way to read the columns of what `as_rows` gave, or None if it has only rows.

    Without `decodes`, a source with a column that must be decoded row by row also has only rows.
    """
    if (store := store_of(source)) is not None:
        return functools.partial(_from_store, store)
    if hasattr(type(source), "_read_columns"):
        return cast(ColumnReader, source._read_columns)
    if is_stock(source, "datasets", "Dataset"):
        from gpuloader._ingest import hugging_face

        return hugging_face.reader_of(source, decodes=decodes)
    if is_stock(source, "torch.utils.data", "Subset"):
        inner = reader_of(source.dataset, decodes=decodes)
        if inner is None or (chosen := _checked(source.indices, len(source.dataset))) is None:
            return None
        return lambda indices, structure: inner(chosen[indices], structure)
    if is_stock(source, "torch.utils.data", "ConcatDataset"):
        parts = [part for each in source.datasets if (part := reader_of(each, decodes=decodes)) is not None]
        if len(parts) == len(source.datasets):
            return functools.partial(_from_parts, parts, np.array([0, *source.cumulative_sizes]))
    return None


def is_stock(source: Any, module: str, name: str) -> bool:
    """Tell whether `source` is of the class `module.name`, or of a subclass that fetches and counts as it does."""
    base = getattr(sys.modules.get(module), name, None)
    if not isinstance(base, type) or not issubclass(type(source), base):
        return False
    if module == "datasets" and not hasattr(base, "with_format"):  # Many projects have their own datasets.py.
        return False
    hooks = (hook for hook in ("__getitem__", "__len__", "_getitem") if hasattr(base, hook))
    return all(getattr(type(source), hook) is getattr(base, hook) for hook in hooks)


def _checked(indices: Any, count: int) -> Ints | None:
    """Return a subset's indices counted from 0, or None if one is no plain index in range. Its row will say why."""
    if isinstance(indices, range):
        found = np.arange(indices.start, indices.stop, indices.step)
    elif isinstance(indices, list | tuple):
        if not all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, indices))):
            return None
        found = np.array(indices, dtype=None if indices else np.int64)
    elif (array := leaves.as_array(indices)) is not None and not array.dtype.is_floating_point:
        found = array.bits
    else:
        return None
    if found.ndim != 1 or found.dtype.kind not in "iu" or ((found < -count) | (found >= count)).any():
        return None
    return found.astype(np.int64) % max(count, 1)


def _from_parts(parts: Sequence[ColumnReader], firsts: Ints, indices: Ints, structure: Node) -> Tables:
    owners = firsts.searchsorted(indices, side="right") - 1
    turns = np.flatnonzero(np.diff(owners)) + 1
    if len(turns) < len(parts):
        for run, owner in zip(np.split(indices, turns), owners[np.append(0, turns)], strict=True):
            yield from parts[owner](run - firsts[owner], structure)
        return
    for some in cells.split(indices, -(-len(indices) // cells.PASSES)):
        by_part, order = cells.sorted_by_part(some, firsts)
        yield cells.reordered((each for part, rows in by_part for each in parts[part](rows, structure)), order)


def _from_store(stored: Stored, indices: Ints, structure: Node) -> Tables:
    for window in cells.split(indices, table.MAX_SAMPLES):
        stored.store.check_usable()
        columns, devices = stored.store.columns(), stored.devices()
        verify(*columns.values())
        arrays = [column for column in columns.values() if isinstance(column, Column)]
        nbytes = sum((each.elements_at(window) * each.dtype.itemsize for each in arrays), np.zeros_like(window))
        for samples in np.split(window, np.flatnonzero(np.diff(nbytes.cumsum() // table.MAX_BYTES)) + 1):
            pieces: dict[str, list[Piece]] = {}
            for name, column in columns.items():
                if isinstance(column, Column):
                    pieces[name] = [_stored_arrays(column, samples, devices[stored.schema.specs[name].target.device])]
                else:
                    pieces[name] = [column.take(samples).tolist()]
            yield from tables_from(stored.schema.structure.rebuild_all(pieces, 1)[0], len(samples), structure)


def _stored_arrays(column: Column, samples: Ints, device: torch.device) -> Arrays:
    """Return some samples of a column. `device`, where they are delivered, decides where a new dataset holds them."""
    if isinstance(column.values, torch.Tensor):
        stored = cells.gathered(column.values, column.starts_at(samples), column.starts_at(samples + 1)).cpu()
    else:
        stored = column.scattered(samples)[:]
    found = leaves.as_array(from_storage(stored, column.dtype))
    assert found is not None
    return Arrays(found.bits, column.shapes_at(samples), column.dtype, origin=device)
