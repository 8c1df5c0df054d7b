"""`Schema`: everything about a dataset's batches that doesn't depend on which samples are in them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuloader._field import Field
from gpuloader._store import outputs as outputs_
from gpuloader._store import spec
from gpuloader._store.column import Column, Objects
from gpuloader._store.structure import Node


@dataclasses.dataclass(frozen=True)
class Schema:
    """Equal schemas give batches that are alike, so their stores can be gathered from together."""

    structure: Node
    specs: Mapping[str, spec.Spec]
    """Of the array fields. The others ride along."""
    tree: outputs_.Tree
    fields: Mapping[str, Field] = dataclasses.field(compare=False)
    """As given, plus each inferred axis."""
    outputs: tuple[Any, ...] | None = dataclasses.field(compare=False)
    device: torch.device | None = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls,
        structure: Node,
        fields: Mapping[str, Field],
        columns: Mapping[str, Column | Objects],
        outputs: Sequence[Any] | None,
        device: torch.device | None,
        like: "Schema | None" = None,
    ) -> "Schema":
        """The schema of `columns`. Raises `BadSample` for a sample that does not fit the fields.

        Fields that `like` has go to the devices they go to there, wherever these columns came from.
        """
        arrays = {name: column for name, column in columns.items() if isinstance(column, Column)}
        specs = spec.resolve(fields, arrays, device, {} if like is None else like.specs)
        spec.check_lengths(specs, arrays)
        tree = outputs_.arrange(structure, fields, specs, outputs)
        resolved = {name: _with_axis(field, specs.get(name)) for name, field in fields.items()}
        return cls(structure, specs, tree, resolved, None if outputs is None else tuple(outputs), device)

    def difference(self, other: "Schema") -> str | None:
        """In words, the first way in which the other's batches would be unlike ours."""
        if self.structure != other.structure or self.specs.keys() != other.specs.keys():
            return f"one has the fields {list(self.fields)} and another {list(other.fields)}, or nests them otherwise"
        for name, ours in self.specs.items():
            for option, value in vars(ours).items():
                if value != (theirs := getattr(other.specs[name], option)):
                    return f"field {name!r} has {option} {value} in one and {theirs} in another"
        return None if self.tree == other.tree else "their batches hold different outputs"


def _with_axis(field: Field, resolved: spec.Spec | None) -> Field:
    if resolved is None or not resolved.axes or field.axis is not None:
        return field
    return dataclasses.replace(field, axis=resolved.axes[0])
