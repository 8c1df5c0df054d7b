"""The two datasets that `read` returns, and finding their files: in a folder or a glob, or by a manifest's cells."""

import glob
import itertools
import operator
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from gpuloader._errors import DataError
from gpuloader.sources._arrays import is_array_file
from gpuloader.sources._cells import BadLine, excerpt
from gpuloader.sources._table import Columns

_MISSING_SHOWN = 10
_CONTAINERS = frozenset((list, dict))


class Files(Dataset[dict[str, Any]]):
    """One sample for each array file."""

    def __init__(self, path: str, load: Callable[[str], Any]) -> None:
        self._paths, self._load = _find(path), load

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self._paths[operator.index(index)]
        contents = self._load(path)
        if not isinstance(contents, Mapping):
            return {"data": contents, "path": path}
        # First, because errors label a sample with the first field that could be its name.
        return {"file" if "path" in contents else "path": path, **contents}


def _find(path: str) -> list[str]:
    """The array files that a file, a folder or a glob stands for, sorted folder by folder."""
    matches = [path] if os.path.exists(path) else glob.glob(_in_any_case(path), recursive=True)
    found = sorted(set(_arrays_in(matches)), key=lambda each: each.split(os.sep))
    if not found:
        raise DataError(f"{path}: found no .npy, .npz or .pt file. Give a folder or a glob of them, or a manifest.")
    if broken := [each for each in found if not os.path.isfile(each)]:
        raise DataError(f"{path}: {_listing(broken)}\nMend or remove the links.")
    _refuse_repeated_folders(path, found)
    return found


def _refuse_repeated_folders(path: str, found: list[str]) -> None:
    seen: dict[str, str] = {}
    for folder in map(os.path.normpath, dict.fromkeys(map(os.path.dirname, found))):
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            raise DataError(
                f"{path}: {first} and {folder} are the same folder, so its files would come twice. "
                "Remove the link, or give a folder or a glob that reaches only one of them."
            )


def _listing(missing: Sequence[str]) -> str:
    lines = ["1 file is missing:" if len(missing) == 1 else f"{len(missing):,} files are missing:"]
    lines += missing[:_MISSING_SHOWN]
    if len(missing) > _MISSING_SHOWN:
        lines.append(f"and {len(missing) - _MISSING_SHOWN:,} more")
    return "\n  ".join(lines)


def _in_any_case(pattern: str) -> str:
    """`*.npy` should not leave `A.NPY` out on some systems and take it on others."""
    if not is_array_file(pattern):
        return pattern
    stem, _, suffix = pattern.rpartition(".")
    return f"{stem}." + "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)


def _arrays_in(matches: Iterable[str]) -> Iterator[str]:
    for match in matches:
        if os.path.isdir(match):
            yield from _walk(match, frozenset())
        elif is_array_file(match):
            yield match


def _walk(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Links are followed, except one that leads back to a folder that we are inside."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, ancestors | {real})
        elif is_array_file(entry.name):
            yield entry.path


class Manifest(Dataset[dict[str, Any]]):
    """One sample for each row. Every array file is known to exist once this is built, and none has been opened."""

    def __init__(
        self, manifest: str, columns: Columns, lines: list[int], root: str, load: Callable[[str], Any]
    ) -> None:
        self._manifest, self._lines, self._load = manifest, lines, load
        files = [key for key, cells in columns.items() if _names_arrays(key, cells, lines)]
        names = _field_names(list(columns), files)
        paths = _locate(manifest, {names[key]: columns[key] for key in files}, lines, root)
        self._arrays = frozenset(paths)

        # The paths go first, because errors label a sample with the first field that could be its name.
        self._columns: dict[str, Sequence[Any]] = {}
        for name, column in paths.items():
            label = next(each for each in _labels(name) if each not in self._columns and each not in names.values())
            self._columns[label] = column
        self._columns |= {name: paths.get(name, columns[key]) for key, name in names.items()}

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
                raise DataError(f"{self._manifest}, line {self._lines[index]}: {error}") from error.__cause__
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
    """A copy of a JSON value, since a sample is the caller's to change. `deepcopy` would visit every number."""
    if type(value) is list:
        return value.copy() if _CONTAINERS.isdisjoint(map(type, value)) else list(map(_fresh, value))
    return {key: _fresh(item) for key, item in value.items()} if type(value) is dict else value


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
            found = written if os.path.isfile(written) else next(filter(os.path.isfile, _spellings(written)), None)
            if found is None:
                missing.append(f"line {line}: {written[-500:]}")
            else:
                paths[name].append(found)
    if missing:
        raise DataError(
            f"{manifest}: {_listing(missing)}\nRelative paths start from {os.path.abspath(root)}. "
            "Pass root= if they should start elsewhere."
        )
    return paths


def _spellings(path: str) -> Iterator[str]:
    """Windows and macOS ignore differences that matter once the files have been copied to Linux."""
    stem, _, suffix = path.rpartition(".")
    for spelling in (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem)):
        yield from (f"{spelling}.{suffix.lower()}", f"{spelling}.{suffix.upper()}")
