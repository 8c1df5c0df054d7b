"""Splitting lines into cells, with or without CSV's quoting."""

import re
from collections.abc import Iterator, Sequence

from gpuloader.sources._filenames import is_file
from gpuloader.sources._table import BadLine, Row

BARE_DELIMITERS = ("|", "\t")
"""Files with these are mostly written by `join`, so their quotes are usually part of the text."""

_QUOTE_ADVICE = "Put the whole cell in quotes, and double each quote inside it."


def split(lines: Sequence[str], delimiter: str) -> list[Row]:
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
    """Matches a whole cell that is in quotes, and captures what is between them."""
    ends = rf"{re.escape(delimiter)}\n"
    spaces = rf"[^\S{ends}]*"
    return re.compile(rf'(?<![^{ends}]){spaces}"([^"]*(?:""[^"]*)*)"{spaces}(?![^{ends}])')


def _written_with_quoting(text: str, delimiter: str) -> bool:
    """Whether every quote is where a CSV writer puts one, and the file has some that only such a writer would."""
    parts = quoted_cell(delimiter).split(text)
    outside, inside = "".join(parts[::2]), parts[1::2]
    if '"' in outside:
        return False
    # With both a line break and a delimiter in it, a "cell" is rather a quotation that runs over two rows.
    needed = any('""' in cell or is_file(cell) or (delimiter in cell) != ("\n" in cell) for cell in inside)
    return needed or not (any(map(str.isalpha, outside)) or any("\n" in cell for cell in inside))


def _quoted_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Unlike `csv.reader`, this takes spaces around quotes, keeps those inside, and has no global size limit."""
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
