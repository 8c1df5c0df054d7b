"""The queue in which transforms leave their kernels' work, so that all of it can be done together.

On the host, a sample goes through every kernel stage while it is in the cache. On a GPU, each stage is one launch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.autograd.forward_ad import unpack_dual

from gpuloader import _runtime
from gpuloader._kernels import cuda, executors, host
from gpuloader._kernels.description import TOTAL

_T = TypeVar("_T")
KINDS = ("resample", "mix", "log_mel", "frames", "filters", "whisper", "features", "gain")
"""The kinds of kernel stage, as in stage.h. All but `log_mel` have a CUDA kernel of that name."""
RESAMPLE, MIX, LOG_MEL, FRAMES, FILTERS, WHISPER, FEATURES, GAIN = range(len(KINDS))


class Stage(NamedTuple):
    """One kernel's work on a batch, as stage.h defines it."""

    kind: int
    header: bytes
    entries: bytes
    blocks: int
    """How many of a GPU's blocks each sample takes."""
    nbytes: int
    """A copy of so many bytes would take about as long, which tells how many threads it is worth."""
    memory: Any
    """Whatever the addresses point into, which is kept alive until the stage has run."""

    def encoded(self) -> "Stage":
        return self


class Work(Protocol):
    """A kernel stage, or what becomes one when the queue runs, so that later work can still be merged into it."""

    def encoded(self) -> Stage: ...


class Queue:
    """Work that has not run yet. Call `flush` before a torch operation reads anything that the work writes."""

    def __init__(self, gather: host.Pending | None = None) -> None:
        """Start an empty queue. `gather` is a gather on the host that is to run before the first work."""
        self.work: list[Work] = []
        self._gather = gather
        self._samples, self._device = 0 if gather is None else gather.measures[0][TOTAL], _runtime.CPU

    def add(self, work: Work, samples: int, device: torch.device) -> None:
        if samples != self._samples or device != self._device:
            self.flush()
            self._samples, self._device = samples, device
        self.work.append(work)

    def flush(self) -> None:
        stages, gather = [each.encoded() for each in self.work], self._gather
        self.work, self._gather = [], None
        if stages and is_on_host(self._device):
            nbytes, pending = sum(stage.nbytes for stage in stages), () if gather is None else gather[:3]
            host.extension.run_stages(stages, self._samples, nbytes, torch.get_num_threads(), host.PORTABLE, *pending)
        elif gather is not None:
            gather.write()
        else:
            for stage in stages:
                self._launch(stage)

    def _launch(self, stage: Stage) -> None:
        kernel, stream = cuda.kernel(KINDS[stage.kind], self._device), _runtime.stream_reader(self._device)()
        fits = len(stage.entries) <= host.extension.ROOM_FOR_ENTRIES
        uploaded = 0 if fits else _runtime.borrow(len(stage.entries), self._device, stream)
        try:
            cuda.check(host.extension.launch_stage(kernel, stream, stage, self._samples, stage.blocks, uploaded))
        finally:
            if uploaded:
                _runtime.give_back(uploaded)


def is_on_host(device: torch.device) -> bool:
    return executors.executor_for(device).name == "host"


def has_kernels(device: torch.device) -> bool:
    return executors.executor_for(device).name != "torch"


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is plain memory, which no autograd, tracer or function transform is following."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or torch.compiler.is_compiling():
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # Under vmap, say.
        return False
    return not torch.jit.is_tracing() and unpack_dual(tensor).tangent is None  # type: ignore[attr-defined, no-untyped-call]


def constant(make: Callable[[_T], Any], key: _T, device: torch.device) -> torch.Tensor:
    """Return the array `make(key)` on `device`, with floats in float32. Each stream has a copy, and so never waits."""
    return _constant(make, key, device, _runtime.stream_reader(device)() if _runtime.is_cuda(device) else 0)


@functools.lru_cache(maxsize=256)
def _constant(make: Callable[[Any], Any], key: Any, device: torch.device, stream: int) -> torch.Tensor:
    with torch.inference_mode(False):  # The tensor may serve a later call that needs gradients.
        tensor = torch.tensor(make(key), device=_runtime.CPU)  # A copy, since torch's memory is aligned.
        return _runtime.move(tensor.float() if tensor.is_floating_point() else tensor, device)
