"""Every call to `torch.cuda`, `torch.accelerator` and CuPy. Importing this touches none of them."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy.typing as npt
import torch

from gpuloader._errors import DataError
from gpuloader._types import DeviceLike

CPU = torch.device("cpu")
CUDA = "cuda"
_PORTABLE_AND_MAPPED = 0b11

# ---- Devices ----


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
    if device == CPU or device.index is not None:
        return device
    return torch.empty(0, device=device).device


def is_cuda(device: torch.device) -> bool:
    return device != CPU and device.type == CUDA  # Comparing is the cheaper: torch builds `type` anew each time.


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if is_cuda(device):
        torch.cuda.synchronize(device)
    elif backend is not None and hasattr(backend, "synchronize"):
        backend.synchronize()


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if is_cuda(device) else str(device)


def random_states() -> list[torch.Tensor]:
    """The state of each GPU's generator, or nothing if CUDA has not been started."""
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


def set_random_states(states: list[torch.Tensor]) -> None:
    torch.cuda.set_rng_state_all(states)


# ---- Memory ----


def total_memory(device: torch.device) -> int | None:
    """The device's memory in bytes, if its backend tells."""
    backend = torch.cuda if is_cuda(device) else getattr(torch, device.type, None)
    properties = getattr(backend, "get_device_properties", None)
    return None if properties is None else int(properties(device).total_memory)


def free_memory(device: torch.device) -> int | None:
    """The bytes that torch could still allocate, counting those in its cache, if the backend tells."""
    if not is_cuda(device):
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def watch_peak(device: torch.device) -> Callable[[], int]:
    """A function that tells how far torch's allocations on a GPU have peaked above where they are now."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return lambda: torch.cuda.max_memory_allocated(device) - before


def staging_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy from while the host goes on."""
    return torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=is_cuda(device))


def page_lock(address: int, nbytes: int, device: torch.device) -> str | None:
    """Page-lock memory and map it for every GPU. Returns CUDA's reason if it refuses."""
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE_AND_MAPPED)
        if int(status) == 0:
            return None
        # CUDA keeps the error for the next kernel launch to report, so let one of ours collect it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
        return str(torch.cuda.cudart().cudaGetErrorString(status))


def page_unlock(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize(device)  # Nothing else protects a kernel's reads of host memory.
        torch.cuda.cudart().cudaHostUnregister(address)


# ---- Streams ----


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`. From the host to a GPU it is queued on the current stream, and the host goes on."""
    if tensor.is_cpu and is_cuda(device) and is_dense(tensor):
        return pinned(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def is_dense(tensor: torch.Tensor) -> bool:
    """Sparse and nested tensors can be neither pinned nor recorded on a stream."""
    return tensor.layout == torch.strided and not tensor.is_nested


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Pinning keeps strides, and so fails on an expanded tensor."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def send(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """A small array as a tensor on `device`. On the CPU it shares the array's memory."""
    return move(torch.from_numpy(array), device)


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device.index)  # A number skips the checks that torch makes of a device.


def keep_for_current_stream(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Stop torch from reusing the memory of those on `device` before its current stream is done with them."""
    stream = current_stream(device)
    for tensor in tensors:
        if tensor.device == device:
            tensor.record_stream(stream)


def new_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def using(stream: Any) -> Iterator[None]:
    """Make `stream` its device's current one. Unlike `torch.cuda.stream`, this leaves the current device as it is."""
    current = concrete(torch.device(CUDA))
    with torch.cuda.stream(stream), torch.cuda.device(current):
        yield


def record_event(device: torch.device) -> Any:
    """An event that completes once the work now queued on the current stream has."""
    return current_stream(device).record_event()


def wait_on_device(event: Any, device: torch.device) -> None:
    current_stream(device).wait_event(event)


def wait_on_host(event: Any) -> None:
    if not event.query():
        event.synchronize()


# ---- CuPy ----


def is_nvidia(device: torch.device) -> bool:
    return is_cuda(device) and torch.version.hip is None


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def cupy_package() -> str | None:
    """The CuPy wheel that matches torch's CUDA, if torch has one."""
    return torch.version.cuda and f"cupy-cuda{torch.version.cuda.split('.')[0]}x"


def cupy_install_command() -> str:
    return f'pip install "{cupy_package()}>=13,<15"'


def has_same_address_on_device(address: int, device: torch.device) -> bool:
    """Whether kernels reach page-locked memory by its host address. Under Windows and WSL they may not."""
    import cupy

    with torch.cuda.device(device):
        return bool(cupy.cuda.runtime.pointerGetAttributes(address).devicePointer == address)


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
        with torch.cuda.device(self._device.index):
            stream = SimpleNamespace(ptr=current_stream(self._device).cuda_stream)
            self._function((blocks,), (threads,), (argument,), stream=stream)
