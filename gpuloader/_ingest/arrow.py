"""Arrow's arrays as cells, and a `pyarrow.Table` as rows. Imported only for a source that uses pyarrow."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._dtypes import from_numpy
from gpuloader._errors import DataError
from gpuloader._ingest.arrow_batches import LISTS, batches
from gpuloader._ingest.cells import ByRows, Cells, Tables, tables_from
from gpuloader._ingest.table import NULL, UNKNOWN, Arrays, empty_shape, running_sum
from gpuloader._schema.structure import Node
from gpuloader._types import Ints


class TableRows:
    """Gives an Arrow table's rows as dicts, in which numbers keep Arrow's dtypes."""

    def __init__(self, table: pa.Table) -> None:
        names = table.column_names
        if repeated := [name for at, name in enumerate(names) if name in names[:at]]:
            raise DataError(f"two columns are both named {repeated[0]!r}; rename or drop one of them")
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return row(self._table, range(len(self))[index])

    def _read_columns(self, indices: Ints, structure: Node) -> Tables:
        return tables_of(batches(self._table, indices), structure)


def tables_of(found: Iterable[pa.RecordBatch | ByRows], structure: Node) -> Tables:
    """Yield the samples that `row` would give for these batches, as tables."""
    for batch in found:
        if isinstance(batch, ByRows):
            yield batch
        else:
            tree = {name: cells_of(array) for name, array in zip(batch.schema.names, batch.columns, strict=True)}
            yield from tables_from(tree, len(batch), structure)


def row(table: pa.Table, index: int) -> dict[str, Any]:
    """Return one row as a sample. Numbers are numpy arrays, structs are dicts, and the rest are Python's objects."""
    return {name: value_at(column, index) for name, column in zip(table.column_names, table.columns, strict=True)}


def value_at(column: pa.Array | pa.ChunkedArray, index: int) -> Any:
    one = column.slice(index, 1)
    one = _decoded(next(chunk for chunk in one.chunks if len(chunk)) if isinstance(one, pa.ChunkedArray) else one)
    if pa.types.is_struct(one.type) and (not one.null_count or null_among_numbers(pa.chunked_array([one]), "struct")):
        return {field.name: value_at(child, 0) for field, child in zip(one.type, one.flatten(), strict=True)}
    if (found := numbers(one)) is not None:
        return found.values.reshape(0 if UNKNOWN in found.shapes else found.shapes[0])
    if _holds_numbers(one.type) and _holds_null(one):
        return NULL
    return one.to_pylist()[0]  # If it is lists of unequal lengths, it is refused as any such value is.


def _own_cells(array: pa.Array, path: tuple[str, ...]) -> Cells:
    if not _holds_numbers(array.type) and not pa.types.is_struct(array.type):
        return list(array.to_pylist())
    return numbers(array) or (lambda index: value_at(array, index))


def cells_of(
    array: pa.Array, leaf: Callable[[pa.Array, tuple[str, ...]], Cells] = _own_cells, path: tuple[str, ...] = ()
) -> Any:
    """Return an array's cells, or a dict of them for a struct. `leaf` gets any other array, and the keys to it."""
    array = _decoded(array)
    if not pa.types.is_struct(array.type) or array.null_count:
        return leaf(array, path)
    children = zip(array.type, array.flatten(), strict=True)
    return {field.name: cells_of(child, leaf, (*path, field.name)) for field, child in children}


def numbers(array: pa.Array) -> Arrays | None:
    """Return each row's numbers without a copy, or None unless all are in lists of even lengths, with no null."""
    if not _holds_numbers(array.type):
        return None
    count, sizes = len(array), []
    bounds = np.arange(count + 1, dtype=np.int64)  # Where each row starts in `array`, as it loses its levels.
    while not (array := _decoded(array)).null_count:
        if isinstance(array.type, pa.FixedShapeTensorType) and len(array):
            if array.storage.flatten().null_count:
                return None
            tensors = _tensors_in(array)
            sizes += [np.full(count, size) for size in tensors.shape[1:]]
            values = tensors.reshape(-1)
        elif isinstance(array.type, pa.BaseExtensionType):
            array = array.storage
            continue
        elif isinstance(array.type, LISTS):
            lengths, lists = pc.list_value_length(array).to_numpy(), np.diff(bounds)
            bounds = running_sum(lengths)[bounds]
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
        if len(sizes) > 1:
            shapes[sizes[0] == 0] = empty_shape(len(sizes))
        return Arrays(values, shapes, dtype)
    return None


def _tensors_in(array: pa.Array) -> np.ndarray:
    """Return an array of `fixed_shape_tensor` with its rows on the first axis, and its other axes in logical order.

    pyarrow's `to_numpy_ndarray` takes no booleans, refuses permutations in release 15, and scrambles some in 27.
    """
    stored: np.ndarray = array.storage.flatten().to_numpy(zero_copy_only=False).reshape(len(array), *array.type.shape)
    return stored.transpose(0, *(axis + 1 for axis in array.type.permutation or range(stored.ndim - 1)))


def null_among_numbers(column: pa.ChunkedArray, name: str) -> str | None:
    """Return the name of the column, or of the part of a struct, that has a null among numbers. Else None."""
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
