"""The cells of delimited text: splitting lines into them, and telling file names and numbers from other text."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuloader._errors import DataError
from gpuloader._schema.leaves import inexact_in_float64
from gpuloader.sources._kinds import is_array_file, is_audio_file

BARE_DELIMITERS = ("|", "\t")
"""Files with these are mostly written by `join`, so their quotes are usually part of the text."""

OFFSET = "offset"
"""The one column that a row may leave out, as NeMo's manifests do. It is then 0."""

_QUOTE_ADVICE = "Put the whole cell in quotes, and double each quote inside it."

_OTHER_FILE = re.compile(r"\.(?:mp4|png|jpe?g|txt|lab|json|pkl|h5|bin)\Z", re.I)
_PATH = re.compile(r"[/\\][^\s/\\]*\.[A-Za-z]\w{1,4}\Z")

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.I | re.A)
_GAP = re.compile(r"|-|n/?a|null|none|#[a-z/0]+[!?]|#n/a", re.I)
_FORMATTED = re.compile(r"[-+(]?(?!0\d)(?:\d{1,3}(?:[,.'\s]\d{3}){1,200}|\d+)(?:[,.\uff0e]\d+)?[-)]?")
"""As spreadsheets display numbers: 1,234.5 or 1 234,5 or (12), in the digits of any script. No float has 200 groups."""
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MINUS = {ord("\N{MINUS SIGN}"): "-"}
_COMMA_FOR_POINT = _MINUS | str.maketrans(",.", ".,")
_TEXT_ADVICE = "To keep the column as text, use JSON Lines."


class Row(NamedTuple):
    line: int
    cells: list[str]


Columns = dict[str | int, Sequence[Any]]
"""By name or, for a column that has none, by position counted from 1."""


class Table(NamedTuple):
    path: str
    columns: Columns
    written: Columns
    """The same before any conversion: `1.50` is still that, and a missing offset is None or empty."""
    lines: Sequence[int]
    """Where each row starts."""
    unit: str = "line"
    """What `lines` counts. In one JSON value it is rows, which may all be on one line."""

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
    """The rows that have anything in them, without the spaces around their cells."""
    text = "\n".join(lines)
    if '"' in text and (delimiter not in BARE_DELIMITERS or _written_with_quoting(text, delimiter)):
        rows = _quoted_rows(text, delimiter)
    else:
        rows = (Row(number, split_plainly(line, delimiter)) for number, line in enumerate(lines, 1))
    return [row for row in rows if any(row.cells)]


def split_plainly(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in line.split(delimiter)]


def quoted_cell(delimiter: str) -> re.Pattern[str]:
    """Matches a whole cell that is in quotes, and captures what is between them as the first of two groups."""
    ends = rf"{re.escape(delimiter)}\n"
    spaces = rf"[^\S{ends}]*"
    # `re` keeps over 100 bytes for each repeat of a group, but drops them on leaving a lookahead. So the doubled quotes
    # are found a thousand at a time in one, and then matched as text. `*+` would do, but needs Python 3.11.
    doubled = r'(?:(?=((?:""[^"]*){1,1000}))\2)*'
    return re.compile(rf'(?<![^{ends}]){spaces}"([^"]*{doubled})"{spaces}(?![^{ends}])')


def _written_with_quoting(text: str, delimiter: str) -> bool:
    """Whether every quote is where a CSV writer puts one, and the file has some that only such a writer would."""
    parts = quoted_cell(delimiter).split(text)
    outside, inside = "".join(parts[::3]), parts[1::3]
    if '"' in outside:
        return False
    # With both a line break and a delimiter in it, a "cell" is rather a quotation that runs over two rows.
    needed = any('""' in cell or is_file(cell) or (delimiter in cell) != ("\n" in cell) for cell in inside)
    return needed or not (any(map(str.isalpha, outside)) or any("\n" in cell for cell in inside))


def _quoted_rows(text: str, delimiter: str) -> Iterator[Row]:
    """CSV's quoting, with spaces dropped around a cell and kept inside its quotes.

    `csv.reader` cannot tell the two apart, and its limit on a cell's size is set for the whole process.
    """
    quoted, plain = quoted_cell(delimiter), re.compile(rf"[^{re.escape(delimiter)}\n]*")
    start, position, line, row = 0, 0, 1, Row(1, [])
    while position <= len(text):
        if match := quoted.match(text, position):
            cell = match[1].replace('""', '"')
            if "\n" in cell:
                _refuse_swallowed_rows(cell, delimiter, line)
                line += cell.count("\n")
        else:
            match = plain.match(text, position)
            assert match is not None  # The pattern matches the empty string.
            cell = match[0].strip()
            if cell.startswith('"'):
                raise BadLine(line, f"a cell opens with a quote, but does not end with its pair. {_QUOTE_ADVICE}")
        row.cells.append(cell)
        position = match.end() + 1
        if not text.startswith(delimiter, match.end()):
            if line > row.line:
                _refuse_whole_rows(text[start : match.end()], delimiter, row)
            yield row
            line += 1
            start, row = position, Row(line, [])


def _refuse_whole_rows(text: str, delimiter: str, row: Row) -> None:
    """`text` is a row of several lines. If each would do as a row, its quotes may be two stray ones."""
    first, *others = (part.count(delimiter) + 1 for part in text.split("\n") if part.strip())
    if first >= len(row.cells) > 1 and all(width == len(row.cells) for width in others):
        raise BadLine(
            row.line,
            f"a quote opens here and closes on a later line, but each line up to there looks like a row. "
            f"{_QUOTE_ADVICE} If it is one cell of several lines, use JSON Lines.",
        )


def _refuse_swallowed_rows(cell: str, delimiter: str, line: int) -> None:
    """Two stray quotes are valid CSV, and make one cell of all the rows between them."""
    for number, part in enumerate(cell.split("\n"), line):
        if delimiter in part and any(map(is_file, split_plainly(part, delimiter))):
            raise BadLine(
                line,
                f"a quote opens here and closes on a later line, but line {number} looks like a row. {_QUOTE_ADVICE}",
            )


def is_file(text: str) -> bool:
    """Of any kind. Such a cell is data, never a title or a column's name."""
    return is_array_file(text) or is_audio_file(text) or bool(_OTHER_FILE.search(text[-5:]) or _PATH.search(text))


def looks_numeric(cell: str) -> bool:
    """Whether it is a number or stands in for one. Leading zeros mark an identifier instead."""
    cell = cell.translate(_MINUS)
    return any(pattern.fullmatch(cell) for pattern in (_NUMBER, _NOT_FINITE, _GAP, _FORMATTED))


def has_decimal_commas(cells: Sequence[str]) -> bool:
    """Whether this is a column of numbers, with a comma that cannot be marking thousands."""
    return all(map(looks_numeric, cells)) and any(
        "," in cell and _NUMBER.fullmatch(cell.translate(_COMMA_FOR_POINT)) and not _PERHAPS_THOUSANDS.fullmatch(cell)
        for cell in cells
    )


def convert_column(
    cells: Sequence[str], lines: Sequence[int], column: str | int, *, decimal_comma: bool
) -> Sequence[str] | Sequence[int] | Sequence[float]:
    """Ints, floats, or the cells as they are."""
    if not all(map(looks_numeric, cells)) or all(_GAP.fullmatch(cell) or cell.isalpha() for cell in cells):
        return cells
    plain = [cell.translate(_COMMA_FOR_POINT if decimal_comma else _MINUS) for cell in cells]
    if all(map(_INTEGER.fullmatch, plain)):
        return [int(cell) for cell in plain] if all(map(_fits_int64, plain)) else cells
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
