"""Filelists, TSV and CSV as a `Table`."""

from collections.abc import Sequence

from gpuloader.sources import _cells, _header, _numbers
from gpuloader.sources._table import BadLine, Columns, Row, Table, excerpt


def parse(lines: Sequence[str], delimiter: str, names: Sequence[str] | None) -> Table:
    rows = _cells.split(lines, delimiter)
    header, rows = _header.separate(rows, names) if rows else (None, rows)
    if not rows:
        return Table({}, [])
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
    decimal_comma = delimiter == ";" and any(map(_numbers.has_decimal_commas, columns))
    table: Columns = {}
    for position, n in enumerate(kept):
        name = names[position] if names else titles[n] or position + 1
        if name in table:
            raise BadLine(first.line, f"two columns are named {name!r}. Rename one, or pass names=.")
        table[name] = _numbers.convert(columns[n], numbers, name, decimal_comma=decimal_comma)
    return Table(table, numbers)


def _check_rows(header: Row | None, rows: list[Row], delimiter: str) -> None:
    width = len(header.cells) if header else _header.usual_width(rows)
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
