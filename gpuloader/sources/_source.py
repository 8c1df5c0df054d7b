"""The dataset that `read` returns. It makes samples from `Rows`, whichever layout they came from."""

import functools
import hashlib
import multiprocessing.context
import operator
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import Dataset

from gpuloader._errors import DataError, unknown_name
from gpuloader._types import Ints
from gpuloader.sources import _checking, _index
from gpuloader.sources._arrays import load_array, load_raw, shape_of
from gpuloader.sources._audio import WHOLE, Decoder, Recording, Waveform, channels_in
from gpuloader.sources._checking import Findings, Lengths, Skipped
from gpuloader.sources._declared import Declared, numbers_shape
from gpuloader.sources._kinds import is_audio_file
from gpuloader.sources._opening import progress
from gpuloader.sources._options import Options
from gpuloader.sources._paths import below_their_top
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._values import Values


class Source(Dataset[dict[str, Any]]):
    """A map-style dataset of dicts, with a sample for each row that was not skipped.

    An *index* counts samples and a *row* counts all that was listed. A sample is made in two steps, `_recordings` and
    `_sample`, so that `inspect` can see audio before it is resampled.
    """

    def __init__(self, rows: Rows, options: Options) -> None:
        self._rows, self._options, self._folder = rows, options, os.getcwd()
        self._audio: Sequence[str] = list(rows.files("audio"))
        """The fields of waveforms."""
        self._count = len(rows) if rows.columns else 0
        self._index_hashes: tuple[str, str] | None = None
        """The `key` and the `named` of the index that holds the rows, if one does."""
        self._decoder: Decoder | None = None
        self._adopt(Findings())

    @property
    def sample_rate(self) -> int | None:
        """The rate of every waveform, or None if no audio is decoded."""
        return None if self._decoder is None else self._decoder.sample_rate

    @property
    def skipped(self) -> list[Skipped]:
        """The rows that `skip_bad` left out, each with its `row`, its `file` and the `cause`."""
        return list(self._findings.skipped)

    def lengths_of(self, field: str) -> torch.Tensor:
        """Return every sample's length in one field, as int64 on the CPU, without decoding.

        A recording's length comes from the manifest's duration, and is then as rounded as that, or else from its
        header. An array's length is its size along the axis that varies, or along the first if none does.

        Args:
            field: The name of a field of recordings, arrays or lists.

        Raises:
            DataError: There is no such field, or a file's header cannot be read.
        """
        return torch.from_numpy(self._kept(self._lengths(field).values).astype(np.int64, copy=False))

    def values_of(self, field: str) -> Any:
        """Return every sample's value in one field, without decoding: a CPU tensor of numbers, or else a list.

        Args:
            field: The name of a field that is not a recording, such as a transcript or a speaker.

        Raises:
            DataError: There is no such field, or it is a recording.
        """
        if field in self._audio:
            raise DataError(f"field {field!r} holds recordings. Use lengths_of for their lengths.")
        if isinstance(column := self._rows.columns.get(field), Values):
            values = [column[row] for row in self._kept(np.arange(self._count)).tolist()]
        else:
            values = [self._value(field, index) for index in progress(range(len(self)), "Reading", "samples")]
        are_numbers = values and all(isinstance(each, int | float) or numbers_shape(each) == () for each in values)
        return torch.from_numpy(np.array(values)) if are_numbers else values

    def __len__(self) -> int:
        return self._count - len(self._findings.skipped)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._decoded(index)

    # What a loader that streams this source is told, with `_audio`, `sample_rate` and `lengths_of`.

    @property
    def _sequences(self) -> list[str]:
        """The fields that are sequences even if all samples are equally long: waveforms and raw values."""
        return [*self._audio, *(name for name, files in self._rows.files("raw").items() if files.dtype)]

    @property
    def _in_order(self) -> bool:
        """Whether each step back costs a whole file, as in a gzipped tar, so that the source cannot be shuffled."""
        return any(archive.is_gzipped for files in self._rows.files().values() for archive in files.archives)

    @functools.cached_property
    def _declared(self) -> Declared:
        return Declared(weakref.proxy(self))  # A cycle would keep the rows in memory.

    def _longest(self, field: str) -> Ints:
        """Return lengths that no sample exceeds, even if `lengths_of` comes from rounded durations."""
        return np.asarray(self.lengths_of(field).numpy() + self._lengths(field).slack)

    # Making samples.

    def _row(self, index: int) -> int:
        return index + int(self._gaps.searchsorted(index, "right")) if len(self._gaps) else index

    def _kept(self, by_row: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Return a value for each sample, from a value for each row."""
        return np.delete(by_row, [each.row for each in self._findings.skipped])

    def _find(self, row: int) -> tuple[Rows, int]:
        """Return the `Rows` that hold a row, and its position among them."""
        return self._rows, row

    def _decoded(self, index: int, *, streamed: bool = False) -> dict[str, Any]:
        """Return a sample. If it is `streamed` to a loader that pads it, its 16-bit recordings may be `Pcm`."""
        index = range(len(self))[operator.index(index)]
        if self._decoder is None:
            return self._sample(index, {})
        recordings = self._recordings(index, self._decoder, streamed=streamed)
        return self._sample(index, {name: self._decoder.waveform(each) for name, each in recordings.items()})

    def _recordings(self, index: int, decoder: Decoder, *, streamed: bool = False) -> dict[str, Recording]:
        rows, at = self._find(self._row(index))
        return {
            name: _decode(decoder, rows, files, at, streamed=streamed) for name, files in rows.files("audio").items()
        }

    def _load(self, rows: Rows, files: Files, at: int) -> Any:
        file, label = files.file(at, partly=files.dtype is not None), rows.label(files, at)
        if files.kind == "raw":
            return load_raw(file, label, files.dtype)
        keys = self._options.columns if files is rows.columns.get("data") else None
        return load_array(file, files.names[at], label, allow_pickle=self._options.allow_pickle, keys=keys)

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        rows, at = self._find(self._row(index))
        sample: dict[str, Any] = {}
        for name, column in rows.columns.items():
            if not isinstance(column, Files):
                sample[name] = column[at]
            else:
                sample[name] = waveforms[name] if name in waveforms else self._load(rows, column, at)
        if (files := rows.files("array").get("data")) is None:
            return sample
        if isinstance(sample["data"], Mapping):
            sample = self._with_entries(sample, rows.label(files, at))
        if self._options.columns is None:
            return sample
        self._options.check_columns(rows.label(files, at), sample)
        return {name: value for name, value in sample.items() if self._options.wants(name)}

    def _with_entries(self, sample: dict[str, Any], label: str) -> dict[str, Any]:
        """Return the sample with the entries of the archive or dict in its field `data` as fields of their own."""
        entries = sample["data"]
        if self._is_array_folder:  # The path goes first: errors label a sample with the first field that could name it.
            return {"file" if "path" in entries else "path": sample["path"], **entries}
        if clash := next((key for key in entries if key != "data" and key in sample), None):
            raise DataError(
                f"{label}: it holds {clash!r}, and so does the manifest. Give the file's column another name, "
                f"such as 'features', and this one becomes 'features.{clash}'."
            )
        parts = (entries if name == "data" else {name: value} for name, value in sample.items())
        return {name: value for part in parts for name, value in part.items()}

    # Learning about the files, once, when the source is made.

    def _adopt(self, findings: Findings) -> None:
        self._findings = findings
        self._gaps = np.array([each.row - number for number, each in enumerate(findings.skipped)], np.int64)
        """For each skipped row, the index of the sample that takes its place."""

    def _choose_decoder(self) -> None:
        """Settle the rate. With none given or declared, it is that of the first recording that is not bad."""
        rate, channel = self._options.sample_rate or self._rows.sample_rate, self._options.channel
        if self._audio and rate is not None:
            self._decoder = Decoder.resampling(rate, channel)
        elif self._audio:
            errors: list[str] = []
            for row in (row for row in map(self._row, range(len(self))) if row not in self._rows.bad):
                rows, at = self._find(row)
                files = rows.files()["audio" if "audio" in self._audio else self._audio[0]]
                try:
                    self._decoder = Decoder.starting_with(files.file(at, partly=True), rows.label(files, at), channel)
                    return
                except DataError as error:
                    if not self._options.skip_bad:
                        raise
                    errors = errors or [str(error)]
            causes = errors or [": ".join(each) for each in self._rows.bad.values()]
            raise DataError(f"no recording can be read, so skip_bad=True would leave nothing. The first: {causes[0]}")

    def _check(self, rows: range) -> Findings:
        """Load the files of these rows, and return the bad rows and the exact length of the others' recordings."""
        lengths = {name: Lengths(np.zeros(self._count, np.int64)) for name in self._audio}

        def check(row: int) -> Skipped | None:
            if row in self._rows.bad:
                return Skipped(row, *self._rows.bad[row])
            found, at = self._find(row)
            for name, files in found.files().items():
                try:
                    if self._decoder is not None and files.kind == "audio":
                        samples, rate, label = _decode(self._decoder, found, files, at)
                        lengths[name].values[row] = self._decoder.resampled_length(samples.shape[-1], rate, label)
                    elif files.kind == "array":
                        self._load(found, files, at)
                except DataError as error:
                    return _checking.problem_of(row, found.label(files, at), error)
            return None

        return Findings(_checking.check_rows(rows, check, in_order=self._in_order or not self._rows.columns), lengths)

    def _lengths(self, field: str) -> Lengths:
        if field not in self._findings.lengths:
            self._findings.lengths[field] = self._measure(field)
        return self._findings.lengths[field]

    def _channels(self, field: str) -> Ints:
        """Return how many channels each sample has with `channel="all"`. They are kept beside the lengths."""
        if (key := f"{field}:channels") not in self._findings.lengths:
            counts: Any = np.ones(len(self), np.int16)
            for index in progress(range(len(self)), "Counting channels", "recordings"):
                rows, at = self._find(self._row(index))
                if (files := rows.files()[field]).segment(at).channel is None:
                    counts[index] = channels_in(files.file(at, partly=True), rows.label(files, at))
            self._findings.lengths[key] = Lengths(np.insert(counts, self._gaps, 0))
        return self._kept(self._findings.lengths[key].values)

    def _measure(self, field: str) -> Lengths:
        column = self._rows.columns.get(field)
        if self._decoder is not None and field in self._audio:
            return _checking.audio_lengths(self._find, self._count, field, self._decoder, self._rows.files().get(field))
        if isinstance(column, Values) and column.offsets is not None and column.types is None:
            return Lengths(np.diff(column.offsets))
        if isinstance(column, Files) and column.dtype and isinstance(column.size, Values):
            return Lengths(column.size.values.astype(np.int64) // np.dtype(column.dtype).itemsize)
        shapes = [self._shape(field, index) for index in progress(range(len(self)), "Measuring", "samples")]
        usual = next((shape for shape in shapes if shape != (0,)), (0,))
        if len(usual) > 1:  # An empty list has no further axes.
            shapes = [(0, *usual[1:]) if shape == (0,) else shape for shape in shapes]
        if len(set(map(len, shapes))) > 1 or not shapes[0] or len(ragged := np.ptp(shapes, axis=0).nonzero()[0]) > 1:
            raise DataError(f"field {field!r} has no lengths: its samples must be arrays that vary along one axis.")
        lengths = np.zeros(self._count, np.int64)
        lengths[[*map(self._row, range(len(self)))]] = [shape[ragged[0] if len(ragged) else 0] for shape in shapes]
        return Lengths(lengths)

    def _shape(self, field: str, index: int) -> tuple[int, ...]:
        rows, at = self._find(self._row(index))
        if (files := rows.files("array").get(field)) and files.names[at].lower().endswith(".npy"):
            return shape_of(files.file(at, partly=True), rows.label(files, at))
        value = self._value(field, index)
        return numbers_shape(value) or ((len(value),) if isinstance(value, list) else ())

    def _value(self, field: str, index: int) -> Any:
        """Return one field of a sample, which may be nested, and decode no recording."""
        sample = self._sample(index, dict.fromkeys(self._audio, np.empty(0, np.float32)))
        for key in [field] if field in sample else field.split("."):
            if not isinstance(sample, Mapping) or key not in sample:
                raise DataError(unknown_name("field", field, sample if isinstance(sample, Mapping) else ()))
            sample = sample[key]
        return sample

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what an index holds, for a worker that is being spawned, which maps the index instead."""
        is_mapped = self._index_hashes is not None and multiprocessing.context.get_spawning_popen() is not None
        state = {name: value for name, value in vars(self).items() if name != "_declared"}
        return state | ({"_rows": None, "_findings": None} if is_mapped else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_rows"] is None:
            path = os.path.join(self._folder, self._options.index or "")
            key, named = state["_index_hashes"]
            if (index := _index.load(path, key, self._folder, verify=False)) is None or index.named != named:
                raise DataError(f"{path}: the index has changed since it was opened. Call read again.")
            self._rows, self._findings = index.rows, index.findings

    # What the commands ask.

    @property
    def _is_array_folder(self) -> bool:
        return self._rows.manifest is None and list(self._rows.columns) == ["data", "path"]

    @property
    def _paths(self) -> Sequence[str]:
        """Each sample's array file, if the source is a folder or a glob of them. Otherwise nothing."""
        names = self._rows.files()["data"].names if self._is_array_folder else ()
        return [names[self._row(index)] for index in range(len(self))] if names and len(self._gaps) else names

    def _digest(self) -> str:
        """Return a hash that is equal for sources with the same samples in the same order, as far as listing tells."""
        digest = hashlib.sha256(self._gaps.tobytes())
        for entry in self._listing():
            digest.update(f"{entry!a}\n".encode())
        return digest.hexdigest()[:32]

    def _listing(self) -> Iterable[Any]:
        paths = [files.names for files in self._rows.files().values()]
        for _, column in sorted(self._rows.columns.items()):
            if isinstance(column, Files):
                yield from below_their_top([each.path for each in column.archives] or column.names)
                for part in (column.segments, column.archive, column.offset, column.size):
                    yield from part
            elif not any(column is each for each in paths):
                yield from column

    def _undecoded(self) -> str | None:
        """Return a column of recordings, if the source decodes none and loads no array file."""
        if self._audio or self._rows.files("array"):
            return None
        row, columns = self._row(0), self._rows.columns.items()
        firsts = {name: (column.names if isinstance(column, Files) else column)[row] for name, column in columns}
        firsts = {name: cell.get("file") if type(cell) is dict else cell for name, cell in firsts.items()}
        return next((name for name, cell in firsts.items() if isinstance(cell, str) and is_audio_file(cell)), None)

    def _file_of(self, field: str, index: int) -> str | None:
        """Return the file that a field of a sample was loaded from, or None if it was not loaded from one."""
        rows, at = self._find(self._row(index))
        loaded = (files for name, files in rows.files().items() if f"{field}.".startswith(f"{name}."))
        return next((files.label(at) for files in loaded), None)


def _decode(decoder: Decoder, rows: Rows, files: Files, at: int, *, streamed: bool = False) -> Recording:
    segment = files.segment(at)
    return decoder.decode(files.file(at, partly=segment != WHOLE), rows.label(files, at), segment, streamed=streamed)
