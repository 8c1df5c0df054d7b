"""Taking the benchmark's samples from the user's own data."""

from collections.abc import Container, Mapping
from typing import Any

from torch.utils.data import Subset

from gpuloader import Field, GPUDataset
from gpuloader._saved.file import Saved
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, value_of
from gpuloader._tools.bench.workloads import InMemory

MOST_SAMPLES = 4096
MOST_BYTES = 10**9
"""Each loader holds the samples in memory, so by default a large dataset is represented by some of them."""
_PROBES = 16


def take(source: Any, total: int, count: int | None, fields: Mapping[str, Field], num_workers: int) -> InMemory:
    """Return `count` evenly spaced samples of the `total` in a source or a saved dataset, as flat dicts.

    They are to be padded with zeros on the right, whatever options were saved.
    """
    if count is None:
        probes = take(source, total, _PROBES, fields, 0)
        count = max(1, min(MOST_SAMPLES, MOST_BYTES * len(probes) // max(probes.nbytes, 1)))
    indices = evenly_spaced(total, count)
    if isinstance(source, Saved):
        columns = source.columns
    else:
        data = GPUDataset(Subset(source, indices), fields, device="cpu", num_workers=num_workers, allow_random=True)
        stored = data._stored.store.columns()
        columns, indices = {name: stored[name] for name in data.fields}, list(range(len(data)))
    samples = [{name: value_of(each, index) for name, each in columns.items()} for index in indices]
    arrays = {name: each for name, each in columns.items() if isinstance(each, Column)}
    return InMemory(samples, {name: _field(name, each, columns) for name, each in arrays.items()})


def evenly_spaced(total: int, count: int) -> list[int]:
    """Return up to `count` indices from all over the data, since sorted files often run by speaker or by length."""
    count = min(total, count)
    return [number * total // count for number in range(count)]


def _field(name: str, column: Column, names: Container[str]) -> Field:
    axes = ragged_axes(column.shape)
    return Field(
        device="cpu" if name.endswith("_lengths") else None,  # Where the peers leave lengths.
        storage_dtype=None if column.values.dtype == column.dtype else column.values.dtype,
        axis=(axes[0], axes[1]) if len(axes) == 2 else axes[0] if axes else None,
        pad_value=0 if axes else None,
        lengths=False if axes and f"{name}_lengths" in names else None,
    )
