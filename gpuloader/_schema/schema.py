"""`Schema`: everything about a dataset's batches that doesn't depend on which samples are in them."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Layout
from gpuloader._dtypes import is_integer
from gpuloader._errors import DataError, warn
from gpuloader._field import Field
from gpuloader._schema import outputs as outputs_
from gpuloader._schema import spec
from gpuloader._schema.structure import Node
from gpuloader._types import Ints

Devices: TypeAlias = Mapping[torch.device | None, torch.device]
"""For each device that a schema names, which may be None or lack an index, the one that it stands for."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """Stores whose schemas have no `difference` can be gathered from together."""

    structure: Node
    specs: Mapping[str, spec.Spec]
    """Of the array fields. The others ride along."""
    tree: outputs_.Tree
    fields: Mapping[str, Field]
    """As given, plus each inferred axis."""
    outputs: tuple[Any, ...] | dict[str, Any] | None
    device: torch.device | None
    sample_rates: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Of the fields that were decoded from recordings. They serve only to warn."""

    @classmethod
    def of(
        cls,
        structure: Node,
        fields: Mapping[str, Field],
        types: Mapping[str, spec.ArrayType],
        targets: Mapping[str, spec.Target],
        outputs: outputs_.Outputs | None,
        device: torch.device | None,
    ) -> "Schema":
        """`types` has the array fields, and `targets` where they go if they name no device."""
        specs = spec.resolve(fields, types, targets)
        tree = outputs_.arrange(structure, fields, specs, outputs)
        resolved = {name: _with_axis(field, specs.get(name)) for name, field in fields.items()}
        kept = None if outputs is None else dict(outputs) if isinstance(outputs, Mapping) else tuple(outputs)
        return cls(structure, specs, tree, resolved, kept, device)

    @property
    def types(self) -> dict[str, spec.ArrayType]:
        return {name: spec.ArrayType(each.dtype, each.storage_dtype, each.shape) for name, each in self.specs.items()}

    @functools.cached_property
    def delivered(self) -> list[outputs_.Output]:
        """The leaves of `tree`."""
        return list(outputs_.walk(self.tree))

    @functools.cached_property
    def gathered(self) -> set[str]:
        """The array fields that batches hold."""
        return {output.field for output in self.delivered if output.kind == "array"}

    @functools.cached_property
    def layouts(self) -> dict[str, Layout]:
        """By its name in a batch, that of each sequence and of each output that describes one."""
        return {output.name: output.layout for output in self.delivered if output.layout.field is not None}

    @functools.cached_property
    def measured(self) -> list[str]:
        """The sequences whose lengths a batch needs, those that others are aligned with first."""
        used = {output.field for output in self.delivered} & {name for name, each in self.specs.items() if each.axes}
        used |= {leader for name in used if (leader := self.specs[name].aligned_with) is not None}
        return sorted(used, key=lambda name: (self.specs[name].aligned_with is not None, name))

    @functools.cached_property
    def devices(self) -> set[torch.device | None]:
        """Every device that a field or an output names."""
        return {each.target.device for each in self.delivered} | {each.target.device for each in self.specs.values()}

    def at_rates(self, sample_rates: Mapping[str, int]) -> "Schema":
        return dataclasses.replace(self, sample_rates={k: v for k, v in sample_rates.items() if k in self.specs})

    def in_rows(self, name: str, length: int) -> "Schema":
        """With this field, and those that are aligned with it and padded, laid in rows of that length."""
        specs = dict(self.specs)
        for each in (each for each in specs if name in (each, specs[each].aligned_with)):
            own = specs[each]
            unusable = {
                "layout='packed'": own.packed and each == name,
                "batch_first=False": not own.batch_first,
                "pad_side='left'": own.pad_side == "left",
                f"pad_to={own.pad_to}": own.pad_to not in (None, length),
                f"pad_to_multiple={own.pad_to_multiple}": length % own.pad_to_multiple,
            }
            for option in (option for option, found in unusable.items() if found):
                raise DataError(f"row_length={length} cannot apply to field {each!r}, which has {option}; drop one")
            specs[each] = dataclasses.replace(own, in_rows=not own.packed)
        tree = outputs_.arrange(self.structure, self.fields, specs, self.outputs)
        return dataclasses.replace(self, specs=specs, tree=tree)

    def current_devices(self) -> Devices:
        return {device: _runtime.concrete(device) for device in self.devices}

    def difference(self, other: "Schema") -> str | None:
        """In words, the first way in which the other's batches would be unlike ours."""
        if self.fields.keys() != other.fields.keys() or self.specs.keys() != other.specs.keys():
            if odd := [
                name for name in {**self.fields, **other.fields} if (name in self.fields) != (name in other.fields)
            ]:
                return f"only some have the fields {odd}, which data.map(dict, drop=[...]) leaves out"
            return f"one has the arrays {list(self.specs)} and another {list(other.specs)}"
        same = outputs_.unordered(self.tree) == outputs_.unordered(other.tree)
        return self.difference_in_shared_fields(other) or (None if same else "their batches hold different outputs")

    def difference_in_shared_fields(self, other: "Schema") -> str | None:
        for name in (name for name in self.specs if name in other.specs):
            for option, value in vars(self.specs[name]).items():
                theirs = getattr(other.specs[name], option)
                if value != theirs and not (isinstance(value, spec.Target) and value.may_equal(theirs)):
                    if option == "pad_value":  # As the user wrote it, not as bits.
                        value, theirs = (each.fields[name].pad_value or 0 for each in (self, other))
                    return f"field {name!r} has {option} {value} in one and {theirs} in another"
        return None

    def warn_of_labels_padded_with_a_class(self) -> None:
        renamed = {output.field for output in self.delivered if output.kind == "array" and output.name == "labels"}
        for name, each in self.specs.items():
            is_labels = (name.rpartition(".")[2] == "labels" or name in renamed) and is_integer(each.dtype)
            if is_labels and each.axes and not each.packed and self.fields[name].pad_value is None:
                warn(
                    f"Field {name!r} is padded with 0, which is also a class. Say which value your loss ignores, "
                    f"as in fields={{{name!r}: Field(pad_value=-100)}}, or confirm with pad_value=0."
                )

    def warn_of_padding_on_opposite_sides(self, offsets: Mapping[str, Ints | None]) -> bool:
        """Fields whose lengths are always equal most likely go together step by step, as a mask and its tokens do.

        Returns whether it has not warned, but might with more samples.
        """
        padded = {name: each for name, each in self.specs.items() if len(each.axes) == 1 and not each.packed}
        lefts = [name for name, each in padded.items() if each.pad_side == "left"]
        unsaid = [name for name, each in padded.items() if not (self.fields[name].pad_side or each.aligned_with)]
        suspect = warned = False
        for name in unsaid:
            own = np.asarray(offsets[name])
            twins = [left for left in lefts if np.array_equal(own, np.asarray(offsets[left]))]
            suspect |= bool(twins)
            # Lengths that never vary may be equal by chance.
            likely = [each for each in twins if "mask" in f"{name} {each}" or np.diff(own, 2).any()]
            if likely and len(own) > 2:
                left, warned = likely[0], True
                warn(
                    f"Field {name!r} is as long as {left!r} in every sample, but is padded on the right while that is "
                    f"padded on the left. If their steps belong together, pass fields={{{name!r}: Field(aligned_with="
                    f"{padded[left].aligned_with or left!r})}}; else confirm with pad_side='right'."
                )
        return suspect and not warned


def common_rates(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The sample rates of joined datasets. It warns of a field that has several, and leaves that out."""
    found = collections.defaultdict(set)
    for name, rate in (each for part in parts for each in part.items()):
        found[name].add(rate)
    for name in (name for name, rates in found.items() if len(rates) > 1):
        warn(
            f"Field {name!r} joins recordings at {' and '.join(f'{rate:,}' for rate in sorted(found[name]))} Hz. "
            "Give each read(...) the same sample_rate."
        )
    return {name: rates.pop() for name, rates in found.items() if len(rates) == 1}


def _with_axis(field: Field, resolved: spec.Spec | None) -> Field:
    if resolved is None or not resolved.axes or field.axis is not None:
        return field
    return dataclasses.replace(field, axis=resolved.axes[0])
