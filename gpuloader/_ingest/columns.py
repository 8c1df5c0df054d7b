"""Finding the columns of a source: through subsets and concatenations, down to tables and stored datasets.

A library is looked for among the modules already imported, since a source cannot come from any other.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader._dtypes import from_storage
from gpuloader._ingest import block
from gpuloader._ingest.block import Arrays, Block, Cells, Kind, Values
from gpuloader._schema import leaves
from gpuloader._schema.spec import ragged_axes
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, verify
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints

if TYPE_CHECKING:
    import pyarrow as pa

Blocks: TypeAlias = Callable[[Ints, Node], Iterator[Block]]
"""A source's rows with these numbers, in that order, for samples of that structure."""
StoreOf: TypeAlias = Callable[[Any], Stored | None]
"""The store whose samples a source gives unchanged, if there is one."""


class ArrowTables(Protocol):
    """A map-style source that can also hand over its rows as successive Arrow tables.

    Sample `i` must be what `arrow.row` makes of its row, but may have more keys. The values of those, such as decoded
    audio, are taken from `source[i]` while the table with that row is the latest; with `num_workers`, such a source
    is read as rows, in the workers. So is a `Subset` that is not one run of rows.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> dict[str, Any]: ...

    def _arrow_tables(self, start: int, stop: int) -> "Iterator[pa.Table]":
        """Exactly those rows, in order. Each table is let go before the next is asked for."""


def no_store(source: Any) -> None:
    return None


def as_rows(source: Any) -> Any:
    """The source, with each table in it made to give a row for an index, where it would give a column."""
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
        rows = as_rows(source.dataset)
        return source if rows is source.dataset else Subset(rows, source.indices)
    if is_stock(source, "torch.utils.data", "ConcatDataset"):
        parts = [as_rows(part) for part in source.datasets]
        return source if list(map(id, parts)) == list(map(id, source.datasets)) else ConcatDataset(parts)
    return source


def blocks_of(source: Any, store_of: StoreOf) -> Callable[[Node], Iterator[Block]] | None:
    """A way to read the whole of what `as_rows` gave as blocks, or None if it has only rows."""
    blocks = _find(source, store_of)
    return None if blocks is None else functools.partial(blocks, np.arange(len(source), dtype=np.int64))


def _find(source: Any, store_of: StoreOf) -> Blocks | None:
    if (store := store_of(source)) is not None:
        return functools.partial(_from_store, store)
    if hasattr(type(source), "_arrow_tables"):
        return functools.partial(_from_tables, source)
    if hasattr(type(source), "_column_blocks"):
        return cast(Blocks, source._column_blocks)
    if is_stock(source, "datasets", "Dataset"):
        from gpuloader._ingest import hugging_face

        return hugging_face.blocks_of(source)
    if is_stock(source, "torch.utils.data", "Subset"):
        inner = _find(source.dataset, store_of)
        if inner is None or (chosen := _checked(source.indices, len(source.dataset))) is None:
            return None
        return lambda indices, structure: inner(chosen[indices], structure)
    if is_stock(source, "torch.utils.data", "ConcatDataset"):
        parts = [part for each in source.datasets if (part := _find(each, store_of)) is not None]
        if len(parts) == len(source.datasets):
            return functools.partial(_from_parts, parts, np.array([0, *source.cumulative_sizes]))
    return None


def is_stock(source: Any, module: str, name: str) -> bool:
    """Whether it is of that class, or of a subclass that fetches and counts in the same way."""
    base = getattr(sys.modules.get(module), name, None)
    if not isinstance(base, type) or not issubclass(type(source), base):
        return False
    if module == "datasets" and not hasattr(base, "with_format"):  # Many projects have their own datasets.py.
        return False
    hooks = ("__getitem__", "__len__", "_getitem")
    return all(getattr(type(source), hook, None) is getattr(base, hook, None) for hook in hooks)


def _checked(indices: Any, count: int) -> Ints | None:
    """A subset's indices from 0, or None if they are not all plain and in range. Its rows will then say why."""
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


