"""A pandas `DataFrame` as rows and as tables. Imported only once the user has imported pandas."""

from typing import Any

import numpy as np
import pandas as pd

from gpuloader._dtypes import from_numpy
from gpuloader._errors import DataError
from gpuloader._ingest import cells, table
from gpuloader._ingest.cells import ByRows, Cells, Tables, tables_from
from gpuloader._ingest.table import NULL, Arrays
from gpuloader._schema.structure import Node
from gpuloader._types import Ints


class FrameRows:
    """Gives a frame's rows as dicts, by position and without the index. Numbers keep their column's dtype."""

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

    def _read_columns(self, indices: Ints, structure: Node) -> Tables:
        arrays = {name: column for name, column in self._columns.items() if isinstance(column, np.ndarray)}
        others = {name: column for name, column in self._columns.items() if name not in arrays}
        batches: Any = (ByRows(len(some)) for some in cells.split(indices, table.MAX_SAMPLES))
        if others:
            import pyarrow as pa

            batches = _arrow().batches(pa.table(list(others.values()), list(map(str, range(len(others))))), indices)
        for batch in batches:
            count = batch.count if isinstance(batch, ByRows) else len(batch)
            own, indices = indices[:count], indices[count:]
            tree = {name: _cells(column[own]) for name, column in arrays.items()}
            if not isinstance(batch, ByRows):
                tree |= {name: _arrow().cells_of(batch[str(at)]) for at, name in enumerate(others)}
            yield from tables_from(tree, count, structure)


def _column(series: pd.Series) -> Any:
    """Return a series as a numpy array of numbers or of objects, or as Arrow's own column if it is one."""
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


def _cells(values: np.ndarray[Any, Any]) -> Cells:
    dtype = None if values.dtype == object else from_numpy(values.dtype)
    return list(values) if dtype is None else Arrays(values, np.empty((len(values), 0), np.int64), dtype)


def _arrow() -> Any:
    """Import our Arrow module late, since pandas does without pyarrow unless a column is Arrow's."""
    from gpuloader._ingest import arrow

    return arrow
