"""The CUDA executor, which tells launch.c what the GPU can reach, and stages the rest."""

import functools
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any, TypeAlias

import torch

from gpuloader import _runtime
from gpuloader._kernels import host, torch_ops
from gpuloader._kernels.description import TOTAL, Inputs, Job, Measures, Ragged, encode_jobs
from gpuloader._kernels.staging import Staging
from gpuloader._storage import homes
from gpuloader._storage.column import Column

TOO_LARGE = -1
_ON_DEVICE, _PINNED, _STAGED = range(3)
_Bound: TypeAlias = tuple[tuple[bytes, bytes, int], list[torch.Tensor], set[int]]
"""host.h's `DeviceInputs`, the tensors that they point to, and the streams that have read them."""


def source(name: str) -> str:
    """Return a kernel's text. The headers are pasted in, because CuPy's cache does not look inside includes."""
    text = resources.files("gpuloader._kernels").joinpath(name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda included: source(included[1]), text)


@functools.cache
def kernel(name: str, device: torch.device) -> bytes:
    """Return the kernel of `name`.cu, compiled and loaded for `device`, as `Kernel` in host.h."""
    return _runtime.load_kernel(source(f"{name}.cu"), f"gpuloader_{name}", device)


def check(status: int) -> None:
    if status > 0:
        raise RuntimeError(f"gpuloader could not launch its kernel: {_runtime.driver_error(status)}")


class CudaGather:
    """A gather that is queued on torch's current stream, in one launch if its jobs fit, and waits for nothing."""

    def __init__(self, jobs: Sequence[Job], sequences: Sequence[Ragged], device: torch.device) -> None:
        self._jobs, self._sequences, self._device = jobs, sequences, device
        self._encoded, self._kernel = encode_jobs(jobs), kernel("gather", device)
        leaders = (sequences[sequences[job.sequence].leader].column for job in jobs)
        self._offsets_needed = [
            {job.column, each} if job.sequence else set() for job, each in zip(jobs, leaders, strict=True)
        ]
        self._stream, self._launch = _runtime.stream_reader(device), host.extension.launch_gather
        self._all_staged: _Bound | None = None

    def __call__(self, inputs: Inputs, measures: Measures, outs: list[torch.Tensor], staging: Staging | None) -> None:
        reachable, tensors, streams = inputs.prepared.get(self) or inputs.prepared.setdefault(self, self._bind(inputs))
        stream, staged = self._stream(), None
        if stream not in streams:  # torch remembers a stream until the tensor is freed.
            _runtime.keep_for_current_stream(tensors, self._device)
            streams.add(stream)
        if _STAGED in reachable[0] and measures[0][TOTAL]:
            staged = self._stage(measures, reachable, staging or Staging())
        address = 0 if staged is None else staged.data_ptr()
        if status := self._launch(self._kernel, stream, measures, self._encoded, outs, reachable, address):
            check(status)
            torch_ops.for_jobs(self._jobs, self._sequences, self._device)(inputs, measures, outs, staging)

    def _stage(self, measures: Measures, reachable: Any, staging: Staging) -> torch.Tensor:
        nbytes = host.extension.stage(measures, self._encoded, reachable)
        buffer = staging.free_buffer(nbytes, self._device)
        # torch's allocator reuses this memory only for work that is queued behind the launch.
        staged = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        addresses = staged.data_ptr(), buffer.data_ptr()
        host.extension.stage(measures, self._encoded, reachable, *addresses, torch.get_num_threads())
        staging.send(buffer, staged)
        return staged

    def _bind(self, inputs: Inputs) -> _Bound:
        if len(inputs.firsts) > 1 or any(
            one.uploaded_offsets or _is_readable(one, self._device) for (one,) in inputs.columns
        ):
            return self._described(inputs)
        if self._all_staged is None:  # As in each batch of a stream.
            self._all_staged = self._described(inputs)
        return self._all_staged

    def _described(self, inputs: Inputs) -> _Bound:
        addresses, tensors, values_reach, lacks_offsets = [], [], [], set()
        for number, parts in enumerate(inputs.columns):
            reach = _ON_DEVICE
            for column in parts:
                values, offsets, _ = source = _source(column, self._device)
                tensors += [each for each in source if each is not None]
                addresses.append([0 if each is None else each.data_ptr() for each in (*source, None)])
                reach = max(
                    reach, _STAGED if values is None else _ON_DEVICE if values.device == self._device else _PINNED
                )
                if offsets is None and column.offsets is not None:
                    lacks_offsets.add(number)
            values_reach.append(reach)
        encoded, uploaded = inputs.encode(addresses), 0
        if len(inputs.firsts) > 1:
            tensors.append(homes.on_device(torch.frombuffer(bytearray(encoded), dtype=torch.int64), self._device))
            uploaded = tensors[-1].data_ptr()
        reaches = bytes(
            _STAGED if needed & lacks_offsets else values_reach[job.column] if job.kind == "array" else _ON_DEVICE
            for job, needed in zip(self._jobs, self._offsets_needed, strict=True)
        )
        return (reaches, encoded, uploaded), tensors, set()


def _is_readable(column: Column, device: torch.device) -> bool:
    return not column.samples and (column.values.device == device or homes.kernel_can_read(column.values, device))


def _source(column: Column, device: torch.device) -> tuple[torch.Tensor | None, ...]:
    """Return a column's values, offsets and sizes, with None for each that `device` cannot read."""
    return column.tensor if _is_readable(column, device) else None, *column.uploaded_offsets.get(device, (None, None))
