"""Finding the array files of a folder or a glob, and the dataset that has one sample for each."""

import glob
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from gpuloader._errors import DataError
from gpuloader.sources._arrays import ArrayLoader
from gpuloader.sources._filenames import is_array_file

_MISSING_SHOWN = 10


class Files(Dataset[dict[str, Any]]):
    def __init__(self, paths: list[str], load: ArrayLoader) -> None:
        self._paths, self._load = paths, load

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self._paths[operator.index(index)]
        contents = self._load(path)
        if not isinstance(contents, Mapping):
            return {"data": contents, "path": path}
        # First, because errors label a sample with the first field that could be its name.
        return {"file" if "path" in contents else "path": path, **contents}


def find(path: str) -> list[str]:
    """The array files that a file, a folder or a glob stands for, sorted folder by folder."""
    matches = [path] if os.path.exists(path) else glob.glob(_in_any_case(path), recursive=True)
    found = sorted(set(_arrays_in(matches)), key=lambda each: each.split(os.sep))
    if not found:
        raise DataError(f"{path}: found no .npy, .npz or .pt file. Give a folder or a glob of them, or a manifest.")
    if broken := [each for each in found if not os.path.isfile(each)]:
        raise DataError(f"{path}: {listing(broken)}\nMend or remove the links.")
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


def listing(missing: Sequence[str]) -> str:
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
