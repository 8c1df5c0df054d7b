"""JSON manifests: an object on each line, or one list of rows, or one mapping from id to row."""

import collections
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from gpuloader._errors import DataError
from gpuloader._schema.structure import MAX_DEPTH
from gpuloader.sources._arrays import leaves
from gpuloader.sources._cells import OFFSET, TIMES, BadLine, Columns, Manifest, excerpt, is_file
from gpuloader.sources._opening import progress

_CLIPS = "training_data"
_MOST_OPTIONAL_KEYS = 256
_LINES_ADVICE = "Write one JSON object on each line."
_ROWS_ADVICE = "Write a list of objects, a mapping from ids to objects, or one object on each line."
_ONE_ROW_ADVICE = " If the file is a single row, name it .jsonl."


def parse_lines(path: str, lines: Sequence[str]) -> Manifest:
    numbered = enumerate(progress(lines, "Reading", "lines"), 1)
    records = {number: _record(line, number) for number, line in numbered if line.strip()}
    return _manifest(path, records, "line")


def parse_file(path: str, lines: Sequence[str], *, names_files: bool) -> Manifest:
    """Parse a `.json` file, which may hold an object on each line, a list of rows or a mapping from id to row.

    One line is JSON Lines with one row, unless it holds what look like rows. Then it is read as if it were indented.
    """
    filled = list(filter(str.strip, lines))
    is_lines = not filled or _is_object(filled[0]) or _is_object(filled[-1])
    if is_lines and (len(filled) != 1 or not _holds_rows(json.loads(filled[0]), names_files=names_files)):
        return parse_lines(path, lines)
    value = decode("\n".join(lines), 1, _ROWS_ADVICE)
    if not isinstance(value, list | dict):
        raise DataError(f"{path}: it holds only {excerpt(value)}. {_ROWS_ADVICE}")
    records, advice = {}, _ROWS_ADVICE + _ONE_ROW_ADVICE * (len(filled) == 1 and isinstance(value, dict))
    for number, (key, row) in enumerate(value.items() if isinstance(value, dict) else enumerate(value), 1):
        if not isinstance(row, dict) or not row:
            raise DataError(f"{path}, row {number}: expected an object with keys, found {excerpt(row)}. {advice}")
        if isinstance(key, str) and len(row) > 1 and all(name == str(n) for n, name in enumerate(row)):
            problem = f"{excerpt(key)} maps row numbers to values, as pandas writes a column."
            raise DataError(f"{path}: {problem} Write it with to_json(path, orient='records').")
        if isinstance(key, str) and str(row.get("id", key)) != key:
            problem = f"its key {excerpt(key)} becomes the column 'id', but it has the id {excerpt(row['id'])}."
            raise DataError(f"{path}, row {number}: {problem} Rename that one.")
        records[number] = {"id": key} | row if isinstance(key, str) else row
    return _manifest(path, records, "row")


def with_a_row_for_each_clip(manifest: Manifest) -> Manifest:
    """Spread out People's Speech's rows, each of which lists a recording's clips. Return other manifests unchanged."""
    cells = manifest.columns.get(_CLIPS)
    if not cells or not isinstance(cells[0], dict) or not isinstance(cells[0].get("name"), list):
        return manifest
    rows, columns = list[int](), {key: list[Any]() for key in cells[0]}
    for row, cell in enumerate(cells):
        lists: list[Any] = [cell.get(key) if isinstance(cell, dict) else None for key in columns]
        if set(map(type, lists)) != {list} or len(set(map(len, lists))) > 1:
            raise manifest.error(row, f"{_CLIPS!r} must have the lists {[*columns]}, equally long. Correct the row.")
        rows += [row] * len(cell["name"])
        for key, column in columns.items():
            column += cell[key]
    if all(type(each) in (int, float) for each in columns.get("duration_ms", [None])):
        columns["duration"] = [each / 1000 for each in columns.pop("duration_ms")]
    repeated: Columns = {key: [each[row] for row in rows] for key, each in manifest.columns.items() if key != _CLIPS}
    repeated.update(columns)
    return manifest._replace(columns=repeated, written=repeated, lines=[manifest.lines[row] for row in rows])


