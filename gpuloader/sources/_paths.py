"""Finding files: in a folder or a glob, or by a manifest's cells."""

import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpuloader import _folders
from gpuloader._errors import DataError, unknown_name
from gpuloader._saved.container import is_saved_dataset
from gpuloader.sources._audio import check_decodes
from gpuloader.sources._cells import Manifest, excerpt, title
from gpuloader.sources._kinds import (
    holds_sound,
    is_array_file,
    is_audio_file,
    is_other_array_file,
    is_other_audio_file,
    is_parquet_file,
    is_tar_file,
)
from gpuloader.sources._opening import progress

NOT_A_PATH = re.compile(r"pipe:|\w+://")
"""Matches a command or an address, neither of which is ever followed."""

_MISSING_SHOWN = 10
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_VARIABLE = re.compile(r"\{\w+\}|\$\w+")


def samples_among(path: str, files: Sequence[str], *, audio: bool, skip_bad: bool) -> list[str]:
    """Return the array files, or the recordings, among the `files` at `path`. Refuse if data would be left out."""
    if audio:
        found = checked(path, filter(holds_sound, files), skip_bad)
        unread = _without_twins(found, is_other_audio_file)
        found = [each for each in found if not is_other_audio_file(each) or each in unread]
    else:
        found = checked(path, filter(is_array_file, files), skip_bad)
        unread = _without_twins([*found, *filter(is_other_array_file, files)], is_other_array_file) if found else set()
    if not found:
        kind = "audio file, such as .wav, .flac or .mp3" if audio else ".npy, .npz or .pt file"
        fix = "Give a folder or a glob of them, of .parquet files or of tars, or a manifest."
        if example := next(filter(is_array_file if audio else holds_sound, files), None):
            fix = f"It has recordings, such as {example}: pass audio=True to decode them."
            if audio:
                fix = f"It has arrays, such as {example}: leave the options for audio out to load them."
        raise DataError(f"{path}: found no {kind}. {fix}")
    for is_other in (is_parquet_file,) if audio else (is_parquet_file, is_audio_file):
        if len(others := list(filter(is_other, files))) > len(found):  # A stats.npy must not stand for a corpus.
            raise DataError(
                f"{path}: it has files such as {found[0]}, but more such as {others[0]}. Say which to read with a "
                f"glob: {_glob_for(path, found[0])!r}, or {_glob_for(path, others[0])!r}"
                f"{' with audio=True' * (is_other is is_audio_file)}."
            )
    for each in sorted(unread):
        try:
            if audio:
                check_decodes(each)  # Its name may be wrong.
            elif not is_saved_dataset(each):
                raise DataError(f"{each}: this kind of file is not read. Save its arrays as .npy, .npz or .pt.")
        except DataError as error:
            other = next((name for name in found if name not in unread), None)
            fix = f" To leave it out, give a glob such as {_glob_for(path, other)!r}." if other else ""
            raise DataError(f"{error}{fix}") from None
    return found


def _without_twins(paths: Sequence[str], is_unread: Callable[[str], bool]) -> set[str]:
    """Return the files of a kind that is not read, less those converted to a file of the same name beside them."""
    unread = set(filter(is_unread, paths))
    stems = {os.path.splitext(each)[0] for each in paths if each not in unread} if unread else set()
    return {each for each in unread if os.path.splitext(each.removesuffix(".gz"))[0] not in stems}


def _glob_for(path: str, example: str) -> str:
    """Return a glob for the files at `path` that have the suffix of `example`."""
    if os.path.isdir(path) or path.endswith("**") or example not in _folders.matches(path):
        path = os.path.join(glob.escape(path) if os.path.isdir(path) else path, "**", "*")
    return f"{path.removesuffix('.*').rstrip('*')}*{os.path.splitext(example)[1]}"


def files_at(path: str) -> list[str]:
    """Return every file, of any kind, that a file, a folder or a glob stands for."""
    matches = [path] if os.path.exists(path) else _folders.matches(_in_any_case(path))
    files = [each for each in matches if not os.path.isdir(each)]
    for _, entries in progress(_folders.walk(filter(os.path.isdir, matches)), "Listing", "folders"):
        files += [entry.path for entry in entries]
    # A broken link with no suffix most likely stood for a folder, on a disk that is not mounted.
    if broken := [each for each in files if "." not in os.path.basename(each) and not os.path.exists(each)]:
        raise DataError(f"{path}: {listing(broken)}\nMend or remove the links.")
    return files


