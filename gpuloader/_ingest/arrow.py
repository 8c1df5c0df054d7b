"""Arrow's arrays as cells, and a `pyarrow.Table` as rows. Imported only for a source that uses pyarrow."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._dtypes import from_numpy
from gpuloader._errors import DataError
from gpuloader._ingest import block
from gpuloader._ingest.arrow_batches import LISTS, batches
from gpuloader._ingest.block import Arrays, Block, Cells, Kind, Values
from gpuloader._ingest.chunk import NULL
from gpuloader._schema.structure import Node
from gpuloader._types import Ints


class TableRows:
    """A table's rows as dicts, in which numbers keep Arrow's dtypes."""

    def __init__(self, table: pa.Table) -> None:
        names = table.column_names
        if repeated := [name for at, name in enumerate(names) if name in names[:at]]:
            raise DataError(f"two columns are both named {repeated[0]!r}; rename or drop one of them")
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return row(self._table, range(len(self))[index])

    def _column_blocks(self, indices: Ints, structure: Node) -> Iterator[Block]:
        for count, batch in batches(self._table, indices):
            yield Block(count) if batch is None else Block.of(count, tree_of(batch), structure)


def row(table: pa.Table, index: int) -> dict[str, Any]:
    """One row as a sample. Numbers are numpy arrays, structs are dicts, and the rest are Python's objects."""
    return {name: value_at(column, index) for name, column in zip(table.column_names, table.columns, strict=True)}


def value_at(column: pa.Array | pa.ChunkedArray, index: int) -> Any:
    one = column.slice(index, 1)
    one = _decoded(next(chunk for chunk in one.chunks if len(chunk)) if isinstance(one, pa.ChunkedArray) else one)
    if pa.types.is_struct(one.type) and (not one.null_count or null_among_numbers(pa.chunked_array([one]), "struct")):
        return {field.name: value_at(child, 0) for field, child in zip(one.type, one.flatten(), strict=True)}
    if (found := numbers(one)) is not None:
        return found.values.reshape(0 if found.blank[0] else found.shapes[0])
    if _holds_numbers(one.type) and _holds_null(one):
        return NULL
    return one.to_pylist()[0]  # If it is lists of unequal lengths, it is refused as any such value is.


def tree_of(batch: pa.RecordBatch) -> dict[str, Any]:
    """The cells of what `row` gives."""
    return {name: cells_of(array) for name, array in zip(batch.schema.names, batch.columns, strict=True)}


def _own_cells(array: pa.Array, path: tuple[str, ...]) -> Cells:
    if not _holds_numbers(array.type) and not pa.types.is_struct(array.type):
        return Values(array.to_pylist())
    return numbers(array) or Values(lambda index: value_at(array, index))


def cells_of(
    array: pa.Array, leaf: Callable[[pa.Array, tuple[str, ...]], Cells] = _own_cells, path: tuple[str, ...] = ()
) -> Any:
    """A dict for a struct. `leaf` makes the cells of anything else, given the keys that lead to it."""
    array = _decoded(array)
    if not pa.types.is_struct(array.type) or array.null_count:
        return leaf(array, path)
    children = zip(array.type, array.flatten(), strict=True)
    return {field.name: cells_of(child, leaf, (*path, field.name)) for field, child in children}


def numbers(array: pa.Array) -> Arrays | None:
    """Each row's array, without a copy. None unless every row is numbers in lists of even lengths, with no null."""
    if not _holds_numbers(array.type):
        return None
    count, sizes = len(array), []
    bounds = np.arange(count + 1, dtype=np.int64)  # Where each row starts in `array`, as it loses its levels.
    while not (array := _decoded(array)).null_count:
        if isinstance(array.type, pa.FixedShapeTensorType) and len(array):
            if array.storage.flatten().null_count:
                return None
            tensors = array.to_numpy_ndarray()
            sizes += [np.full(count, size) for size in tensors.shape[1:]]
            values = tensors.reshape(-1)
        elif isinstance(array.type, pa.BaseExtensionType):
            array = array.storage
            continue
        elif isinstance(array.type, LISTS):
            lengths, lists = pc.list_value_length(array).to_numpy(), np.diff(bounds)
            bounds = block.running_sum(lengths)[bounds]
            sizes.append(np.diff(bounds) // np.maximum(lists, 1))
            if len(sizes) > 1 and not np.array_equal(lengths, sizes[-1].repeat(lists)):
                return None
            array = array.flatten()
            continue
        else:
            values = array.to_numpy(zero_copy_only=False)
        dtype = from_numpy(values.dtype)
        assert dtype is not None
        shapes = np.array(sizes, dtype=np.int64).reshape(len(sizes), count).T
        return Arrays(values, shapes, Kind(dtype, values.dtype), sizes[0] == 0 if sizes else np.zeros(count, bool))
    return None


def null_among_numbers(column: pa.ChunkedArray, name: str) -> str | None:
    """The name of the column, or of the part of a struct, that has one."""
    if pa.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return next(filter(None, (null_among_numbers(part, f"{name}.{field.name}") for field, part in parts)), None)
    return name if _holds_numbers(column.type) and any(map(_holds_null, column.chunks)) else None


def _decoded(array: pa.Array) -> pa.Array:
    if pa.types.is_run_end_encoded(array.type):
        return pc.run_end_decode(array)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _holds_numbers(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):  # One that is stored as a bare number may mean anything.
        return isinstance(kind.storage_type, LISTS) and _holds_numbers(kind.storage_type)
    if isinstance(kind, LISTS) or pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _holds_null(array: pa.Array) -> bool:
    array = _decoded(array.storage if isinstance(array.type, pa.BaseExtensionType) else array)
    return bool(array.null_count) or (isinstance(array.type, LISTS) and _holds_null(array.flatten()))
