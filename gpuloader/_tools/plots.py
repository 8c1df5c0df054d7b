"""The figure on which the commands draw their pictures."""

import textwrap
from typing import Any

_INCHES = 7, 3
_TITLE_CHARACTERS, _TITLE_LINES = 76, 4
"""Titles are set in a monospaced font, so this many characters always fit a panel."""


def panels(titles: list[str], columns: int) -> tuple[Any, list[Any]]:
    """Return a figure, and axes under each title. Titles are users' text, so `$` starts no formula."""
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    wrapped, rows = [textwrap.wrap(title, _TITLE_CHARACTERS) for title in titles], -(-len(titles) // columns)
    wrapped = [each if len(each) <= _TITLE_LINES else [each[0], "...", *each[2 - _TITLE_LINES :]] for each in wrapped]
    height = _INCHES[1] + 0.2 * (max(map(len, wrapped)) - 1)
    figure, axes = Figure(figsize=(_INCHES[0] * columns, height * rows), layout="constrained"), []
    # A panel's title is centred on the whole panel. That of its axes would be pushed aside by their labels.
    for panel, lines in zip(figure.subfigures(rows, columns, squeeze=False).flat, wrapped, strict=False):
        panel.suptitle("\n".join(lines), fontsize=10, family="monospace", parse_math=False, usetex=False)
        axes.append(panel.add_subplot())
    return figure, axes
