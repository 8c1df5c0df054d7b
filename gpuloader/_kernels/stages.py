"""The queue in which transforms leave their kernels' work, so that it can be done together.

On the host, each sample then goes through every stage while it is in the cache. On a GPU, a stage is one launch.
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
KINDS = ("resample", "mix", "log_mel", "frames", "filters", "whisper", "features")
"""As in stage.h. All but `log_mel` have a CUDA kernel of that name."""
RESAMPLE, MIX, LOG_MEL, FRAMES, FILTERS, WHISPER, FEATURES = range(len(KINDS))


class Stage(NamedTuple):
    """One kernel's work on a batch, as stage.h defines it."""

    kind: int
    header: bytes
    rows: bytes
    blocks: int
    """How many of a GPU's blocks each sample takes."""
    nbytes: int
    """A copy of so many bytes would take about as long, which tells how many threads it is worth."""
    memory: Any
    """Whatever its addresses point into, kept alive until it has run."""

    def packed(self) -> "Stage":
        return self


class Work(Protocol):
    def packed(self) -> Stage: ...


class Queue:
    """Work that has not run yet. Call `flush` before a torch operation reads anything that the work writes."""

    def __init__(self, gather: host.Pending | None = None) -> None:
        """`gather` is one on the host that has not run either."""
        self.work: list[Work] = []
        self._gather = gather
        self._samples, self._device = 0 if gather is None else gather.measures[0][TOTAL], _runtime.CPU

    def add(self, work: Work, samples: int, device: torch.device) -> None:
        if samples != self._samples or device != self._device:
            self.flush()
            self._samples, self._device = samples, device
        self.work.append(work)

    def flush(self) -> None:
        stages, gather = [each.packed() for each in self.work], self._gather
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
        fits = len(stage.rows) <= host.extension.ROOM_FOR_ROWS
        uploaded = 0 if fits else _runtime.borrow(len(stage.rows), self._device, stream)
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
    """Whether a tensor is plain memory, with no autograd, tracer or function transform following what is done to it."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or torch.compiler.is_compiling():
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # Under vmap, say.
        return False
    return not torch.jit.is_tracing() and unpack_dual(tensor).tangent is None  # type: ignore[attr-defined, no-untyped-call]


def constant(make: Callable[[_T], Any], key: _T, device: torch.device) -> torch.Tensor:
    """The array that `make(key)` gives, on `device`. Each stream has its own copy, and so need not wait."""
    return _constant(make, key, device, _runtime.stream_reader(device)() if _runtime.is_cuda(device) else 0)


@functools.lru_cache(maxsize=256)
def _constant(make: Callable[[Any], Any], key: Any, device: torch.device, stream: int) -> torch.Tensor:
    with torch.inference_mode(False):  # It may serve a later call that needs gradients.
        return _runtime.move(torch.tensor(make(key), device=_runtime.CPU), device)  # torch's memory is aligned.
