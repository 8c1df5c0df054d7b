"""A pandas `DataFrame` as rows and as blocks. Imported only once the user has imported pandas."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from gpuloader._dtypes import from_numpy
from gpuloader._errors import DataError
from gpuloader._ingest import block
from gpuloader._ingest.block import Arrays, Block, Kind, Values
from gpuloader._ingest.chunk import NULL
from gpuloader._schema.structure import Node
from gpuloader._types import Ints


class FrameRows:
    """A frame's rows as dicts, by position and without the index. Numbers keep their column's dtype."""

    def __init__(self, frame: pd.DataFrame) -> None:
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise DataError(f"two columns are both named {name!r}; rename or drop one of them")
        self._count = len(frame)
        self._columns = {name: _column(series) for name, series in frame.items()}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[Any, Any]:
        index = range(self._count)[index]
        return {
            name: column[index] if isinstance(column, np.ndarray) else _arrow().value_at(column, index)
            for name, column in self._columns.items()
        }

    def _column_blocks(self, indices: Ints, structure: Node) -> Iterator[Block]:
        arrays = {name: column for name, column in self._columns.items() if isinstance(column, np.ndarray)}
        others = {name: column for name, column in self._columns.items() if name not in arrays}
        runs: Any = ((len(share), None) for share in block.shares(indices, block.BLOCK_ROWS))
        if others:
            import pyarrow as pa

            runs = _arrow().batches(pa.table({str(at): column for at, column in enumerate(others.values())}), indices)
        first = 0
        for count, batch in runs:
            tree = {name: _cells(column[indices[first : first + count]]) for name, column in arrays.items()}
            if batch is not None:
                tree |= {name: _arrow().cells_of(batch.column(str(at))) for at, name in enumerate(others)}
            yield Block.of(count, tree, structure)
            first += count


def _column(series: pd.Series) -> Any:
    """A numpy array of numbers or of objects, or else Arrow's own column."""
    dtype = series.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return series.array.__arrow_array__()
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = dtype.categories.dtype
    dtype = getattr(
        dtype, "numpy_dtype", getattr(dtype, "subtype", dtype) if isinstance(dtype, pd.SparseDtype) else dtype
    )
    numeric = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
    if numeric and (isinstance(series.dtype, np.dtype | pd.SparseDtype) or not series.hasnans):
        return series.to_numpy(dtype)  # Here NaN is a number.
    values, missing = series.to_numpy(object, copy=True), series.isna().to_numpy()
    if numeric:
        values[~missing] = np.fromiter(series[~missing].to_numpy(dtype), object)
        values[missing] = NULL
    elif series.dtype != object or pd.api.types.infer_dtype(values[~missing]) in ("string", "bytes", "mixed"):
        values[missing] = None  # pandas marks missing text or lists with NaN, which would pass for a number.
    return values


def _cells(values: np.ndarray[Any, Any]) -> Arrays | Values:
    dtype = None if values.dtype == object else from_numpy(values.dtype)
    if dtype is None:
        return Values(list(values))
    kind = Kind(dtype, values.dtype.newbyteorder("="))
    return Arrays(values, np.empty((len(values), 0), np.int64), kind, np.zeros(len(values), bool))


def _arrow() -> Any:
    """pandas does without pyarrow, unless a column is Arrow's."""
    from gpuloader._ingest import arrow

    return arrow
