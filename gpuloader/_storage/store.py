"""`Store`: a dataset's columns, and where they live. It knows nothing of padding, outputs or the samples' structure."""

import collections
import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from gpuloader import _runtime
from gpuloader._errors import warn
from gpuloader._schema.schema import Devices, Schema
from gpuloader._storage import homes, placement
from gpuloader._storage.column import Column, Columns, builds, value_of, verify
from gpuloader._storage.placement import MemoryPlan, Place

DEFAULT_MEMORY_LIMIT = 0.5
_SHARED = "shared"
_BREAKS_CAPTURE = "waiting for the copy would break the capture"

_uploaded: "weakref.WeakSet[Store]" = weakref.WeakSet()
_placing = threading.RLock()
"""Uploads take turns, so that each counts the memory that the others took."""


def _after_fork() -> None:
    """Have gatherers check their stores again. Asking for the process's id in each batch would cost a system call."""
    global _placing
    _placing = threading.RLock()
    for reader in [reader for store in _uploaded for reader in store.readers]:
        reader.refresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Wish(NamedTuple):
    """Where the user wants an array column: its `Field.home`, and the device that its batches go to."""

    home: str
    device: torch.device | None


class PendingWrite(NamedTuple):
    """The part of a write that the host still has to do, once the GPUs have reached `events`."""

    events: list[_runtime.Event]
    finish: Callable[[], None]
    changes_host: bool
    """If False, `finish` only reports whether the values fitted, and a gather need not wait for it."""