def _from_parts(parts: Sequence[Blocks], firsts: Ints, indices: Ints, structure: Node) -> Iterator[Block]:
    owners = firsts.searchsorted(indices, side="right") - 1
    turns = np.flatnonzero(np.diff(owners)) + 1
    if len(turns) < len(parts):
        for run, owner in zip(np.split(indices, turns), owners[np.append(0, turns)], strict=True):
            yield from parts[owner](run - firsts[owner], structure)
        return
    for share in block.shares(indices, -(-len(indices) // block.PASSES)):
        groups, order = block.grouped(share, firsts)
        yield block.interleaved([each for part, rows in groups for each in parts[part](rows, structure)], order)


def _from_tables(source: ArrowTables, indices: Ints, structure: Node) -> Iterator[Block]:
    from gpuloader._ingest import arrow, arrow_batches

    if not block.is_one_run(indices):
        yield Block(len(indices))
        return
    row, first, stop = functools.lru_cache(1)(source.__getitem__), int(indices[0]), int(indices[-1]) + 1

    def from_rows(key: str, first: int) -> Values:
        return Values(lambda at: row(first + at)[key])

    def block_of(batch: "pa.RecordBatch") -> Block:
        nonlocal first
        tree = {key: from_rows(key, first) for key in structure.keys} | arrow.tree_of(batch)
        first += len(batch)
        return Block.of(len(batch), tree, structure)

    for table in source._arrow_tables(first, stop):
        yield from map(block_of, arrow_batches.in_order(table))
        del table
    if first != stop:
        raise RuntimeError(f"the source's tables should end before row {stop}, but they end before row {first}")


def _from_store(stored: Stored, indices: Ints, structure: Node) -> Iterator[Block]:
    for window in block.shares(indices, block.BLOCK_ROWS):
        stored.store.check_usable()
        columns, devices = stored.store.columns(), stored.devices()
        verify(*columns.values())
        arrays = [column for column in columns.values() if isinstance(column, Column)]
        nbytes = np.zeros(len(window), dtype=np.int64)
        for each in arrays:
            nbytes += _shapes(each, window).prod(axis=1) * each.dtype.itemsize
        for rows in np.split(window, np.flatnonzero(np.diff(nbytes.cumsum() // block.BLOCK_BYTES)) + 1):
            cells: dict[str, list[Cells]] = {}
            for name, column in columns.items():
                if isinstance(column, Column):
                    cells[name] = [_stored_arrays(column, rows, devices[stored.schema.specs[name].target.device])]
                else:
                    cells[name] = [Values(column.take(rows).tolist())]
            yield Block.of(len(rows), stored.schema.structure.rebuild_all(cells, 1)[0], structure)


def _shapes(column: Column, rows: Ints) -> Ints:
    shapes = np.tile(np.array(column.shape, dtype=np.int64), (len(rows), 1))
    if column.sizes is not None:
        shapes[:, ragged_axes(column.shape)] = column.sizes[rows]
    elif column.offsets is not None:
        shapes[:, ragged_axes(column.shape)[0]] = column.offsets[rows + 1] - column.offsets[rows]
    return shapes


def _stored_arrays(column: Column, rows: Ints, device: torch.device) -> Arrays:
    """`device` is where a sample would be delivered, which decides where the new dataset holds the field."""
    shapes = _shapes(column, rows)
    starts = (rows if column.offsets is None else column.offsets[rows]) * abs(int(np.prod(column.shape)))
    if isinstance(column.values, torch.Tensor):
        stored = block.gathered(column.values, starts, starts + shapes.prod(axis=1)).cpu()
    else:
        stored = column.scattered(rows)[:]
    found = leaves.as_array(from_storage(stored, column.dtype))
    assert found is not None
    blank = shapes[:, 0] == 0 if shapes.shape[1] == 1 else np.zeros(len(rows), dtype=bool)
    return Arrays(found.bits, shapes, Kind(column.dtype, found.bits.dtype, origin=device), blank)
