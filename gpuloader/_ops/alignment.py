"""Which fields must follow a field whose lengths change, and which forbid the change."""

import math
from collections.abc import Container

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


def followers_of(contents: Contents, name: str, geometry: Geometry) -> list[str]:
    """Return the waveforms whose lengths must change with the named field's, and refuse any other aligned field."""
    check_new_lengths(contents, name, geometry)
    aligned = contents.aligned(name)
    refuse_twins(contents, name, geometry, geometry.twins)
    for other, each in aligned.items():
        is_waveform = each.kind != "array" or (each.pad_value is not None and math.prod(each.step_shape or ()) == 1)
        if not is_waveform or each.rate != 1 or geometry.rate != 1 or contents.copies(name):
            raise DataError(
                f"it would put {name!r} out of step with {other!r}, which is aligned with it. "
                "Leave that out of the outputs, and compute it afterwards, as LogMel does."
            )
    return [other for other, each in aligned.items() if each.kind == "array"]
