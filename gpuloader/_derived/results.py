"""What a function given to `map` returned for one batch: which values are fields, and how each is padded."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._derived.unpadding import samples_in
from gpuloader._dtypes import as_bits
from gpuloader._errors import DataError, naming
from gpuloader._field import Field, declares_sequence, leader_of, overridden
from gpuloader._ingest.axes import declared_axes
from gpuloader._ingest.padded import padded_on_the_other_side
from gpuloader._kernels.description import TOTAL, windows_of
from gpuloader._ops.context import Context
from gpuloader._schema import leaves
from gpuloader._schema.outputs import VALUES
from gpuloader._types import Ints


class Results:
    """Takes apart what `fn` returned for one batch, into the samples of each field that is new or changed.

    Args:
        values: What `fn` returned, by dotted name.
        context: The context in which `fn` ran, where built-in transforms note their results.
        fields: The options that the user gave to `map`.
        gather: Makes the batch again as it was before `fn` had it.
        stored: The fields that `fn` gave for earlier batches.
    """

    def __init__(
        self,
        values: Mapping[Any, Any],
        context: Context,
        fields: Mapping[str, Field],
        gather: Callable[[], dict[Any, Any]],
        stored: Container[str],
    ) -> None:
        assert context.info is not None
        self._values = {str(name): value for name, value in values.items()}
        self._context, self._info, self._given, self._gather = context, context.info, fields, gather
        self._schema, self._count = context.info.program.schema, context.info.measures[0][TOTAL]
        self._outputs, self._stored = {each.name: each for each in self._schema.delivered}, stored

    def changed(self, skipping: Container[str]) -> Iterator[tuple[str, tuple[Field, list[Any]]]]:
        """Yield each field that is new or changed, with its options and its samples on the host."""
        keys = [key for key in self._values if self._name_of(key) not in skipping]
        derived = set(filter(self._is_derived, keys))
        changed = [key for key in keys if key not in derived and not self._is_unchanged(key)]
        names = list(map(self._name_of, changed))
        for key in (key for key in keys if key in derived and key in self._outputs):
            if self._name_of(key) not in names:
                self._check_unchanged(key)
        for key, name in zip(changed, names, strict=True):
            copies = {each.name for each in self._outputs.values() if each.kind in VALUES and each.field == name}
            if names.count(name) > 1 or (key in copies and len(copies) > 1):
                raise DataError(
                    f"{' and '.join(map(repr, sorted({*copies, key})))} are all field {name!r}, so a change to one "
                    "would change all. Give the result a new name, or map a dataset that has the field under one name."
                )
            with naming(f"field {name!r}"):
                yield name, self._taken_apart(key, name, self._values[key])

    def field_of(self, name: str, value: Any = None) -> Field:
        """Return the user's options over those of the transform that made `value`, or of the field it replaces."""
        field, seen = self._schema.fields.get(name, Field()), self._noted(name, value)
        if name in self._schema.specs and self._schema.specs[name].pad_side == "left" and leader_of(field) is None:
            field = dataclasses.replace(field, pad_side="left")  # It may have the side from a twin.
        if seen is not None and seen.field is not None:
            field = seen.field
        elif value is not None:
            spec = self._schema.specs.get(name)
            if isinstance(value, list | tuple):
                alike = spec is not None and _rank_in(value) in (None, len(spec.shape))
            else:
                alike = spec is not None and getattr(value, "ndim", None) == len(spec.shape) + (not spec.packed)
            field = field if alike else Field(device=field.device, home=field.home) if spec else Field()
            if spec is not None and getattr(value, "dtype", None) != spec.dtype:
                field = dataclasses.replace(field, dtype=None, storage_dtype=None)
        return overridden(field, self._given.get(name, Field()))

    @functools.cached_property
    def _before(self) -> dict[Any, Any]:
        return {str(name): value for name, value in self._gather().items()}

    def _noted(self, name: str, value: Any) -> Any:
        """Return what a built-in transform noted of `value`, unless the user's code has reshaped the value since."""
        seen = self._context.latest(name, value)
        return seen if seen is not None and seen.shape == getattr(value, "shape", None) else None

    def _is_derived(self, key: str) -> bool:
        """Tell whether `key` is a sequence's lengths, mask and so on, which the new dataset's batches make again."""
        if key in self._outputs:
            return self._outputs[key].kind not in VALUES
        if any(each.field is not None and each.field.mask == key for each in self._context.made):
            return True
        name = key.removesuffix("_lengths")
        return name != key and name in self._values and self._given_lengths(name) is not None

    def _check_unchanged(self, key: str) -> None:
        """Refuse a change to lengths, a mask and so on, whose field is unchanged. The change would be lost."""
        value, before = (torch.as_tensor(each, device="cpu") for each in (self._values[key], self._before[key]))
        if value.shape == before.shape and (value == before).all():
            return
        if self._is_lengths(key):
            raise DataError(f"fn changed {key!r} without giving field {self._name_of(key)!r}; return both")
        raise DataError(f"fn changed {key!r}, which is not stored but made for each batch. Give it a new name.")

    def _given_lengths(self, key: str) -> Ints | None:
        """Return the lengths that fn gave for `key`. Beside text, numbers or a padded field, they are a field."""
        lengths_key, value = self._lengths_key(key), self._values[key]
        if (lengths := self._values.get(lengths_key)) is None:
            return None
        field = self.field_of(self._name_of(key), value)
        own = self._name_of(lengths_key) in self._schema.fields and not self._is_lengths(lengths_key)
        if (own or self._keeps_its_padding(key)) and not declares_sequence(field):
            return None
        if isinstance(value, list | tuple):
            has_steps = _rank_in(value) != 0 and lengths_key not in self._stored
        else:
            has_steps = getattr(value, "ndim", 0) > (field.layout != "packed")
        return np.asarray(lengths.cpu() if isinstance(lengths, torch.Tensor) else lengths) if has_steps else None

    def _name_of(self, key: str) -> str:
        return self._outputs[key].field if key in self._outputs else key

    def _is_lengths(self, key: str) -> bool:
        return key in self._outputs and self._outputs[key].kind == "lengths"

    def _has_old_lengths(self, name: str, lengths: Ints) -> bool:
        return np.array_equal(lengths, np.asarray(self._old_lengths(name)))

    def _keeps_its_padding(self, key: str) -> bool:
        """Tell whether a transform's result is stored with its padding, as Whisper's features are for its model."""
        seen = self._noted(key, self._values[key])
        return (
            seen is not None and seen.field is not None and not declares_sequence(self.field_of(key, self._values[key]))
        )

    def _is_unchanged(self, key: str) -> bool:
        """Tell whether `key` has the batch's own values. They are compared, since fn may change them in place."""
        if key not in self._outputs or self._noted(key, self._values[key]) is not None:
            return False
        lengths = self._given_lengths(key)
        return (lengths is None or self._has_old_lengths(self._name_of(key), lengths)) and _equal(
            self._values[key], self._before[key]
        )

    def _lengths_key(self, key: str) -> str:
        field = self._outputs[key].field if key in self._outputs else None
        own = (name for name, each in self._outputs.items() if (each.kind, each.field) == ("lengths", field))
        return next((name for name in own if name in self._values), f"{key}_lengths")

    def _taken_apart(self, key: str, name: str, value: Any) -> tuple[Field, list[Any]]:
        field = self.field_of(name, value)
        if key.endswith("_lengths") and key.removesuffix("_lengths") in self._values:
            field = overridden(Field(device="cpu"), field)
        if not isinstance(value, list | tuple | np.ndarray | torch.Tensor) or getattr(value, "ndim", 1) == 0:
            raise DataError(
                f"fn must give a tensor or a list, with an entry for each sample; found {leaves.describe(value)}"
            )
        lengths = (
            None if isinstance(value, list | tuple) or self._keeps_its_padding(key) else self._lengths(key, name, field)
        )
        if lengths is None:
            if len(value) != self._count:
                raise DataError(
                    f"fn gave {len(value)} values for {self._count} samples. Give one for each, along the first axis."
                )
            if declares_sequence(field) and not isinstance(value, list | tuple):
                raise DataError(f"it is a sequence, so fn must give '{key}_lengths' beside it")
            if isinstance(value, list | tuple):
                field = self._field_of_list(key, field)
            return field, list(value.cpu() if isinstance(value, torch.Tensor) else value)

        tensor = value.cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value, order="C"))
        batch_axis = None if field.layout == "packed" else int(field.batch_first is False)
        rank = tensor.ndim - (batch_axis is not None)
        if field.axis is None and rank != 1:
            raise DataError(
                f"it has lengths and its samples have {rank} axes, so say which is padded, "
                f"as in fields={{{name!r}: Field(axis=0)}}"
            )
        field = dataclasses.replace(field, axis=0) if field.axis is None else field
        assert field.axis is not None
        axes = declared_axes(name, field.axis, rank)
        if lengths.dtype.kind not in "iu" or lengths.shape != (self._count, *[2] * (len(axes) - 1)):
            raise DataError(
                f"its lengths must be {self._count} integers; found {lengths.dtype} of shape {list(lengths.shape)}"
            )
        is_the_users = self._noted(key, value) is None
        if is_the_users:
            self._check_axis(key, name, tensor, axes, batch_axis, lengths)
        samples = samples_in(tensor, axes, lengths, batch_axis=batch_axis, spans=self._spans(field, lengths))
        if is_the_users and batch_axis is not None and leader_of(field) is None:
            self._check_side(name, field, tensor.movedim(0, 1 + axes[0]) if batch_axis else tensor, axes, lengths)
        return field, samples

    def _field_of_list(self, key: str, field: Field) -> Field:
        """Return a list's options. Its values are stored whole, so new lengths must be theirs, and make a sequence."""
        if (lengths := self._given_lengths(key)) is None or self._has_old_lengths(self._name_of(key), lengths):
            return field
        shapes = [leaves.shape_of(each) for each in self._values[key]]
        if lengths.shape[:1] != (self._count,) or not all(map(np.all, map(np.isin, lengths, shapes))):
            raise DataError(
                f"a list's values are stored whole, but these are not as long as {self._lengths_key(key)!r} says. "
                "If they are padded, give them as one tensor."
            )
        return overridden(Field(axis=0), field) if max(map(len, shapes)) == 1 else field

    def _check_axis(
        self, key: str, name: str, tensor: torch.Tensor, axes: tuple[int, ...], batch_axis: int | None, lengths: Ints
    ) -> None:
        """Refuse a field that fn transposed or pooled, if the old lengths were just left beside it."""
        spec, before = self._schema.specs.get(name), self._before.get(key) if key in self._outputs else None
        if spec is None or before is None or len(axes) != 1 or batch_axis is None or spec.packed:
            return
        if self._given.get(name, Field()).axis is not None or not self._has_old_lengths(name, lengths):
            return
        width = tensor.shape[0 if batch_axis else 1 + axes[0]]
        if width not in (lengths.max(), before.shape[1 + spec.axes[0] if spec.batch_first else 0]):
            raise DataError(
                f"its shape went from {list(before.shape)} to {list(tensor.shape)}, with the same lengths. Say which "
                f"axis is padded now, as in fields={{{name!r}: Field(axis=0)}}; if none is, leave its lengths out."
            )

    def _check_side(self, name: str, field: Field, tensor: torch.Tensor, axes: tuple[int, ...], lengths: Ints) -> None:
        """Refuse a result that is probably not padded on the side that `field` names. `tensor` is batch-first."""
        specs = self._schema.specs
        sides = {other: specs[other].pad_side for other in self._schema.measured if not specs[other].packed}
        twins = {other: side for other, side in sides.items() if self._has_old_lengths(other, lengths)}
        lefts = [other for other, side in (twins or sides).items() if side == "left"]
        if field.pad_side is None and lefts and sides.get(name) != "right":
            raise DataError(
                f"it may be padded on the left, as {lefts[0]!r} is. Say which side it is padded on, "
                f"as in fields={{{name!r}: Field(pad_side='left')}}"
            )
        unlike_the_batch = field.pad_side == "left" and not lefts and len(axes) == 1
        if unlike_the_batch and padded_on_the_other_side(tensor, axes[0], lengths, field.pad_value or 0, True):
            raise DataError(
                "fn padded it on the right, so its data would be cut: pad_side also tells how fn pads. To change "
                f"sides, leave that out, and then call map(dict, {{{name!r}: Field(pad_side='left')}}) on the result."
            )

    def _lengths(self, key: str, name: str, field: Field) -> Ints | None:
        """Return a result's lengths: those that fn or a built-in gave, else the field's old ones, or its leader's."""
        if (beside := self._given_lengths(key)) is not None:
            return beside
        value = self._values[key]
        if (seen := self._noted(key, value)) is not None:
            return np.asarray(seen.lengths)
        spec = self._schema.specs.get(name)
        if spec is not None and spec.axes and declares_sequence(field) and key in self._before:
            axes = [0] if not spec.batch_first else [axis + (not spec.packed) for axis in spec.axes]
            before = self._before[key]
            if value.ndim == before.ndim and all(value.shape[axis] == before.shape[axis] for axis in axes):
                return self._old_lengths(name)
        elif leader_of(field) is not None and (lengths := self._steps_of(str(field.aligned_with))) is not None:
            return lengths * (field.rate or 1)
        return None

    def _steps_of(self, leader: str) -> Ints | None:
        """Return the lengths that field `leader` has in the new dataset."""
        key = next((key for key in self._values if self._name_of(key) == leader and not self._is_derived(key)), None)
        if key is None or leader_of(field := self.field_of(leader, self._values[key])) is not None:
            return self._old_lengths(leader)
        return None if isinstance(self._values[key], list | tuple) else self._lengths(key, leader, field)

    def _old_lengths(self, name: str) -> Ints | None:
        if name not in self._schema.measured:
            return None
        windows, spec = windows_of(self._info.measures, self._info.program.sequence_of[name]), self._schema.specs[name]
        if len(spec.axes) == 1:
            return windows.length
        return np.stack([windows.rows // max(1, int(np.prod(spec.fixed_axes[1]))), windows.length], axis=1)

    def _spans(self, field: Field, lengths: Ints) -> Ints | None:
        """Return how far from the end each sample begins, or None if the field is padded on the right."""
        leader = None if leader_of(field) is None else str(field.aligned_with)
        side = self.field_of(leader).pad_side if leader else field.pad_side
        if side != "left":
            return None
        steps = self._steps_of(leader) if leader and field.rate else None
        return lengths if steps is None else steps * (field.rate or 1)


def _rank_in(values: Sequence[Any]) -> int | None:
    """Return the number of axes of `values`, or None if they are all empty."""
    return next((len(shape) for shape in map(leaves.shape_of, values) if shape != (0,)), None)


def _equal(value: Any, before: Any) -> bool:
    if not isinstance(before, torch.Tensor):
        return isinstance(value, list) and len(value) == len(before) and all(map(operator.is_, value, before))
    kind = operator.attrgetter("dtype", "shape", "device")
    if not isinstance(value, torch.Tensor) or kind(value) != kind(before):
        return False
    return torch.equal(as_bits(value.resolve_conj().resolve_neg().contiguous().view(-1)), as_bits(before.view(-1)))
