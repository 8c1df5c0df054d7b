"""The cells of delimited text: splitting lines into them, and telling file names and numbers from other text."""

import csv
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuloader._errors import DataError
from gpuloader._schema.leaves import inexact_in_float64
from gpuloader.sources._kinds import is_array_file, is_audio_file

BARE_DELIMITERS = ("|", "\t")
"""Files with these delimiters are mostly written by `join`, so their quotes are usually part of the text."""

OFFSET = "offset"
"""A row that leaves out this column, as in NeMo's manifests, has the offset 0."""
STARTS, STOPS = ("start", "begin", OFFSET), ("stop", "end")
TIMES = (*STARTS, *STOPS, "duration")
"""The columns that may have gaps among integers, which then become floats."""

_QUOTE_ADVICE = "Put the whole cell in quotes, and double each quote inside it."
_MARK = "\ud800"
"""A character that no decoded text holds."""

_OTHER_FILE = re.compile(r"\.(?:mp4|png|jpe?g|txt|lab|json|pkl|h5|bin)\Z", re.I)
_PATH = re.compile(r"[/\\][^\s/\\]*\.[A-Za-z]\w{1,4}\Z")

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.I | re.A)
_GAP = re.compile(r"|-|n/?a|null|none|#[a-z/0]+[!?]|#n/a", re.I)
_FORMATTED = re.compile(r"[-+(]?(?!0\d)(?:\d{1,3}(?:[,.'\s]\d{3}){1,200}|\d+)(?:[,.\uff0e]\d+)?[-)]?")
"""Numbers as spreadsheets show them: 1,234.5 or 1 234,5 or (12), in any script's digits. No float has 200 groups."""
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MINUS = {ord("\N{MINUS SIGN}"): "-"}
_COMMA_FOR_POINT = _MINUS | str.maketrans(",.", ".,")
_TEXT_ADVICE = "To keep the column as text, use JSON Lines."


class Row(NamedTuple):
    line: int
    cells: list[str]


Columns = dict[str | int, Sequence[Any]]
"""Cells by column name or, for a column that has none, by position counted from 1."""


class Manifest(NamedTuple):
    """A parsed text file, before its columns are given a meaning."""

    path: str
    columns: Columns
    written: Columns
    """The columns before any conversion: `1.50` is still that text, and a missing offset is None or empty."""
    lines: Sequence[int]
    """The line on which each row starts."""
    unit: str = "line"
    """What `lines` counts. In one JSON value it is rows, which may all be on one line."""
    faults: Mapping[str | int, str] = {}
    """The error for each column whose cells do not make one field. It is raised only if that column is used."""
    root: str = ""
    """The folder from which the manifest says that its paths start."""

    def error(self, row: int, problem: str) -> DataError:
        return DataError(f"{self.path}, {self.unit} {self.lines[row]}: {problem}")


def title(column: str | int) -> str:
    return column if isinstance(column, str) else f"column{column}"


