"""The dataset that has one sample for each row of a `Table`, with the array files that its cells name."""

import copy
import itertools
import operator
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from gpuloader._errors import DataError
from gpuloader.sources._arrays import ArrayLoader
from gpuloader.sources._filenames import is_array_file
from gpuloader.sources._folders import listing
from gpuloader.sources._table import BadLine, Table, excerpt


class Manifest(Dataset[dict[str, Any]]):
    """Every array file is known to exist once this is built, and none has been opened."""

    def __init__(self, manifest: str, table: Table, root: str, load: ArrayLoader) -> None:
        self._manifest, self._lines, self._load = manifest, table.lines, load
        files = [key for key, cells in table.columns.items() if _names_arrays(key, cells, table.lines)]
        names = _field_names(list(table.columns), files)
        paths = _locate(manifest, {names[key]: table.columns[key] for key in files}, table.lines, root)
        self._arrays = frozenset(paths)

        # The paths go first, because errors label a sample with the first field that could be its name.
        self._columns: dict[str, Sequence[Any]] = {}
        for name, column in paths.items():
            label = next(each for each in _labels(name) if each not in self._columns and each not in names.values())
            self._columns[label] = column
        self._columns |= {name: paths.get(name, table.columns[key]) for key, name in names.items()}

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        sample: dict[str, Any] = {}
        for name, column in self._columns.items():
            if name not in self._arrays:
                sample[name] = _fresh(column[index])
                continue
            try:
                sample |= self._fields_in(column[index], name)
            except DataError as error:
                raise BadLine(self._lines[index], str(error)).located_in(self._manifest) from error.__cause__
        return sample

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
    """A sample is the caller's to change."""
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _labels(name: str) -> Iterator[str]:
    """Names for the field that holds a column's paths, best first."""
    return itertools.chain(["path", f"{name}_path"], (f"{name}_path{n}" for n in itertools.count(2)))


def _names_arrays(column: str | int, cells: Sequence[Any], lines: Sequence[int]) -> bool:
    """Most cells decide, so that a transcript may end in ".pt", and a file name that lost its ending is an error."""
    others = [n for n, cell in enumerate(cells) if not (isinstance(cell, str) and is_array_file(cell))]
    if len(cells) - len(others) < max(1, sum(cells[n] not in ("", None) for n in others)):
        return False
    if others:
        raise BadLine(
            lines[others[0]],
            f"column {column!r} names array files, but {excerpt(cells[others[0]])} does not end in .npy, .npz or .pt. "
            "Correct it, or remove the line.",
        )
    return True


def _field_names(columns: list[str | int], files: list[str | int]) -> dict[str | int, str]:
    names = {key: key if isinstance(key, str) else f"column{key}" for key in columns}
    if "data" not in columns:
        # As in a folder's samples, where the array is `data` and `path` stays a path.
        nameless = ["path"] if "path" in files else [key for key in files if isinstance(key, int)]
        names |= dict.fromkeys(nameless[:1], "data")
    for key, name in names.items():
        if isinstance(key, int) and name in columns:
            raise BadLine(1, f"column {key} has no name, and {name!r} is taken. Name it in the header.")
    return names


def _locate(
    manifest: str, columns: Mapping[str, Sequence[str]], lines: Sequence[int], root: str
) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {name: [] for name in columns}
    missing = []
    for row, line in enumerate(lines):
        for name, cells in columns.items():
            written = os.path.join(root, cells[row].replace("\\", "/"))
            if (found := next(filter(os.path.isfile, _spellings(written)), None)) is None:
                missing.append(f"line {line}: {written[-500:]}")
            else:
                paths[name].append(found)
    if missing:
        raise DataError(
            f"{manifest}: {listing(missing)}\nRelative paths start from {os.path.abspath(root)}. "
            "Pass root= if they should start elsewhere."
        )
    return paths


def _spellings(path: str) -> Iterator[str]:
    """Windows and macOS ignore differences that matter once the files have been copied to Linux."""
    yield path
    stem, _, suffix = path.rpartition(".")
    for spelling in (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem)):
        yield from (f"{spelling}.{suffix.lower()}", f"{spelling}.{suffix.upper()}")
