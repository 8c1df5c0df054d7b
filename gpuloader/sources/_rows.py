"""What every layout is turned into: a table of rows, whose cells are values or point at files."""

import dataclasses
import itertools
import os
from collections.abc import Container, Sequence
from typing import Any, Literal

from gpuloader.sources._audio import WHOLE, Segment
from gpuloader.sources._opening import File


@dataclasses.dataclass
class Files:
    """A column whose cells point at files, each of which is loaded when its sample is asked for."""

    kind: Literal["audio", "array"]
    names: Sequence[str]
    segments: Sequence[Segment] = ()
    """Each row's part of its recording, or nothing if all are whole."""
    folder: str = dataclasses.field(default_factory=os.getcwd)
    """Where relative names start, so that they keep their meaning if the process changes its directory."""

    def __len__(self) -> int:
        return len(self.names)

    def file(self, row: int) -> File:
        return os.path.join(self.folder, self.names[row])

    def label(self, row: int) -> str:
        """Return what errors call the row's file."""
        return self.names[row]

    def segment(self, row: int) -> Segment:
        return self.segments[row] if self.segments else WHOLE


@dataclasses.dataclass
class Rows:
    """A row for each sample. The columns are the sample's fields, in order."""

    columns: dict[str, Sequence[Any] | Files]
    manifest: str | None = None
    """The file that lists the rows, if there is one. Errors name it, with the row's `unit` and entry in `lines`."""
    lines: Sequence[int] = ()
    unit: str = "line"

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def files(self, kind: str | None = None) -> dict[str, Files]:
        """Return the columns that point at files, or at files of one kind."""
        columns = self.columns.items()
        return {name: each for name, each in columns if isinstance(each, Files) and kind in (None, each.kind)}

    def label(self, files: Files, row: int) -> str:
        """Return what errors call one row's file: its place in the manifest, and its name."""
        place = "" if self.manifest is None else f"{self.manifest}, {self.unit} {self.lines[row]}: "
        return place + files.label(row)


def path_field(name: str, taken: Container[str]) -> str:
    """Return the name of the field that keeps a column's paths, once the column itself gives what they name."""
    choices = itertools.chain(["path", f"{name}_path"], (f"{name}_path{n}" for n in itertools.count(2)))
    return next(each for each in choices if each not in taken)
