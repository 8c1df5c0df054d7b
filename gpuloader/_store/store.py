"""`Store`: a dataset's columns, their move to the devices, and their end."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._store.column import Column, Objects
from gpuloader._store.outputs import walk
from gpuloader._store.schema import Schema
from gpuloader._store.spec import Target


class Store:
    """Columns start on the host and move at the first `upload()`, so each rank gets its own GPU."""

    def __init__(self, schema: Schema, columns: Mapping[str, Column | Objects], count: int) -> None:
        self.schema, self.count = schema, count
        self.arrays = {name: column for name, column in columns.items() if isinstance(column, Column)}
        self.objects = {name: column for name, column in columns.items() if not isinstance(column, Column)}
        self.closed = False
        self._devices: dict[torch.device | None, torch.device] | None = None
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.arrays.values())

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this GPUDataset is closed and its memory was freed; build it again to use it")

    def column(self, name: str) -> Column:
        arrays = self.arrays  # Read first: another thread may close the store at any moment.
        self.check_open()
        return arrays[name]

    def riders(self, name: str) -> Objects:
        objects = self.objects
        self.check_open()
        return objects[name]

    def device_of(self, target: Target) -> torch.device:
        """The device that `target` was fixed to at upload, or would be now."""
        return _runtime.concrete(target.device) if self._devices is None else self._devices[target.device]

    def upload(self) -> None:
        """Move the fields that batches hold to their devices, unless that is done."""
        self.check_open()
        if self._devices is not None:
            return
        # Lightning's first batch is in inference mode, which must not mark the store.
        with self._lock, torch.inference_mode(False):
            self.check_open()
            if self._devices is not None:
                return
            outputs = list(walk(self.schema.tree))
            targets = [each.target for each in outputs] + [spec.target for spec in self.schema.specs.values()]
            devices = {target.device: _runtime.concrete(target.device) for target in targets}
            moved = {
                output.field: self.arrays[output.field].values.to(devices[output.target.device])
                for output in outputs
                if output.kind == "array"
            }
            for name, values in moved.items():  # Only now, so that a failure leaves the host copy whole.
                self.arrays[name].values = values
            self._devices = devices

    def sample(self, index: int) -> Any:
        """A copy of one sample in the source's structure, each field on its device."""
        values = {name: column[index] for name, column in self.objects.items()}
        for name, column in self.arrays.items():
            device = self.device_of(self.schema.specs[name].target)
            values[name] = column.sample(index).to(device, column.dtype, copy=True)
        self.check_open()
        return self.schema.structure.rebuild(values)

    def close(self) -> None:
        """Let go of the data. A gather that is under way keeps its own references, and finishes."""
        with self._lock:
            self.closed = True
            self.arrays, self.objects = {}, {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
