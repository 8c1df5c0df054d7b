"""Choosing the executor for a device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from gpuloader import _runtime
from gpuloader._errors import warn
from gpuloader._kernels import cuda, host, torch_ops, wire
from gpuloader._kernels.description import Gather


class Executor(NamedTuple):
    name: str
    run: Callable[[Sequence[Gather], torch.device], None]
    reason: str
    fix: str = ""
    """What would let a faster one serve."""


def _torch_ops(reason: str, fix: str = "") -> Executor:
    return Executor("torch", torch_ops.run, reason, fix)


_chosen: dict[torch.device, Executor] = {}


def executor_for(device: torch.device) -> Executor:
    """The fastest executor that works on `device`. For a GPU, the first call compiles the kernel."""
    return _chosen.get(device) or _chosen.setdefault(device, _choose(device))


def available(device: torch.device) -> list[Executor]:
    """Every executor that works on `device`, the fastest first."""
    best = executor_for(device)
    return [best] if best.name == "torch" else [best, _torch_ops("it works everywhere")]


@contextlib.contextmanager
def using(executor: Executor, device: torch.device) -> Iterator[None]:
    """Put another executor in charge of `device`, to check it."""
    usual, _chosen[device] = executor_for(device), executor
    try:
        yield
    finally:
        _chosen[device] = usual


def _choose(device: torch.device) -> Executor:
    if device.type == "cpu":
        if host.BUILT:
            return Executor("host", host.run, "the C kernel is built")
        return _torch_ops("the C kernel is not built; reinstall gpuloader where there is a C compiler")
    if not _runtime.is_nvidia(device):
        return _torch_ops("the CUDA kernel is for NVIDIA GPUs only")
    if not _runtime.can_run_the_kernel(device):
        return _torch_ops("the CUDA kernel needs a GPU of compute capability 7.0 or later")
    if not _runtime.has_cupy():
        install = _runtime.cupy_install_command()
        fix = f"CuPy is missing, so batches are made by slower torch operations. Run: {install}"
        return _torch_ops(f"CuPy is not installed; get it with: {install}", fix)
    try:
        cuda.kernel(device)
    except Exception as error:  # CuPy has no common base for its import, compiler and driver errors.
        reason = f"CuPy could not build the kernel ({type(error).__name__}: {error})"
        fix = _runtime.cupy_fix(error)
        warn(f"gpuloader is using slower torch operations on {device}: {reason}. {fix}")
        return _torch_ops(reason, fix)
    return Executor("cuda", cuda.run, "CuPy compiled the kernel")


def reads_pinned_memory(gather: Gather, device: torch.device) -> bool:
    """Whether this gather will be run by the CUDA kernel, which alone can read a source on the host."""
    by_kernel = wire.op_for(gather.form.source_dtype, gather.form.dtype) is not None
    return by_kernel and executor_for(device).name == "cuda"


def execute(gathers: Sequence[Gather], device: torch.device) -> None:
    """Write outputs that are all on `device`: in one call, but for casts that only torch can do."""
    direct = []
    for gather in gathers:
        form = gather.form
        if form.dtype is form.source_dtype or wire.op_for(form.source_dtype, form.dtype) is not None:
            direct.append(gather)
        else:
            torch_ops.run([gather], device)
    if direct:
        executor_for(device).run(direct, device)
    if _runtime.is_cuda(device):
        _runtime.keep_for_current_stream([source for gather in gathers for source in gather.sources], device)