class BadLine(Exception):
    """A problem found where the manifest's name is not known. `read` puts the name before it."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def split_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """Return the rows that have anything in them. Spaces are dropped around a cell, and kept inside its quotes."""
    if any('"' in line for line in lines) and (delimiter not in BARE_DELIMITERS or _is_quoted(lines, delimiter)):
        rows = _quoted_rows(lines, delimiter)
    else:
        rows = (Row(number, split_plainly(line, delimiter)) for number, line in enumerate(lines, 1))
    return [row for row in rows if any(row.cells)]


def split_plainly(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in line.split(delimiter)]


def csv_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[range, list[tuple[str, bool | None]]]]:
    """Yield each row as CSV: the indices of its lines, and each cell's text with whether the cell is in quotes.

    That is None for a cell that opens with a quote, but does not end with its pair.
    """
    reader, start = csv.reader(map(_marked, lines), delimiter=delimiter, skipinitialspace=delimiter != " "), 0
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            found = [_unquoted(cell) if _MARK in cell else (cell.strip(), False) for cell in cells]
            yield range(start, start := reader.line_num), found
    finally:
        csv.field_size_limit(limit)


def _marked(line: str) -> str:
    """Write each quote as a mark, since `csv` drops quotes without a trace. An odd run of them keeps one, in front."""
    return line[::-1].replace('""', 2 * _MARK)[::-1].replace('"', '"' + _MARK) + "\n"


def _unquoted(marked: str) -> tuple[str, bool | None]:
    cell = marked.replace('"', "").replace(_MARK, '"').strip()
    if not cell.startswith('"'):
        return cell, False
    if not cell.endswith('"', 1) or '"' in cell[1:-1].replace('""', ""):
        return cell, None
    return cell[1:-1].replace('""', '"'), True


def _is_quoted(lines: Sequence[str], delimiter: str) -> bool:
    """Tell whether every quote is where a CSV writer puts one, and the file has some that only such a writer would."""
    inside, has_bare_words = [], False
    for text, is_quoted in (cell for _, cells in csv_rows(lines, delimiter) for cell in cells):
        if is_quoted:
            inside.append(text)
        elif is_quoted is None or '"' in text:
            return False
        else:
            has_bare_words = has_bare_words or any(map(str.isalpha, text))
    # With both a line break and a delimiter in it, a "cell" is rather a quotation that runs over two rows.
    needed = any('"' in cell or is_file(cell) or (delimiter in cell) != ("\n" in cell) for cell in inside)
    return needed or not (has_bare_words or any("\n" in cell for cell in inside))


def _quoted_rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    for span, cells in csv_rows(lines, delimiter):
        row = Row(span.start + 1, [text for text, _ in cells])
        if any(is_quoted is None for _, is_quoted in cells):
            raise BadLine(row.line, f"a cell opens with a quote, but does not end with its pair. {_QUOTE_ADVICE}")
        if len(span) > 1:
            _refuse_swallowed_rows(row, lines[span.start : span.stop], delimiter)
        yield row


def _refuse_swallowed_rows(row: Row, lines: Sequence[str], delimiter: str) -> None:
    """Refuse a row of several `lines` that look like rows: two stray quotes make one cell of all between them."""
    first, *others = (line.count(delimiter) + 1 for line in lines if line.strip())
    parts = (part for cell in row.cells if "\n" in cell for part in cell.split("\n") if delimiter in part)
    if any(is_file(each) for part in parts for each in split_plainly(part, delimiter)) or (
        first >= len(row.cells) > 1 and all(width == len(row.cells) for width in others)
    ):
        raise BadLine(
            row.line,
            f"a quote opens here and closes on line {row.line + len(lines) - 1}, but the lines up to there look like "
            f"rows. {_QUOTE_ADVICE} If it is one cell of several lines, use JSON Lines.",
        )


def is_file(text: str) -> bool:
    """Tell whether a cell names a file of any kind. Such a cell is data, never a title or a column's name."""
    return is_array_file(text) or is_audio_file(text) or bool(_OTHER_FILE.search(text[-5:]) or _PATH.search(text))


def looks_numeric(cell: str) -> bool:
    """Tell whether a cell is a number or stands in for one. Leading zeros mark an identifier instead."""
    cell = cell.translate(_MINUS)
    return any(pattern.fullmatch(cell) for pattern in (_NUMBER, _NOT_FINITE, _GAP, _FORMATTED))


def has_decimal_commas(cells: Sequence[str]) -> bool:
    """Tell whether the cells are numbers, of which one has a comma that cannot be marking thousands."""
    return all(map(looks_numeric, cells)) and any(
        "," in cell and _NUMBER.fullmatch(cell.translate(_COMMA_FOR_POINT)) and not _PERHAPS_THOUSANDS.fullmatch(cell)
        for cell in cells
    )


def convert_column(
    cells: Sequence[str], lines: Sequence[int], column: str | int, *, decimal_comma: bool
) -> Sequence[str] | Sequence[int] | Sequence[float]:
    """Return a column as ints or floats if it holds numbers, and otherwise as it is. An empty float is NaN."""
    if not all(map(looks_numeric, cells)) or all(_GAP.fullmatch(cell) or cell.isalpha() for cell in cells):
        return cells
    plain = [cell.translate(_COMMA_FOR_POINT if decimal_comma else _MINUS) for cell in cells]
    if all(map(_INTEGER.fullmatch, plain)):
        return [int(cell) for cell in plain] if all(map(_fits_int64, plain)) else cells
    if not all(map(_INTEGER.fullmatch, filter(None, plain))):
        plain = [cell or "nan" for cell in plain]
    elif str(column).lower() in TIMES and all(map(_fits_int64, filter(None, plain))):
        return [int(cell) if cell else math.nan for cell in plain]
    for written, cell, line in zip(cells, plain, lines, strict=True):
        if (problem := _why_not_a_float(cell, decimal_comma)) is not None:
            found = excerpt(written) if written else "an empty cell"
            raise BadLine(line, f"column {column!r} holds numbers, but found {found}: {problem} {_TEXT_ADVICE}")
    return [float(cell) for cell in plain]


def _fits_int64(cell: str) -> bool:
    return len(cell) <= 20 and -(2**63) <= int(cell) < 2**63


def _why_not_a_float(cell: str, decimal_comma: bool) -> str | None:
    if _NOT_FINITE.fullmatch(cell):
        return None
    if _GAP.fullmatch(cell):
        return "the value is missing. Write a number, or nan."
    if not _NUMBER.fullmatch(cell):
        mark = "comma, as elsewhere in this file" if decimal_comma else "point"
        return f"its meaning depends on the locale. Write it with digits 0 to 9, no grouping, and a decimal {mark}."
    if math.isinf(float(cell)):
        return "it is too large for float64."
    if _INTEGER.fullmatch(cell) and float(cell) != int(cell):
        return inexact_in_float64(int(cell))
    return None
