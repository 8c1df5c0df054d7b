"""Choosing the executor for a device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from gpuloader import _runtime
from gpuloader._errors import warn
from gpuloader._kernels import cuda, host, torch_ops
from gpuloader._kernels.description import Job, Ragged, Run


class Executor(NamedTuple):
    """One way to carry out a gather, with the reason why it was chosen."""

    name: str
    for_jobs: Callable[[Sequence[Job], Sequence[Ragged], torch.device], Run]
    reason: str
    fix: str = ""
    """What would let a faster executor serve."""


def _torch_ops(reason: str, fix: str = "") -> Executor:
    return Executor("torch", torch_ops.for_jobs, reason, fix)


_chosen: dict[torch.device, Executor] = {}


def executor_for(device: torch.device) -> Executor:
    """Return the fastest executor that works on `device`. For a GPU, the first call compiles the kernel."""
    return _chosen.get(device) or _chosen.setdefault(device, _choose(device))


def available(device: torch.device) -> list[Executor]:
    """Return every executor that works on `device`, the fastest first."""
    best = executor_for(device)
    return [best] if best.name == "torch" else [best, _torch_ops("it works everywhere")]


@contextlib.contextmanager
def using(executor: Executor, device: torch.device) -> Iterator[None]:
    """Put an executor in charge of `device` for a while. A dataset that has given a batch keeps its old executor."""
    usual, _chosen[device] = executor_for(device), executor
    try:
        yield
    finally:
        _chosen[device] = usual


def _choose(device: torch.device) -> Executor:
    if device.type == "cpu" and host.BUILT:
        return Executor("host", host.for_jobs, "the C kernel is built")
    if device.type == "cpu":
        return _torch_ops("the C kernel is not built; reinstall gpuloader where there is a C compiler")
    if not _runtime.is_nvidia(device):
        return _torch_ops("the CUDA kernel is for NVIDIA GPUs only")
    if not _runtime.can_run_the_kernel(device):
        return _torch_ops("the CUDA kernel needs a GPU of compute capability 7.0 or later")
    if not host.BUILT:
        fix = "The C extension, which launches the CUDA kernel, is missing. Reinstall gpuloader with a C compiler."
        return _torch_ops("the C extension is not built", fix)
    if not _runtime.has_cupy():
        install = _runtime.cupy_install_command()
        fix = f"CuPy is missing, so batches are made by slower torch operations. Run: {install}"
        return _torch_ops(f"CuPy is not installed; get it with: {install}", fix)
    try:
        cuda.kernel("gather", device)
    except Exception as error:  # CuPy has no common base for its import, compiler and driver errors.
        reason = f"CuPy could not build the kernel ({type(error).__name__}: {error})"
        fix = _runtime.cupy_fix(error)
        warn(f"gpuloader is using slower torch operations on {device}: {reason}. {fix}")
        return _torch_ops(reason, fix)
    return Executor("cuda", cuda.CudaGather, "CuPy compiled the kernel")


def executor_of(job: Job, device: torch.device) -> Executor:
    return executor_for(device) if job.op else _torch_ops("only torch has this cast")
