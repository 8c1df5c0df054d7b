"""From a manifest's bytes to its columns. A manifest is JSON, or a filelist, TSV or CSV."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence

from gpuloader._errors import DataError
from gpuloader.sources import _json
from gpuloader.sources._cells import (
    OFFSET,
    BadLine,
    Manifest,
    Row,
    convert_column,
    excerpt,
    has_decimal_commas,
    is_file,
    looks_numeric,
    split_rows,
)
from gpuloader.sources._guess import guess_delimiter, split_header, usual_width
from gpuloader.sources._kinds import is_array_file, is_audio_file
from gpuloader.sources._opening import MAX_EXPANSION, most_expanded
from gpuloader.sources._options import Options

_BLOCK_BYTES = 1 << 20
_MAX_LINE_CHARACTERS = 2**24
_MAX_JSON_CHARACTERS = 2**28
"""The limit for a line of a `.json` file, which may hold every row."""
_WHAT_IS_READ = (
    "If the file is not text: the end of a name decides how a file is read, as .npy, .npz, .pt, .parquet, .tar, "
    ".bin or audio, and any other file must be a manifest, whose name ends in .gz if it is gzipped."
)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OPENING = re.compile(r'\s*\{\s*(?:"|\Z)')  # Not any brace: phonemes are often written as {HH AH0}.


def read_manifest(path: str, options: Options) -> Manifest:
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    lines = list(_lines(path, options.encoding, _MAX_JSON_CHARACTERS if suffix == ".json" else _MAX_LINE_CHARACTERS))
    is_json = suffix in _JSON_SUFFIXES or _JSON_OPENING.match(next(filter(str.strip, lines), ""))
    if options.delimiter is not None or not is_json:
        manifest = _parse_delimited(path, lines, options.delimiter or guess_delimiter(lines, suffix), options.names)
    elif options.names is not None:
        raise DataError(f"{path}: names= does not apply to JSON Lines or JSON. Leave it out.")
    elif suffix == ".json":
        manifest = _json.parse_file(path, lines, names_files=options.audio or bool(options.files))
    else:
        manifest = _json.parse_lines(path, lines)
    if not manifest.lines:
        raise DataError(f"{path}: the manifest has no rows of data. Give it a line for each sample.")
    return _json.with_a_row_for_each_clip(manifest) if options.audio else manifest


def numbered_lines(path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers. The file is never held whole."""
    try:
        yield from (each for each in enumerate(_lines(path, encoding, _MAX_LINE_CHARACTERS), 1) if each[1].strip())
    except BadLine as bad:
        raise DataError(f"{path}, {bad}") from None


def _lines(path: str, encoding: str | None, longest: int) -> Iterator[str]:
    """Yield the lines of a text file, which is gzipped if its name says so. A byte-order mark overrides `encoding`."""
    number, begun = 1, list[str]()  # The line that the next block goes on with, and its parts so far.
    with open(path, "rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if path.lower().endswith(".gz") else stored
        try:
            marked = json.detect_encoding(file.peek(4))
            encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            while not begun or file.peek(1):  # In blocks, so that a huge file of another kind is refused early.
                text = decoder.decode(file.read(_BLOCK_BYTES), final=not file.peek(1))
                if (zero := text.find("\0")) >= 0:
                    problem = "found a zero byte. Remove it, or name the encoding, as in encoding='utf-16-le'."
                    raise BadLine(number + text.count("\n", 0, zero), f"{problem} {_WHAT_IS_READ}")
                end, *others = text.split("\n")
                begun.append(end)
                if sum(map(len, begun)) > longest:
                    problem = f"the line is over the limit of {longest:,} characters."
                    fix = "Give each sample a line, and keep large arrays in files."
                    raise BadLine(number, f"{problem} {fix}")
                if file is not stored and file.tell() > most_expanded(stored.tell()):
                    raise DataError(
                        f"{path}: it expands to more than {MAX_EXPANSION} times its size, which is the limit. "
                        "If it really is a manifest, decompress it first, as with `gunzip`."
                    )
                if others:  # Files that were joined have a byte-order mark each.
                    yield from (line.lstrip("\ufeff") for line in ("".join(begun), *others[:-1]))
                    number, begun = number + len(others), others[-1:]
        except UnicodeError as error:
            problem, before = str(error), ""
            if isinstance(error, UnicodeDecodeError):
                problem = f"byte 0x{error.object[error.start]:02x} is not valid {encoding}"
                before = re.sub("\r\n?", "\n", error.object[: error.start].decode(error.encoding, "ignore"))
            fix = "Save the file as UTF-8, or name its encoding, as in encoding='cp1252'."
            raise BadLine(number + before.count("\n"), f"{problem}. {fix} {_WHAT_IS_READ}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            fix = "Copy the file again or, if it is not gzipped, take .gz off its name."
            raise DataError(f"{path}: its gzip data is truncated or damaged ({error}). {fix}") from None
    yield "".join(begun).removesuffix("\x1a").lstrip("\ufeff")  # Windows' `copy` adds an end-of-file mark.


def _parse_delimited(path: str, lines: Sequence[str], delimiter: str, names: Sequence[str] | None) -> Manifest:
    rows = split_rows(lines, delimiter)
    root = rows.pop(0).cells[0] if delimiter == "\t" and _starts_with_root(path, rows) else ""
    header, rows = split_header(rows, names) if rows else (None, rows)
    if not rows:
        return Manifest(path, {}, {}, [])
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
    faults: dict[str | int, str] = {}
    manifest = Manifest(path, {}, {}, numbers, faults=faults, root=root)
    for position, n in enumerate(kept):
        name = names[position] if names else titles[n] or position + 1
        if name in manifest.columns:
            raise BadLine(first.line, f"two columns are named {name!r}. Rename one, or pass names=.")
        cells = manifest.written[name] = columns[n]
        if str(name).lower() == OFFSET and any(map(str.isdigit, "".join(cells))) and all(map(looks_numeric, cells)):
            cells = tuple(cell or "0" for cell in cells)
        try:
            manifest.columns[name] = convert_column(cells, numbers, name, decimal_comma=decimal_comma)
        except BadLine as bad:
            manifest.columns[name], faults[name] = cells, f"{path}, {bad}"
    return manifest


def _starts_with_root(path: str, rows: Sequence[Row]) -> bool:
    """Tell whether these are fairseq's rows: a folder alone, and then rows with a file and, at the end, its length."""
    if len(rows) < 2 or len(rows[0].cells) > 1 or is_audio_file(top := rows[0].cells[0]) or is_array_file(top):
        return False
    is_folder = re.match(r"(?:\w:|\.*)[/\\]", top) or os.path.isdir(os.path.join(os.path.dirname(path), top))
    return bool(is_folder) and any(map(is_file, rows[1].cells)) and rows[1].cells[-1].isdigit()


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
