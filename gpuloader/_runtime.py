"""Every call to `torch.cuda`, `torch.accelerator` and CuPy. Importing this module makes none of those calls."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy.typing as npt
import torch

from gpuloader._errors import DataError
from gpuloader._types import DeviceLike

CPU = torch.device("cpu")
_ANY_GPU = torch.device("cuda")
_PORTABLE_AND_MAPPED = 0b11
_RELAXED_CAPTURE_MODE = 2

# ---- Devices ----


def accelerator() -> torch.device | None:
    """Return the kind of accelerator that this machine has, as a device with no index, or None."""
    if hasattr(torch, "accelerator"):
        return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    # Before torch 2.6, each backend is asked in turn.
    kinds = (kind for kind in ("cuda", "xpu", "mps") if device_count(kind))
    return next(map(torch.device, kinds), None)


def device_count(kind: str) -> int:
    backend = getattr(torch, kind, None)
    return int(backend.device_count()) if backend is not None and hasattr(backend, "device_count") else 0


def parse_device(device: DeviceLike) -> torch.device:
    """Return the device that the user named, whether or not it exists. A bare number is an accelerator's index."""
    try:
        if isinstance(device, int) and not isinstance(device, bool):
            return torch.device((accelerator() or torch.device("cuda")).type, device)
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise DataError(f"{device!r} is not a device; use one such as 'cpu', 'cuda' or 'cuda:1'") from error
    return CPU if parsed.type == "cpu" else parsed


def existing_device(device: DeviceLike, wanted_by: str) -> torch.device:
    """Return the device that the user named, or raise a `DataError` that names `wanted_by` if it is not there."""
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
    """Return the device that `device` means at this moment: None is the accelerator, and no index the current GPU."""
    if (device is None or device == _ANY_GPU) and torch.cuda.is_initialized():  # Asked for each streamed batch.
        return torch.device("cuda", torch.cuda.current_device())
    device = device or accelerator() or CPU
    if device == CPU or device.index is not None:
        return device
    return torch.empty(0, device=device).device


def is_cuda(device: torch.device) -> bool:
    return device != CPU and device.type == "cuda"  # Comparing is the cheaper: torch builds `type` anew each time.


def synchronize(device: torch.device) -> None:
    backend = getattr(torch, device.type, None)
    if is_cuda(device):
        torch.cuda.synchronize(device)
    elif backend is not None and hasattr(backend, "synchronize"):
        backend.synchronize()


def wait_before_closing(device: torch.device) -> None:
    """Wait for the device's current stream, so that a dataset's memory can be freed.

    Waiting for a whole GPU would break any thread's capture. `keep_for_current_stream` covers the other streams.
    """
    if is_cuda(device):
        _wait_unless_capturing([current_stream(device)])
        _unlock_unwanted()
    else:
        synchronize(device)


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if is_cuda(device) else str(device)


def random_states() -> list[torch.Tensor]:
    """Return the state of each GPU's generator, or nothing if CUDA has not been started."""
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


def set_random_states(states: list[torch.Tensor]) -> None:
    torch.cuda.set_rng_state_all(states)


# ---- Memory ----


def total_memory(device: torch.device) -> int | None:
    """Return the device's memory in bytes, or None if its backend does not tell."""
    backend = torch.cuda if is_cuda(device) else getattr(torch, device.type, None)
    properties = getattr(backend, "get_device_properties", None)
    return None if properties is None else int(properties(device).total_memory)


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that this process could still allocate, with those in torch's cache, or None if unknown."""
    if not is_cuda(device):
        return None
    free, total = torch.cuda.mem_get_info(device)
    with torch.cuda.device(device):  # The next call came in torch 2.6, and on 2.9 it makes the device current.
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)(device)
    reachable = min(free + torch.cuda.memory_reserved(device), int(fraction * total))
    return max(0, reachable - torch.cuda.memory_allocated(device))


def watch_peak(device: torch.device) -> Callable[[], int]:
    """Return a function that tells how far torch's allocations on a GPU have peaked since this call."""
    torch.cuda.init()  # Unlike its neighbours, the next call does not start CUDA.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return lambda: torch.cuda.max_memory_allocated(device) - before


