"""Plain text for people: sizes and tables. Nothing here interprets markup."""

import re
from collections.abc import Sequence

# Control characters, line separators, overrides of direction, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Return a user's text as one line, with whatever a terminal would act on written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return rows as aligned columns. A column whose cells all begin with a digit is set to the right."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        align = str.rjust if cells and all(cell[:1].isdigit() for cell in cells) else str.ljust
        width = max(map(len, (title, *cells)))
        columns.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
