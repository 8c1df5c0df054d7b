"""The CUDA executor: it tells launch.c what the GPU can reach, and stages the rest."""

import functools
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._kernels import host, torch_ops
from gpuloader._kernels.description import TOTAL, Inputs, Job, Measures, Ragged, pack_jobs
from gpuloader._kernels.staging import Staging
from gpuloader._storage import homes
from gpuloader._storage.column import Column, Scattered

TOO_LARGE = -1
_ON_DEVICE, _PINNED, _STAGED = range(3)


def source(name: str) -> str:
    """A kernel's text. The headers are pasted in because CuPy's cache does not look inside includes."""
    text = resources.files("gpuloader._kernels").joinpath(name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda included: source(included[1]), text)


@functools.cache
def kernel(name: str, device: torch.device) -> bytes:
    """The kernel of `name`.cu, compiled and loaded for `device`, as `Kernel` in host.h."""
    return _runtime.load_kernel(source(f"{name}.cu"), f"gpuloader_{name}", device)


def check(status: int) -> None:
    if status > 0:
        raise RuntimeError(f"gpuloader could not launch its kernel: {_runtime.driver_error(status)}")


class CudaGather:
    """Queues its jobs on torch's current stream, in one launch if they fit, and waits for nothing."""

    def __init__(self, jobs: Sequence[Job], sequences: Sequence[Ragged], device: torch.device) -> None:
        self._jobs, self._sequences, self._device = jobs, sequences, device
        self._packed, self._kernel = pack_jobs(jobs), kernel("gather", device)
        self._stream, self._launch = _runtime.stream_reader(device), host.extension.launch_gather

    def __call__(self, inputs: Inputs, measures: Measures, outs: list[torch.Tensor], staging: Staging | None) -> None:
        reachable, tensors, streams = inputs.prepared.get(self) or inputs.prepared.setdefault(self, self._bind(inputs))
        stream, staged = self._stream(), None
        if stream not in streams:  # torch remembers a stream until the tensor is freed.
            _runtime.keep_for_current_stream(tensors, self._device)
            streams.add(stream)
        if _STAGED in reachable[0] and measures[0][TOTAL]:
            staged = self._stage(measures, reachable, staging or Staging())
        address = 0 if staged is None else staged.data_ptr()
        if status := self._launch(self._kernel, stream, measures, self._packed, outs, reachable, address):
            check(status)
            torch_ops.prepare(self._jobs, self._sequences, self._device)(inputs, measures, outs, staging)

    def _stage(self, measures: Measures, reachable: Any, staging: Staging) -> torch.Tensor:
        nbytes = host.extension.stage(measures, self._packed, reachable)
        buffer = staging.free_buffer(nbytes, self._device)
        # torch's allocator reuses this memory only for work that is queued behind the launch.
        staged = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        addresses = staged.data_ptr(), buffer.data_ptr()
        host.extension.stage(measures, self._packed, reachable, *addresses, torch.get_num_threads())
        staging.send(buffer, staged)
        return staged

    def _bind(self, inputs: Inputs) -> tuple[tuple[bytes, bytes, int], list[torch.Tensor], set[int]]:
        """`DeviceInputs` in host.h, the tensors that it points to, and the streams that have read them."""
        device = self._device
        sources = [[_source(column, device) for column in parts] for parts in inputs.columns]
        every = [each for parts in sources for each in parts]
        table = inputs.pack([[0 if each is None else each.data_ptr() for each in (*source, None)] for source in every])
        tensors = [each for source in every for each in source if each is not None]
        uploaded = 0
        if len(inputs.firsts) > 1:
            tensors.append(homes.on_device(torch.frombuffer(bytearray(table), dtype=torch.int64), device))
            uploaded = tensors[-1].data_ptr()
        return (bytes(self._reach(job, sources) for job in self._jobs), table, uploaded), tensors, set()

    def _reach(self, job: Job, sources: list[list[Any]]) -> int:
        values = [each for each, _, _ in sources[job.column]] if job.kind == "array" else []
        leader = self._sequences[self._sequences[job.sequence].leader].column
        offsets = [each for _, each, _ in (*sources[job.column], *sources[leader])] if job.sequence else []
        if any(each is None for each in (*values, *offsets)):
            return _STAGED
        return _ON_DEVICE if all(each.device == self._device for each in values) else _PINNED


def _source(column: Column, device: torch.device) -> tuple[torch.Tensor | None, ...]:
    """A column's values, offsets and sizes, as far as `device` can read them."""
    values = column.values
    readable = type(column) is not Scattered and (values.device == device or homes.kernel_can_read(values, device))
    return values if readable else None, *column.uploaded_offsets.get(device, (None, None))
