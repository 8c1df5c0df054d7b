"""From a manifest's bytes to its columns: JSON, or a filelist, TSV or CSV. Any of them may be gzipped."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Sequence
from typing import IO

from gpuloader._errors import DataError
from gpuloader.sources import _json
from gpuloader.sources._binary import WHAT_IS_READ, refuse_known_kinds
from gpuloader.sources._cells import (
    OFFSET,
    BadLine,
    Row,
    Table,
    convert_column,
    excerpt,
    has_decimal_commas,
    looks_numeric,
    split_rows,
)
from gpuloader.sources._guess import guess_delimiter, split_header, usual_width

_MAX_LINE_CHARACTERS = 2**24
_MAX_JSON_CHARACTERS = 2**28
"""For a line of a `.json` file, which may hold every row."""
_MAX_EXPANSION = 200
"""Of a gzipped manifest. Real ones expand 3 to 30 times, and gzip can reach 1,032."""
_FREE_EXPANSION_BYTES = 32 << 20
_NOT_TEXT = re.compile(r"[\0\udc00-\udcff]")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, as in encoding='cp1252'."
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OPENING = re.compile(r'\s*\{\s*(?:"|\Z)')  # Not any brace: phonemes are often written as {HH AH0}.


def read_table(
    path: str, names: Sequence[str] | None, delimiter: str | None, encoding: str | None, *, names_files: bool
) -> Table:
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    lines = _read_lines(path, encoding, _MAX_JSON_CHARACTERS if suffix == ".json" else _MAX_LINE_CHARACTERS)
    if delimiter is None and (suffix in _JSON_SUFFIXES or _JSON_OPENING.match(next(filter(str.strip, lines), ""))):
        if names is not None:
            raise DataError(f"{path}: names= does not apply to JSON Lines or JSON. Leave it out.")
        if suffix == ".json":
            return _json.parse_file(path, lines, names_files=names_files)
        return _json.parse_lines(path, lines)
    return _parse_delimited(path, lines, delimiter or guess_delimiter(lines, suffix), names)


def _read_lines(path: str, encoding: str | None, longest: int) -> list[str]:
    with open(path, "rb") as file:
        if not file.peek().startswith(b"\x1f\x8b"):
            return _lines_in(file, path, encoding, longest)
        try:
            packed = file if file.seekable() else io.BytesIO(file.read())
            _check_expansion(packed, path)
            packed.seek(0)
            return _lines_in(io.BufferedReader(gzip.GzipFile(fileobj=packed)), path, encoding, longest)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{path}: its gzip data is truncated or damaged ({error}). Copy the file again.") from None


def _check_expansion(packed: IO[bytes], path: str) -> None:
    """A first pass that keeps nothing, so that a small file cannot fill the memory."""
    with gzip.GzipFile(fileobj=packed) as text:
        refuse_known_kinds(path, text.read(io.DEFAULT_BUFFER_SIZE))
        while text.read(1 << 20):
            if text.tell() > max(_FREE_EXPANSION_BYTES, _MAX_EXPANSION * packed.tell()):
                raise DataError(
                    f"{path}: it expands to more than {_MAX_EXPANSION} times its size, which is the limit. "
                    "If it really is a manifest, decompress it first, as with `gunzip`."
                )


def _lines_in(file: io.BufferedReader, path: str, encoding: str | None, longest: int) -> list[str]:
    """Line by line, so that a huge file of another kind is refused early."""
    lines: list[str] = []
    head = file.peek()
    refuse_known_kinds(path, head)
    given, encoding = encoding, _encoding_of(head[:4], encoding)
    # Small 16-bit integers start as UTF-16 with no mark does.
    if given is None and encoding in ("utf-16-le", "utf-16-be") and _CONTROL.search(head.decode(encoding, "ignore")):
        raise BadLine(1, f"found binary data, so this is not text. {WHAT_IS_READ}")
    with io.TextIOWrapper(file, encoding, errors="gpuloader.escape") as text:
        try:
            while line := text.readline(longest + 1):
                _check_line(line.removesuffix("\n"), len(lines) + 1, encoding, head, longest)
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


def _check_line(line: str, number: int, encoding: str, head: bytes, longest: int) -> None:
    if ("\0" in line or not line.isascii()) and (found := _NOT_TEXT.search(line)):
        if found[0] == "\0" and number > 1:
            fix = _wide_text_advice(head) or " If the rest is a manifest, remove it."
            raise BadLine(number, f"found a zero byte, which is not text. {WHAT_IS_READ}{fix}")
        if found[0] == "\0" or _CONTROL.search(head.decode(encoding, "ignore")):
            raise BadLine(number, f"found binary data, so this is not text. {WHAT_IS_READ}{_wide_text_advice(head)}")
        raise BadLine(number, f"byte 0x{ord(found[0]) - 0xDC00:02x} is not valid {encoding}. {_ENCODING_ADVICE}")
    if len(line) > longest:
        problem = f"the line is over the limit of {longest:,} characters."
        raise BadLine(number, f"{problem} Give each sample a line, and keep large arrays in files.")


def _wide_text_advice(head: bytes) -> str:
    """UTF-16 and UTF-32 have zero bytes too, but in a manifest they stand beside every line break."""
    breaks = head.count(b"\n")
    if breaks and 2 * max(head.count(b"\n\0"), head.count(b"\0\n")) > breaks:
        return " If it is text in UTF-16 or UTF-32, say so, as in encoding='utf-16-le'."
    return ""


def _parse_delimited(path: str, lines: Sequence[str], delimiter: str, names: Sequence[str] | None) -> Table:
    rows = split_rows(lines, delimiter)
    header, rows = split_header(rows, names) if rows else (None, rows)
    if not rows:
        return Table(path, {}, {}, [])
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
    table = Table(path, {}, {}, numbers)
    for position, n in enumerate(kept):
        name = names[position] if names else titles[n] or position + 1
        if name in table.columns:
            raise BadLine(first.line, f"two columns are named {name!r}. Rename one, or pass names=.")
        cells = table.written[name] = columns[n]
        if str(name).lower() == OFFSET and any(map(str.isdigit, "".join(cells))) and all(map(looks_numeric, cells)):
            cells = tuple(cell or "0" for cell in cells)
        table.columns[name] = convert_column(cells, numbers, name, decimal_comma=decimal_comma)
    return table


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
