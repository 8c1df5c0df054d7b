"""What a manifest's columns mean: which name files, what their fields are called, and which pick segments."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from gpuloader._errors import DataError
from gpuloader.sources._audio import Segment
from gpuloader.sources._bounds import Unit, bounds_in
from gpuloader.sources._cells import BadLine, Table, excerpt, title
from gpuloader.sources._kinds import is_array_file, is_audio_file
from gpuloader.sources._paths import fill
from gpuloader.sources._segments import segments_in, spans_in

_ARRAYS = ("array files", ".npy, .npz or .pt")
_AUDIO = ("audio files", "an extension of audio, such as .wav or .flac")


class Layout(NamedTuple):
    """By field. One that is in both `columns` and `files` is loaded, and keeps its paths under another name."""

    columns: dict[str, Sequence[Any]]
    files: dict[str, Sequence[str]]
    audio: list[str]
    """Those of `files` that are recordings."""
    segments: dict[str, list[Segment]]
    """For each of those, every row's part of its file, or nothing if all are whole."""


def lay_out(table: Table, templates: Mapping[str, str], unit: Unit, *, audio: bool) -> Layout:
    spans, given = spans_in(table) if audio or templates else {}, table.columns
    paths_alone = {key: paths for key, (paths, _) in spans.items()}
    table = table._replace(columns=table.columns | paths_alone, written=table.written | paths_alone)
    filled = {field: fill(field, template, table) for field, template in templates.items()}
    recordings = [field for field, paths in filled.items() if is_audio_file(paths[0])]
    for field, paths in filled.items():
        check_template(table, field, paths, is_audio=field in recordings)
    # A column that ends a template holds only the end of a path.
    free = [key for key in table.columns if not any(each.endswith(f"{{{title(key)}}}") for each in templates.values())]
    arrays = [key for key in free if _names_files(table, key, is_array_file, _ARRAYS)]
    names = _field_names(list(table.columns), arrays, templates)
    kept = table.columns | {key: given[key] for key in spans if _are_alike(given[key])}
    columns = {name: kept[key] for key, name in names.items()}
    check_added(table, columns, templates)
    files: dict[str, Sequence[str]] = {names[key]: table.columns[key] for key in arrays}
    segments = {field: spans[key][1] for field in recordings for key in spans if f"{{{key}}}" in templates[field]}
    if (audio or recordings) and "audio" not in templates and (key := _audio_column(table, free)) is not None:
        files["audio"] = table.columns[key]
        recordings.insert(0, "audio")
        segments |= {"audio": spans[key][1]} if key in spans else {}
    if audio and not recordings:
        raise DataError(
            f"{table.path}: none of the columns {[*map(title, table.columns)]} names audio files. Say where they are, "
            "as in files={'audio': 'wavs/{id}.wav'}, or leave the options for audio out."
        )
    files |= filled
    if segments and unit == "seconds":
        raise DataError(f"{table.path}: cells of {{file, start, stop}} are always in samples. Leave segment= out.")
    if whole := [field for field in recordings if field not in segments]:
        shares_files = len(set(files[whole[0]])) < len(table.lines)
        titled = {title(key): cells for key, cells in table.columns.items()}
        bounds = bounds_in(
            table.path,
            titled,
            unit,
            shares_files=shares_files,
            is_numeric=lambda name: any(type(cell) in (int, float) for cell in titled[name]),
        )
        segments |= dict.fromkeys(whole, segments_in(table, bounds))
    return Layout(columns, files, recordings, segments)


def _are_alike(cells: Sequence[Any]) -> bool:
    """Whether these `{file, start, stop}` cells can be fields. If not, a sample has only the file's name."""
    return all(type(cell) is dict and cell.keys() == cells[0].keys() and None not in cell.values() for cell in cells)


def check_added(table: Table, names: Container[str], templates: Mapping[str, str]) -> None:
    for field, template in templates.items():
        if field in names and not template.endswith(f"{{{field}}}"):
            raise DataError(f"{table.path}: files= adds {field!r}, but a column has that name. Choose another.")


def check_template(table: Table, field: str, paths: Sequence[str], *, is_audio: bool) -> None:
    for row, path in enumerate(paths):
        if not (is_audio_file if is_audio else is_array_file)(path):
            expected = (_AUDIO if is_audio else _ARRAYS)[1] if row or is_audio else f"{_ARRAYS[1]}, or in {_AUDIO[1]}"
            problem = f"the template of {field!r} gives {excerpt(path)}, which does not end in {expected}."
            raise table.error(row, f"{problem} Correct the template or the {table.unit}.")


def _audio_column(table: Table, keys: Sequence[str | int]) -> str | int | None:
    """The first that names recordings. But an id may be a file's bare name, so it comes last."""
    ranked = sorted(keys, key=lambda key: (key != "audio", str(key).lower() == "id"))
    found = next((key for key in ranked if _names_files(table, key, is_audio_file, _AUDIO)), None)
    if found not in (None, "audio") and "audio" in table.columns:
        raise DataError(
            f"{table.path}: the recordings in column {found!r} would be the field 'audio', but another column has "
            f"that name. Give them another, as in files={{'wave': '{{{title(found or '')}}}'}}."
        )
    return found


def _names_files(table: Table, key: str | int, is_file: Callable[[str], bool], kind: tuple[str, str]) -> bool:
    """Most cells decide, so that a transcript may end in ".pt", and a file name that lost its ending is an error."""
    cells = table.columns[key]
    others = [n for n, cell in enumerate(cells) if not (isinstance(cell, str) and is_file(cell))]
    if len(cells) - len(others) < max(1, sum(cells[n] not in ("", None) for n in others)):
        return False
    if others:
        problem = f"column {key!r} names {kind[0]}, but {excerpt(cells[others[0]])} does not end in {kind[1]}."
        raise table.error(others[0], f"{problem} Correct it, or remove the {table.unit}.")
    return True


def _field_names(columns: list[str | int], files: list[str | int], added: Mapping[str, str]) -> dict[str | int, str]:
    names = {key: title(key) for key in columns}
    if "data" not in columns and "data" not in added:
        # As in a folder's samples, where the array is `data` and `path` stays a path.
        nameless = ["path"] if "path" in files else [key for key in files if isinstance(key, int)]
        names |= dict.fromkeys(nameless[:1], "data")
    for key, name in names.items():
        if isinstance(key, int) and name in columns:
            raise BadLine(1, f"column {key} has no name, and {name!r} is taken. Name it in the header.")
    return names
