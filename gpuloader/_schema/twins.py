"""Twins: sequences that are equally long in every sample, such as tokens and their mask.

Their steps are taken to belong together, unless one says `aligned_with=False`. So they have one side, a crop's window
and rows. Unlike aligned fields, each keeps its own padded length and its `_lengths`.
"""

from collections.abc import Container, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from gpuloader._errors import DataError
from gpuloader._field import Field, leader_of
from gpuloader._schema.spec import Spec
from gpuloader._types import Ints

Twins: TypeAlias = tuple[tuple[str, ...], ...]
"""Families of two or more fields that are twins of each other."""


def find(fields: Mapping[str, Field], offsets: Mapping[str, Ints]) -> Twins:
    """Return the twins among the sequences with one ragged axis, whose `offsets` are given."""
    families: list[list[str]] = []
    for name in (name for name in offsets if _may_be_a_twin(name, fields)):
        own = offsets[name]
        alike = (each for each in families if own[-1] == offsets[each[0]][-1] and np.array_equal(own, offsets[each[0]]))
        if (family := next(alike, None)) is None:
            families.append([name])
        else:
            family.append(name)
    return _families(families)


def among(twins: Twins, names: Container[str]) -> Twins:
    return _families([name for name in family if name in names] for family in twins)


def in_both(first: Twins, second: Twins) -> Twins:
    return tuple(family for other in second for family in among(first, other))


def of(name: str, twins: Twins) -> list[str]:
    return [other for family in twins if name in family for other in family if other != name]


def follows(field: Field) -> bool:
    """Tell whether a twin takes the other twins' side, because it names no side, layout or leader."""
    return field.pad_side is None and field.layout is None and field.aligned_with is None


def sides(twins: Twins, fields: Mapping[str, Field]) -> dict[str, str]:
    """Return the twins that are padded on the left because another is."""
    lefts = [family for family in twins if any(_side(name, fields) == "left" for name in family)]
    return {name: "left" for family in lefts for name in family if follows(fields[name])}


def check_sides(twins: Twins, fields: Mapping[str, Field]) -> None:
    """Refuse a twin that would have to follow two others, which are padded on opposite sides."""
    for name in sides(twins, fields):
        by_side = {_side(other, fields): other for other in of(name, twins)}
        if "right" in by_side:
            raise DataError(
                f"field {name!r} is as long as {by_side['left']!r}, which is padded on the left, and as "
                f"{by_side['right']!r}, which is padded on the right. {advice(name, by_side['left'], fields)}"
            )


def shared_windows(twins: Twins, crop: Mapping[str, int]) -> tuple[tuple[str, str], ...]:
    """Return each cropped field that takes a twin's window, with that twin."""
    pairs = tuple((name, family[0]) for family in among(twins, crop) for name in family[1:])
    for name, first in pairs:
        if crop[name] != crop[first]:
            raise DataError(
                f"fields {first!r} and {name!r} are equally long in every sample, so they get one window, but crop "
                f"asks for {crop[first]} and {crop[name]} steps. Ask for one length. {if_independent(name)}"
            )
    return pairs


def opposite_pairs(fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> list[tuple[str, str]]:
    """Pair each field that is right-padded by default with each left-padded field that it would follow as a twin."""
    names = [name for name, spec in specs.items() if len(spec.axes) == 1 and _may_be_a_twin(name, fields)]
    lefts = [name for name in names if specs[name].pad_side == "left"]
    return [(name, left) for name in names if name not in lefts and follows(fields[name]) for left in lefts]


def separate_rows_error(name: str, in_rows: str, fields: Mapping[str, Field]) -> DataError:
    return DataError(
        f"field {name!r} is as long as {in_rows!r}, but would not follow it into the rows. "
        f"{advice(name, in_rows, fields)}"
    )


def advice(name: str, other: str, fields: Mapping[str, Field]) -> str:
    leader, rate = leader_of(fields[other]) or other, fields[other].rate
    field = f"Field(aligned_with={leader!r}{f', rate={rate}' * bool(rate)})"
    return f"If it belongs with {other!r}, pass fields={{{name!r}: {field}}}. {if_independent(name)}"


def if_independent(name: str) -> str:
    return f"If it is independent, pass fields={{{name!r}: Field(aligned_with=False)}}."


def _may_be_a_twin(name: str, fields: Mapping[str, Field]) -> bool:
    """Tell whether a field can have twins. One that is aligned at rate 1 already goes wherever its leader does."""
    leader = leader_of(fields[name])
    return fields[leader or name].aligned_with is not False and (leader is None or (fields[name].rate or 1) > 1)


def _side(name: str, fields: Mapping[str, Field]) -> str | None:
    return fields[leader_of(fields[name]) or name].pad_side


def _families(families: Iterable[list[str]]) -> Twins:
    return tuple(tuple(family) for family in families if len(family) > 1)
