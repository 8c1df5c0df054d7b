"""`Join`: finished datasets laid end to end, and held to the rules that reading their samples together would apply."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuloader._errors import naming_samples
from gpuloader._field import Field
from gpuloader._ingest.table import Arrays, TableCollector, empty_shape, labeller, running_sum
from gpuloader._ingest.unify import Outline
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, Columns, value_of


class Member(NamedTuple):
    """A saved part or a resident dataset that has samples."""

    structure: Node
    fields: Mapping[str, Field]
    columns: Columns
    samples: int
    path: str | None = None
    guessed: Mapping[str, Container[str]] = {}
    """For each field of a packed part, what `ColumnBuilder.guessed` gave."""


class Join:
    """Unifies its members' fields without reading their values. Members with unlike containers are a `DataError`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self.firsts: list[int] = running_sum(np.array([each.samples for each in members], np.int64)).tolist()
        """The index of each member's first sample, and then the number of samples."""
        for member, index in zip(members, self.firsts, strict=False):
            if member.structure != members[0].structure:
                values = {name: [value_of(each, 0)] for name, each in member.columns.items()}
                with naming_samples(self.label):
                    TableCollector(members[0].structure).add(index, member.structure.rebuild_all(values, 1)[0])

    def label(self, index: int) -> str | None:
        """Return a sample's own file or name, and the path of its part."""
        at = int(np.searchsorted(self.firsts, index, side="right")) - 1
        member, index = self._members[at], index - self.firsts[at]
        own = labeller(member.columns)(index)
        return ", ".join(map(str, filter(None, [own, member.path and f"in {member.path}"]))) or None

    def outline(self, name: str, override: Field) -> Outline:
        """Unify one field, under the `axis` and `dtype` of `override` if it has them. Raises `BadSample`."""
        # A guessed axis does not count, since the samples may vary on an axis that one part could not see.
        declared = (each.fields[name].axis for each in self._members if "axis" not in each.guessed.get(name, ()))
        axis = next((each for each in (override.axis, *declared) if each is not None), None)
        outline = Outline(name, Field(axis=axis, dtype=override.dtype))
        for member in self._members:
            column, guessed = member.columns[name], member.guessed.get(name, ())
            if not isinstance(column, Column):
                outline.add(column)
                continue
            shapes = column.shapes_at(np.arange(member.samples))
            if "blanks" in guessed and column.shape:
                shapes[~shapes.all(axis=1)] = empty_shape(len(column.shape))
            outline.add(Arrays(np.empty(0), shapes, column.dtype, loose="dtype" in guessed))
        return outline

    def check(self) -> None:
        """Raise the `DataError`, if any, that reading the members' samples together would give for a dtype or shape."""
        with naming_samples(self.label):
            for name in self._members[0].fields:
                if all(name in each.fields for each in self._members):
                    outline = self.outline(name, Field())
                    if not outline.holds_objects:
                        outline.shapes_and_axes(is_sequence=False)
