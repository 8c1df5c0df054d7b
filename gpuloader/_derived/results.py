"""What a function given to `map` returned for one batch: which values are fields, and how each is padded."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gpuloader._derived.unpadding import samples_in
from gpuloader._dtypes import as_bits
from gpuloader._errors import DataError, naming
from gpuloader._field import Field, declares_sequence, overridden
from gpuloader._ingest.axes import declared_axes
from gpuloader._kernels.description import TOTAL, windows_of
from gpuloader._pipeline.transforming import Context
from gpuloader._schema import leaves
from gpuloader._types import Ints


class Results:
    def __init__(
        self,
        values: Mapping[Any, Any],
        context: Context,
        fields: Mapping[str, Field],
        gather: Callable[[], dict[Any, Any]],
    ) -> None:
        """`values` are by dotted name, and `fields` are the user's. `gather` makes the batch again, as it was."""
        assert context.info is not None
        self._values = {str(name): value for name, value in values.items()}
        self._context, self._info, self._given, self._gather = context, context.info, fields, gather
        self._schema, self._count = context.info.program.schema, context.info.measures[0][TOTAL]
        self._outputs = {each.name: each for each in self._schema.delivered}

    def changed(self, skipping: Container[str]) -> Iterator[tuple[str, tuple[Field, list[Any]]]]:
        """Each field that is new or not as it was, with its options and its samples on the host."""
        for key, value in self._values.items():
            name = self._outputs[key].field if key in self._outputs else key
            if name in skipping or self._is_derived(key) or self._is_as_it_was(key):
                continue
            with naming(f"field {name!r}"):
                yield name, self._taken_apart(key, name, value)

    def field_of(self, name: str, value: Any = None) -> Field:
        """The user's options, over those of the built-in that made `value`, or of the field that it replaces."""
        field, seen = self._schema.fields.get(name, Field()), self._made(name, value)
        if seen is not None and seen.field is not None:
            field = seen.field
        elif value is not None:
            spec = self._schema.specs.get(name)
            alike = spec is not None and getattr(value, "ndim", None) == len(spec.shape) + (not spec.packed)
            field = field if alike else Field(device=field.device, home=field.home) if spec else Field()
            if spec is not None and getattr(value, "dtype", None) != spec.dtype:
                field = dataclasses.replace(field, dtype=None, storage_dtype=None)
        return overridden(field, self._given.get(name, Field()))

    @functools.cached_property
    def _before(self) -> dict[Any, Any]:
        return {str(name): value for name, value in self._gather().items()}

    def _made(self, name: str, value: Any) -> Any:
        """What a built-in transform noted of it, unless the user's code has given it another shape since."""
        seen = self._context.latest(name, value)
        return seen if seen is not None and seen.shape == getattr(value, "shape", None) else None

    def _is_derived(self, key: str) -> bool:
        """Whether it is a sequence's lengths, mask and so on, which batches of the new dataset will make again."""
        if key in self._outputs:
            output = self._outputs[key]
            orphan = output.kind == "lengths" and output.field not in map(self._schema.field_of.get, self._values)
            if orphan and not _equal(self._values[key], self._before[key]):
                raise DataError(f"fn changed {key!r} without giving field {output.field!r}; return both")
            return output.kind not in ("array", "objects")
        name = key.removesuffix("_lengths")
        return name != key and name in self._values and not self._keeps_its_padding(name)

    def _keeps_its_padding(self, key: str) -> bool:
        """As Whisper's features do, since its model takes that too. Their lengths become a field."""
        seen = self._made(key, self._values[key])
        return (
            seen is not None and seen.field is not None and not declares_sequence(self.field_of(key, self._values[key]))
        )

    def _is_as_it_was(self, key: str) -> bool:
        """Values are compared, since a function may have changed them in place."""
        if key not in self._outputs or self._made(key, self._values[key]) is not None:
            return False
        return all(
            _equal(self._values[each], self._before[each])
            for each in (key, self._lengths_key(key))
            if each in self._values and each in self._before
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
            return field, list(value.cpu() if isinstance(value, torch.Tensor) else value)

        tensor = torch.as_tensor(value, device=getattr(value, "device", "cpu")).cpu()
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
        spans = self._spans(name, field, lengths)
        return field, samples_in(tensor, axes, lengths, batch_axis=batch_axis, spans=spans)

    def _lengths(self, key: str, name: str, field: Field) -> Ints | None:
        """Those beside it, else those that a built-in left, else its leader's, else its own from before."""
        if (beside := self._values.get(self._lengths_key(key))) is not None:
            return np.asarray(beside.cpu() if isinstance(beside, torch.Tensor) else beside)
        value = self._values[key]
        if (seen := self._made(key, value)) is not None:
            return np.asarray(seen.lengths)
        spec = self._schema.specs.get(name)
        if spec is not None and spec.axes and declares_sequence(field) and key in self._before:
            axes = [0] if not spec.batch_first else [axis + (not spec.packed) for axis in spec.axes]
            before = self._before[key]
            if value.ndim == before.ndim and all(value.shape[axis] == before.shape[axis] for axis in axes):
                return self._measured(name)
        elif field.aligned_with is not None and (lengths := self._measured(str(field.aligned_with))) is not None:
            return lengths * (field.rate or 1)
        return None

    def _measured(self, name: str) -> Ints | None:
        if name not in self._schema.measured:
            return None
        windows, spec = windows_of(self._info.measures, self._info.program.sequence_of[name]), self._schema.specs[name]
        if len(spec.axes) == 1:
            return windows.length
        return np.stack([windows.rows // max(1, int(np.prod(spec.fixed_axes[1]))), windows.length], axis=1)

    def _spans(self, name: str, field: Field, lengths: Ints) -> Ints | None:
        """If it is padded on the left, how far from the end each sample begins."""
        leader = None if field.aligned_with is None else str(field.aligned_with)
        side = self.field_of(leader).pad_side if leader else field.pad_side
        if side is None and not leader and name not in self._schema.specs:
            for other, spec in self._schema.specs.items():
                if spec.pad_side == "left" and np.array_equal(lengths, np.asarray(self._measured(other))):
                    raise DataError(
                        f"it is as long as {other!r}, which is padded on the left. Say which side it is padded on, "
                        f"as in fields={{{name!r}: Field(pad_side='left')}}"
                    )
        if side != "left":
            return None
        steps = self._measured(leader) if leader and field.rate else None
        return lengths if steps is None else steps * (field.rate or 1)


def _equal(value: Any, before: Any) -> bool:
    if not isinstance(before, torch.Tensor):
        return isinstance(value, list) and len(value) == len(before) and all(map(operator.is_, value, before))
    kind = operator.attrgetter("dtype", "shape", "device")
    if not isinstance(value, torch.Tensor) or kind(value) != kind(before):
        return False
    return torch.equal(as_bits(value.resolve_conj().resolve_neg().contiguous().view(-1)), as_bits(before.view(-1)))
