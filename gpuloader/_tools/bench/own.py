"""A corpus of the user's own samples."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from gpuloader._dtypes import from_storage
from gpuloader._field import Field
from gpuloader._ingest import reading
from gpuloader._ingest.reader import Reader
from gpuloader._runtime import CPU
from gpuloader._saved.file import Saved
from gpuloader._schema.declared import Fields
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Objects
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT
from gpuloader._tools.bench.workloads import InMemory, collate

MOST_SAMPLES = 4096
MOST_BYTES = 10**9
"""Each loader holds the samples in memory, so by default a large dataset is represented by some of them."""
_PROBES = 16


def of_source(source: Any, fields: Fields, count: int | None, num_workers: int) -> InMemory:
    def mean_bytes() -> float:
        probes = evenly_spaced(len(source), _PROBES)
        return sum(chunk.nbytes for chunk in Reader(Subset(source, probes), None).in_order(len(probes))) / len(probes)

    stored = reading.read(
        Subset(source, _chosen(len(source), count, mean_bytes)),
        fields,
        names=None,
        outputs=None,
        device=CPU,
        num_workers=num_workers,
        progress=None,
        allow_random=True,
        memory_limit=DEFAULT_MEMORY_LIMIT,
    )
    columns = stored.store.columns()
    return _corpus({name: columns[name] for name in stored.schema.fields}, range(stored.count))


def of_file(file: Saved, count: int | None) -> InMemory:
    total, arrays = file.description.samples, [each for each in file.columns.values() if isinstance(each, Column)]
    delivered = sum(len(each.values) * each.dtype.itemsize for each in arrays)
    return _corpus(file.columns, _chosen(total, count, lambda: delivered / total))


def _chosen(total: int, count: int | None, mean_bytes: Callable[[], float]) -> list[int]:
    return evenly_spaced(total, count or max(1, min(MOST_SAMPLES, int(MOST_BYTES / max(mean_bytes(), 1)))))


def evenly_spaced(total: int, count: int) -> list[int]:
    """Not the first ones, since sorted files are often grouped by speaker or by length."""
    count = min(total, count)
    return [int(index) for index in np.arange(count) * total // count]


def _corpus(columns: Mapping[str, Column | Objects], indices: Sequence[int]) -> InMemory:
    """Samples are flat dicts, padded with zeros on the right, whatever options were saved."""
    samples = [{name: _value(each, index) for name, each in columns.items()} for index in indices]
    fields = {name: _field(name, each, columns) for name, each in columns.items() if isinstance(each, Column)}
    return InMemory(samples, fields, functools.partial(collate, fields))


def _value(column: Column | Objects, index: int) -> Any:
    return from_storage(column.sample(index).clone(), column.dtype) if isinstance(column, Column) else column[index]


def _field(name: str, column: Column, names: Container[str]) -> Field:
    axes = ragged_axes(column.shape)
    return Field(
        device="cpu" if name.endswith("_lengths") else None,  # As the training loop that we compare with does.
        storage_dtype=None if column.values.dtype == column.dtype else column.values.dtype,
        axis=(axes[0], axes[1]) if len(axes) == 2 else axes[0] if axes else None,
        pad_value=0 if axes else None,
        lengths=False if axes and f"{name}_lengths" in names else None,
    )
