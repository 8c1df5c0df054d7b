"""What every layout is turned into: a table of rows, whose cells are values or point at bytes in files.

A layout may give lists. `Rows` keeps them as arrays, so that ten million rows are a few objects.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Container, Sequence
from typing import Any, Literal

import numpy as np

from gpuloader.sources._archives import Archive, Member, Span
from gpuloader.sources._audio import WHOLE, Segment
from gpuloader.sources._opening import File
from gpuloader.sources._options import Options
from gpuloader.sources._values import Values, compact

Kind = Literal["audio", "array", "raw"]
NO_MEMBER = -1, Member("", 0, 0)
"""What a bad row points at, for `Files.in_archives`."""


@dataclasses.dataclass
class Files:
    """A column whose cells point at files, or at members of archives. Each is loaded when its sample is asked for."""

    kind: Kind
    """How the bytes are loaded: as a recording, as an array file by the suffix of its name, or as they are."""
    names: Sequence[str]
    """Each row's path, or the name of its member."""
    segments: Sequence[Any] = ()
    """Each row's `Segment` of its recording, or nothing if all are whole."""
    seconds: Sequence[float] = ()
    """How long the manifest says that each whole recording is, perhaps rounded, or nothing."""
    dtype: str | None = None
    """For raw bytes, the numpy dtype of the values that they are. With None, a sample has them as `bytes`."""
    archives: Sequence[Archive] = ()
    archive: Sequence[int] = ()
    """Each row's position in `archives`, or -1 if its name is a path. Nothing if all are paths."""
    offset: Sequence[int] = ()
    size: Sequence[int] = ()
    folder: str = dataclasses.field(default_factory=os.getcwd)
    """Where relative paths start, so that they keep their meaning if the process changes its directory."""

    PER_ROW = ("names", "segments", "seconds", "archive", "offset", "size")

    @classmethod
    def in_archives(
        cls, kind: Kind, archives: Sequence[Archive], members: Sequence[tuple[int, Member]], **others: Any
    ) -> "Files":
        """Return a column from each row's member, with the position of its archive."""
        names, offset, size = ([member[part] for _, member in members] for part in range(3))
        archive = [at for at, _ in members]
        return cls(kind, names, archives=archives, archive=archive, offset=offset, size=size, **others)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.names)

    def file(self, row: int, *, partly: bool = False) -> File:
        """Return the row's file. `partly` says that only its header, or a segment, will be read."""
        if not self.archives or (at := self.archive[row]) < 0:
            return os.path.join(self.folder, self.names[row])
        member = Member(self.names[row], self.offset[row], self.size[row])
        return Span(self.folder, self.archives[at], member, partly, id(self))  # type: ignore[return-value]

    def label(self, row: int) -> str:
        """Return what errors call the row's file."""
        if not self.archives or (at := self.archive[row]) < 0:
            return self.names[row]
        return self.archives[at].path + (f", member {name!r}" if (name := self.names[row]) else "")

    def segment(self, row: int) -> Segment:
        if not len(self.segments):
            return WHOLE
        return Segment(*(None if math.isnan(each) else each for each in self.segments[row]))  # type: ignore[arg-type]


@dataclasses.dataclass
class Rows:
    """A row for each sample. The columns are the sample's fields, in order, and hold JSON values or `Files`."""

    columns: dict[str, Sequence[Any] | Files]
    manifest: str | None = None
    """The file that lists the rows, if there is one. Errors name it, with the row's `unit` and entry in `lines`."""
    lines: Sequence[int] = ()
    unit: str = "line"
    bad: dict[int, tuple[str, str]] = dataclasses.field(default_factory=dict)
    """The rows that listing found to be bad, each with its file and a cause. They are an error, or are skipped."""
    sample_rate: int | None = None
    """The rate that the corpus declares, which is the default for the option."""
    watched: Sequence[str] = ()
    """Paths on which the rows depend, though no row points at them. An index is made again if one changes."""

    def __post_init__(self) -> None:
        # A column of paths is often the very list that a `Files` has for names, and is then held once.
        made: dict[int, tuple[object, Values]] = {}

        def once(cells: Sequence[Any]) -> Values:
            if id(cells) not in made:
                is_segments = type(cells) is list and len(cells) and isinstance(cells[0], Segment)
                made[id(cells)] = cells, compact(_as_array(cells) if is_segments else cells)  # type: ignore[arg-type]
            return made[id(cells)][1]

        self._files: dict[str | None, dict[str, Files]] = {None: {}, "audio": {}, "array": {}, "raw": {}}
        for name, column in self.columns.items():
            if isinstance(column, Files):
                self._files[None][name] = self._files[column.kind][name] = column
                vars(column).update(
                    {part: once(cells) for part in Files.PER_ROW if len(cells := getattr(column, part))}
                )
            else:
                self.columns[name] = once(column)
        self.lines = self.lines if isinstance(self.lines, range) or not len(self.lines) else compact(self.lines)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def files(self, kind: Kind | None = None) -> dict[str, Files]:
        """Return the columns that point at files, or at files of one kind."""
        return self._files[kind]

    def label(self, files: Files, row: int) -> str:
        """Return what errors call one row's file: its place in the manifest, and its name."""
        place = "" if self.manifest is None else f"{self.manifest}, {self.unit} {self.lines[row]}: "
        return place + files.label(row)


def _as_array(segments: Sequence[Segment]) -> np.ndarray:
    """Return segments as floats, with NaN for None. The parts that most layouts never set take no memory then."""
    numbers = np.array(segments, np.float64)
    return numbers[:, :4].copy() if np.isnan(numbers[:, 4:]).all() else numbers


def chosen(path: str, columns: dict[str, Sequence[Any] | Files], options: Options) -> dict[str, Sequence[Any] | Files]:
    """Return the columns that the option `columns` names. Other names may be entries of the files in `data`."""
    kinds = {name: each.kind for name, each in columns.items() if isinstance(each, Files)}
    data: Any = columns.get("data")
    has_entries = kinds.get("data") == "array" and not data.names[0].lower().endswith(".npy")
    entries = [name for name in options.columns or () if has_entries and name not in columns]
    options.check_columns(path, [*columns, *entries], [name for name in kinds if kinds[name] == "audio"])
    return {name: each for name, each in columns.items() if options.wants(name) or (entries and name == "data")}


def path_field(name: str, taken: Container[str]) -> str:
    """Return the name of the field that keeps a column's paths, once the column itself gives what they name."""
    choices = itertools.chain(["path", f"{name}_path"], (f"{name}_path{n}" for n in itertools.count(2)))
    return next(each for each in choices if each not in taken)
