"""`Store`: a dataset's columns, their move to their homes, who shares them, and their end."""

import collections
import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from gpuloader import _runtime
from gpuloader._dtypes import from_storage
from gpuloader._errors import warn
from gpuloader._schema.schema import Devices, Schema
from gpuloader._storage import homes, placement
from gpuloader._storage.column import Column, Columns, builds, verify
from gpuloader._storage.placement import MemoryPlan, Place

DEFAULT_MEMORY_LIMIT = 0.5
_BREAKS_CAPTURE = "waiting for the copy would break the capture"

_uploaded: "weakref.WeakSet[Store]" = weakref.WeakSet()
_placing = threading.RLock()
"""One upload at a time, so that each counts what the others took."""


def _unlock_in_child() -> None:
    global _placing
    _placing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


class PendingWrite(NamedTuple):
    """What is left of a write for the host to do, once the GPUs have reached `events`."""

    events: list[_runtime.Event]
    finish: Callable[[], None]
    changes_host: bool
    """If not, it only reports whether the values fitted, and a gather need not wait for it."""


class Store:
    """Columns start on the host and move at the first `upload()`, so each rank gets its own GPU."""

    writes = 0
    """To any store, which tells whether a batch that was made early may be out of date."""

    _read_in_order = 0
    """How many samples `sample` has given one after another, from the first on."""

    def __init__(
        self,
        schema: Schema,
        columns: Columns,
        count: int,
        memory_limit: int | float = DEFAULT_MEMORY_LIMIT,
        file: tuple[Any, ...] | None = None,
    ) -> None:
        """`file` is the path and identity of the saved dataset that the columns are mapped from, or its parts'."""
        self.schema, self.count, self.memory_limit, self.file = schema, count, memory_limit, file
        self.arrays = {name: column for name, column in columns.items() if isinstance(column, Column)}
        self.objects = {name: column for name, column in columns.items() if not isinstance(column, Column)}
        self.closed = False
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Whatever holds on to the columns. Closing calls its `release()`, and a write its `refresh()`."""
        self.pending: collections.deque[PendingWrite] = collections.deque()
        self.mapped = set(columns) if file else set()
        """The fields that are still read from a file."""
        self.crops: set[tuple[str, int]] = set()
        """The fields that some loader crops, each with its window. A write must not take a window for a sample."""
        self._sharers: dict[str, weakref.WeakSet[Store]] = {}
        """For each shared field, the stores that have it. They all hold this one set."""
        self._devices: Devices | None = None
        self._plan: MemoryPlan | None = None
        self._pid = os.getpid()

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.arrays.values())

    @property
    def is_uploaded(self) -> bool:
        return self._devices is not None

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this GPUDataset is closed and its memory was freed; build it again to use it")

    def check_usable(self) -> None:
        if self.closed or self._pid != os.getpid():
            self.check_open()
            self._check_fork()

    def column(self, name: str) -> Column:
        arrays = self.arrays  # Read first: another thread may close the store at any moment.
        self.check_open()
        return arrays[name]

    def columns(self, *, for_gather: bool = False) -> Columns:
        """With every write so far. Unless they are `for_gather`, the current stream may read them."""
        self.settle(lambda write: write.changes_host or not for_gather)
        arrays, objects = self.arrays, self.objects
        self.check_open()
        for values in (column.tensor for column in arrays.values() if column.values.is_cuda and not for_gather):
            _runtime.keep_for_current_stream([values], values.device)
        return {**arrays, **objects}

    def settle(self, must_wait: Callable[[PendingWrite], bool]) -> None:
        """Finish the pending writes in order, as far as the GPUs have come or they must be waited for."""
        if not self.pending:
            return
        with _placing:
            while self.pending and _runtime.have_completed(
                self.pending[0].events, wait=any(map(must_wait, self.pending))
            ):
                self.pending.popleft().finish()

    def share_with(self, other: "Store", names: Collection[str]) -> None:
        """Note that `other` has copies of these columns, which hold the same values."""
        for name in names:
            other._sharers[name] = self._sharers.setdefault(name, weakref.WeakSet([self]))
            other._sharers[name].add(other)
            other.mapped |= self.mapped & {name}

    def own(self, name: str) -> None:
        """Before a write, copy a field that a file or another dataset has too. It keeps its home."""
        verify(self.objects.get(name), self.arrays.get(name))
        self.file = None  # From now on a pickle must hold the values, even of a field that was uploaded.
        if name not in self.mapped and name not in self._sharers:
            return
        with _placing, torch.inference_mode(False):
            if name in self.objects:
                self.objects[name] = self.objects[name].take(np.arange(self.count))
            else:
                column, device = self.arrays[name], self.devices()[self.schema.specs[name].target.device]
                values = column.values
                if values.is_cuda:
                    _runtime.keep_for_current_stream([column.tensor], values.device)
                copy = homes.pinned(values, device) if homes.is_pinned(values) else homes.copied(values, values.device)
                self.arrays[name] = dataclasses.replace(column, values=copy)
            self._plan = self._plan and self._plan.unsharing(name)
            self.mapped.discard(name)
            self._sharers.pop(name, weakref.WeakSet()).discard(self)
            for reader in list(self.readers):
                reader.release()
        if name in self.arrays and not copy.is_cpu:
            placement.warn_of_copy(name, copy.device, self.memory_limit, _taken(besides=())[copy.device])

    def devices(self) -> Devices:
        """As they were fixed at upload, or would be now."""
        return self._devices or self.schema.current_devices()

    def plan(self) -> MemoryPlan:
        """Where the fields are, or where an upload would put them now."""
        self.check_usable()
        if self._plan is not None:
            return self._plan
        devices, at_home, wishes = self.devices(), self._at_home(), []
        for name, spec in self.schema.specs.items():
            wish = Place(name, self.column(name).values.nbytes, devices[spec.target.device], *self._wish(name))
            if name in at_home:
                home = "pinned" if at_home[name].is_cpu else "device"
                wish = dataclasses.replace(wish, home=home, reason="shared", shared=True)
            wishes.append(wish)
        return placement.plan(wishes, self.memory_limit, _taken(besides=at_home.values()))

    def upload(self) -> None:
        """Move the fields to their homes, unless that is done. If it fails, nothing has changed."""
        self.check_usable()
        if self._devices is not None:
            return
        if any(map(_runtime.is_cuda, self.devices().values())):
            fix = "Upload it, and take the batch, before the capture."
            _runtime.refuse_capture("a dataset had to be uploaded", fix, _BREAKS_CAPTURE)
        # Lightning's first batch is in inference mode, which must not mark the store.
        with _placing, torch.inference_mode(False):
            plan = self.plan()
            if self._devices is not None:
                return
            plan.check()
            self.columns()
            plan, copies = self._copied_home(plan)
            for name, values in copies.items():
                self.arrays[name].values = values
            self.mapped -= copies.keys()
            self._upload_offsets(plan)
            self._plan, self._pid, self._devices = plan, os.getpid(), self.schema.current_devices()
            _uploaded.add(self)
        if warning := plan.spill_warning():
            warn(warning)

    def verify(self) -> None:
        """Raise `DataError` if a field comes from a damaged file. Each is read only the first time."""
        verify(*self.arrays.values(), *self.objects.values())

    def sample(self, index: int) -> Any:
        """A copy of one sample in the source's structure, each field on its device."""
        self.check_usable()
        # `list(data)` ends before any build starts. A pass in order has read every value anyway.
        self._read_in_order = index + 1 if index in (0, self._read_in_order) else 0
        if builds or self._read_in_order == self.count:
            self.verify()
        devices, values = self.devices(), {}
        for name, column in self.columns().items():
            if isinstance(column, Column):
                device = devices[self.schema.specs[name].target.device]
                if column.values.is_cpu and _runtime.is_cuda(device):
                    what = f"field {name!r} had to be copied from the host"
                    _runtime.refuse_capture(what, "Read the sample before the capture.", _BREAKS_CAPTURE)
                values[name] = [from_storage(column.sample(index).to(device, copy=True), column.dtype)]
            else:
                values[name] = [column[index]]
        return self.schema.structure.rebuild_all(values, 1)[0]

    def close(self) -> None:
        """Wait for the devices, and let go of the data. A gather on another thread keeps what it needs."""
        with _placing:
            was_open, self.closed = not self.closed, True
            if was_open and self._pid == os.getpid():
                for device in set((self._devices or {}).values()):
                    _runtime.wait_before_closing(device)
            self.arrays, self.objects = {}, {}
            self.pending.clear()
            _uploaded.discard(self)
            for reader in list(self.readers):
                reader.release()

    def _wish(self, name: str) -> tuple[str, str]:
        if name not in self.schema.gathered:
            return "host", "not in the outputs"
        return self.schema.fields[name].home or "auto", ""

    def _at_home(self) -> dict[str, torch.Tensor]:
        """The values of the shared fields that some dataset has already put where this one wants them."""
        devices, found = self.devices(), {}
        for name in self._sharers.keys() & self.arrays.keys():
            device, (wish, _) = devices[self.schema.specs[name].target.device], self._wish(name)
            for store in (store for store in list(self._sharers[name]) if name in store.arrays):
                values = store.arrays[name].values
                on_device = values.device == device != _runtime.CPU and (wish in ("auto", "device") or store is self)
                if on_device or (wish == "pinned" and homes.is_pinned(values)):
                    found[name] = store.arrays[name].tensor
        return found

    def _copied_home(self, plan: MemoryPlan) -> tuple[MemoryPlan, dict[str, torch.Tensor]]:
        """The plan as it was carried out, and the copies. Free memory may be fragmented, or taken meanwhile."""
        copies = self._at_home()
        moving = [place for place in plan.places if place.home != "host" and place.name not in copies]
        verify(*(self.arrays[place.name] for place in moving))
        for place in sorted(moving, key=lambda place: (self._wish(place.name)[0] == "auto", place.nbytes)):
            copy = {"device": homes.on_device, "pinned": homes.pinned}[place.home]
            try:
                copies[place.name] = copy(self.arrays[place.name].values, place.device)
            except (torch.cuda.OutOfMemoryError, MemoryError) as error:
                if self._wish(place.name)[0] == "auto":
                    plan = plan.spilling(place)
                    continue
                copies.clear()  # The error's traceback must not keep them, or a second try would fail too.
                problem = f"memory ran out at field {place.name!r}"
                if place.home == "pinned":
                    raise plan.pinning_error(f"{problem} ({error})") from None
                raise plan.error(place.device, problem) from None
        for name, column in self.arrays.items():
            if name not in copies and not column.values.is_cpu:  # Shared by a dataset on another device.
                copies[name] = column.tensor.cpu()
        return plan, copies

    def _upload_offsets(self, plan: MemoryPlan) -> None:
        """To each GPU that an output of the field goes to, unless its values cross with each batch anyway."""
        devices, specs = self.schema.current_devices(), self.schema.specs
        staged = {place.name for place in plan.places if place.home == "host" and place.device != _runtime.CPU}
        for output in self.schema.delivered:
            device, spec = devices[output.target.device], specs.get(output.field)
            if spec is None or not _runtime.is_cuda(device) or output.field in staged & self.schema.gathered:
                continue
            for column in (self.arrays[output.field], self.arrays[spec.aligned_with or output.field]):
                if column.offsets is not None and device not in column.uploaded_offsets:
                    with contextlib.suppress(torch.cuda.OutOfMemoryError):  # Then they cross with each batch.
                        column.uploaded_offsets[device] = homes.offsets_on_device(column.offsets, column.sizes, device)

    def _check_fork(self) -> None:
        """A forked rank may still upload to a GPU of its own. No other forked process can use one."""
        if self._devices is None and get_worker_info() is None:
            return
        devices = self._devices.values() if self._devices else self.schema.devices
        if any((device or _runtime.accelerator() or _runtime.CPU).type != "cpu" for device in devices):
            raise RuntimeError(
                "this GPUDataset is on an accelerator, which a forked process cannot use. Load it with "
                "gpuloader.DataLoader, which needs no workers, or with num_workers=0; or build it with device='cpu'."
            )


def joined_schema(stores: Sequence[Store]) -> Schema:
    """The schema of batches that are gathered from all of these like stores."""
    return Schema.joined([store.schema for store in stores])


def _taken(besides: Iterable[torch.Tensor]) -> Mapping[torch.device, int]:
    """The bytes that live datasets hold on each device. What they share counts once."""
    with _placing:
        held = [column.values for store in _uploaded for column in store.arrays.values() if not column.values.is_cpu]
    taken: collections.Counter[torch.device] = collections.Counter()
    skipped = set(map(id, besides))
    for values in {id(each): each for each in held if id(each) not in skipped}.values():
        taken[values.device] += values.nbytes
    return taken