def staging_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Allocate host memory that `device` can copy from without making the host wait."""
    buffer = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=is_cuda(device))
    _never_free_in_a_child(buffer.untyped_storage())
    return buffer


class _Locked(NamedTuple):
    """A run of page-locked host memory."""

    pages: mmap.mmap
    """The memory, which must stay mapped until it is unlocked."""
    device: torch.device
    readers: set[Any]
    """The streams, of any GPU, that have been given work which reads the pages."""


_locked: dict[int, _Locked] = {}
_unwanted: dict[int, bool] = {}
"""The addresses that are yet to be unlocked. The thread or finaliser that pops an address unlocks it."""


def page_lock(pages: mmap.mmap, address: int, device: torch.device) -> str | None:
    """Page-lock the memory at `address` and map it for every GPU. Return CUDA's reason if CUDA refuses."""
    _unlock_unwanted()
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(address, len(pages), _PORTABLE_AND_MAPPED)
        if int(status) == 0:
            _locked[address] = _Locked(pages, device, set())
            return None
        # CUDA keeps the error for the next kernel launch to report, so let one of ours collect it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
        return str(torch.cuda.cudart().cudaGetErrorString(status))


def page_unlock(address: int) -> None:
    """Unlock the memory at `address` once the kernels that read it are done. A finaliser may call this function.

    If a graph is being captured, the unlocking is left to the next lock, unlock or close outside a capture.
    """
    _unwanted[address] = True
    _unlock_unwanted()


def _unlock_unwanted() -> None:
    for address in list(_unwanted):
        if not is_capturing() and _unwanted.pop(address, False):
            # Nothing else protects a kernel's reads of host memory.
            if _wait_unless_capturing(list(_locked[address].readers)):
                with on_device(_locked[address].device), _beside_captures():
                    torch.cuda.cudart().cudaHostUnregister(address)
                del _locked[address]
            else:
                _unwanted[address] = True


# ---- Forks ----

_calling_cuda_when_freed: "set[weakref.ref[Any]]" = set()


def _never_free_in_a_child(resource: Any) -> None:
    """Have a forked child leak `resource`.

    Freeing an event, or memory that was used on another stream, calls CUDA, which aborts a forked child.
    """
    _calling_cuda_when_freed.add(weakref.ref(resource, _calling_cuda_when_freed.discard))


def _leak_inherited() -> None:
    for reference in list(_calling_cuda_when_freed):
        resource: Any = reference()
        if hasattr(resource, "_fix_weakref"):  # On torch 2.9, only this makes a storage's object keep the memory.
            resource._fix_weakref()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))  # A list of them would be freed at exit.
    _calling_cuda_when_freed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited)

# ---- Streams ----


class Event:
    """A CUDA event that is safe to refer to weakly. On torch 2.11, freeing torch's own leaves references dangling."""

    __slots__ = ("__weakref__", "owned")

    def __init__(self) -> None:
        self.owned = torch.cuda.Event()
        _never_free_in_a_child(self)

    def query(self) -> bool:
        return bool(self.owned.query())


_streams: dict[tuple[int, int], Any] = {}
"""Each stream that has been used, by device index and handle. torch would make its object anew at each call."""
_latest_write: dict[int, Event] = {}
"""For each device index, the event that follows the latest write to a dataset."""


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def refuse_capture(
    what: str = "a batch was taken",
    fix: str = "Take the batch before the capture. With reuse_buffers=True, later batches arrive in the same tensors.",
    harm: str = "every replay would use the same samples",
) -> None:
    """Raise `RuntimeError` if the current stream is being captured in a CUDA graph.

    A graph keeps the arguments of the launches that it captured, and those are one batch's indices.
    """
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{what} while a CUDA graph was being captured, so {harm}. {fix}")


def _captures(stream: Any) -> bool:
    with on_device(stream.device), torch.cuda.stream(stream):
        return is_capturing()


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Let this thread wait for work that is not being captured. By default, such a wait breaks any thread's capture."""
    mode, exchange = ctypes.c_int(_RELAXED_CAPTURE_MODE), _capture_mode_exchanger()
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _capture_mode_exchanger() -> Callable[[Any], Any]:
    """Return the driver's call that swaps a thread's capture mode, which torch lacks. On ROCm it does nothing."""
    return _driver().cuThreadExchangeStreamCaptureMode if torch.version.hip is None else lambda mode: None


