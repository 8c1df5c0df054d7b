"""`Schema`: everything about a dataset's batches that doesn't depend on which samples are in them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from gpuloader import _runtime
from gpuloader._batch import Geometry
from gpuloader._errors import DataError
from gpuloader._field import Field, leader_of
from gpuloader._schema import labels, spec
from gpuloader._schema import outputs as outputs_
from gpuloader._schema import twins as twins_
from gpuloader._schema.structure import Node

Devices: TypeAlias = Mapping[torch.device | None, torch.device]
"""For each device that a schema names, which may be None or lack an index, the one that it stands for."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """A `Format` resolved against the types of some columns. Datasets with no `difference` can be gathered together."""

    structure: Node
    specs: Mapping[str, spec.Spec]
    """Each array field's spec. The other fields hold objects, which ride along."""
    tree: outputs_.Tree
    fields: Mapping[str, Field]
    """Every field's options as given, plus each inferred axis."""
    outputs: tuple[Any, ...] | dict[str, Any] | None
    device: torch.device | None
    sample_rates: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The sample rate of each waveform field, where it is known."""
    twins: twins_.Twins = ()
    """The sequences that are equally long in every sample. A stream's are not known."""

    @classmethod
    def of(
        cls,
        structure: Node,
        fields: Mapping[str, Field],
        types: Mapping[str, spec.ArrayType],
        targets: Mapping[str, spec.Target],
        outputs: outputs_.Outputs | None,
        device: torch.device | None,
        twins: twins_.Twins = (),
    ) -> "Schema":
        """Resolve options. `types` has the array fields, and `targets` says where those go that name no device."""
        specs = spec.resolve(fields, types, targets, twins_.sides(twins, fields))
        tree, specs = labels.padded(outputs_.arrange(structure, fields, specs, outputs), fields, specs)
        unaligned = (family for family in twins if len({leader_of(fields[name]) or name for name in family}) > 1)
        if families := {name: family for family in unaligned for name in family}:
            tree = outputs_.with_geometries(
                tree, lambda geometry: geometry._replace(twins=families.get(geometry.leader, ()))
            )
        resolved = {name: _with_axis(field, specs.get(name)) for name, field in fields.items()}
        kept = None if outputs is None else dict(outputs) if isinstance(outputs, Mapping) else tuple(outputs)
        return cls(structure, specs, tree, resolved, kept, device, twins=twins)

    @staticmethod
    def joined(schemas: Sequence["Schema"]) -> "Schema":
        """Return the first of these like schemas, with the sample rates and twins that hold for all their samples."""
        if len(schemas) == 1:
            return schemas[0]
        first = schemas[0]
        found = {name: rate for each in schemas for name, rate in each.sample_rates.items()}
        rates = {
            k: rate for k, rate in found.items() if all(each.sample_rates.get(k, rate) == rate for each in schemas)
        }
        twins = functools.reduce(twins_.in_both, (each.twins for each in schemas))
        is_same = (rates, twins) == (first.sample_rates, first.twins)
        return first if is_same else dataclasses.replace(first, twins=twins).at_rates(rates)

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
    def geometries(self) -> dict[str, Geometry]:
        """The geometry of each sequence, and of each output that describes one, by its name in a batch."""
        return {output.name: output.geometry for output in self.delivered if output.geometry.field is not None}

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

    @property
    def named_outputs(self) -> dict[str, str] | None:
        """The `outputs` that were given, as a mapping from each name in the batch to the name of what it holds."""
        return None if self.outputs is None else outputs_.by_batch_name(self.outputs, self.structure)

    def with_outputs(self, outputs: outputs_.Outputs | None) -> "Schema":
        targets = {name: each.target for name, each in self.specs.items()}
        new = Schema.of(self.structure, self.fields, self.types, targets, outputs, self.device, self.twins)
        return new.at_rates(self.sample_rates)

    def at_rates(self, sample_rates: Mapping[str, int]) -> "Schema":
        rates = {name: rate for name, rate in sample_rates.items() if name in self.specs}
        tree = outputs_.with_geometries(self.tree, lambda each: each._replace(sample_rate=rates.get(each.field)))
        return dataclasses.replace(self, sample_rates=rates, tree=tree)

    def in_rows(self, name: str, length: int) -> "Schema":
        """Return the schema with field `name`, its twins, and the padded fields aligned with them, in rows."""
        twins = [each for each in twins_.of(name, self.twins) if self._follows_into_rows(each)]
        specs = {
            each: dataclasses.replace(own, aligned_with=name) if (own.aligned_with or each) in twins else own
            for each, own in self.specs.items()
        }
        for each in sorted((each for each in specs if name in (each, specs[each].aligned_with)), key=name.__ne__):
            own = specs[each]
            unusable = {
                "layout='packed'": own.packed and each == name,
                "batch_first=False": not own.batch_first,
                "pad_side='left'": own.pad_side == "left",
                f"pad_to={own.pad_to}": own.pad_to not in (None, length),
                f"pad_to_multiple={own.pad_to_multiple}": length % own.pad_to_multiple,
            }
            for option in (option for option, found in unusable.items() if found):
                why = f". It is as long as {name!r} in every sample, and so lies in the same rows. "
                problem = f"row_length={length} cannot apply to field {each!r}, which has {option}; drop one"
                raise DataError(problem + (why + twins_.if_independent(each)) * (each in twins))
            specs[each] = dataclasses.replace(own, in_rows=not own.packed)
        tree = outputs_.arrange(self.structure, self.fields, specs, self.outputs)
        tree, specs = labels.padded(tree, self.fields, specs)
        return dataclasses.replace(self, specs=specs, tree=tree).at_rates(self.sample_rates)

    def _follows_into_rows(self, twin: str) -> bool:
        return self.fields[twin].layout is None and self.fields[twin].aligned_with is None

    def current_devices(self) -> Devices:
        return {device: _runtime.concrete(device) for device in self.devices}

    def difference(self, other: "Schema", ignoring: str = "") -> str | None:
        """Return in words the first way in which the two schemas' batches differ, but for the option `ignoring`."""
        if self.fields.keys() != other.fields.keys() or self.specs.keys() != other.specs.keys():
            if odd := sorted(self.fields.keys() ^ other.fields.keys()):
                return f"only some have the fields {odd}"
            return f"one has the arrays {list(self.specs)} and another {list(other.specs)}"
        same = outputs_.unordered(self.tree) == outputs_.unordered(other.tree)
        difference = self.difference_in_shared_fields(other, ignoring)
        return difference or (None if same else "their batches hold different outputs")

    def difference_in_shared_fields(self, other: "Schema", ignoring: str = "") -> str | None:
        for name in (name for name in self.specs if name in other.specs):
            for option, value in vars(self.specs[name]).items():
                theirs = getattr(other.specs[name], option)
                is_same = value == theirs or (isinstance(value, spec.Target) and value.may_equal(theirs))
                if not is_same and option != ignoring:
                    if option == "pad_value":
                        value, theirs = self.pad_value(name), other.pad_value(name)
                    return f"field {name!r} has {option} {value} in one and {theirs} in another"
        return None

    def pad_value(self, name: str) -> complex:
        """Return a field's pad value as the user wrote it, or would write it."""
        given = self.fields[name].pad_value
        return labels.IGNORED * any(self.specs[name].pad_value) if given is None else given


def _with_axis(field: Field, resolved: spec.Spec | None) -> Field:
    if resolved is None or not resolved.axes or field.axis is not None:
        return field
    return dataclasses.replace(field, axis=resolved.axes[0])
