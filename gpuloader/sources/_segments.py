"""Which part of its recordings a row of a manifest stands for."""

from collections.abc import Sequence
from typing import Any

from gpuloader.sources._audio import WHOLE, Segment
from gpuloader.sources._bounds import Bounds
from gpuloader.sources._cells import STARTS, STOPS, Manifest, excerpt
from gpuloader.sources._kinds import is_audio_file

_LARGEST = 1e12
_TO_THE_END = -1


def segments_in(manifest: Manifest, bounds: Bounds | None) -> list[Segment]:
    """Return each row's segment, or nothing if there are no `bounds`."""
    if bounds is None:
        return []

    def number(row: int, columns: Sequence[str], role: str) -> float | None:
        cells = {name: manifest.columns[name][row] for name in columns if manifest.written[name][row] not in ("", None)}
        found = {_number(manifest, row, name, cell, role, in_samples=bounds.in_samples) for name, cell in cells.items()}
        if len(found) > 1:
            raise manifest.error(row, f"its columns {cells} disagree. Rename the one that is not the segment's {role}.")
        return found.pop() if found else None

    def segment(row: int) -> Segment:
        start, stop = number(row, bounds.starts, "start"), number(row, bounds.stops, "stop")
        duration = number(row, bounds.durations, "duration") if stop is None else None
        return _segment(manifest, row, [start, duration, stop], bounds.in_samples)

    return list(map(segment, range(len(manifest.lines))))


def spans_in(manifest: Manifest) -> dict[str | int, tuple[list[Any], list[Segment]]]:
    """Return the files and segments of each column of SpeechBrain's `{file, start, stop}` cells, or paths."""
    return {
        key: (
            [cell["file"] if _is_span(cell) else cell for cell in cells],
            [_span(manifest, row, key, cell) if _is_span(cell) else WHOLE for row, cell in enumerate(cells)],
        )
        for key, cells in manifest.columns.items()
        if dict in map(type, cells) and any(map(_is_span, cells))
    }


def _is_span(cell: Any) -> bool:
    return type(cell) is dict and isinstance(cell.get("file"), str) and is_audio_file(cell["file"])


def _span(manifest: Manifest, row: int, key: str | int, cell: dict[str, Any]) -> Segment:
    if odd := [name for name in cell if name.lower() in (*STARTS, *STOPS) and name not in ("start", "stop")]:
        raise manifest.error(row, f"{key!r} has the key {odd[0]!r}. Give its part as 'start' and 'stop', in samples.")
    start, stop = (
        None if cell.get(role) is None else _number(manifest, row, f"{key}.{role}", cell[role], role, in_samples=True)
        for role in ("start", "stop")
    )
    # For SpeechBrain, a stop that equals the start is the end of the file.
    return _segment(manifest, row, [start, None, None if stop == (start or 0) else stop], True)


def _segment(manifest: Manifest, row: int, numbers: Sequence[float | None], in_samples: bool) -> Segment:
    start, duration, stop = numbers
    if stop is not None and stop != _TO_THE_END and stop <= (start or 0):
        raise manifest.error(
            row, f"its segment stops at {stop:.12g}, but starts at {start or 0:.12g}. Correct the two."
        )
    return Segment(start, duration, None if stop == _TO_THE_END else stop, in_samples)


def _number(manifest: Manifest, row: int, name: str, value: Any, role: str, *, in_samples: bool) -> float:
    is_duration = role == "duration"
    is_valid = type(value) in (int, float) and (0 <= value < _LARGEST or (role, value) == ("stop", _TO_THE_END))
    # A duration such as 2.0 is surely in seconds, whatever the other columns are in.
    if (
        not is_valid
        or (is_duration and not value)
        or (in_samples and (value % 1 or (is_duration and type(value) is float)))
    ):
        expected = "a whole number of samples" if in_samples else "a number of seconds"
        least = "more than 0" if is_duration else "0 or more"
        raise manifest.error(row, f"{name!r} is {excerpt(value)}. Give it as {expected}, {least}.")
    return float(value)
