"""Matching the user's names, positions and `fields` to the fields that the samples have."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field, declares_sequence, leader_of
from gpuloader._schema.structure import Node

Fields: TypeAlias = Mapping[Any, Field]
"""The user's `fields`: keyed by name, or by position for tuples."""


def check_fields(fields: Fields | None) -> dict[Any, Field]:
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise DataError(f"fields must map names to Field objects, as in {{'mel': Field()}}; found {fields!r}")
    for key, field in fields.items():
        if not isinstance(field, Field):
            raise DataError(f"fields[{key!r}] is {field!r}; it must be a Field, as in Field(pad_value=-1)")
    return dict(fields)


def name_at(key: Any, positions: Sequence[Any]) -> str:
    """Return the name that `key` stands for: itself, or the one at that position. The name need not exist."""
    return str(positions[key] if type(key) is int and -len(positions) <= key < len(positions) else key)


def name_of(key: Any, container: Any) -> str:
    """Return the name that `key` stands for in a sample's `Node` or a batch's `Tree`. Only tuples have positions."""
    return name_at(key, container.keys if container and container.kind == "tuple" else ())


def names_under(name: str, names: Iterable[str]) -> list[str]:
    """Return those of the dotted `names` that are `name`, or inside the container of that name."""
    return [each for each in names if f"{each}.".startswith(f"{name}.")]


def leaf_named(key: Any, structure: Node) -> str:
    name, known = name_of(key, structure), structure.fields
    if name not in known:
        raise DataError(unknown_name("field", key, known))
    return name


def by_name(fields: Fields, structure: Node) -> dict[str, Field]:
    """Return a `Field` for every field of `structure`, in order, with each `aligned_with` as a name that exists."""
    named: dict[str, Field] = {}
    for key, field in fields.items():
        name = leaf_named(key, structure)
        if name in named:
            raise DataError(f"fields gives {name!r} twice, by name and by position; keep one")
        if leader_of(field) is not None:
            field = dataclasses.replace(field, aligned_with=leaf_named(field.aligned_with, structure))
        named[name] = field
    return {name: named.get(name, _PLAIN) for name in structure.leaf_names()}


def sequences(fields: Mapping[str, Field]) -> set[str]:
    """Return the fields that are sequences whatever their lengths: by their options, or as others align with them."""
    leaders = {str(field.aligned_with) for field in fields.values() if leader_of(field) is not None}
    return leaders | {name for name, field in fields.items() if declares_sequence(field)}


_PLAIN = Field()
