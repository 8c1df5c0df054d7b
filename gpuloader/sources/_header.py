"""Telling titles and a header from data. A row is taken for either only on evidence."""

import collections
import re
from collections.abc import Callable, Sequence

from gpuloader.sources._filenames import is_file
from gpuloader.sources._numbers import looks_numeric
from gpuloader.sources._table import BadLine, Row, excerpt

_ROWS_SAMPLED = 200
_MAX_TITLES = 10
_NAME = re.compile(r"(?:# ?)?[^\W\d][^\"?!]{0,63}(?<![.,;])")
_USUAL_NAME = re.compile(
    r"(?:\w+_)?(?:id|path|file|filename|audio|mel|text|transcript|transcription|sentence|label|speaker|duration)", re.I
)
_PART_OF_A_PATH = re.compile(r"[./\\]|\d{3}")
_DIGITS = re.compile(r"\d+")


def separate(rows: list[Row], names: Sequence[str] | None) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows of data. Titles are passed over only where a header follows."""
    width = usual_width(rows)
    for position, row in enumerate(rows[: _MAX_TITLES + 1]):
        below = rows[position + 1 : position + 1 + _ROWS_SAMPLED]
        if names and [cell.casefold() for cell in row.cells] == [name.casefold() for name in names]:
            return row, rows[position + 1 :]
        if any(map(is_file, row.cells)):
            break
        if not _could_be_title(row, below, width):
            if _is_header(row, below, names):
                return row, rows[position + 1 :]
            break
    return None, rows


def usual_width(rows: Sequence[Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (width > 1, counts[width]))


def _could_be_title(row: Row, below: list[Row], width: int) -> bool:
    """Spreadsheets pad a title with empty cells. But pandas, too, leaves one empty: the name of its index."""
    filled = sum(map(bool, row.cells))
    if len(row.cells) != width:
        return filled < width or row.cells[0].startswith("#")
    most = max((sum(map(bool, each.cells)) for each in below), default=0)
    return bool(row.cells[0]) and filled < most and (filled == 1 or _is_complete_header(below[0]))


def _is_complete_header(row: Row) -> bool:
    return _are_names(row) and all(row.cells) and any(map(_USUAL_NAME.fullmatch, row.cells))


def _are_names(row: Row) -> bool:
    return all(map(_is_name, filter(None, row.cells)))


def _is_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and len(cell.split()) <= 4 and not is_file(cell)


def _is_header(row: Row, below: list[Row], names: Sequence[str] | None) -> bool:
    comparable = [each.cells for each in below if len(each.cells) == len(row.cells) and each.cells != row.cells]
    columns = [(top, cells) for top, *cells in zip(row.cells, *comparable, strict=True)]
    above_files = [top for top, cells in columns if _mostly(is_file, cells)]
    above_numbers = any(not looks_numeric(top) and _mostly(looks_numeric, cells) for top, cells in columns)
    usual = any(_USUAL_NAME.fullmatch(top) and top not in cells for top, cells in columns)
    evidence = bool(above_files) + above_numbers + usual
    if not evidence and (names is not None or not _are_names(row)):
        return False
    doubts = sum(_could_be_data(top, cells) for top, cells in columns if top)
    misspelt = not usual and any(map(_PART_OF_A_PATH.search, above_files))
    # A header that `names` replaces leaves no trace, so it takes more evidence. So does one with an odd title.
    if not misspelt and evidence > doubts and evidence >= (1 if names is None else 2):
        return True
    fix = "pass the same words as names=" if names is None else "leave names= out"
    otherwise = "add a header above it" if evidence else "pass other words as names="
    raise BadLine(row.line, f"{excerpt(row.cells)} could be a header or data. If a header, {fix}. If not, {otherwise}.")


def _could_be_data(top: str, cells: list[str]) -> bool:
    """Whether a cell is odd for a title, or is like the cells below it."""
    if not _is_name(top):
        return True
    if _mostly(is_file, cells):
        return bool(_PART_OF_A_PATH.search(top))
    if _mostly(looks_numeric, cells):
        return False
    is_phrase = " " in top.lstrip("# ") and not any(map(_USUAL_NAME.fullmatch, top.split()))
    numbered_alike = _DIGITS.search(top) and _DIGITS.sub("0", top) in (_DIGITS.sub("0", cell) for cell in cells)
    return is_phrase or bool(numbered_alike)


def _mostly(test: Callable[[str], bool], cells: list[str]) -> bool:
    filled = list(filter(None, cells))
    return 2 * sum(map(test, filled)) > len(filled)
