"""Turning a column of text into numbers, when all of it is numbers and nothing would be lost."""

import math
import re
from collections.abc import Sequence

from gpuloader._store.leaves import inexact_in_float64
from gpuloader.sources._table import BadLine, excerpt

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.I | re.A)
_GAP = re.compile(r"|-|n/?a|null|none|#[a-z/0]+[!?]|#n/a", re.I)
_FORMATTED = re.compile(r"[-+(]?(?!0\d)(?:\d{1,3}(?:[,.'\s]\d{3})+|\d+)(?:[,.\uff0e]\d+)?[-)]?")
"""As spreadsheets display numbers: 1,234.5 or 1 234,5 or (12), in the digits of any script."""
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MINUS = {ord("\N{MINUS SIGN}"): "-"}
_COMMA_FOR_POINT = _MINUS | str.maketrans(",.", ".,")
_TEXT_ADVICE = "To keep the column as text, use JSON Lines."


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


def convert(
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
