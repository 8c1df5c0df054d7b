"""Going through every sample and keeping only its shape, its dtype and whether it is finite.

Unlike building a dataset, this refuses no array, so that all the odd ones can be reported together.
"""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._dtypes import from_bytes
from gpuloader._ingest.chunk import FieldChunk
from gpuloader._ingest.reader import Reader as Reading
from gpuloader._saved.file import SavedFile
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, Objects
from gpuloader._types import Ints

_ELEMENTS_AT_ONCE = 1 << 22


class Run(NamedTuple):
    """Samples of one field that share a dtype and a rank."""

    dtype: torch.dtype
    loose: bool
    """Made from Python numbers."""
    indices: Ints
    shapes: Ints


@dataclasses.dataclass
class Tally:
    """One field."""

    runs: list[Run] = dataclasses.field(default_factory=list)
    not_finite: list[int] = dataclasses.field(default_factory=list)
    blanks: list[int] = dataclasses.field(default_factory=list)
    """Empty lists, which have no rank of their own."""
    objects: list[int] = dataclasses.field(default_factory=list)
    axes: tuple[int, ...] | None = None
    """Known only for a saved dataset, as is the next."""
    storage_dtype: torch.dtype | None = None

    def add(self, chunk: FieldChunk) -> None:
        self.blanks += chunk.blanks
        self.objects += chunk.objects
        for piece in chunk.pieces:
            indices = np.array(piece.indices, np.int64)
            shapes = np.array(piece.shapes, np.int64).reshape(len(indices), piece.rank)
            self.runs.append(Run(piece.dtype, piece.loose, indices, shapes))
            ends = shapes.prod(axis=1).cumsum()
            for elements in _not_finite(from_bytes(piece.data, piece.dtype)):
                self.not_finite += indices[np.unique(ends.searchsorted(elements, side="right"))].tolist()


class Census(NamedTuple):
    samples: int
    tallies: Mapping[str, Tally]
    label: Callable[[int], object]
    paths: Mapping[str, Mapping[int, Any] | Objects]
    """The fields named `<column>_path`, by their column."""

    def file_of(self, field: str, index: int) -> object:
        """The file that a sample's field came from. An archive's fields are named `<column>.<name>`."""
        for column, paths in self.paths.items():
            if field == column or field.startswith(f"{column}."):
                with contextlib.suppress(KeyError):
                    if isinstance(path := paths[index], str | os.PathLike):
                        return path
        return self.label(index)


def of_source(source: Any, num_workers: int, progress: bool | None) -> Census:
    tallies: dict[str, Tally] = collections.defaultdict(Tally)
    labels: list[object] = []
    paths: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    with Reading(source, None, num_workers, progress, probe=False).chunks() as chunks:
        for chunk in chunks:
            labels += chunk.labels
            for name, field in chunk.fields.items():
                tallies[name].add(field)
                if name.endswith("_path"):
                    paths[name.removesuffix("_path")].update(field.objects)
    return Census(len(labels), tallies, labels.__getitem__, paths)


def of_file(file: SavedFile) -> Census:
    count = file.description.samples
    tallies = {
        name: _tally(each, count) if isinstance(each, Column) else Tally() for name, each in file.columns.items()
    }
    paths = {
        name.removesuffix("_path"): each
        for name, each in file.columns.items()
        if name.endswith("_path") and not isinstance(each, Column)
    }
    return Census(count, tallies, file.label, paths)


def _tally(column: Column, count: int) -> Tally:
    narrowed = column.values.dtype != column.dtype
    # A file does not say which fields were Python numbers, but those that are one number mostly were.
    run = Run(column.dtype, narrowed or not column.shape, np.arange(count), column.shapes(count))
    tally = Tally([run], axes=ragged_axes(column.shape), storage_dtype=column.values.dtype)
    for elements in _not_finite(column.values):
        tally.not_finite += np.unique(column.samples_at(elements)).tolist()
    return tally


def _not_finite(values: torch.Tensor) -> Iterable[Ints]:
    """The positions of NaN and Inf, a block at a time."""
    if not (values.is_floating_point() or values.is_complex()):
        return
    for start in range(0, len(values), _ELEMENTS_AT_ONCE):
        block = values[start : start + _ELEMENTS_AT_ONCE]
        finite = (block.float() if block.dtype.itemsize == 1 else block).isfinite().numpy()
        if not finite.all():
            yield start + np.flatnonzero(~finite)
