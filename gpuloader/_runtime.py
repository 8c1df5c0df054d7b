"""Every call to `torch.cuda`, `torch.accelerator` and CuPy. Importing this touches none of them."""

import importlib.util
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy.typing as npt
import torch

from gpuloader._errors import DataError
from gpuloader._types import DeviceLike

CPU = torch.device("cpu")


def accelerator() -> torch.device | None:
    """The kind of accelerator that this machine has, with no index."""
    if hasattr(torch, "accelerator"):
        return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    # Before torch 2.6, each backend is asked in turn.
    kinds = (kind for kind in ("cuda", "xpu", "mps") if device_count(kind))
    return next(map(torch.device, kinds), None)


def device_count(kind: str) -> int:
    backend = getattr(torch, kind, None)
    return int(backend.device_count()) if backend is not None and hasattr(backend, "device_count") else 0


def parse_device(device: DeviceLike) -> torch.device:
    """A device as the user named it, whether or not it exists. A bare number counts accelerators."""
    try:
        if isinstance(device, int) and not isinstance(device, bool):
            return torch.device((accelerator() or torch.device("cuda")).type, device)
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise DataError(f"{device!r} is not a device; use one such as 'cpu', 'cuda' or 'cuda:1'") from error
    return CPU if parsed.type == "cpu" else parsed


def existing_device(device: DeviceLike, wanted_by: str) -> torch.device:
    """Like `parse_device`, but the device must be there."""
    parsed = parse_device(device)
    if parsed.type in ("cpu", "meta"):
        return parsed
    count = device_count(parsed.type)
    if (parsed.index or 0) >= count:
        raise DataError(
            f"{wanted_by} asks for device '{parsed}', but torch finds {count} {parsed.type} device(s) here. "
            "Name one that exists, or leave the device out to get the accelerator if there is one."
        )
    return parsed


def concrete(device: torch.device | None) -> torch.device:
    """The device that `device` means right now: None is the accelerator, and no index is the current one."""
    device = device or accelerator() or CPU
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.empty(0, device=device).device


def send(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """A small array as a tensor on `device`, without making the host wait. On the CPU it shares memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def keep_for_current_stream(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Stop torch from reusing these tensors' memory until the work now queued on the stream is done."""
    stream = torch.cuda.current_stream(device)
    for tensor in tensors:
        tensor.record_stream(stream)


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu" and hasattr(backend, "synchronize"):
        backend.synchronize()  # type: ignore[union-attr]


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def random_states() -> list[torch.Tensor]:
    """The state of each GPU's generator, or nothing if CUDA has not been started."""
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


def set_random_states(states: list[torch.Tensor]) -> None:
    torch.cuda.set_rng_state_all(states)


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


class Kernel:
    """A CUDA kernel of one struct argument, compiled by CuPy and launched where torch would launch it."""

    def __init__(self, source: str, name: str, device: torch.device) -> None:
        import cupy

        self._device = device
        with torch.cuda.device(device):
            self._function = cupy.RawKernel(source, name, options=("--std=c++17",))
            self._function.compile()

    def launch(self, blocks: int, threads: int, argument: npt.NDArray[Any]) -> None:
        # Left alone, CuPy would use the thread's current device and a stream of its own. Any object with a
        # `ptr` serves as a stream in CuPy 13 and 14, whereas each of its wrapper classes suits only one.
        with torch.cuda.device(self._device):
            stream = SimpleNamespace(ptr=torch.cuda.current_stream(self._device).cuda_stream)
            self._function((blocks,), (threads,), (argument,), stream=stream)
