"""The native kernels, built for the tests. In a process started by `sanitized_env` they are instrumented."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import struct
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gpuloader import _runtime
from gpuloader._kernels import cuda, executors, host

KERNELS = Path(cuda.__file__).parent
_TESTS = Path(__file__).parents[1]
SANITIZED = "GPULOADER_TESTS_SANITIZED" in os.environ
_FLAGS = ["-O1", "-g", "-fPIC", "-shared", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype, _LIBC.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


def _require_compiler():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++")


def sanitized_env():
    _require_compiler()
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"GPULOADER_TESTS_SANITIZED": "1", "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}


def _build(command, name):
    """Each test process needs the same builds, so they are kept under a digest of all that goes into them."""
    _require_compiler()
    command = [*map(str, command), *_FLAGS, *(_SANITIZERS if SANITIZED else ())]
    sources = [
        *KERNELS.glob("*.[ch]"),
        *KERNELS.glob("*.cu"),
        *_TESTS.glob("*/on_host.h"),
        *_TESTS.glob("kernels/*.cpp"),
    ]
    digest = hashlib.sha256(b"".join([repr(command).encode(), *map(Path.read_bytes, sorted(sources))])).hexdigest()
    output = _TESTS.parent / "build" / "tests" / digest[:16] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run([*command, "-o", f"{output}.{os.getpid()}"], check=True, env=env)
        os.replace(f"{output}.{os.getpid()}", output)
    return str(output)


@functools.cache
def _cuda_kernels():
    """What `cuda.kernel` gives, for the kernels built for this machine's processor."""
    source = Path(__file__).with_name("cuda_on_host.cpp")
    library = ctypes.CDLL(
        _build(["g++", "-std=c++17", "-fno-strict-aliasing", f"-I{KERNELS}", source], "cuda_on_host.so")
    )
    library.kernel_named.restype = ctypes.c_void_p
    launch, context, upload = (
        ctypes.cast(call, ctypes.c_void_p).value for call in (library.launch, library.get_context, library.upload)
    )
    return {
        path.stem: struct.pack(
            "6P", launch, context, 0, upload, 0, library.kernel_named(f"gpuloader_{path.stem}".encode())
        )
        for path in KERNELS.glob("*.cu")
    }


@functools.cache
def _extension():
    """The installed C extension, or an instrumented build of it."""
    if not SANITIZED:
        _require_compiler()
        assert host.BUILT, "there is a compiler, so the install should have built the C extension"
        return host.extension
    command = ["gcc", "-std=c11", f"-I{sysconfig.get_path('include')}", *sorted(KERNELS.glob("*.c"))]
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_host", _build(command, "_host.so")))


@contextlib.contextmanager
def in_charge(name):
    """Have one way of gathering serve the CPU. "cuda" and "staged" are the real launcher before the kernels' source.

    With "staged" that "device" can reach nothing. "portable" is "host" without AVX2, and "torch" is a machine on which
    nothing was compiled.
    """
    with contextlib.ExitStack() as stack:

        def patch(owner, attribute, value):
            stack.enter_context(mock.patch.object(owner, attribute, value))

        patch(executors, "_chosen", {})
        if name == "torch":
            patch(host, "BUILT", False)
        else:
            patch(host, "extension", _extension())
            patch(host, "PORTABLE", host.PORTABLE or name == "portable")
        if name in ("cuda", "staged"):
            kernels = _cuda_kernels()
            executors._chosen[torch.device("cpu")] = executors.Executor("cuda", cuda.CudaGather, "")
            patch(cuda, "kernel", lambda kernel, device: kernels[kernel])
            patch(cuda, "_source", _reachable if name == "cuda" else lambda column, device: (None, None, None))
            patch(_runtime, "stream_reader", lambda device: int)
            patch(_runtime, "borrow", lambda nbytes, device, stream: _LIBC.malloc(nbytes))
            patch(_runtime, "give_back", _LIBC.free)
            patch(_runtime, "keep_for_current_stream", lambda tensors, device: None)
            patch(_runtime, "record_event", lambda *arguments: SimpleNamespace(query=lambda: True))
            patch(_runtime, "staging_bytes", lambda nbytes, device: torch.empty(nbytes, dtype=torch.uint8))
        yield


def _reachable(column, device):
    if column.samples:
        return None, None, None
    return column.values, *(None if each is None else torch.from_numpy(each) for each in (column.offsets, column.sizes))
