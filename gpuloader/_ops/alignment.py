"""Which fields must follow a field whose lengths change, and which forbid the change."""

import math
from collections.abc import Container
from typing import Any

from gpuloader._batch import Geometry
from gpuloader._errors import DataError
from gpuloader._ops.contents import Contents


def check_new_lengths(contents: Contents, name: str, geometry: Geometry) -> None:
    """Refuse to change the lengths of a field that is in rows, or whose lengths also describe a copy of it."""
    if geometry.in_rows:
        raise DataError("it changes lengths, which rows cannot follow. Apply it with map instead.")
    for copy in contents.copies(name):
        theirs = contents.descriptions(copy)
        for key, kind in (each for each in contents.descriptions(name) if each in theirs):
            raise DataError(
                f"it changes the lengths of {name!r}, but {key!r} also describes its copy {copy!r}. "
                f"Give each its own in outputs: '{name}_{kind}' and '{copy}_{kind}'."
            )


def refuse_twins(contents: Contents, name: str, geometry: Geometry, twins: Container[str]) -> None:
    """Refuse to change a field's lengths if the batch holds any of its `twins`, which would not follow."""
    for other, each in contents.geometries.items():
        if each.kind == "array" and each.leader in twins and each.leader != geometry.leader:
            raise DataError(
                f"it would put {name!r} out of step with {other!r}, which is as long in every sample. If that is a "
                "waveform which is to follow, "
                f"pass fields={{{each.leader!r}: Field(aligned_with={geometry.leader!r})}}. "
                "If it is independent, give it aligned_with=False."
            )


def followers_of(contents: Contents, name: str, geometry: Geometry, *, any_field: bool) -> list[str]:
    """Return the fields whose lengths must change with the named field's, and refuse an aligned field that cannot.

    With `any_field`, every aligned field and every copy follows. Without it, only waveforms at a rate of 1 can.
    """
    aligned, copies = contents.aligned(name), contents.copies(name)
    if geometry.in_rows or not any_field:
        check_new_lengths(contents, name, geometry)
    if any_field and geometry.leader != geometry.field:
        raise DataError(f"field {name!r} follows the crop of {geometry.leader!r}; crop that field instead")
    refuse_twins(contents, name, geometry, geometry.twins)
    arrays = {other: each.field for other, each in aligned.items() if each.kind == "array"}
    for other, each in aligned.items():
        if any_field:
            follows = each.rate == 1 or each.field in arrays.values()
        else:
            follows = each.rate == geometry.rate == 1 and not copies
            follows = follows and (other not in arrays or _is_waveform(contents.values[other], each))
        if not follows:
            raise DataError(
                f"it would put {name!r} out of step with {other!r}, which is aligned with it. "
                "Leave that out of the outputs, and compute it afterwards, as LogMel does."
            )
    return [*arrays, *copies] if any_field else list(arrays)


class Timelines:
    """Which fields cover one stretch of time, because an op made one from another, as a mel from its waveform."""

    def __init__(self) -> None:
        self._of: dict[Any, list[tuple[str, float | None]]] = {}
        """For each leader, the name and the window's place of every field that was cropped out of its timeline."""

    def join(self, made: Geometry, source: Any) -> None:
        """Note that a new field was made from a field whose leader is `source`."""
        self._of[made.leader] = self._of.setdefault(source, [])

    def crop(self, name: str, leader: Any, place: float | None) -> None:
        """Take a field out of its timeline. Refuse a window that need not be that of a field cropped before."""
        for other, its_place in (cropped := self._of.pop(leader, [])):
            if place is None or place != its_place:
                raise DataError(
                    f"fields {other!r} and {name!r} come from one waveform, but each would get a window of its own. "
                    "Crop the waveform first, and make the spectrograms afterwards. For separate windows, call the "
                    "second Crop in a transform of your own."
                )
        cropped.append((name, place))


def _is_waveform(values: Any, geometry: Geometry) -> bool:
    is_float = getattr(getattr(values, "dtype", None), "is_floating_point", False)
    return is_float and math.prod(geometry.step_shape or ()) == 1
