"""All the guessing about a delimited manifest: what separates its cells, and whether it has a header."""

import collections
import itertools
import re
from collections.abc import Callable, Sequence

from gpuloader.sources._cells import (
    BARE_DELIMITERS,
    BadLine,
    Row,
    csv_rows,
    excerpt,
    is_file,
    looks_numeric,
    split_plainly,
)

_CANDIDATES = "|\t,;"
_ANY_CANDIDATE = re.compile(f"[{_CANDIDATES}]")
_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}

_ROWS_SAMPLED = 200
_MAX_TITLES = 10
_NAME = re.compile(r"(?:# ?)?[^\W\d][^\"?!]{0,63}(?<![.,;])")
_USUAL_NAME = re.compile(
    r"(?:\w+_)?(?:id|path|file|filename|audio|mel|text|transcript|transcription|sentence|label|speaker|duration)", re.I
)
_PART_OF_A_PATH = re.compile(r"[./\\]|\d{3}")
_DIGITS = re.compile(r"\d+")


def guess_delimiter(lines: Sequence[str], suffix: str) -> str:
    """Return the character between cells. The suffix is only a hint: LJSpeech's metadata.csv has pipes."""
    sample = list(itertools.islice(filter(str.strip, lines), _ROWS_SAMPLED))
    scores = {each: score for each in _CANDIDATES if (score := _score(sample, each, suffix))}
    if not scores:
        return _BY_SUFFIX.get(suffix, "|")  # One column.
    best = [each for each, score in scores.items() if score == max(scores.values())]
    if suffix == ".tsv" and "\t" in best:
        return "\t"
    if len(best) > 1:
        raise BadLine(
            lines.index(sample[0]) + 1,
            f"the cells could be separated by {' or by '.join(map(repr, best))}. Say which with delimiter=.",
        )
    return best[0]


def _score(sample: list[str], delimiter: str, suffix: str) -> tuple[int, bool, int] | None:
    """Rank a delimiter, or return None if the lines hardly have it.

    First counts how many rows get a file name as a cell, then whether prose lacks the character, and then how many
    rows get the same width.
    """
    is_bare = delimiter in BARE_DELIMITERS
    if is_bare:
        cells = [split_plainly(line, delimiter) if delimiter in line.strip() else [] for line in sample]
    else:
        parsed = (row for _, row in csv_rows(sample, delimiter))
        cells = [[_ANY_CANDIDATE.sub(" ", text) if is_quoted else text for text, is_quoted in row] for row in parsed]
    rows = [row for row in cells if len(row) > 1]
    is_usual = 2 * len(rows) >= len(cells)
    if not rows or not (is_usual or is_bare or suffix == ".csv"):
        return None
    files = sum(any(is_file(cell.strip('"')) and not _ANY_CANDIDATE.search(cell) for cell in row) for row in rows)
    return files, is_bare and is_usual and suffix != ".csv", max(collections.Counter(map(len, rows)).values())


def split_header(rows: list[Row], names: Sequence[str] | None) -> tuple[Row | None, list[Row]]:
    """Return the header, if any, and the rows of data. Titles are passed over only where a header follows."""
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
    """Tell a title, which spreadsheets pad with empty cells, from pandas' header, whose first cell is empty."""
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
    above_numbers = [top for top, cells in columns if not looks_numeric(top) and _mostly(looks_numeric, cells)]
    usual = any(_USUAL_NAME.fullmatch(top) and top not in cells for top, cells in columns)
    evidence = bool(above_files) + bool(above_numbers) + usual
    if evidence == 1 and above_numbers and all(map(str.isdigit, above_numbers)):  # As 099 is above 100 and 101.
        return False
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
    """Tell whether the `top` cell is odd for a column's name, or is like the cells below it."""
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
