"""One pass over a source or a saved dataset, which keeps each array's shape and dtype and what is wrong with it.

Unlike building a dataset, a scan refuses no array, so that all the odd ones can be reported together.
"""

import collections
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from gpuloader._dtypes import from_storage, is_pcm
from gpuloader._ingest.reader import Reader
from gpuloader._ingest.table import Piece, is_empty_sequence, labeller
from gpuloader._saved.file import Saved
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column, verify
from gpuloader._types import Ints
from gpuloader.sources._audio import Decoder

_ELEMENTS_AT_ONCE = 1 << 22
_SILENT, _FULL_SCALE = 10 ** (-60 / 20), 0.999
_RECORDINGS = "<recordings>"
"""The field in which a sample brings the facts of its recordings back from a worker."""


class Arrays(NamedTuple):
    """The samples of one field that have the same dtype and number of axes."""

    dtype: torch.dtype
    from_python_numbers: bool
    indices: Ints
    shapes: Ints


@dataclasses.dataclass
class FieldScan:
    """What the samples hold in one field."""

    arrays: list[Arrays] = dataclasses.field(default_factory=list)
    blanks: list[int] = dataclasses.field(default_factory=list)
    """The samples that are empty lists, whose number of axes is unknown."""
    suspects: dict[str, list[int]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    """The samples that have each problem which one sample alone can show."""
    kept: Any = dataclasses.field(default_factory=dict)
    """Each sample's object by its index, if the field holds paths or the facts of recordings."""
    saved: tuple[tuple[int, ...], torch.dtype] | None = None
    """The ragged axes and the storage dtype, for a saved dataset."""
    is_audio: bool = False


@dataclasses.dataclass
class Scan:
    """What a whole dataset holds."""

    samples: int
    fields: dict[str, FieldScan]
    label: Callable[[int], object]
    """Gives a sample's own file or name."""
    audio: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The hours and the rates of each field that was decoded."""

    def file_of(self, field: str, index: int) -> str | None:
        """Return a value's file. A column's files are in `<column>_path`; an archive's fields are `<column>.<name>`."""
        for name, each in self.fields.items():
            if f"{field}.".startswith(f"{name.removesuffix('_path')}."):
                with contextlib.suppress(KeyError):
                    if isinstance(path := each.kept[index], str | os.PathLike):
                        return str(path)
        return None if (found := self.label(index)) is None else str(found)


def of_source(source: Any, num_workers: int) -> Scan:
    """Scan any map-style dataset."""
    fields: dict[str, FieldScan] = collections.defaultdict(FieldScan)
    labels: list[object] = []
    with Reader(source, None, num_workers).tables() as tables:
        for table in tables:
            for name, pieces in table.columns.items():
                first = len(labels)
                for piece in pieces:
                    _note(fields[name], piece, first, keep=name.endswith(("_path", _RECORDINGS)))
                    first += len(piece)
            labels += table.labels()
    return Scan(len(labels), fields, labels.__getitem__)


def _note(field: FieldScan, piece: Piece, first: int, *, keep: bool) -> None:
    """Add a piece that begins with sample `first` to the field's scan."""
    indices = np.arange(first, first + len(piece))
    if isinstance(piece, list):
        field.suspects["not numbers"] += indices.tolist()
        field.kept.update(enumerate(piece, first) if keep else ())
        return
    blank = is_empty_sequence(piece.shapes)
    field.blanks += indices[blank].tolist()
    if not blank.all():
        field.arrays.append(Arrays(piece.dtype, piece.loose, indices[~blank], piece.shapes[~blank]))
        field.suspects["NaN or Inf"] += _not_finite(piece.tensors(), field.arrays[-1])


def of_file(file: Saved) -> Scan:
    """Verify a saved dataset's checksums, and scan its columns."""
    verify(*file.columns.values())
    count, fields = file.description.samples, {name: FieldScan() for name in file.columns}
    for name, column in file.columns.items():
        field = fields[name]
        if isinstance(column, Column):
            stored = column.values.dtype
            # A file does not say which fields were Python numbers, but those that are one number mostly were.
            is_loose = stored != column.dtype or not column.shape
            field.arrays.append(Arrays(column.dtype, is_loose, np.arange(count), column.shapes_at(np.arange(count))))
            field.saved = ragged_axes(column.shape), stored
            starts = range(0, len(column.values), _ELEMENTS_AT_ONCE)
            blocks = (column.values[start : start + _ELEMENTS_AT_ONCE] for start in starts)
            field.suspects["NaN or Inf"] += _not_finite(blocks, field.arrays[0])
            is_waveform = len(column.shape) == 1 or name in file.description.sample_rates
            for index in range(count) if is_pcm(stored, column.dtype) and is_waveform else ():
                if problem := _audio_problem(from_storage(column.sample(index), torch.float32).numpy()):
                    field.suspects[problem].append(index)
        elif name.endswith("_path"):
            field.kept = column
    return Scan(count, fields, labeller(file.columns))


def _not_finite(blocks: Iterable[torch.Tensor], arrays: Arrays) -> Iterable[int]:
    """Yield the samples that hold NaN or Inf, of those that lie end to end in the flat `blocks`."""
    if arrays.dtype.is_floating_point or arrays.dtype.is_complex:
        ends = arrays.shapes.prod(axis=1).cumsum()
        for block in blocks:
            elements = np.flatnonzero(~(block.float() if block.itemsize == 1 else block).isfinite().numpy())
            yield from arrays.indices[np.unique(ends.searchsorted(elements, side="right"))].tolist()
            ends -= len(block)


def skip_all_bad(source: Any) -> None:
    """Leave out every row whose files do not load, however many. A recording's rate is no fault here."""
    decoder = source._decoder
    source._decoder = decoder and Decoder(decoder.sample_rate, decoder.channel)
    source._adopt(source._check(range(len(source))))
    source._decoder = decoder


def of_audio(source: Any, num_workers: int, rate: int | None = None) -> Scan:
    """Scan a source that decodes audio. If no rate was asked of the source, all is resampled to the commonest."""
    rate, is_free = rate or source.sample_rate, source._decoder.rate_from is not None
    scan = of_source(_WithRecordings(source, Decoder(rate, source._decoder.channel)), num_workers)
    samples = [json.loads(each) for each in scan.fields.pop(_RECORDINGS).kept.values()]
    rates = collections.Counter(facts[0] for sample in samples for facts in sample.values())
    if is_free and rates[rate] < max(rates.values()):
        return of_audio(source, num_workers, rates.most_common(1)[0][0])  # The lengths were those of another rate.
    for name in samples[0]:
        scan.fields[name].is_audio = True
        recorded, seconds, problems = zip(*(sample[name] for sample in samples), strict=True)
        for index, problem in enumerate(problems):
            if problem:
                scan.fields[name].suspects[problem].append(index)
            if is_free and recorded[index] != rate:
                scan.fields[name].suspects["other rate"].append(index)
        counts = [{"rate": each, "samples": count} for each, count in collections.Counter(recorded).most_common()]
        times = {"hours": sum(seconds) / 3600, "shortest_seconds": min(seconds), "longest_seconds": max(seconds)}
        scan.audio.append({"field": name, **times, "sample_rate": rate, "rates": counts})
    return scan


class _WithRecordings(Dataset[dict[str, Any]]):
    """A source's samples, each with the rate, the seconds and the problem of its recordings before resampling."""

    def __init__(self, source: Any, decoder: Decoder) -> None:
        self._source, self._decoder = source, decoder

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        found = self._source._recordings(index, self._decoder).items()
        sample = self._source._sample(index, {name: self._decoder.waveform(each) for name, each in found})
        facts = {name: (rate, wave.shape[-1] / rate, _audio_problem(wave)) for name, (wave, rate, _) in found}
        return {**sample, _RECORDINGS: json.dumps(facts)}  # As text, since a mapping would be read as more fields.


def _audio_problem(wave: Any) -> str | None:
    """Tell whether a waveform is silent or clipped. One that was scaled to full scale touches it but does not stay."""
    level = np.abs(wave)
    if level.size and level.max() < _SILENT:
        return "silent"
    loud = level >= _FULL_SCALE
    return "clipped" if (loud[..., :-2] & loud[..., 1:-1] & loud[..., 2:]).any() else None
