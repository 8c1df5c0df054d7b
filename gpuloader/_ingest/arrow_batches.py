"""Chosen rows of an Arrow table as record batches of bounded size, without a copy of the whole."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._ingest import cells
from gpuloader._ingest import table as limits
from gpuloader._ingest.cells import ByRows
from gpuloader._ingest.table import running_sum
from gpuloader._types import Ints

_VIEWS = (pa.ListViewType, pa.LargeListViewType) if hasattr(pa, "ListViewType") else ()  # From pyarrow 16.
LISTS: tuple[Any, ...] = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, *_VIEWS)
_PASS_BYTES = (8 << 20, 256 << 20)
"""The least and the most to gather in one pass. Arrow's offsets end at 2 GB."""
_UNJOINABLE = (pa.ArrowInvalid, pa.ArrowNotImplementedError)
"""Arrow cannot join some chunks, such as dictionaries that together outgrow their indices."""


def batches(table: pa.Table, indices: Ints) -> Iterator[pa.RecordBatch | ByRows]:
    """Yield those rows in that order. `ByRows` stands for rows that Arrow cannot put together."""
    if not table.num_columns:
        return iter([ByRows(len(indices))])
    return in_order(table.slice(indices[0], len(indices))) if cells.is_one_run(indices) else _gathered(table, indices)


def in_order(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Yield all the rows, in batches that are neither very long nor needlessly short."""
    for start in range(0, len(table), limits.MAX_SAMPLES):
        window = table.slice(start, limits.MAX_SAMPLES)
        with contextlib.suppress(pa.ArrowException):  # Joining small chunks only saves time.
            if window.nbytes <= limits.MAX_BYTES:
                window = window.combine_chunks()
        yield from filter(len, window.to_batches())


def _gathered(table: pa.Table, indices: Ints) -> Iterator[pa.RecordBatch | ByRows]:
    """Yield those rows in that order, by Arrow's `take` on each chunk, since `Table.take` would first join them all.

    `take` copies a list element by element, and takes the wrong rows from a slice of nested fixed-size lists. So lists
    of numbers are taken as strings of bytes, and other nested columns are joined from slices of one row.
    """
    parts = [part for part in table.to_batches() if len(part)]
    firsts = running_sum(np.array([len(part) for part in parts]))
    columns = {name: [part.column(name) for part in parts] for name in table.column_names}
    as_bytes = {name: chunks[0].type.value_type for name, chunks in columns.items() if all(map(_can_be_bytes, chunks))}
    flat = {name: [*map(_as_bytes, columns[name])] for name in as_bytes}
    flat |= {name: chunks for name, chunks in columns.items() if _is_flat(chunks[0].type)}
    flat_parts = [pa.record_batch(list(arrays), names=list(flat)) for arrays in zip(*flat.values(), strict=True)]

    def batch_of(rows: Ints, taken: pa.Table, positions: Ints) -> pa.RecordBatch:
        arrays = {name: taken[name].take(positions).chunk(0) for name in flat}
        arrays |= {name: _as_lists(arrays[name], kind) for name, kind in as_bytes.items()}
        if nested := [name for name in columns if name not in flat]:
            owners = firsts.searchsorted(rows, side="right") - 1
            places = list(zip(owners.tolist(), (rows - firsts[owners]).tolist(), strict=True))
            for name in nested:
                arrays[name] = pa.concat_arrays([columns[name][owner].slice(row, 1) for owner, row in places])
        return pa.record_batch(list(arrays.values()), names=list(arrays))

    row_bytes = table.get_total_buffer_size() // len(table) + 1
    least, most = (nbytes // row_bytes + 1 for nbytes in _PASS_BYTES)
    size = min(limits.MAX_SAMPLES, limits.MAX_BYTES // row_bytes + 1)
    for some in cells.split(indices, min(max(len(indices) // cells.PASSES + 1, least), most)):
        by_part, order = cells.sorted_by_part(some, firsts)
        done, taken = 0, None
        try:
            if flat:
                pieces = (pc.call_function("take", [flat_parts[part], pa.array(rows)]) for part, rows in by_part)
                taken = pa.Table.from_batches(pieces).combine_chunks()
            for rows, positions in zip(cells.split(some, size), cells.split(order, size), strict=True):
                yield batch_of(rows, taken, positions)
                done += len(rows)
        except _UNJOINABLE:
            yield ByRows(len(some) - done)


def _is_flat(kind: pa.DataType) -> bool:
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return bool(pa.types.is_primitive(kind) or pa.types.is_dictionary(kind) or kind in texts)


def _can_be_bytes(array: pa.Array) -> bool:
    kind = array.type.value_type if isinstance(array.type, LISTS) else pa.null()
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(numeric and not array.null_count and not array.flatten().null_count)


def _as_bytes(lists: pa.Array) -> pa.Array:
    """Return each list of numbers as its bytes, which are not copied."""
    values = lists.flatten().to_numpy()
    offsets = running_sum(pc.list_value_length(lists).to_numpy()) * values.itemsize
    return pa.Array.from_buffers(pa.large_binary(), len(lists), [None, pa.py_buffer(offsets), pa.py_buffer(values)])


def _as_lists(strings: pa.Array, kind: pa.DataType) -> pa.Array:
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1) // (kind.bit_width // 8)
    return pa.LargeListArray.from_arrays(bounds, pa.Array.from_buffers(kind, bounds[-1], [None, data]))
