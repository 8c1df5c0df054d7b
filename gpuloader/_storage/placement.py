"""Deciding where each field is stored. Nothing is allocated here."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import MemoryPlanError, warn
from gpuloader._text import size, table

WAYS_OUT = (
    "Store a field narrower with Field(storage_dtype=torch.float16), keep it off the device with "
    "Field(home='host') or Field(home='pinned'), or change memory_limit."
)
_FRACTION_OF_FREE = 0.9
"""The most of a device's free memory that fields with `home="auto"` take. Their batches need the rest."""


@dataclasses.dataclass(frozen=True)
class Place:
    """One line of a `MemoryPlan`: the home that a field asks for or, once planned, the one that it gets."""

    name: str
    nbytes: int
    device: torch.device
    """Where batches deliver the field."""
    home: str
    reason: str = ""
    spilled: bool = False
    is_home: bool = False
    """Whether the field is in that home already, after an earlier upload of this dataset or of another."""


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryPlan:
    """Each field's bytes and home. A memory plan prints as a table."""

    places: tuple[Place, ...]
    allowances: Mapping[torch.device, int | None]
    """What `memory_limit` leaves for this dataset on each accelerator, or None if it cannot be known."""

    def __repr__(self) -> str:
        rows = [(each.name, f"{each.nbytes:,}", str(each.device), each.home, each.reason) for each in self.places]
        lines = [table(("field", "bytes", "delivered on", "home", ""), rows)]
        for device, allowance in self.allowances.items():
            limit = "" if allowance is None else f" of the {size(allowance)} that memory_limit leaves"
            lines.append(f"{device}: {size(self.bytes_on(device))}{limit}")
        return "\n".join(lines)

    def bytes_on(self, device: torch.device) -> int:
        return sum(each.nbytes for each in self.places if (each.device, each.home) == (device, "device"))

    def check(self) -> None:
        """Raise `MemoryPlanError` if the fields that insist on a device do not fit there."""
        for device, allowance in self.allowances.items():
            moves = any((each.device, each.home, each.is_home) == (device, "device", False) for each in self.places)
            if moves and allowance is not None and self.bytes_on(device) > allowance:
                raise self.error(device, f"the fields with home='device' exceed memory_limit on {device}")

    def error(self, device: torch.device, problem: str) -> MemoryPlanError:
        free = _runtime.free_memory(device)
        amounts = f"{self.bytes_on(device):,} bytes are needed on {device}"
        if free is not None:
            amounts += f", and {free:,} are free"
        return MemoryPlanError(f"{problem}: {amounts}.\n{self}\n{WAYS_OUT}")

    def pinning_error(self, problem: str) -> MemoryPlanError:
        needed = sum(each.nbytes for each in self.places if each.home == "pinned")
        return MemoryPlanError(
            f"{problem}: {needed:,} bytes of page-locked host memory are needed.\n{self}\n"
            "Use Field(home='host'), which pins only two batches' worth, or store a field narrower with "
            "Field(storage_dtype=torch.float16)."
        )

    def spilling(self, place: Place) -> "MemoryPlan":
        """Return the plan with `place` on the host, as it turned out not to fit its device."""
        moved = dataclasses.replace(place, home="host", reason="the device ran out of memory", spilled=True)
        return MemoryPlan(tuple(moved if each is place else each for each in self.places), self.allowances)

    def spill_warning(self) -> str | None:
        spilled = [f"{each.name!r} ({size(each.nbytes)}, {each.reason})" for each in self.places if each.spilled]
        if not spilled:
            return None
        return f"These fields stay on the host and give the same batches, more slowly: {', '.join(spilled)}. {WAYS_OUT}"


def check_limit(limit: Any) -> int | float:
    limit = limit.item() if isinstance(limit, np.generic) else limit
    if (type(limit) is int and limit >= 0) or (isinstance(limit, float) and 0 <= limit <= 1):
        return limit
    raise ValueError(
        f"memory_limit must be bytes as an int, or a fraction of the device's memory as a float from 0 to 1; "
        f"found {limit!r}"
    )


def plan(wishes: Sequence[Place], limit: int | float, taken: Mapping[torch.device, int]) -> MemoryPlan:
    """Give each field a home. `taken` is the bytes that other datasets hold on each device.

    Fields with `home="device"` choose first, and then the smallest, which leaves the fewest on the host.
    """
    devices = dict.fromkeys(wish.device for wish in wishes if wish.device.type != "cpu")
    allowances = {device: _allowance(device, limit, taken.get(device, 0)) for device in devices}
    left, free = dict(allowances), {device: _runtime.free_memory(device) for device in devices}
    granted = {}
    for wish in sorted(wishes, key=lambda wish: (not wish.is_home, wish.home != "device", wish.nbytes)):
        place = granted[wish.name] = _grant(wish, left.get(wish.device), free.get(wish.device))
        for rooms in (left,) if wish.is_home else (left, free):
            if place.home == "device" and (room := rooms[wish.device]) is not None:
                rooms[wish.device] = max(0, room - wish.nbytes)
    return MemoryPlan(tuple(granted[wish.name] for wish in wishes), allowances)


def warn_of_copy(name: str, device: torch.device, limit: int | float, taken: int) -> None:
    """Warn if copying a shared field has pushed `taken`, the bytes of all datasets on `device`, over the limit."""
    if (allowed := _allowance(device, limit, 0)) is not None and taken > allowed:
        warn(
            f"Writing to field {name!r} copied it, as another dataset has it too. Datasets now take {size(taken)} of "
            f"{device}, where memory_limit allows {size(allowed)}. Close the other dataset, or raise the limit."
        )


def _allowance(device: torch.device, limit: int | float, taken: int) -> int | None:
    if isinstance(limit, int):
        return max(0, limit - taken)
    total = _runtime.total_memory(device)
    return None if total is None else max(0, int(limit * total) - taken)


def _grant(wish: Place, room: int | None, free: int | None) -> Place:
    if wish.is_home:
        return wish
    if wish.device.type == "cpu":
        return dataclasses.replace(wish, home="host")
    if wish.home == "pinned" and not _runtime.is_cuda(wish.device):
        return dataclasses.replace(wish, home="host", reason="only CUDA can pin")
    fits = room is None or wish.nbytes <= room
    shortage = "" if fits else f"memory_limit leaves only {size(room or 0)}"
    if wish.home == "auto":
        if fits and free is not None and wish.nbytes > free * _FRACTION_OF_FREE:
            fits, shortage = False, f"the device has only {size(free)} free"
        return dataclasses.replace(wish, home="device" if fits else "host", reason=shortage, spilled=not fits)
    return dataclasses.replace(wish, reason=shortage) if wish.home == "device" else wish
