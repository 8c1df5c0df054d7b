"""The datasets that `read` returns: over array files, over recordings, and over a manifest's rows."""

import hashlib
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from gpuloader._errors import DataError
from gpuloader.sources._audio import WHOLE, Channel, Decoder, Recording, Waveform
from gpuloader.sources._cells import Table
from gpuloader.sources._columns import Layout
from gpuloader.sources._kinds import is_audio_file
from gpuloader.sources._paths import below_their_top, find, locate

_CONTAINERS = frozenset((list, dict))


class Source(Dataset[dict[str, Any]]):
    """A sample is made in two steps, so that `inspect` can see its recordings before they are resampled."""

    _decoder: Decoder | None = None
    _audio: Sequence[str] = ()
    """The fields of waveforms. A dataset takes them for sequences, even if all are equally long."""

    @property
    def sample_rate(self) -> int | None:
        """Of every waveform, or None if no audio is decoded."""
        return None if self._decoder is None else self._decoder.sample_rate

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if self._decoder is None:
            return self._sample(index, {})
        recordings = self._recordings(index, self._decoder)
        return self._sample(index, {name: self._decoder.waveform(each) for name, each in recordings.items()})

    def _recordings(self, index: int, decoder: Decoder) -> dict[str, Recording]:
        return {}

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        raise NotImplementedError

    def _digest(self) -> str:
        """Equal for two sources that have the same samples in the same order, as far as listing them can tell."""
        digest = hashlib.sha256()
        for entry in self._listing():
            digest.update(f"{entry!a}\n".encode())
        return digest.hexdigest()[:32]

    def _listing(self) -> Iterable[Any]:
        raise NotImplementedError

    def _undecoded(self) -> str | None:
        """If no file is loaded at all, a column that names recordings."""
        return None

    def _file_of(self, field: str, index: int) -> str | None:
        """The file that a field came from, for those whose path is in no field."""
        return None


class Files(Source):
    """One sample for each array file."""

    def __init__(self, path: str, load: Callable[[str], Any]) -> None:
        self._paths, self._load = find(path, audio=False), load

    def __len__(self) -> int:
        return len(self._paths)

    def _listing(self) -> Iterable[Any]:
        return below_their_top(self._paths)

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        path = self._paths[index]
        contents = self._load(path)
        if not isinstance(contents, Mapping):
            return {"data": contents, "path": path}
        # First, because errors label a sample with the first field that could be its name.
        return {"file" if "path" in contents else "path": path, **contents}


class Recordings(Source):
    """One sample for each audio file."""

    _audio = ("audio",)

    def __init__(self, path: str, sample_rate: int | None, channel: Channel) -> None:
        self._paths, self._folder = find(path, audio=True), os.getcwd()
        self._decoder = Decoder.starting_with(self._paths[0], self._paths[0], sample_rate, channel)

    def __len__(self) -> int:
        return len(self._paths)

    def _listing(self) -> Iterable[Any]:
        return below_their_top(self._paths)

    def _recordings(self, index: int, decoder: Decoder) -> dict[str, Recording]:
        path = self._paths[index]
        return {"audio": decoder.decode(os.path.join(self._folder, path), path)}

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        return {**waveforms, "path": self._paths[index]}


class Manifest(Source):
    """One sample for each row. Every file is known to exist once this is built, and none has been loaded."""

    def __init__(
        self,
        table: Table,
        layout: Layout,
        root: str,
        load: Callable[[str], Any],
        sample_rate: int | None,
        channel: Channel,
    ) -> None:
        self._manifest, self._lines, self._unit, self._load = table.path, table.lines, table.unit, load
        paths = locate(table, layout.files, root)
        self._arrays, self._audio = frozenset(paths).difference(layout.audio), layout.audio
        fields = layout.columns | paths

        # The paths go first, because errors label a sample with the first field that could be its name.
        self._columns: dict[str, Sequence[Any]] = {}
        self._located, self._segments = set(paths), layout.segments
        for name in filter(layout.columns.__contains__, paths):
            label = next(each for each in labels_for(name) if each not in self._columns and each not in fields)
            self._columns[label] = paths[name]
            self._located.add(label)
        self._columns |= fields

        if self._audio:
            self._folder = os.getcwd()
            first = paths[self._audio[0]][0]
            self._decoder = Decoder.starting_with(first, f"{self._place(0)}: {first}", sample_rate, channel)

    def __len__(self) -> int:
        return len(self._lines)

    def _listing(self) -> Iterable[Any]:
        for name in sorted(self._columns):
            yield from below_their_top(self._columns[name]) if name in self._located else self._columns[name]
        for segments in self._segments.values():
            yield from map(tuple, segments)

    def _recordings(self, index: int, decoder: Decoder) -> dict[str, Recording]:
        recordings = {}
        for name in self._audio:
            path, segment = self._columns[name][index], self._segments[name][index] if self._segments[name] else WHOLE
            recordings[name] = decoder.decode(
                os.path.join(self._folder, path), f"{self._place(index)}: {path}", segment
            )
        return recordings

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        for name, column in self._columns.items():
            if name not in self._arrays:
                sample[name] = waveforms[name] if name in waveforms else _fresh(column[index])
                continue
            try:
                sample |= self._fields_in(column[index], name)
            except DataError as error:
                raise DataError(f"{self._place(index)}: {error}") from error.__cause__
        return sample

    def _file_of(self, field: str, index: int) -> str | None:
        name = next((name for name in (*self._audio, *self._arrays) if f"{field}.".startswith(f"{name}.")), None)
        return None if name is None else str(self._columns[name][index])

    def _undecoded(self) -> str | None:
        firsts = {} if self._audio or self._arrays else {name: each[0] for name, each in self._columns.items()}
        firsts = {name: cell.get("file") if type(cell) is dict else cell for name, cell in firsts.items()}
        return next((name for name, cell in firsts.items() if isinstance(cell, str) and is_audio_file(cell)), None)

    def _place(self, index: int) -> str:
        return f"{self._manifest}, {self._unit} {self._lines[index]}"

    def _fields_in(self, path: str, name: str) -> Mapping[str, Any]:
        contents = self._load(path)
        if name != "data" or not isinstance(contents, Mapping):
            return {name: contents}
        if clash := next((key for key in contents if key != name and key in self._columns), None):
            raise DataError(
                f"{path}: it holds {clash!r}, and so does the manifest. Give the file's column another name, "
                f"such as 'features', and this one becomes 'features.{clash}'."
            )
        return contents


def _fresh(value: Any) -> Any:
    """A copy of a JSON value, since a sample is the caller's to change. `deepcopy` would visit every number."""
    if type(value) is list:
        return value.copy() if _CONTAINERS.isdisjoint(map(type, value)) else list(map(_fresh, value))
    return {key: _fresh(item) for key, item in value.items()} if type(value) is dict else value


def labels_for(name: str) -> Iterator[str]:
    """Names for the field that holds a column's paths, best first."""
    return itertools.chain(["path", f"{name}_path"], (f"{name}_path{n}" for n in itertools.count(2)))
