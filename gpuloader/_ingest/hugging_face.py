"""A Hugging Face `Dataset` as blocks. Imported only once the user has imported datasets.

What a format makes of a column depends on the library's version and on where the column is nested. So no rule is
copied here: one row is read, and the column is cast to what that row has.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets.features.features import require_decoding

from gpuloader._ingest import arrow
from gpuloader._ingest.arrow_batches import batches
from gpuloader._ingest.block import Arrays, Block, Cells, Kind, Values
from gpuloader._schema import leaves
from gpuloader._schema.structure import Node
from gpuloader._types import Ints

Path = tuple[str, ...]


def blocks_of(dataset: Any) -> Callable[[Ints, Node], Iterator[Block]] | None:
    """None if its format may do anything to a row, as a transform does."""
    form = dataset.format
    plain = form["type"] in (None, "numpy", "torch") and not form["format_kwargs"]
    return _Columns(dataset).blocks if plain else None


class _Columns:
    def __init__(self, dataset: Any) -> None:
        form = dataset.format
        names = [name for name in dataset.column_names if form["output_all_columns"] or name in form["columns"]]
        self._dataset = dataset
        self._formatted = set(form["columns"] if form["type"] else ())
        self._decoded = [name for name in names if require_decoding(dataset.features[name])]
        self._table = dataset.data.table.select([name for name in names if name not in self._decoded])
        self._kinds: dict[Path, Kind] = {}
        self._text_types: dict[Path, type] = {}
        self._alone = functools.cache(dataset.select_columns)

    def blocks(self, indices: Ints, structure: Node) -> Iterator[Block]:
        mapping = self._dataset._indices  # What `select`, `shuffle` and `filter` leave. It has no public name.
        rows = indices if mapping is None else mapping.column(0).to_numpy().view(np.int64)[indices]
        first = 0
        for count, batch in batches(self._table, rows):
            own = indices[first : first + count]
            first += count
            if batch is None:
                yield Block(count)
                continue
            tree = {name: self._by_rows(own, (name,)) for name in self._decoded}
            for name, array in zip(batch.schema.names, batch.columns, strict=True):
                tree[name] = arrow.cells_of(array, functools.partial(self._cells, own), (name,))
            yield Block.of(count, tree, structure)

    def _cells(self, indices: Ints, array: pa.Array, path: Path) -> Cells:
        found = arrow.numbers(array)
        if found is not None and (kind := self._kind(found, indices, path)) is not None:
            found.kind = kind
            return found
        if path[0] not in self._formatted:
            return Values(array.to_pylist())
        if array.type in (pa.string(), pa.large_string()) and not array.null_count:
            texts = array.to_pylist()
            if path not in self._text_types:
                self._text_types[path] = type(self._value(indices[0], path))
            # On its way through numpy, a string loses the zeros that it ends with.
            if self._text_types[path] in (str, np.str_) and not any(text.endswith("\0") for text in texts):
                return Values(list(map(self._text_types[path], texts)))
        return self._by_rows(indices, path)

    def _kind(self, found: Arrays, indices: Ints, path: Path) -> Kind | None:
        """What all these rows would be, or None if that depends on their values."""
        empty = found.offsets[1:] == found.offsets[:-1]
        if found.shapes.shape[1] > 1 and (empty if path[0] in self._formatted else empty & ~found.blank).any():
            return None  # A nested list with no numbers in it has no dtype, or is no array at all.
        if found.values.dtype == np.uint64 and found.values.max(initial=0) >= 2**63:
            return None
        if path in self._kinds:
            return self._kinds[path]
        at = int(empty.argmin())
        value = self._value(indices[at], path)
        example = leaves.as_array(value)
        if example is None or example.bits.shape != tuple(found.shapes[at]):
            return None
        origin = value.device if isinstance(value, torch.Tensor) else None
        kind = Kind(example.dtype, example.bits.dtype, example.loose, origin)
        if not empty[at]:
            self._kinds[path] = kind
        return kind

    def _by_rows(self, indices: Ints, path: Path) -> Values:
        return Values(lambda at: self._value(indices[at], path))

    def _value(self, index: Any, path: Path) -> Any:
        """As the row has it. The other columns are neither read nor decoded."""
        return functools.reduce(operator.getitem, path, self._alone(path[0])[int(index)])
