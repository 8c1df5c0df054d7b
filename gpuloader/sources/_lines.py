"""From a manifest's bytes to its lines."""

import codecs
import io
import itertools
from collections.abc import Iterator

from gpuloader.sources import _limits
from gpuloader.sources._table import BadLine

_BLOCK_BYTES = 1 << 20
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16's, which it starts with.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def read_lines(path: str, encoding: str | None) -> list[str]:
    """Only LF, CRLF and CR end a line: the other breaks that `str.splitlines` knows occur inside transcripts."""
    lines = [""]
    for text in _decoded(path, encoding):
        if isinstance(text, UnicodeError):
            raise BadLine(len(lines), _undecodable(text))
        first = len(lines)
        lines[-1:] = (lines[-1] + text).split("\n")
        for number, line in enumerate(lines[first - 1 :], first):
            if "\0" in line:
                raise BadLine(number, "found a zero byte, so this is not text. If it is a manifest, pass encoding=.")
            if len(line) > _limits.LINE_CHARACTERS:
                problem = f"the line is over the limit of {_limits.LINE_CHARACTERS:,} characters."
                raise BadLine(number, f"{problem} Give each sample a line, and keep large arrays in files.")
    lines[-1] = lines[-1].removesuffix("\x1a")  # The end-of-file mark that `copy` appends on Windows.
    return [line.lstrip("\ufeff") for line in lines]  # Files that were joined have a byte-order mark each.


def _decoded(path: str, encoding: str | None) -> Iterator[str | UnicodeError]:
    """The text in blocks, so that a huge foreign file is refused early. An error follows the last good character."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with open(path, "rb") as file:
        head = file.read(_BLOCK_BYTES)
        encoding = _encoding_of(head, encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
        for block in itertools.chain([head], iter(lambda: file.read(_BLOCK_BYTES), b""), [b""]):
            try:
                yield newlines.decode(decoder.decode(block, final=not block), final=not block)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    error.encoding = encoding  # Code pages all call themselves "charmap".
                    yield newlines.decode(error.object[: error.start].decode(encoding, "replace"), final=True)
                yield error
                return


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given is not None:
        return given
    if head[:4:2] == b"\0\0" and all(head[1:4:2]):
        return "utf-16-be"
    if head[1:4:2] == b"\0\0" and all(head[:4:2]):
        return "utf-16-le"
    return "utf-8"


def _undecodable(error: UnicodeError) -> str:
    cause = str(error)
    if isinstance(error, UnicodeDecodeError):
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}"
    return f"{cause}. Save the file as UTF-8, or name its encoding, as in encoding='cp1252'."
