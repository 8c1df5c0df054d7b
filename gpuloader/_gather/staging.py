"""Gathering from a field that lives on the host, for a batch on a device.

The host kernel packs the real steps into a staging buffer, one copy takes that to the device, and the device
pads and widens them along with its other fields. So no padding crosses the bus.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._kernels import executors
from gpuloader._kernels.description import Form, Gather, Windows
from gpuloader._storage import homes
from gpuloader._types import Ints

_BUFFERS = 2
"""One being copied from while the other is filled."""
_ALIGNMENT = 256


class Staging:
    """The staging buffers of one iterator."""

    def __init__(self) -> None:
        self._in_flight: collections.deque[tuple[torch.Tensor, Any]] = collections.deque()

    def reachable(self, gathers: Sequence[Gather], device: torch.device) -> list[Gather]:
        """Gathers with the same results, from sources that the executor of `device` can read."""
        transfers = {at: _Transfer(each, away) for at, each in enumerate(gathers) if any(away := _away(each, device))}
        if not transfers:
            return list(gathers)
        starts = np.cumsum([0, *(each.nbytes + -each.nbytes % _ALIGNMENT for each in transfers.values())]).tolist()
        nbytes = max(starts.pop(), _ALIGNMENT)
        buffer = self._free_buffer(nbytes, device)
        packing = [each.packing(buffer[start:]) for each, start in zip(transfers.values(), starts, strict=True)]
        executors.execute([gather for gather in packing if gather.out.numel()], _runtime.CPU)

        is_cuda = _runtime.is_cuda(device)
        sent = buffer[:nbytes].to(device, non_blocking=is_cuda)
        self._in_flight.append((buffer, _runtime.record_event(device) if is_cuda else None))
        result = list(gathers)
        for (at, transfer), start in zip(transfers.items(), starts, strict=True):
            result[at] = transfer.unpacking(sent[start:])
        return result

    def _free_buffer(self, nbytes: int, device: torch.device) -> torch.Tensor:
        if len(self._in_flight) == _BUFFERS:
            buffer, copied = self._in_flight.popleft()
            if copied is not None:  # A queued copy keeps its source from being freed, not from being overwritten.
                _runtime.wait_on_host(copied)
            if len(buffer) >= nbytes:
                return buffer
        return _runtime.staging_bytes(1 << (nbytes - 1).bit_length(), device)  # As torch would round it.


def _away(gather: Gather, device: torch.device) -> list[bool]:
    """For each source, whether it is out of the device's reach."""
    return [
        source.is_cpu and not (executors.reads_pinned_memory(gather, device) and homes.kernel_can_read(source, device))
        for source in gather.sources
    ]


class _Transfer:
    """One gather as two: packing on the host, and unpacking on the device."""

    def __init__(self, gather: Gather, away: list[bool]) -> None:
        self._gather, self._away = gather, away
        form, w = gather.form, gather.windows
        assert form.source_dtype is not None
        self._dtype = form.source_dtype
        self._length = np.full(len(w.start), w.width, np.int64) if w.length is None else w.length
        # Of joined datasets, some may be on the device. Their samples are packed as nothing.
        self._moved = np.ones(len(w.start), np.bool_) if w.part is None else np.take(away, w.part)
        length = self._length * self._moved
        if w.extent is None:  # Whole samples, each of which is one run of memory.
            self._planes, length = 1, length * form.planes * (w.height if w.rows is None else w.rows)
        else:
            self._planes = form.planes
        windows = Windows(w.start, w.part, int(length.max()), length, w.extent, skip=w.skip)
        self._windows, self._total = windows.packed()
        self.nbytes = self._planes * self._total * form.inner * self._dtype.itemsize

    def packing(self, staging: torch.Tensor) -> Gather:
        form = self._gather.form
        raw = Form(self._dtype, self._dtype, bytes(self._dtype.itemsize), self._planes, form.inner, form.unit)
        return Gather(raw, self._gather.sources, self._windows, self._typed(staging), (0, self._total, 1))

    def unpacking(self, sent: torch.Tensor) -> Gather:
        form, sources, w, out, strides = self._gather
        start = self._either(self._windows.position, w.start * form.unit + (0 if w.skip is None else w.skip))
        extent = None if w.extent is None else self._either(self._total, w.extent)
        part = None if all(self._away) else w.part
        arrived = tuple(self._typed(sent) if away else each for each, away in zip(sources, self._away, strict=True))
        windows = dataclasses.replace(w, start=start, part=part, extent=extent, skip=None)
        return Gather(form._replace(unit=1), arrived, windows, out, strides)

    def _either(self, if_moved: Any, otherwise: Ints) -> Ints:
        return np.where(self._moved, if_moved, otherwise)

    def _typed(self, raw: torch.Tensor) -> torch.Tensor:
        return raw[: self.nbytes].view(self._dtype)
