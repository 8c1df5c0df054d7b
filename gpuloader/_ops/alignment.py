"""What must move with a field whose lengths change, and what stands in the way."""

import math
from collections.abc import Container, Sequence

from gpuloader._batch import PLAIN, Geometry
from gpuloader._errors import DataError
from gpuloader._ops.contents import Contents


def check_new_lengths(contents: Contents, name: str, geometry: Geometry) -> None:
    """Refuse to give a field other lengths where the batch could not tell them."""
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
    """Refuse to change a field's lengths beside one of these, which are as long but would not follow."""
    for other, each in contents.geometries.items():
        if each.kind == "array" and each.leader in twins and each.leader != geometry.leader:
            raise DataError(
                f"it would put {name!r} out of step with {other!r}, which is as long in every sample. If that is a "
                "waveform which is to follow, "
                f"pass fields={{{each.leader!r}: Field(aligned_with={geometry.leader!r})}}. "
                "If it is independent, give it aligned_with=False."
            )


def followers_of(contents: Contents, name: str, geometry: Geometry) -> list[str]:
    """The waveforms that must change their lengths with this one. Any other aligned field is refused."""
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


def refuse_to_replace(name: str, aligned: Sequence[str]) -> None:
    raise DataError(
        f"its result takes the place of {name!r}, but has other lengths or padding, and so would be out of step with "
        f"{aligned[0]!r}, which is aligned with that. Give the result another name with out=."
    )


def in_the_way(contents: Contents, name: str, source: str) -> list[str]:
    """What is aligned with the field that an op's result replaces, besides the field that the result is made of."""
    check_new_lengths(contents, name, contents.geometries.get(name, PLAIN))
    field = contents.geometries.get(source, PLAIN).field
    return [other for other, each in contents.aligned(name).items() if each.field != field]