class Store:
    """Owns a dataset's columns: their upload, their copy before a write, and their end.

    A column starts on the host, and moves to its home when a batch first needs it. So each rank gets its own GPU, and
    a field that no batch holds takes no room there.
    """

    writes = 0
    """Counts the writes to all stores, which tells whether a prefetched batch may be out of date."""

    fixed_devices: Devices
    """The device that each named one stood for at its first upload. Empty until then."""
    _placed: dict[str, Place]
    """The fields that some batch has needed, and whose home is therefore settled."""
    _served: "weakref.WeakSet[Schema]"
    """The schemas for which `upload` has nothing left to do."""
    _read_in_order = 0
    """How many samples `sample` has given one after another, from the first on."""

    def __init__(
        self,
        columns: Columns,
        count: int,
        wishes: Mapping[str, Wish],
        memory_limit: int | float,
        file: tuple[Any, ...] | None = None,
    ) -> None:
        """`file` is the path and identity of the saved dataset that the columns are mapped from, or of its parts."""
        self.count, self.wishes, self.memory_limit, self.file = count, wishes, memory_limit, file
        self.arrays = {name: column for name, column in columns.items() if isinstance(column, Column)}
        self.objects = {name: column for name, column in columns.items() if not isinstance(column, Column)}
        self.closed = False
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Objects that hold on to the columns. They get `release()` if a column moves, and `refresh()` on a write."""
        self.pending: collections.deque[PendingWrite] = collections.deque()
        self.mapped = set(columns) if file else set()
        """The fields that are still read from a file."""
        self.crops: set[tuple[str, int]] = set()
        """The fields that some loader crops, each with its window. A write must not take a window for a sample."""
        self.loader_schemas: dict[str, Schema] = {}
        """The schemas of loaders with `fields` or `outputs`. A write must not take their batches for the dataset's."""
        self._holders: dict[str, weakref.WeakSet[Store]] = {}
        """For each shared field, the stores that have it. They all hold the same set."""
        self._pid = os.getpid()
        self._forget_uploads()

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.arrays.values())

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this GPUDataset is closed and its memory was freed; build it again to use it")

    def check_usable(self, devices: Iterable[torch.device | None] = ()) -> None:
        """Raise if the store is closed, or if this process is a fork that cannot use its devices or `devices`."""
        if not self.closed and self._pid == os.getpid():
            return
        self.check_open()
        if not self.fixed_devices and get_worker_info() is None:  # A forked rank may still upload to its own GPU.
            return
        named = (*devices, *self.fixed_devices, *(wish.device for wish in self.wishes.values()))
        if any((device or _runtime.accelerator() or _runtime.CPU).type != "cpu" for device in named):
            raise RuntimeError(
                "this GPUDataset is on an accelerator, which a forked process cannot use. Load it with "
                "gpuloader.DataLoader, which needs no workers, or with num_workers=0; or build it with device='cpu'."
            )

    def column(self, name: str) -> Column:
        arrays = self.arrays  # Read first: another thread may close the store at any moment.
        self.check_open()
        return arrays[name]

    def columns(self, *, for_gather: bool = False) -> Columns:
        """Return every column, with all writes so far. Unless `for_gather`, the current stream may read them."""
        self.settle(lambda write: write.changes_host or not for_gather)
        arrays, objects = self.arrays, self.objects
        self.check_open()
        for values in (column.tensor for column in arrays.values() if column.values.is_cuda and not for_gather):
            _runtime.keep_for_current_stream([values], values.device)
        return {**arrays, **objects}

    def settle(self, must_wait: Callable[[PendingWrite], bool]) -> None:
        """Finish the pending writes in order: those that the GPUs have reached, and those that `must_wait` picks."""
        if not self.pending:
            return
        with _placing:
            while self.pending and _runtime.have_completed(
                self.pending[0].events, wait=any(map(must_wait, self.pending))
            ):
                self.pending.popleft().finish()

    def note_shared(self, other: "Store", names: Collection[str]) -> None:
        """Record that the columns `names` of `other` use this store's memory, so that a write copies them first."""
        for name in names:
            other._holders[name] = self._holders.setdefault(name, weakref.WeakSet([self]))
            other._holders[name].add(other)
            other.mapped |= self.mapped & {name}

    def own(self, name: str) -> None:
        """Copy a field that a file or another dataset has too, so that it can be written. It keeps its home."""
        verify(self.objects.get(name), self.arrays.get(name))
        self.file = None  # From now on a pickle must hold the values, even of a field that was uploaded.
        if name not in self.mapped and name not in self._holders:
            return
        with _placing, torch.inference_mode(False):
            if name in self.objects:
                self.objects[name] = self.objects[name].take(np.arange(self.count))
            else:
                column, device = self.arrays[name], self._device_of(name)
                values = column.values
                if values.is_cuda:
                    _runtime.keep_for_current_stream([column.tensor], values.device)
                copy = homes.pinned(values, device) if homes.is_pinned(values) else homes.copied(values, values.device)
                self.arrays[name] = dataclasses.replace(column, values=copy)
            if name in self._placed and self._placed[name].reason == _SHARED:
                self._placed[name] = dataclasses.replace(self._placed[name], reason="")
            self.mapped.discard(name)
            self._holders.pop(name, weakref.WeakSet()).discard(self)
            self._release_readers()
        if name in self.arrays and not copy.is_cpu:
            placement.warn_of_copy(name, copy.device, self.memory_limit, _taken(besides=())[copy.device])

    def devices(self, named: Iterable[torch.device | None]) -> Devices:
        """Return the device that each of `named` stands for: the one fixed at upload, or else the current one."""
        return {device: self.fixed_devices.get(device) or _runtime.concrete(device) for device in named}

    def plan(self, wanted: Collection[str]) -> MemoryPlan:
        """Return where the fields are, or where an upload for batches that hold the `wanted` fields would put them."""
        self.check_usable()
        at_home, places = self._at_home(wanted), []
        for name in self.wishes:
            place = Place(name, self.column(name).values.nbytes, self._device_of(name), *self._home(name, wanted))
            if name in self._placed:
                place = dataclasses.replace(self._placed[name], spilled=False, is_home=True)
            elif name in at_home:
                home = "pinned" if at_home[name].is_cpu else "device"
                place = dataclasses.replace(place, home=home, reason=_SHARED, is_home=True)
            places.append(place)
        counted = [*at_home.values(), *(self.column(name).values for name in self._placed)]
        return placement.plan(places, self.memory_limit, _taken(besides=counted))

    def upload(self, schema: Schema) -> None:
        """Move what the batches of `schema` read to its home, unless it is there. A failure changes nothing."""
        self.check_usable(schema.devices)
        if schema in self._served:
            return
        # Lightning's first batch is in inference mode, which must not mark the store.
        with _placing, torch.inference_mode(False):
            devices, warning = self.devices([*schema.devices, *(wish.device for wish in self.wishes.values())]), None
            if not self.fixed_devices or schema.gathered - self._placed.keys():
                _refuse_capture(devices)
                warning = self._move_home(schema.gathered)
            self.fixed_devices = {**self.fixed_devices, **devices}
            self._upload_offsets(schema, devices)
            self._pid = os.getpid()
            self._served.add(schema)
            _uploaded.add(self)
        if warning:
            warn(warning)

    def verify(self) -> None:
        """Raise `DataError` if a field comes from a damaged file. Each field is read only at the first call."""
        verify(*self.arrays.values(), *self.objects.values())

    def sample(self, index: int) -> dict[str, list[Any]]:
        """Return each field as a list of just one sample's value: a copy, on the field's device."""
        self.check_usable()
        # `list(data)` ends before any build starts. A pass in order has read every value anyway.
        self._read_in_order = index + 1 if index in (0, self._read_in_order) else 0
        if builds or self._read_in_order == self.count:
            self.verify()
        values = {}
        for name, column in self.columns().items():
            device = self._device_of(name) if isinstance(column, Column) else _runtime.CPU
            if isinstance(column, Column) and column.values.is_cpu and _runtime.is_cuda(device):
                what = f"field {name!r} had to be copied from the host"
                _runtime.refuse_capture(what, "Read the sample before the capture.", _BREAKS_CAPTURE)
            values[name] = [value_of(column, index, device)]
        return values

    def close(self) -> None:
        """Wait for the devices, and let go of the data. A gather on another thread keeps what it needs."""
        with _placing:
            was_open, self.closed = not self.closed, True
            if was_open and self._pid == os.getpid():
                for device in set(self.fixed_devices.values()):
                    _runtime.wait_before_closing(device)
            self.arrays, self.objects = {}, {}
            self.pending.clear()
            _uploaded.discard(self)
            self._release_readers()

    def _forget_uploads(self) -> None:
        self.fixed_devices, self._placed, self._served = {}, {}, weakref.WeakSet()
        self._release_readers()

    def _release_readers(self) -> None:
        for reader in list(self.readers):
            reader.release()

    def _device_of(self, name: str) -> torch.device:
        named = self.wishes[name].device
        return self.fixed_devices.get(named) or _runtime.concrete(named)

    def _home(self, name: str, wanted: Collection[str]) -> tuple[str, str]:
        """Return the home that a field asks for, and the reason if that is not the user's choice."""
        return (self.wishes[name].home, "") if name in wanted else ("host", "not in the outputs")

    def _at_home(self, wanted: Collection[str]) -> dict[str, torch.Tensor]:
        """Return the values of the shared fields that some dataset has already put where this store wants them."""
        found = {}
        for name in self._holders.keys() & self.arrays.keys() - self._placed.keys():
            device, (home, _) = self._device_of(name), self._home(name, wanted)
            for store in (store for store in list(self._holders[name]) if name in store.arrays):
                values = store.arrays[name].values
                is_idle = store is self and name not in wanted  # Moving it back to the host would gain nothing.
                on_device = values.device == device != _runtime.CPU and (home in ("auto", "device") or is_idle)
                if on_device or (home == "pinned" and homes.is_pinned(values)):
                    found[name] = store.arrays[name].tensor
        return found

    def _move_home(self, wanted: Collection[str]) -> str | None:
        """Plan and copy the `wanted` fields. Return a warning if any did not fit its device."""
        plan = self.plan(wanted)
        plan.check()
        self.columns()
        copies = self._at_home(wanted)
        moving = [place for place in plan.places if place.home != "host" and not place.is_home]
        verify(*(self.arrays[place.name] for place in moving))
        for place in sorted(moving, key=lambda place: (self.wishes[place.name].home == "auto", place.nbytes)):
            copy = {"device": homes.on_device, "pinned": homes.pinned}[place.home]
            try:
                copies[place.name] = copy(self.arrays[place.name].values, place.device)
            except (torch.cuda.OutOfMemoryError, MemoryError) as error:  # Free memory was fragmented, or just taken.
                if self.wishes[place.name].home == "auto":
                    plan = plan.spilling(place)
                    continue
                copies.clear()  # The error's traceback must not keep them, or a second try would fail too.
                problem = f"memory ran out at field {place.name!r}"
                if place.home == "pinned":
                    raise plan.pinning_error(f"{problem} ({error})") from None
                raise plan.error(place.device, problem) from None
        for name in self.arrays.keys() - copies.keys() - self._placed.keys():
            if not self.arrays[name].values.is_cpu:  # From a dataset that has it in another home.
                copies[name] = self.arrays[name].tensor.cpu()
        # New records, since a gather on another thread may be reading through the old ones.
        self.arrays |= {name: dataclasses.replace(self.arrays[name], values=values) for name, values in copies.items()}
        self.mapped -= copies.keys()
        self._placed |= {place.name: place for place in plan.places if place.name in wanted}
        if copies:
            self._release_readers()
        return plan.spill_warning()

    def _upload_offsets(self, schema: Schema, devices: Devices) -> None:
        """Copy a field's offsets to each GPU that one of its outputs goes to, unless its values are staged anyway."""
        staged = {name for name, place in self._placed.items() if place.home == "host" and place.device != _runtime.CPU}
        for output in schema.delivered:
            device, spec = devices[output.target.device], schema.specs.get(output.field)
            if spec is None or not _runtime.is_cuda(device) or output.field in staged & schema.gathered:
                continue
            for column in (self.column(output.field), self.column(spec.aligned_with or output.field)):
                if column.offsets is not None and device not in column.uploaded_offsets:
                    _refuse_capture(devices)
                    with contextlib.suppress(torch.cuda.OutOfMemoryError):  # Then they cross with each batch.
                        column.uploaded_offsets[device] = homes.offsets_on_device(column.offsets, column.sizes, device)


def _refuse_capture(devices: Devices) -> None:
    if any(map(_runtime.is_cuda, devices.values())):
        fix = "Upload it, and take the batch, before the capture."
        _runtime.refuse_capture("a dataset had to be uploaded", fix, _BREAKS_CAPTURE)


def _taken(besides: Iterable[Any]) -> Mapping[torch.device, int]:
    """Return the bytes that live datasets hold on each device, apart from `besides`. Shared values count once."""
    with _placing:
        held = [column.values for store in _uploaded for column in store.arrays.values() if not column.values.is_cpu]
    taken: collections.Counter[torch.device] = collections.Counter()
    skipped = set(map(id, besides))
    for values in {id(each): each for each in held if id(each) not in skipped}.values():
        taken[values.device] += values.nbytes
    return taken
