"""The dataset that `read` returns. It makes samples from `Rows`, whichever layout they came from."""

import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from gpuloader._errors import DataError
from gpuloader.sources._arrays import load_array
from gpuloader.sources._audio import Decoder, Recording, Waveform
from gpuloader.sources._kinds import is_audio_file
from gpuloader.sources._options import Options
from gpuloader.sources._paths import below_their_top
from gpuloader.sources._rows import Files, Rows

_CONTAINERS = frozenset((list, dict))


class Source(Dataset[dict[str, Any]]):
    """A map-style dataset of dicts, with a sample for each row.

    A sample is made in two steps, `_recordings` and `_sample`, so that `inspect` can see audio before it is resampled.
    """

    def __init__(self, rows: Rows, options: Options) -> None:
        self._rows, self._allow_pickle = rows, options.allow_pickle
        self._set_audio(list(rows.files("audio")), options.sample_rate, options)

    def _set_audio(self, fields: Sequence[str], sample_rate: int | None, options: Options) -> None:
        self._audio = fields
        """The fields of waveforms. A dataset takes them for sequences, even if all are equally long."""
        self._decoder: Decoder | None = None
        if fields and sample_rate is not None:
            self._decoder = Decoder.resampling(sample_rate, options.channel)
        elif fields:
            rows, row = self._find(0)
            files = rows.files()["audio" if "audio" in fields else fields[0]]
            self._decoder = Decoder.starting_with(files.file(row), rows.label(files, row), options.channel)

    @property
    def sample_rate(self) -> int | None:
        """The rate of every waveform, or None if no audio is decoded."""
        return None if self._decoder is None else self._decoder.sample_rate

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[operator.index(index)]
        if self._decoder is None:
            return self._sample(index, {})
        recordings = self._recordings(index, self._decoder)
        return self._sample(index, {name: self._decoder.waveform(each) for name, each in recordings.items()})

    def _find(self, index: int) -> tuple[Rows, int]:
        """Return the rows that hold a sample, and its position among them."""
        return self._rows, index

    def _recordings(self, index: int, decoder: Decoder) -> dict[str, Recording]:
        rows, row = self._find(index)
        return {
            name: decoder.decode(files.file(row), rows.label(files, row), files.segment(row))
            for name, files in rows.files("audio").items()
        }

    def _array(self, rows: Rows, files: Files, row: int) -> Any:
        return load_array(files.file(row), files.names[row], rows.label(files, row), allow_pickle=self._allow_pickle)

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        rows, row = self._find(index)
        sample: dict[str, Any] = {}
        for name, column in rows.columns.items():
            if not isinstance(column, Files):
                sample[name] = _fresh(column[row])
            else:
                sample[name] = waveforms[name] if name in waveforms else self._array(rows, column, row)
        if isinstance(sample.get("data"), Mapping) and isinstance(files := rows.columns["data"], Files):
            return self._with_entries(sample, rows.label(files, row))
        return sample

    def _with_entries(self, sample: dict[str, Any], label: str) -> dict[str, Any]:
        """Return the sample with the entries of the archive or dict in its field `data` as fields of their own."""
        entries = sample["data"]
        if self._paths:  # The path goes first, because errors label a sample with the first field that could name it.
            return {"file" if "path" in entries else "path": sample["path"], **entries}
        if clash := next((key for key in entries if key != "data" and key in sample), None):
            raise DataError(
                f"{label}: it holds {clash!r}, and so does the manifest. Give the file's column another name, "
                f"such as 'features', and this one becomes 'features.{clash}'."
            )
        parts = (entries if name == "data" else {name: value} for name, value in sample.items())
        return {name: value for part in parts for name, value in part.items()}

    @property
    def _paths(self) -> Sequence[str]:
        """The array files, if the source is a folder or a glob of them. Otherwise nothing."""
        files = self._rows.columns.get("data")
        return files.names if isinstance(files, Files) and self._rows.manifest is None else ()

    def _digest(self) -> str:
        """Return a hash that is equal for sources with the same samples in the same order, as far as listing tells."""
        digest = hashlib.sha256()
        for entry in self._listing():
            digest.update(f"{entry!a}\n".encode())
        return digest.hexdigest()[:32]

    def _listing(self) -> Iterable[Any]:
        paths = [files.names for files in self._rows.files().values()]
        for _, column in sorted(self._rows.columns.items()):
            if isinstance(column, Files):
                yield from below_their_top(column.names)
                yield from map(tuple, column.segments)
            elif not any(column is each for each in paths):
                yield from column

    def _undecoded(self) -> str | None:
        """Return a column that names recordings, if the source loads no file at all."""
        firsts = {} if self._rows.files() else self[0]
        firsts = {name: cell.get("file") if type(cell) is dict else cell for name, cell in firsts.items()}
        return next((name for name, cell in firsts.items() if isinstance(cell, str) and is_audio_file(cell)), None)

    def _file_of(self, field: str, index: int) -> str | None:
        """Return the file that a field of a sample was loaded from, or None if it was not loaded from one."""
        rows, row = self._find(index)
        loaded = (files for name, files in rows.files().items() if f"{field}.".startswith(f"{name}."))
        return next((files.label(row) for files in loaded), None)


def _fresh(value: Any) -> Any:
    """Copy a JSON value, since a sample is the caller's to change. `deepcopy` would visit every number."""
    if type(value) is list:
        return value.copy() if _CONTAINERS.isdisjoint(map(type, value)) else list(map(_fresh, value))
    return {key: _fresh(item) for key, item in value.items()} if type(value) is dict else value
