"""What a manifest's columns mean: which name files, what their fields are called, and which pick segments."""

import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from gpuloader._errors import DataError
from gpuloader.sources._archives import Archive
from gpuloader.sources._bounds import bounds_in
from gpuloader.sources._cells import BadLine, Manifest, excerpt, title
from gpuloader.sources._kinds import is_array_file, is_audio_file
from gpuloader.sources._options import Options
from gpuloader.sources._paths import fill, locate
from gpuloader.sources._rows import Files, Kind, Rows, chosen, path_field
from gpuloader.sources._segments import segments_in, spans_in
from gpuloader.sources._tarred import locate_members

_ARRAYS = ("array files", ".npy, .npz or .pt")
_AUDIO = ("audio files", "an extension of audio, such as .wav or .flac")
_LEAVE_OUT = " To leave the column out, name the others in columns=."


def rows_of(manifest: Manifest, options: Options, tars: Sequence[str] = ()) -> Rows:
    """Return a manifest's rows. The files that they name are looked for, on the disk or in `tars`, but not loaded."""
    templates, unit, audio = options.files, options.segment, options.audio
    spans, given = spans_in(manifest) if audio or templates else {}, manifest.columns
    paths_alone = {key: paths for key, (paths, _) in spans.items()}
    manifest = manifest._replace(columns=manifest.columns | paths_alone, written=manifest.written | paths_alone)
    filled = {field: fill(field, template, manifest) for field, template in templates.items()}
    recordings = [field for field, paths in filled.items() if is_audio_file(paths[0])]
    for field, paths in filled.items():
        check_template(manifest, field, paths[:1], is_audio=field in recordings)
    # A column that ends a template holds only the end of a path.
    free = [
        key for key in manifest.columns if not any(each.endswith(f"{{{title(key)}}}") for each in templates.values())
    ]
    arrays = [key for key in free if _names_files(manifest.columns[key], is_array_file)]
    names = _field_names(list(manifest.columns), arrays, templates)
    kept = manifest.columns | {key: given[key] for key in spans if _are_alike(given[key])}
    columns = {name: kept[key] for key, name in names.items()}
    check_added(manifest, columns, templates)
    named_in = {names[key]: key for key in arrays}
    files: dict[str, Sequence[str]] = {name: manifest.columns[key] for name, key in named_in.items()}
    segments = {field: spans[key][1] for field in recordings for key in spans if f"{{{key}}}" in templates[field]}
    if (audio or recordings) and "audio" not in templates and (key := _audio_column(manifest, free)) is not None:
        files["audio"], named_in["audio"] = manifest.columns[key], key
        recordings.insert(0, "audio")
        segments |= {"audio": spans[key][1]} if key in spans else {}
    if audio and not recordings:
        raise DataError(
            f"{manifest.path}: none of the columns {[*map(title, manifest.columns)]} names audio files. "
            "Say where they are, as in files={'audio': 'wavs/{id}.wav'}, or leave the options for audio out."
        )
    files |= filled
    kinds: dict[str, Kind] = {name: "audio" if name in recordings else "array" for name in files}
    loaded = {name: Files(kind, files[name]) for name, kind in kinds.items()}

    # Fields are named as if all were wanted. From here on, only those that are wanted are checked.
    path_fields = _path_fields(columns, loaded)
    wanted = chosen(manifest.path, _fields(columns, loaded, path_fields), options)
    loaded = {name: each for name, each in loaded.items() if name in wanted or path_fields.get(name) in wanted}
    for name in loaded:
        if name in filled:
            check_template(manifest, name, filled[name], is_audio=name in recordings)
        else:
            _check_files(manifest, named_in[name], is_audio=name in recordings)
    _raise_faults(manifest, [key for key, name in names.items() if name in wanted], _LEAVE_OUT)
    recordings = [name for name in recordings if name in loaded]
    if segments and unit == "seconds":
        raise DataError(f"{manifest.path}: cells of {{file, start, stop}} are always in samples. Leave segment= out.")
    if whole := [field for field in recordings if field not in segments]:
        shares_files = len(set(files[whole[0]])) < len(manifest.lines)
        titled = {title(key): cells for key, cells in manifest.columns.items()}
        bounds = bounds_in(
            manifest.path,
            titled,
            unit,
            shares_files=shares_files,
            is_numeric=lambda name: name in manifest.faults or any(type(cell) in (int, float) for cell in titled[name]),
        )
        _raise_faults(manifest, bounds.columns if bounds else ())
        segments |= dict.fromkeys(whole, segments_in(manifest, bounds))

    for name in recordings:
        loaded[name].segments = segments.get(name, ())
    if "audio" in recordings:
        loaded["audio"].seconds = next((columns[name] for name in columns if name.lower() == "duration"), ())
    columns = {name: cells for name, cells in columns.items() if name in wanted}
    if tars:
        return _rows_in_tars(manifest, columns, loaded, path_fields, [*map(Archive.tar_at, tars)], options.root)
    root = os.path.dirname(manifest.path) if options.root is None else options.root
    if manifest.root and options.root is None:
        root = os.path.join(root, manifest.root)
    for name, paths in locate(manifest, {name: files[name] for name in loaded}, root, options.skip_bad).items():
        loaded[name].names = paths
    return Rows(_fields(columns, loaded, path_fields), manifest.path, manifest.lines, manifest.unit)


