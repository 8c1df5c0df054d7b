"""From a manifest's bytes to its columns: JSON Lines, or a filelist, TSV or CSV."""

import codecs
import collections
import io
import json
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from gpuloader._errors import DataError
from gpuloader._schema.structure import MAX_DEPTH
from gpuloader.sources._arrays import leaves
from gpuloader.sources._binary import WHAT_IS_READ, refuse_known_kinds
from gpuloader.sources._cells import BadLine, Row, convert_column, excerpt, has_decimal_commas, split_rows
from gpuloader.sources._guess import guess_delimiter, split_header, usual_width

Columns = dict[str | int, Sequence[Any]]
"""By name or, for a column that has none, by position counted from 1."""
Table = tuple[Columns, list[int]]
"""The columns, and the line on which each row starts."""

_MAX_LINE_CHARACTERS = 2**24
_NOT_TEXT = re.compile(r"[\0\udc00-\udcff]")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, as in encoding='cp1252'."
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OPENING = re.compile(r'\s*\{\s*(?:"|\Z)')  # Not any brace: phonemes are often written as {HH AH0}.
_JSON_ADVICE = "Write one JSON object on each line."


def read_table(path: str, names: Sequence[str] | None, delimiter: str | None, encoding: str | None) -> Table:
    lines, suffix = _read_lines(path, encoding), os.path.splitext(path)[1].lower()
    if delimiter is None and (suffix in _JSON_SUFFIXES or _JSON_OPENING.match(next(filter(str.strip, lines), ""))):
        if names is not None:
            raise DataError(f"{path}: names= does not apply to JSON Lines. Leave it out.")
        return _parse_json_lines(lines)
    return _parse_delimited(lines, delimiter or guess_delimiter(lines, suffix), names)


def _read_lines(path: str, encoding: str | None) -> list[str]:
    """Line by line, so that a huge file of another kind is refused early."""
    lines: list[str] = []
    with open(path, "rb") as file:
        head = file.peek()
        refuse_known_kinds(path, head)
        encoding = _encoding_of(head[:4], encoding)
        with io.TextIOWrapper(file, encoding, errors="gpuloader.escape") as text:
            try:
                while line := text.readline(_MAX_LINE_CHARACTERS + 1):
                    _check_line(line.removesuffix("\n"), len(lines) + 1, encoding, head)
                    # Files that were joined have a byte-order mark each, and Windows' `copy` adds an end-of-file mark.
                    lines.append(line.lstrip("\ufeff").removesuffix("\x1a").removesuffix("\n"))
            except UnicodeError as error:  # As for encoding="utf-16" and a file with no mark.
                raise BadLine(len(lines) + 1, f"{error}. {_ENCODING_ADVICE}") from None
    return lines


def _encoding_of(head: bytes, given: str | None) -> str:
    found = json.detect_encoding(head)
    if found in ("utf-8-sig", "utf-16", "utf-32"):  # It has a byte-order mark.
        return found
    return given or (found if head.count(0) == 2 else "utf-8")  # Other zeros are rather raw integers than text.


