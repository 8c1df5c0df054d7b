"""What a source declares to a loader that streams it."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._errors import DataError
from gpuloader._saved.objects import JSON, TEXT
from gpuloader._schema import structure
from gpuloader._types import Ints
from gpuloader.sources._checking import header_length
from gpuloader.sources._rows import Files
from gpuloader.sources._values import Values, compact

if TYPE_CHECKING:
    from gpuloader.sources._source import Source

Shapes = dict[str, tuple[int, ...] | None]
"""The shape of each field of a sample, or None for a field that is not numbers."""

_SAMPLES_PROBED = 32
_NAMES_COMPARED = 256
_KINDS = np.array([1 if byte in b"-0123456789tfNI" else 2 if byte == ord("{") else 3 for byte in range(256)], np.uint8)
"""The kind of a JSON value, by its first byte."""


class Declared:
    """A source's sequences, lengths and checksum, as `_pipeline/corpus.py` asks for them."""

    def __init__(self, source: "Source") -> None:
        self._source = source

    @functools.cached_property
    def _first_samples(self) -> list[Shapes]:
        """The shapes in each of the first few samples that load."""
        source, found = self._source, []
        for index in range(min(len(source), _SAMPLES_PROBED)):
            with contextlib.suppress(DataError):
                sample = source._sample(index, dict.fromkeys(source._audio, np.empty(0, np.float32)))
                tree = structure.infer(sample)
                found.append(
                    dict(zip(tree.leaf_names(), map(numbers_shape, tree.flatten(sample, index, [])), strict=True))
                )
        return found

    @property
    def shapes(self) -> Shapes:
        """The shapes in the first sample, with a recording as empty."""
        return next(iter(self._first_samples), {})

    @functools.cached_property
    def axes(self) -> dict[str, int]:
        """The ragged axis of each sequence. For arrays, that is the one axis on which the first few samples differ."""
        axes = {}
        for name in self.shapes:
            shapes = [shape for sample in self._first_samples if (shape := sample.get(name)) is not None]
            if len(set(map(len, shapes))) == 1 and len(varying := np.ptp(shapes, axis=0).nonzero()[0]) == 1:
                axes[name] = int(varying[0])
        for name, column in self._source._rows.columns.items():
            if (offsets := _offsets_of_lists(column)) is not None and np.ptp(np.diff(offsets)):
                axes[name] = 0
        return axes | dict.fromkeys(self._source._sequences, -1)

    def sizes(self, index: int) -> list[tuple[int, ...] | None]:
        """Return the shapes of one sample's sequences. That loads it."""
        sample = self._source[index]
        return [numbers_shape(sample[name]) for name in self.axes if name in sample]

    @property
    def json_fields(self) -> list[str]:
        """The fields whose cells are not all text, all numbers or all lists of numbers."""
        columns = self._source._rows.columns.items()
        return [name for name, each in columns if isinstance(each, Values) and np.any(_types(each) == JSON)]

    def kinds(self, field: str) -> npt.NDArray[np.uint8]:
        """Return 1 for each sample that has numbers in `field`, 2 for a mapping, 3 for text or None, or else 0."""
        source, column = self._source, self._source._rows.columns.get(field)
        kinds = np.full(source._count, 3 if isinstance(column, Values) and column.types is not None else 0, np.uint8)
        if isinstance(column, Values) and column.offsets is not None:
            starts = column.offsets[rows := np.flatnonzero(_types(column) == JSON)]
            is_list = column.values[starts] == ord("[")
            first = _KINDS[column.values[starts + is_list]]
            kinds[rows] = np.where(is_list & (first != 1), 0, first)
        return source._kept(kinds)

    @property
    def gzipped(self) -> str | None:
        """The path of a gzipped tar, if the source reads any."""
        archives = (archive for files in self._source._rows.files().values() for archive in files.archives)
        return next((archive.path for archive in archives if archive.is_gzipped), None)

    def lengths(self, field: str, limit: int | None, axis: object) -> Ints:
        """Return lengths that no sample exceeds.

        Args:
            limit: Recordings whose durations leave open whether they exceed this, or a multiple of it, are measured.
            axis: The field's ragged axis. It only matters for arrays that all have one shape.
        """
        lengths, slack = self._source._longest(field), self._source._lengths(field).slack
        if slack and limit:
            beyond = np.flatnonzero(lengths > limit)
            for index in beyond[(lengths[beyond] - 1) % limit < 2 * slack].tolist():
                lengths[index] = self._measured(field, self._source._row(index))
        shape = self.shapes.get(field) or ()
        if type(axis) is int and len(shape) > 1 and -len(shape) <= axis < len(shape) and not np.ptp(lengths):
            lengths[:] = shape[axis]
        return lengths

    def check_durations(self, index: int) -> None:
        """Raise `DataError` if one of a sample's recordings is longer than `lengths` says."""
        source = self._source
        rows, at = source._find(row := source._row(index))
        for field in (field for field in source._audio if field in source._findings.lengths):
            (claimed, slack), rate = source._lengths(field), source.sample_rate or 1
            if (length := self._measured(field, row)) > claimed[row] + slack:
                raise DataError(
                    f"{rows.label(rows.files()[field], at)}: it lasts {length / rate:.3f} s, but its duration is given "
                    f"as {claimed[row] / rate:.3f} s, so its batch is larger than planned. Correct the duration, or "
                    "pass skip_bad=True to read, which measures every recording."
                ) from None

    def _measured(self, field: str, row: int) -> int:
        assert self._source._decoder is not None
        return header_length(self._source._find, field, self._source._decoder, row)

    @functools.cached_property
    def checksum(self) -> int:
        """A number that tells corpora apart, and is the same for a copy in another folder. Loader states store it."""
        checksum = 0
        for fact in self._facts():
            checksum = zlib.crc32(fact.data if isinstance(fact, np.ndarray) else ascii(fact).encode(), checksum)
        return checksum

    def _facts(self) -> Iterator[Any]:
        """Yield what identifies the samples, with no step of Python for each row. Text is left out, to be corrected."""
        source = self._source
        yield from (source._count, source._gaps.astype("<i8"))
        if not source._rows.columns:
            yield source._digest()
        for _, column in sorted(source._rows.columns.items()):
            if (offsets := _offsets_of_lists(column)) is not None:
                yield offsets.astype("<i8")
            elif isinstance(column, Files):
                yield from (compact(part).values.astype("<f8") for part in (column.segments, column.size) if len(part))
                for row in range(0, len(column), len(column) // _NAMES_COMPARED + 1):
                    yield os.path.basename(column.names[row])
                    if column.kind == "audio" and isinstance(path := column.file(row), str) and os.path.isfile(path):
                        yield os.path.getsize(path)


def _types(column: Values) -> Any:
    return TEXT if column.types is None else column.types


def _offsets_of_lists(column: object) -> Ints | None:
    return column.offsets if isinstance(column, Values) and column.types is None else None


def numbers_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of an array or of lists of numbers, or None for any other value. An empty list tells nothing."""
    if isinstance(value, list) and value:
        with contextlib.suppress(ValueError):
            value = np.asarray(value)
    is_numbers = isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
    return tuple(value.shape) if is_numbers else None