def _holds_rows(record: dict[str, Any], *, names_files: bool) -> bool:
    """Tell whether an object that names no file is mostly like objects, or wraps a list of objects."""
    if not record or any(isinstance(value, str) and is_file(value) for value in record.values()):
        return False
    objects = [value for value in record.values() if isinstance(value, dict)]
    if 2 * len(objects) > len(record) and (names_files or set(objects[0]).intersection(objects[-1])):
        return True
    return any(type(each) is list and len(each) > 1 and set(map(type, each)) == {dict} for each in record.values())


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _manifest(path: str, records: dict[int, dict[str, Any]], unit: str) -> Manifest:
    rows = list(records.values())
    faults: dict[str | int, str] = {}
    manifest = Manifest(path, {}, {}, list(records), unit, faults)
    keys = dict.fromkeys(itertools.chain.from_iterable(rows))
    if len(keys) > _MOST_OPTIONAL_KEYS + min(map(len, rows), default=0):
        raise DataError(
            f"{path}: a {unit} lacks over {_MOST_OPTIONAL_KEYS} of the keys that others have. Each key is a field of "
            "every sample, so nest the keys that vary under one key."
        )
    for key in keys:
        cells = manifest.written[key] = manifest.columns[key] = [row.get(key) for row in rows]
        kinds = set(map(type, cells))
        if kinds <= {int, float, type(None)} and (float in kinds or (int in kinds and key.lower() in TIMES)):
            gap = 0.0 if key == OFFSET else math.nan
            manifest.columns[key] = [gap if cell is None else cell for cell in cells]
        elif len(kinds) > 1 and (fault := _fault_in(manifest, key, rows)):
            faults[key] = str(fault)
    return manifest


def _fault_in(manifest: Manifest, key: str, rows: Sequence[dict[str, Any]]) -> DataError | None:
    """Return the error for a key that is a number in only some rows, or that some lack although it is not text."""
    unit, first = manifest.unit, next(n for n, row in enumerate(rows) if key in row)
    items = (item for cell in manifest.columns[key] for item in (cell if type(cell) is list else [cell]))
    is_text = set(map(type, items)) <= {str, type(None)}
    model = f"on {unit} {manifest.lines[first]} it is {excerpt(rows[first][key])}."
    for n, row in enumerate(rows):
        if key not in row and not is_text:
            problem = f"it lacks the key {excerpt(key)}, and only text and floats may be missing: {model}"
            return manifest.error(n, f"{problem} Give every {unit} that key.")
        if key in row and isinstance(row[key], int | float) != isinstance(rows[first][key], int | float):
            problem = f"{key!r} is {excerpt(row[key])}, but {model}"
            return manifest.error(n, f"{problem} Make it a number on every {unit}, or on none.")
    return None


def _record(line: str, number: int) -> dict[str, Any]:
    record = decode(line, number, _LINES_ADVICE)
    if not isinstance(record, dict) or not record:
        raise BadLine(number, f"expected an object with keys, found {excerpt(record)}. {_LINES_ADVICE}")
    return record


def decode(text: str, line: int, advice: str) -> Any:
    """Parse one JSON value, which starts on `line` of the file."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH:
            leaves(value)
    except (RecursionError, DataError):
        raise BadLine(line, f"it is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except json.JSONDecodeError as error:
        raise BadLine(line + error.lineno - 1, f"invalid JSON ({error.msg}: column {error.colno}). {advice}") from None
    except ValueError as error:
        raise BadLine(line, f"in the value that starts here, {error}" if "\n" in text else str(error)) from None
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(key)} is given twice. Keep one.")
    return record


def _float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{excerpt(text)} is too large for float64. Write it as a string.")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)
