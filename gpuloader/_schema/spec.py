"""`Spec`: a field's options with every default filled in."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from gpuloader import _runtime
from gpuloader._dtypes import short_name
from gpuloader._errors import DataError
from gpuloader._field import Field, leader_of
from gpuloader._schema import casts
from gpuloader._types import DeviceLike

RAGGED = -1
"""In a shape, the size of an axis that varies from sample to sample."""
ALIGNMENT_SLACK = 2
"""Steps by which fields of different rates may disagree: framing adds or drops one at each end."""


def ragged_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == RAGGED)


class ArrayType(NamedTuple):
    """What every sample of an array field has in common."""

    dtype: torch.dtype
    storage_dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}[{', '.join('*' if size == RAGGED else str(size) for size in self.shape)}]"


@dataclasses.dataclass(frozen=True)
class Target:
    """Where an output is delivered."""

    device: torch.device | None
    """The device, or None for the accelerator that is current at upload."""
    held: bool = False

    def may_equal(self, other: "Target") -> bool:
        """Tell whether the targets are the same, supposing that any device which one leaves open is the other's."""
        first, second = (each.device or _runtime.accelerator() or _runtime.CPU for each in (self, other))
        same_index = first.index == second.index or None in (first.index, second.index)
        return self.held == other.held and first.type == second.type and same_index


HELD = Target(_runtime.CPU, held=True)


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that decides how an array field looks in a batch."""

    dtype: torch.dtype
    storage_dtype: torch.dtype
    shape: tuple[int, ...]
    target: Target
    lengths_target: Target
    pad_value: bytes
    pad_to_multiple: int
    pad_to: int | None
    pad_side: str
    batch_first: bool
    aligned_with: str | None
    rate: int
    packed: bool
    in_rows: bool = False
    """Whether the samples lie in rows, as only a loader's `row_length` makes them."""

    @property
    def axes(self) -> tuple[int, ...]:
        return ragged_axes(self.shape)

    @property
    def batch_axis(self) -> int | None:
        return None if self.packed else int(not self.batch_first)

    @property
    def fixed_axes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The sizes before the ragged axes, between two of them, and after them or where there are none."""
        axes, shape = self.axes, self.shape
        return (shape[: axes[0]], shape[axes[0] + 1 : axes[-1]], shape[axes[-1] + 1 :]) if axes else ((), (), shape)


def resolve(
    fields: Mapping[str, Field],
    types: Mapping[str, ArrayType],
    defaults: Mapping[str, Target],
    sides: Mapping[str, str],
) -> dict[str, Spec]:
    """Return a spec for each array field. `defaults` and `sides` serve the fields that name no device or no side."""
    specs = {name: _spec(name, fields[name], each, defaults[name], sides.get(name)) for name, each in types.items()}
    for name, spec in specs.items():
        if spec.aligned_with is not None:
            _check_leader(name, spec.aligned_with, specs[spec.aligned_with])
            specs[name] = dataclasses.replace(spec, pad_side=specs[spec.aligned_with].pad_side)
    return specs


def default_targets(origins: Mapping[str, torch.device | None], device: torch.device | None) -> dict[str, Target]:
    """Return the target of each field that names no device. If the source mixes devices, its tensors keep theirs."""
    mixed = len({origin.type == "cpu" for origin in origins.values() if origin is not None}) == 2

    def default(origin: torch.device | None) -> Target:
        if not mixed or origin is None:
            return Target(device)
        return HELD if origin.type == "cpu" else Target(device or origin)

    return {name: default(origin) for name, origin in origins.items()}


def target_of(device: DeviceLike | None, default: Target) -> Target:
    if device is None:
        return default
    named = _runtime.parse_device(device)
    return Target(named, held=named.type == "cpu")


def _spec(name: str, field: Field, array: ArrayType, default: Target, side: str | None) -> Spec:
    target = target_of(field.device, default)
    return Spec(
        dtype=array.dtype,
        storage_dtype=array.storage_dtype,
        shape=array.shape,
        target=target,
        lengths_target=target if field.lengths_device == "same" else target_of(field.lengths_device, HELD),
        pad_value=_pad_bits(name, field.pad_value, array.dtype),
        pad_to_multiple=field.pad_to_multiple or 1,
        pad_to=field.pad_to,
        pad_side=field.pad_side or side or "right",
        batch_first=field.batch_first is not False,
        aligned_with=None if leader_of(field) is None else str(field.aligned_with),
        rate=field.rate or 1,
        packed=field.layout == "packed",
    )


def _pad_bits(name: str, value: complex | None, dtype: torch.dtype) -> bytes:
    bits = bytes(dtype.itemsize) if value is None else _element(repr(value), value, dtype)
    if bits is None:
        raise DataError(
            f"field {name!r} is {dtype}, which cannot hold pad_value={value}. "
            "Choose a pad_value that it can, or a wider dtype. A pad_value written as a float may be rounded."
        )
    return bits


@functools.lru_cache(maxsize=256)
def _element(text: str, value: complex, dtype: torch.dtype) -> bytes | None:
    """Cache `casts.element`, as lists of samples are resolved for each batch. `text` tells -0.0 from 0."""
    return casts.element(value, dtype)


def _check_leader(name: str, leader_name: str, leader: Spec) -> None:
    if leader.aligned_with is not None:
        raise DataError(
            f"field {name!r} is aligned with {leader_name!r}, which is itself aligned with "
            f"{leader.aligned_with!r}. Align each of them with one field that is aligned with no other."
        )
    if len(leader.axes) != 1:
        raise DataError(f"field {name!r} is aligned with {leader_name!r}, which needs a single ragged axis")