def _raise_faults(manifest: Manifest, keys: Iterable[str | int], advice: str = "") -> None:
    if fault := next(filter(None, map(manifest.faults.get, keys)), None):
        raise DataError(fault + advice)


def _path_fields(columns: dict[str, Sequence[Any]], loaded: dict[str, Files]) -> dict[str, str]:
    """Return the field that keeps the paths of each column that gives way to the files which it names."""
    fields: dict[str, str] = {}
    for name in filter(columns.__contains__, loaded):
        fields[name] = path_field(name, {*fields.values(), *columns, *loaded})
    return fields


def _fields(
    columns: dict[str, Sequence[Any]], loaded: dict[str, Files], path_fields: dict[str, str]
) -> dict[str, Sequence[Any] | Files]:
    """Put a sample's fields in order. Paths go first: errors label a sample with the first that could name it."""
    paths = {field: loaded[name].names for name, field in path_fields.items() if name in loaded}
    return {**paths, **columns, **loaded}


def _rows_in_tars(
    manifest: Manifest,
    columns: dict[str, Sequence[Any]],
    loaded: dict[str, Files],
    path_fields: dict[str, str],
    tars: list[Archive],
    root: str | None,
) -> Rows:
    """Return the rows with each file as a member. If a tar is gzipped, they come in the order of their members."""
    if not loaded:
        raise DataError(f"{manifest.path}: no file would be loaded from tars=. For recordings, pass audio=True.")
    located, bad = locate_members(manifest, loaded, tars, root)
    order = list(range(len(manifest.lines)))
    if any(archive.is_gzipped for archive in tars):
        order.sort(key=[(at, member.offset) for at, member in next(iter(located.values()))].__getitem__)

    def ordered(cells: Sequence[Any]) -> list[Any]:
        return [cells[row] for row in order] if cells else []

    for name, each in loaded.items():
        others = {"segments": ordered(each.segments), "seconds": ordered(each.seconds)}
        loaded[name] = Files.in_archives(each.kind, tars, ordered(located[name]), **others)
    fields = _fields({name: ordered(cells) for name, cells in columns.items()}, loaded, path_fields)
    bad = {position: bad[row] for position, row in enumerate(order) if row in bad}
    return Rows(fields, manifest.path, ordered(manifest.lines), manifest.unit, bad)


def _are_alike(cells: Sequence[Any]) -> bool:
    """Tell whether `{file, start, stop}` cells can be fields. If not, a sample has only the file's name."""
    return all(type(cell) is dict and cell.keys() == cells[0].keys() and None not in cell.values() for cell in cells)


def check_added(manifest: Manifest, names: Container[str], templates: Mapping[str, str]) -> None:
    for field, template in templates.items():
        if field in names and not template.endswith(f"{{{field}}}"):
            raise DataError(f"{manifest.path}: files= adds {field!r}, but a column has that name. Choose another.")


def check_template(manifest: Manifest, field: str, paths: Sequence[str], *, is_audio: bool) -> None:
    for row, path in enumerate(paths):
        if not (is_audio_file if is_audio else is_array_file)(path):
            expected = (_AUDIO if is_audio else _ARRAYS)[1] if row or is_audio else f"{_ARRAYS[1]}, or in {_AUDIO[1]}"
            problem = f"the template of {field!r} gives {excerpt(path)}, which does not end in {expected}."
            raise manifest.error(row, f"{problem} Correct the template or the {manifest.unit}.")


def _audio_column(manifest: Manifest, keys: Sequence[str | int]) -> str | int | None:
    """Return the first column that names recordings. An id may be a file's bare name, so `id` comes last."""
    ranked = sorted(keys, key=lambda key: (key != "audio", str(key).lower() == "id"))
    found = next((key for key in ranked if _names_files(manifest.columns[key], is_audio_file)), None)
    if found not in (None, "audio") and "audio" in manifest.columns:
        raise DataError(
            f"{manifest.path}: the recordings in column {found!r} would be the field 'audio', but another column has "
            f"that name. Give them another, as in files={{'wave': '{{{title(found or '')}}}'}}."
        )
    return found


def _names_files(cells: Sequence[Any], is_file: Callable[[str], bool]) -> bool:
    """Tell whether a column names files. Most cells decide, so a transcript may end in ".pt"."""
    others = [cell for cell in cells if not (isinstance(cell, str) and is_file(cell))]
    return len(cells) - len(others) >= max(1, sum(cell not in ("", None) for cell in others))


def _check_files(manifest: Manifest, key: str | int, *, is_audio: bool) -> None:
    is_file, kind = (is_audio_file, _AUDIO) if is_audio else (is_array_file, _ARRAYS)
    for row, cell in enumerate(manifest.columns[key]):
        if not (isinstance(cell, str) and is_file(cell)):
            problem = f"column {key!r} names {kind[0]}, but {excerpt(cell)} does not end in {kind[1]}."
            raise manifest.error(row, f"{problem} Correct it, or remove the {manifest.unit}.")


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
