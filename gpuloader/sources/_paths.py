"""Finding files: in a folder or a glob, or by a manifest's cells."""

import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpuloader._errors import DataError, unknown_name
from gpuloader.sources._arrays import is_array_file
from gpuloader.sources._audio import is_audio_file
from gpuloader.sources._cells import Table, excerpt, title

_MISSING_SHOWN = 10
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_VARIABLE = re.compile(r"\{\w+\}|\$\w+")


def is_parquet_file(text: str) -> bool:
    return text.lower().endswith(".parquet")


def find(path: str, *, audio: bool) -> list[str]:
    """The array files, or the recordings, that a file, a folder or a glob stands for, sorted folder by folder."""
    matches = _matches(path)
    wanted, other = (is_audio_file, is_array_file) if audio else (is_array_file, is_audio_file)
    found = _checked(path, _files_in(matches, wanted))
    if not found:
        kind = "audio file, such as .wav, .flac or .mp3" if audio else ".npy, .npz or .pt file"
        fix = "Give a folder or a glob of them or of .parquet files, or a manifest."
        if example := next(_files_in(matches, other), None):
            fix = f"It has recordings, such as {example}: pass audio=True to decode them."
            if audio:
                fix = f"It has arrays, such as {example}: leave the options for audio out to load them."
        raise DataError(f"{path}: found no {kind}. {fix}")
    return found


def find_parquet(path: str, *, unless: Callable[[str], bool] | None) -> list[str]:
    """The Parquet files that `path` stands for, or none if it also has a file of the kind that goes before them."""
    matches = _matches(path)
    if unless and any(_files_in(matches, unless)):
        return []
    return _checked(path, _files_in(matches, is_parquet_file))


def _matches(path: str) -> list[str]:
    return [path] if os.path.exists(path) else glob.glob(_in_any_case(path), recursive=True)


def _checked(path: str, files: Iterable[str]) -> list[str]:
    found = sorted(set(files), key=lambda each: each.split(os.sep))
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
    if not (is_array_file(pattern) or is_audio_file(pattern) or is_parquet_file(pattern)):
        return pattern
    stem, _, suffix = pattern.rpartition(".")
    return f"{stem}." + "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)


def _files_in(matches: Iterable[str], wanted: Callable[[str], bool]) -> Iterator[str]:
    for match in matches:
        if os.path.isdir(match):
            yield from _walk(match, wanted, frozenset())
        elif wanted(match):
            yield match


def _walk(folder: str, wanted: Callable[[str], bool], ancestors: frozenset[str]) -> Iterator[str]:
    """Links are followed, except one that leads back to a folder that we are inside."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, wanted, ancestors | {real})
        elif wanted(entry.name):
            yield entry.path


def fill(field: str, template: str, table: Table) -> list[str]:
    """Each row's path. Not by `str.format`, which would follow attributes and apply formats."""
    columns = {title(key): cells for key, cells in table.written.items()}
    parts = _PLACEHOLDER.split(template)
    for name in parts[1::2]:
        if name not in columns:
            naming = " Pass names= if the columns have none." if table.unit == "line" else ""
            raise DataError(
                f"{table.path}: the template {template!r} of {field!r} has an {unknown_name('column', name, columns)} "
                f"Only a plain {{column}} is filled in.{naming}"
            )
        for row, cell in enumerate(columns[name]):
            if type(cell) not in (str, int) or cell == "":
                problem = f"the template of {field!r} needs text or an integer in {name!r}, but found {excerpt(cell)}."
                raise table.error(row, f"{problem} Write that part of the path as text.")
    rows = range(len(table.lines))
    return ["".join(str(columns[part][row]) if n % 2 else part for n, part in enumerate(parts)) for row in rows]


def locate(table: Table, columns: Mapping[str, Sequence[str]], root: str) -> dict[str, list[str]]:
    """The files that the cells name. A cell is only ever looked for on the disk."""
    paths: dict[str, list[str]] = {name: [] for name in columns}
    missing = []
    for row, line in enumerate(table.lines):
        for name, cells in columns.items():
            written = os.path.join(root, cells[row].replace("\\", "/"))
            found = written if os.path.isfile(written) else next(filter(os.path.isfile, _spellings(written)), None)
            if found is None:
                missing.append(f"{table.unit} {line}: {written[-500:]}")
            else:
                paths[name].append(found)
    if missing:
        fix = f"Relative paths start from {os.path.abspath(root)}. Pass root= if they should start elsewhere."
        if variable := _VARIABLE.search(missing[0]):
            fix += f" A cell is a plain path, so write out or remove {variable[0]}."
        raise DataError(f"{table.path}: {listing(missing)}\n{fix}")
    return paths


def _spellings(path: str) -> Iterator[str]:
    """Windows and macOS ignore differences that matter once the files have been copied to Linux."""
    stem, _, suffix = path.rpartition(".")
    for spelling in (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem)):
        yield from (f"{spelling}.{suffix.lower()}", f"{spelling}.{suffix.upper()}")