def checked(path: str, files: Iterable[str], skip_bad: bool = False) -> list[str]:
    """Return the files sorted folder by folder. Refuse broken links, and folders that are reached twice."""
    found = sorted(set(files), key=lambda each: each.split(os.sep))
    if broken := [each for each in found if not os.path.isfile(each) and (os.path.exists(each) or not skip_bad)]:
        raise DataError(f"{path}: {listing(broken)}\nMend or remove the links.")
    seen: dict[str, str] = {}
    for folder in map(os.path.normpath, dict.fromkeys(map(os.path.dirname, found))):
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            raise DataError(
                f"{path}: {first} and {folder} are the same folder, so its files would come twice. "
                "Remove the link, or give a folder or a glob that reaches only one of them."
            )
    return found


def listing(missing: Sequence[str], noun: str = "file", state: str = "missing") -> str:
    """Return a count of what is wrong, and a line for each of the first few."""
    lines = [f"1 {noun} is {state}:" if len(missing) == 1 else f"{len(missing):,} {noun}s are {state}:"]
    lines += missing[:_MISSING_SHOWN]
    if len(missing) > _MISSING_SHOWN:
        lines.append(f"and {len(missing) - _MISSING_SHOWN:,} more")
    return "\n  ".join(lines)


def _in_any_case(pattern: str) -> str:
    """Make a glob's suffix match in either case, so that `*.npy` takes `A.NPY` on every system."""
    if not (is_array_file(pattern) or holds_sound(pattern) or is_parquet_file(pattern) or is_tar_file(pattern)):
        return pattern
    stem, _, suffix = pattern.rpartition(".")
    return f"{stem}." + "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)


def below_their_top(paths: Sequence[str]) -> list[str]:
    """Return the paths from their common folder on, which is the same wherever that folder is mounted."""
    whole = [os.path.abspath(path) for path in paths]
    top = os.path.commonpath([os.path.dirname(min(whole)), os.path.dirname(max(whole))])
    return [path[len(top) :].lstrip(os.sep).replace(os.sep, "/") for path in whole]


def fill(field: str, template: str, manifest: Manifest) -> list[str]:
    """Return each row's path from a template. Unlike `str.format`, this follows no attribute and applies no format."""
    columns = {title(key): cells for key, cells in manifest.written.items()}
    parts = _PLACEHOLDER.split(template)
    for name in parts[1::2]:
        if name not in columns:
            naming = " Pass names= if the columns have none." if manifest.unit == "line" else ""
            raise DataError(
                f"{manifest.path}: the template {template!r} of {field!r} has an "
                f"{unknown_name('column', name, columns)} Only a plain {{column}} is filled in.{naming}"
            )
        for row, cell in enumerate(columns[name]):
            if type(cell) not in (str, int) or cell == "":
                problem = f"the template of {field!r} needs text or an integer in {name!r}, but found {excerpt(cell)}."
                raise manifest.error(row, f"{problem} Write that part of the path as text.")
    rows = range(len(manifest.lines))
    return ["".join(str(columns[part][row]) if n % 2 else part for n, part in enumerate(parts)) for row in rows]


def locate(manifest: Manifest, columns: Mapping[str, Sequence[str]], root: str, skip_bad: bool) -> dict[str, list[str]]:
    """Return the files that the cells name. A cell is only ever looked for on the disk.

    With `skip_bad`, a missing file keeps the path at which it was expected.
    """
    paths: dict[str, list[str]] = {name: [] for name in columns}
    missing = []
    for row, line in enumerate(progress(manifest.lines, "Finding", "files")):
        for name, cells in columns.items():
            written = os.path.join(root, cells[row].replace("\\", "/"))
            found = written if os.path.isfile(written) else next(filter(os.path.isfile, _spellings(written)), None)
            if found is None and not skip_bad:
                missing.append(f"{manifest.unit} {line}: {written[-500:]}")
            else:
                paths[name].append(found or written)
    if missing:
        fix = f"Relative paths start from {os.path.abspath(root)}. Pass root= if they should start elsewhere."
        if variable := _VARIABLE.search(missing[0]):
            fix += f" A cell is a plain path, so write out or remove {variable[0]}."
        fix += " If they are in tars, pass tars=. To leave their rows out, pass skip_bad=True."
        raise DataError(f"{manifest.path}: {listing(missing)}\n{fix}")
    return paths


def no_such_file(root: str | None) -> str:
    """Return the cause for a missing file, in a layout whose relative paths start from `root` or the working folder."""
    start = os.path.abspath(root or "")
    return f"there is no such file. Relative paths start from {start}. Pass root= if they should start elsewhere."


def _spellings(path: str) -> Iterator[str]:
    """Yield the spellings that Windows and macOS take for the same name, but Linux does not."""
    stem, _, suffix = path.rpartition(".")
    for spelling in (unicodedata.normalize("NFC", stem), unicodedata.normalize("NFD", stem)):
        yield from (f"{spelling}.{suffix.lower()}", f"{spelling}.{suffix.upper()}")
