"""What every kind of manifest is parsed into, and the error that points at one of its lines."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuloader._errors import DataError

Columns = dict[str | int, Sequence[Any]]
"""By name or, for a column that has none, by position counted from 1."""


class Table(NamedTuple):
    columns: Columns
    lines: Sequence[int]
    """The line on which each row starts."""


class Row(NamedTuple):
    line: int
    cells: list[str]


class BadLine(Exception):
    """A problem found where the manifest's name is not known."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem

    def located_in(self, manifest: str) -> DataError:
        return DataError(f"{manifest}, line {self.line}: {self.problem}")


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
