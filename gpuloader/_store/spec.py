"""`Spec`: a field's options with every default filled in, checked against its column."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import BadSample, DataError
from gpuloader._field import Field
from gpuloader._store import casts
from gpuloader._store.column import Column, ragged_axes
from gpuloader._types import DeviceLike

_ALIGNMENT_SLACK = 2
"""Steps by which fields of different rates may disagree: framing adds or drops one at each end."""


@dataclasses.dataclass(frozen=True)
class Target:
    """Where an output is delivered."""

    device: torch.device | None
    """None: the accelerator that is current at upload."""
    held: bool = False

    def may_equal(self, other: "Target") -> bool:
        """Whether the two come to the same, if the current device is the one that only one of them names."""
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

    @property
    def axes(self) -> tuple[int, ...]:
        return ragged_axes(self.shape)


def resolve(
    fields: Mapping[str, Field],
    columns: Mapping[str, Column],
    device: torch.device | None,
    like: Mapping[str, Spec],
) -> dict[str, Spec]:
    """A spec for each column. `device` is the dataset's."""
    defaults = default_targets({name: column.origin for name, column in columns.items()}, device)
    defaults.update({name: spec.target for name, spec in like.items()})
    specs = {name: _spec(name, fields[name], column, defaults[name]) for name, column in columns.items()}
    for name, spec in specs.items():
        if spec.aligned_with is not None:
            _check_leader(name, spec.aligned_with, specs[spec.aligned_with])
            specs[name] = dataclasses.replace(spec, pad_side=specs[spec.aligned_with].pad_side)
    return specs


def default_targets(origins: Mapping[str, torch.device | None], device: torch.device | None) -> dict[str, Target]:
    """Where fields go that name no device. A source that mixes devices has chosen for its tensors."""
    mixed = len({origin.type == "cpu" for origin in origins.values() if origin is not None}) == 2

    def default(origin: torch.device | None) -> Target:
        if not mixed or origin is None:
            return Target(device)
        return HELD if origin.type == "cpu" else Target(device or origin)

    return {name: default(origin) for name, origin in origins.items()}


def target_of(device: DeviceLike | None, default: Target, name: str) -> Target:
    if device is None:
        return default
    named = _runtime.existing_device(device, f"field {name!r}")
    return Target(named, held=named.type == "cpu")


def check_lengths(specs: Mapping[str, Spec], columns: Mapping[str, Column]) -> None:
    """Raise `BadSample` if a sample would have to be cut to fit `pad_to` or its alignment."""
    for name, spec in specs.items():
        if spec.pad_to is not None:
            lengths = columns[name].lengths()
            longest = lengths if lengths.ndim == 1 else lengths.max(axis=1)
            if longest.max() > spec.pad_to:
                index = int((longest > spec.pad_to).argmax())
                raise BadSample(
                    name,
                    index,
                    f"its length {longest[index]} exceeds pad_to={spec.pad_to}. "
                    f"Raise pad_to to {longest.max()}, or shorten the sample.",
                )
        if spec.aligned_with is not None:
            _check_alignment(name, spec, columns[name], columns[spec.aligned_with])


def _spec(name: str, field: Field, column: Column, default: Target) -> Spec:
    target = target_of(field.device, default, name)
    return Spec(
        dtype=column.dtype,
        storage_dtype=column.values.dtype,
        shape=column.shape,
        target=target,
        lengths_target=target if field.lengths_device == "same" else target_of(field.lengths_device, HELD, name),
        pad_value=_pad_bits(name, field.pad_value, column.dtype),
        pad_to_multiple=field.pad_to_multiple or 1,
        pad_to=field.pad_to,
        pad_side=field.pad_side or "right",
        batch_first=field.batch_first is not False,
        aligned_with=None if field.aligned_with is None else str(field.aligned_with),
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
    """Cached, since lists of samples are resolved for each batch. `text` tells -0.0 from 0."""
    return casts.element(value, dtype)


def _check_leader(name: str, leader_name: str, leader: Spec) -> None:
    if leader.aligned_with is not None:
        raise DataError(
            f"field {name!r} is aligned with {leader_name!r}, which is itself aligned with "
            f"{leader.aligned_with!r}. Align each of them with one field that is aligned with no other."
        )
    if len(leader.axes) != 1:
        raise DataError(f"field {name!r} is aligned with {leader_name!r}, which needs a single ragged axis")


def _check_alignment(name: str, spec: Spec, column: Column, leader: Column) -> None:
    lengths, steps = column.lengths(), leader.lengths()
    slack = 0 if spec.rate == 1 else _ALIGNMENT_SLACK * spec.rate
    apart = np.abs(lengths - steps * spec.rate) > slack
    if apart.any():
        index = int(apart.argmax())
        expected = f"{steps[index] * spec.rate}" + (f" give or take {slack}" if slack else "")
        raise BadSample(
            name,
            index,
            f"its length is {lengths[index]}, but {spec.aligned_with!r} has {steps[index]} steps, so at "
            f"rate={spec.rate} it should be {expected}. Correct the sample or the rate, or drop aligned_with.",
        )
