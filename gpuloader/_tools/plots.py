"""What the commands' pictures share."""

import textwrap
from typing import Any

_TITLE_POINTS = 11
_WIDEST_TITLE = 80
_TITLE_LINES = 4


def panels(titles: list[str], columns: int, inches: tuple[float, float]) -> tuple[Any, list[Any]]:
    """A figure, and axes of about `inches` under each title. Titles are users' text, so `$` starts no formula."""
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    (width, height), rows = inches, -(-len(titles) // columns)
    wrapped = [_wrap(title, 0.92 * 72 * width) for title in titles]
    height += 0.2 * max(title.count("\n") for title in wrapped)
    figure, axes = Figure(figsize=(width * columns, height * rows), layout="constrained"), []
    # A panel's title is centred on the whole panel. That of its axes would be pushed aside by their labels.
    for panel, title in zip(figure.subfigures(rows, columns, squeeze=False).flat, wrapped, strict=False):
        panel.suptitle(title, fontsize=_TITLE_POINTS, parse_math=False, usetex=False)
        axes.append(panel.add_subplot())
    return figure, axes


def _wrap(title: str, points: float) -> str:
    """Lines no wider than `points`, without the middle if there are many. matplotlib would break only at spaces."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(size=_TITLE_POINTS)
    for characters in range(_WIDEST_TITLE, 1, -2):
        lines = textwrap.wrap(title, characters)
        if len(lines) > _TITLE_LINES:
            lines = [lines[0], "...", *lines[2 - _TITLE_LINES :]]
        if all(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] <= points for line in lines):
            break
    return "\n".join(lines)
