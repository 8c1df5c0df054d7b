"""Which columns of a manifest say where each row's segment starts and stops."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuloader._errors import DataError
from gpuloader.sources._cells import OFFSET, STARTS, STOPS
from gpuloader.sources._options import Unit

_OF_SEGMENT = "(?:seg_|segment_)?"
_UNITS = {"seconds": "time|s|secs?|seconds?", "samples": "time|samples?"}
_ANY_UNIT = "(?:_?(?:time|stamp|[mun]?s|m?secs?|(?:milli)?seconds?|millis|samples?|frames?|idx|index|pos))*"
_ONSET = re.compile(f"{_OF_SEGMENT}onset{_ANY_UNIT}")
_LIKE_A_START = re.compile(
    f"(?:.*_|t|seg)?(?:start|beg|begin|onset|offset){_ANY_UNIT}(?:_.*)?|(?:from|first|t_?[01]|[tx]_?min){_ANY_UNIT}"
)
_LIKE_AN_END = re.compile(
    f"(?:.*_|t|seg)?(?:stop|end|finish|offset){_ANY_UNIT}(?:_.*)?|(?:n|num)_?(?:samples|frames)"
    f"|{_OF_SEGMENT}(?:to|until|last|t_?[12]|[tx]_?max|len|length|dur|duration){_ANY_UNIT}"
)
_WHOLE = "For whole files, pass segment=False."


class Bounds(NamedTuple):
    """The columns that give each row's segment. Several `starts` or `stops` must agree."""

    starts: list[str]
    stops: list[str]
    durations: list[str]
    in_samples: bool

    @property
    def columns(self) -> list[str]:
        return [*self.starts, *self.stops, *self.durations]


def bounds_in(
    path: str, columns: Iterable[str], unit: Unit, *, shares_files: bool, is_numeric: Callable[[str], bool]
) -> Bounds | None:
    """Return the columns that pick segments, or None if the rows stand for whole recordings.

    `shares_files` says that several rows name one recording.
    Names such as `start_time` often say where a clip was once cut from. So they count only where the plain names
    leave a side open, and a unit, a shared file or a plain name suggests that rows are segments.
    """
    if unit is False:
        return None
    names = {key: "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", key))).lower() for key in columns}

    def named(words: Iterable[str], before: str = "", after: str = "") -> list[str]:
        return [key for word in words for key in names if re.fullmatch(before + word + after, names[key])]

    start_words, stop_words = [*STARTS], [*STOPS]
    if any(map(_ONSET.fullmatch, names.values())) and named([OFFSET], _OF_SEGMENT, _ANY_UNIT):
        start_words[start_words.index(OFFSET)] = "onset"
        stop_words.append(OFFSET)
    starts, stops, durations = named(start_words), named(stop_words), named(["duration"])
    offsets = [key for key in starts if names[key] == OFFSET]
    if (unit or shares_files or starts or stops) and not (starts and (stops or durations)):
        suffix = f"(?:_?(?:{_UNITS[unit] if unit else '|'.join(_UNITS.values())}))?"
        longer_stops = named(stop_words, _OF_SEGMENT, suffix)
        if not starts or longer_stops:
            starts = named(dict.fromkeys([*start_words, "onset"]), _OF_SEGMENT, suffix)
        stops = stops or longer_stops
    if (unit or shares_files or offsets) and not (starts and (stops or durations)):
        firsts = starts or [key for key in names if _LIKE_A_START.fullmatch(names[key]) and is_numeric(key)]
        lasts = stops or [key for key in names if _LIKE_AN_END.fullmatch(names[key]) and is_numeric(key)]
        for first, last in ((first, last) for first in firsts for last in lasts if first != last):
            raise DataError(
                f"{path}: the columns {first!r} and {last!r} may pick a part of each recording, but their names do not "
                f"say that they do so in {unit or 'seconds or samples'}. Name them start and stop, or start and "
                f"duration, convert them if need be, and pass segment='seconds' or segment='samples'. {_WHOLE}"
            )
    if unit is None:
        if starts and (stops or (durations and not offsets)):
            raise DataError(
                f"{path}: the columns {starts[0]!r} and {(stops or durations)[0]!r} may pick a part of each recording. "
                f"Give their unit with segment='seconds' or segment='samples'. {_WHOLE}"
            )
        if not (starts := offsets):
            return None
    elif not starts and not stops:
        raise DataError(
            f"{path}: segment={unit!r} needs a column start, begin or offset, or stop or end, but the columns are "
            f"{[*names]}. Rename them, or leave the option out."
        )
    return Bounds(starts, stops, durations[:1], unit == "samples")