def _escape(error: UnicodeError) -> tuple[str, int]:
    """Leave a bad byte in its line. Python's "surrogateescape" does too, but fails on some bytes of UTF-16."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("gpuloader.escape", _escape)


def _check_line(line: str, number: int, encoding: str, head: bytes) -> None:
    if ("\0" in line or not line.isascii()) and (found := _NOT_TEXT.search(line)):
        if found[0] == "\0" and number > 1:
            fix = _wide_text_advice(head) or " If the rest is a manifest, remove it."
            raise BadLine(number, f"found a zero byte, which is not text. {WHAT_IS_READ}{fix}")
        if found[0] == "\0" or _CONTROL.search(head.decode(encoding, "ignore")):
            raise BadLine(number, f"found binary data, so this is not text. {WHAT_IS_READ}{_wide_text_advice(head)}")
        raise BadLine(number, f"byte 0x{ord(found[0]) - 0xDC00:02x} is not valid {encoding}. {_ENCODING_ADVICE}")
    if len(line) > _MAX_LINE_CHARACTERS:
        problem = f"the line is over the limit of {_MAX_LINE_CHARACTERS:,} characters."
        raise BadLine(number, f"{problem} Give each sample a line, and keep large arrays in files.")


def _wide_text_advice(head: bytes) -> str:
    """UTF-16 and UTF-32 have zero bytes too, but in a manifest they stand beside every line break."""
    breaks = head.count(b"\n")
    if breaks and 2 * max(head.count(b"\n\0"), head.count(b"\0\n")) > breaks:
        return " If it is text in UTF-16 or UTF-32, say so, as in encoding='utf-16-le'."
    return ""


def _parse_delimited(lines: Sequence[str], delimiter: str, names: Sequence[str] | None) -> Table:
    rows = split_rows(lines, delimiter)
    header, rows = split_header(rows, names) if rows else (None, rows)
    if not rows:
        return {}, []
    _check_rows(header, rows, delimiter)

    first = header or rows[0]
    columns = list(zip(*(row.cells for row in rows), strict=True))
    titles = [cell.lstrip("# ") for cell in header.cells] if header else [""] * len(columns)
    # A delimiter at the end of every line, or a spreadsheet's margin, makes a column with nothing in it at all.
    kept = [n for n, cells in enumerate(columns) if titles[n] or any(cells) or (names and len(names) == len(columns))]
    if names is not None and len(names) != len(kept):
        problem = f"names has {len(names)} entries, but found {len(kept)} cells, {excerpt(first.cells)}."
        raise BadLine(first.line, f"{problem} Name every column, or pass delimiter= if it is not {delimiter!r}.")

    numbers = [row.line for row in rows]
    decimal_comma = delimiter == ";" and any(map(has_decimal_commas, columns))
    table: Columns = {}
    for position, n in enumerate(kept):
        name = names[position] if names else titles[n] or position + 1
        if name in table:
            raise BadLine(first.line, f"two columns are named {name!r}. Rename one, or pass names=.")
        table[name] = convert_column(columns[n], numbers, name, decimal_comma=decimal_comma)
    return table, numbers


def _check_rows(header: Row | None, rows: list[Row], delimiter: str) -> None:
    width = len(header.cells) if header else usual_width(rows)
    model = header or next(row for row in rows if len(row.cells) == width)
    for row in rows:
        if len(row.cells) != width:
            fix = "Add what is missing, or remove the line."
            if len(row.cells) > width:
                fix = f"If a cell holds a {delimiter!r}, put it in quotes or use another delimiter."
            raise BadLine(
                row.line,
                f"expected {width} cells separated by {delimiter!r}, as on line {model.line}, "
                f"but found {len(row.cells)}: {excerpt(row.cells)}. {fix}",
            )
        if header and row.cells == header.cells:
            raise BadLine(row.line, f"this repeats the header on line {header.line}. Remove it.")


def _parse_json_lines(lines: Sequence[str]) -> Table:
    records = {number: _record(line, number) for number, line in enumerate(lines, 1) if line.strip()}
    first_line, first = next(iter(records.items()), (1, {}))
    for number, record in records.items():
        if record.keys() != first.keys():
            odd = min(record.keys() ^ first.keys())
            has = "lacks" if odd in first else "has"
            problem = f"unlike line {first_line}, it {has} the key {excerpt(odd)}."
            raise BadLine(number, f"{problem} Give every line the same keys.")
        for key, value in record.items():
            if isinstance(value, int | float) != isinstance(first[key], int | float):
                problem = f"{key!r} is {excerpt(value)}, but on line {first_line} it is {excerpt(first[key])}."
                raise BadLine(number, f"{problem} Make it a number on every line, or on none.")
    return {key: [record[key] for record in records.values()] for key in first}, list(records)


def _record(line: str, number: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
        if line.count("[") + line.count("{") > MAX_DEPTH:
            leaves(record)
    except (RecursionError, DataError):
        raise BadLine(number, f"it is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except json.JSONDecodeError as error:
        raise BadLine(number, f"invalid JSON ({error.msg}: column {error.colno}). {_JSON_ADVICE}") from None
    except ValueError as error:
        raise BadLine(number, str(error)) from None
    if not isinstance(record, dict) or not record:
        raise BadLine(number, f"expected an object with keys, found {excerpt(record)}. {_JSON_ADVICE}")
    return record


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
