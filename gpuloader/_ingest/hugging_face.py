"""A Hugging Face `Dataset` as tables. Imported only once the user has imported datasets.

What a format makes of a column depends on the library's version and on where the column is nested. So no rule is
copied here: one row is read, and the column is cast to what that row has.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets.features.features import require_decoding

from gpuloader._ingest import arrow
from gpuloader._ingest.arrow_batches import batches
from gpuloader._ingest.cells import ByRows, Cells, Tables, tables_from
from gpuloader._ingest.table import UNKNOWN, Arrays
from gpuloader._schema import leaves
from gpuloader._schema.structure import Node
from gpuloader._types import Ints

Path = tuple[str, ...]


def reader_of(dataset: Any, *, decodes: bool) -> Callable[[Ints, Node], Tables] | None:
    """Return a way to read the dataset's columns, or None if its format may do anything to a row, as a transform may.

    Without `decodes`, also return None if a column must be decoded.
    """
    form = dataset.format
    if form["type"] not in (None, "numpy", "torch") or form["format_kwargs"]:
        return None
    columns = _Columns(dataset)
    return columns.read if decodes or not columns.decoded else None


class _Columns:
    def __init__(self, dataset: Any) -> None:
        form = dataset.format
        names = [name for name in dataset.column_names if form["output_all_columns"] or name in form["columns"]]
        self._dataset = dataset
        self._formatted = set(form["columns"] if form["type"] else ())
        self.decoded = [name for name in names if require_decoding(dataset.features[name])]
        self._table = dataset.data.table.select([name for name in names if name not in self.decoded])
        self._forms: dict[Path, tuple[torch.dtype, bool, torch.device | None]] = {}
        """For each column of numbers, the `dtype`, `loose` and `origin` that its rows have."""
        self._text_types: dict[Path, type] = {}
        self._alone = functools.cache(dataset.select_columns)

    def read(self, indices: Ints, structure: Node) -> Tables:
        mapping = self._dataset._indices  # What `select`, `shuffle` and `filter` leave. It has no public name.
        rows = indices if mapping is None else mapping.column(0).to_numpy().view(np.int64)[indices]
        for batch in batches(self._table, rows):
            count = batch.count if isinstance(batch, ByRows) else len(batch)
            own, indices = indices[:count], indices[count:]
            tree: dict[str, Any] = {name: self._by_rows(own, (name,)) for name in self.decoded}
            for name, array in () if isinstance(batch, ByRows) else zip(batch.schema.names, batch.columns, strict=True):
                tree[name] = arrow.cells_of(array, functools.partial(self._cells, own), (name,))
            yield from tables_from(tree, count, structure)

    def _cells(self, indices: Ints, array: pa.Array, path: Path) -> Cells:
        found = arrow.numbers(array)
        if found is not None and (formatted := self._as_formatted(found, indices, path)) is not None:
            return formatted
        if path[0] not in self._formatted:
            return list(array.to_pylist())
        if array.type in (pa.string(), pa.large_string()) and not array.null_count:
            texts = array.to_pylist()
            if path not in self._text_types:
                self._text_types[path] = type(self._value(indices[0], path))
            # On its way through numpy, a string loses the zeros that it ends with.
            if self._text_types[path] in (str, np.str_) and not any(text.endswith("\0") for text in texts):
                return list(map(self._text_types[path], texts))
        return self._by_rows(indices, path)

    def _as_formatted(self, found: Arrays, indices: Ints, path: Path) -> Arrays | None:
        """Return the numbers with the dtype that their rows have, or None if that depends on their values."""
        empty = found.sizes() == 0
        unclear = empty if path[0] in self._formatted else empty & (found.shapes != UNKNOWN).all(axis=1)
        if found.shapes.shape[1] > 1 and unclear.any():
            return None  # A nested list with no numbers in it has no dtype, or is no array at all.
        if found.values.dtype == np.uint64 and found.values.max(initial=0) >= 2**63:
            return None
        if (form := self._forms.get(path)) is None:
            at = int(empty.argmin())
            value = self._value(indices[at], path)
            example = leaves.as_array(value)
            if example is None or example.bits.shape != tuple(found.shapes[at]):
                return None
            form = example.dtype, example.loose, value.device if isinstance(value, torch.Tensor) else None
            if not empty[at]:
                self._forms[path] = form
        return Arrays(found.values, found.shapes, *form)

    def _by_rows(self, indices: Ints, path: Path) -> Cells:
        return lambda at: self._value(indices[at], path)

    def _value(self, index: Any, path: Path) -> Any:
        """Return one value as the dataset's row has it. The other columns are neither read nor decoded."""
        return functools.reduce(operator.getitem, path, self._alone(path[0])[int(index)])