def _wait_unless_capturing(streams: list[Any]) -> bool:
    """Wait for `streams` and return True. If any is being captured, the host cannot wait, so return False."""
    if any(map(_captures, streams)):
        return False
    with _beside_captures():
        for stream in streams:
            stream.record_event().synchronize()
    return True


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A copy from the host to a GPU is queued on the current stream, with no wait."""
    if tensor.is_cpu and is_cuda(device) and is_dense(tensor):
        with on_device(device):  # Pinning makes a context, if there is none yet, on the current GPU.
            source = pinned(tensor)
        _never_free_in_a_child(source.untyped_storage())
        return source.to(device, non_blocking=True)
    return tensor.to(device)


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is neither sparse nor nested. Those cannot be pinned or recorded on a stream."""
    return tensor.layout == torch.strided and not tensor.is_nested


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` in pinned memory. An expanded tensor is made contiguous first, since pinning keeps strides."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def send(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return a small array as a tensor on `device`. On the CPU, the tensor uses the array's memory."""
    return move(torch.from_numpy(array), device)


def stream_reader(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the handle of the device's current stream, 25 times as fast as the public way."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def current_stream(device: torch.device) -> Any:
    """Return the device's current stream. A stream that is new here first waits for the latest write to a dataset."""
    key = device.index, torch._C._cuda_getCurrentRawStream(device.index)
    if (stream := _streams.get(key)) is None:
        stream, written = torch.cuda.current_stream(device.index), _latest_write.get(device.index)
        if _captures(stream):  # A captured stream reads nothing yet, and may wait for no outside event.
            have_completed([written] if written else [], wait=True)
        else:
            _streams[key] = stream
            if written:
                stream.wait_event(written.owned)
    return stream


@contextlib.contextmanager
def writing(device: torch.device) -> Iterator[None]:
    """Order the block's work on the current stream after all reads so far, and before all later reads.

    Every reader calls `current_stream` first, so the streams that matter are known, at no cost to a batch.
    """
    own = current_stream(device)
    others = [stream for (index, _), stream in list(_streams.items()) if index == device.index and stream is not own]
    if any(map(_captures, others)):  # Waiting for a captured stream would put the write in its graph.
        raise RuntimeError(
            "a dataset was written to while a CUDA graph was being captured on a stream that has read data, so the "
            "write cannot wait for those reads. Write outside the capture."
        )
    for stream in others:
        own.wait_stream(stream)
    try:
        yield
    finally:
        _latest_write[device.index] = written = record_event(device)
        for stream in others:
            stream.wait_event(written.owned)


def fetch(tensor: torch.Tensor) -> torch.Tensor:
    """Copy `tensor` to the host. A copy from a GPU is queued, and is complete only once a later event is."""
    copy = tensor.to(CPU, non_blocking=tensor.is_cuda, copy=True)
    if tensor.is_cuda:
        _never_free_in_a_child(copy.untyped_storage())
    return copy


def keep_for_current_stream(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Keep `tensors` from being reused, or unlocked if page-locked, until the device's current stream is done."""
    stream = current_stream(device)
    for tensor in tensors:
        if tensor.device == device:
            tensor.record_stream(stream)
            _never_free_in_a_child(tensor.untyped_storage())
        elif _locked and (locked := _locked.get(tensor.data_ptr())):
            locked.readers.add(stream)


def new_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def switch_stream(stream: Any, device: torch.device) -> None:
    """Make `stream` the current stream of `device`.

    Unlike `torch.cuda.stream`, this function leaves the current device as it is, and makes no context there.
    """
    if torch.cuda.current_device() == device.index:
        torch.cuda.set_stream(stream)
    else:
        with on_device(device):
            torch.cuda.set_stream(stream)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU the current device for a block. Threads that torch starts in the block keep that device."""
    return torch.cuda.device(device.index)


def record_event(device: torch.device, spent: Event | None = None) -> Event:
    """Record an event that follows the work queued on the current stream so far. A `spent` event is used again."""
    event = spent or Event()
    event.owned.record(current_stream(device))
    return event


def wait_on_device(event: Event, device: torch.device) -> None:
    event.owned.wait(current_stream(device))


def wait_on_host(event: Event) -> None:
    if not event.query():
        event.owned.synchronize()


def have_completed(events: list[Event], *, wait: bool) -> bool:
    """Tell whether all `events` have completed, after waiting for them if `wait` is set.

    Unlike `wait_on_host`, this function may be called during a capture, for events from outside the capture.
    """
    with _beside_captures() if events else contextlib.nullcontext():
        for event in events if wait else ():
            wait_on_host(event)
        return wait or all(event.query() for event in events)


# ---- CuPy ----

_loaded_kernels: list[Any] = []
"""Every kernel that was loaded, since CuPy unloads a kernel that nothing refers to."""


def is_nvidia(device: torch.device) -> bool:
    return is_cuda(device) and torch.version.hip is None


def can_run_the_kernel(device: torch.device) -> bool:
    """Tell whether an NVIDIA GPU is new enough. The kernel reads its arguments in place, which began with Volta."""
    return torch.cuda.get_device_capability(device) >= (7, 0)


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def cupy_package() -> str | None:
    """Return the name of the CuPy wheel that matches torch's CUDA, or None if torch has no CUDA."""
    return torch.version.cuda and f"cupy-cuda{torch.version.cuda.split('.')[0]}x"


def cupy_install_command() -> str:
    return f'pip install "{cupy_package()}>=13,<15"'


def cupy_fix(error: Exception) -> str:
    """Return the advice for an error that CuPy raised while compiling."""
    if isinstance(error, OSError) and error.filename is not None:
        return "CuPy cannot write its cache, which is by default in your home folder. Set CUPY_CACHE_DIR to another."
    major, minor, *_ = str(torch.version.cuda).split(".")
    suffix = "" if int(major) >= 13 else f"-cu{major}"
    # Held to torch's own CUDA. CuPy's [ctk] extra may upgrade the libraries that torch was built for.
    wheels = " ".join(f'"nvidia-cuda-{part}{suffix}=={major}.{minor}.*"' for part in ("nvrtc", "runtime"))
    return (
        "CuPy cannot compile, most often for want of NVRTC or the CUDA headers. CuPy 13 finds pip's NVRTC only if "
        f'torch has loaded it, so get CuPy 14 too. Run: pip install "{cupy_package()}>=14,<15" {wheels}'
    )


def has_same_address_on_device(address: int, device: torch.device) -> bool:
    """Tell whether kernels reach page-locked memory by its host address. Under Windows and WSL they may not."""
    import cupy

    with torch.cuda.device(device):
        return bool(cupy.cuda.runtime.pointerGetAttributes(address).devicePointer == address)


def load_kernel(source: str, name: str, device: torch.device) -> bytes:
    """Have CuPy compile a kernel for `device`, and return the six encoded addresses that C needs to launch it.

    The first four are the driver's calls to launch, to get and set a context, and to upload. The last two are the
    device's context and the kernel.
    """
    import cupy

    driver, context = _driver(), ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.mem_get_info(device)  # torch may put off making the context current until a call needs it.
        kernel = cupy.RawKernel(source, name, options=("--std=c++17",)).kernel
        driver.cuCtxGetCurrent(ctypes.byref(context))
    _loaded_kernels.append(kernel)
    calls = (driver.cuLaunchKernel, driver.cuCtxGetCurrent, driver.cuCtxSetCurrent, driver.cuMemcpyHtoDAsync_v2)
    addresses = [ctypes.cast(call, ctypes.c_void_p).value for call in calls]
    return struct.pack("6P", *addresses, context.value, kernel.ptr)


def borrow(nbytes: int, device: torch.device, stream: int) -> int:
    """Take memory from torch's cache and return its address, for work queued on `stream` before `give_back`."""
    return int(torch.cuda.caching_allocator_alloc(nbytes, device, stream))


def give_back(address: int) -> None:
    torch.cuda.caching_allocator_delete(address)


def driver_error(status: int) -> str:
    text = ctypes.c_char_p()
    _driver().cuGetErrorString(status, ctypes.byref(text))
    return f"CUDA error {status}, {(text.value or b'unknown').decode()}"


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
