"""The two native kernels, built for the tests. In a process started by `sanitized_env` they are instrumented."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gpuloader._kernels import cuda, host

KERNELS = Path(cuda.__file__).parent
SANITIZED = "GPULOADER_TESTS_SANITIZED" in os.environ
_FLAGS = ["-O1", "-g", "-fPIC", "-shared", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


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


def _build(command, output):
    _require_compiler()
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([*command, *_FLAGS, *(_SANITIZERS if SANITIZED else ()), "-o", output], check=True, env=env)
    return str(output)


def load_cuda_kernel(folder):
    """A function of the argument's address, the blocks and the threads."""
    source = Path(__file__).with_name("cuda_on_host.cpp")
    command = ["g++", "-std=c++17", "-fno-strict-aliasing", f"-I{KERNELS}", source]
    launch = ctypes.CDLL(_build(command, folder / "cuda_on_host.so")).launch
    launch.argtypes, launch.restype = [ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return launch


def cuda_executor(launch_on_host):
    """The real launcher, down to the bytes of its argument, in front of the kernel built for the host."""

    def launch(blocks, threads, argument):
        assert 0 < blocks < 2**31
        assert (argument.size, argument.nbytes) == (1, 4096)
        launch_on_host(argument.ctypes.data, blocks, threads)

    def run(gathers, device):
        with mock.patch.object(cuda, "kernel", return_value=SimpleNamespace(launch=launch)):
            cuda.run(gathers, device)

    return run


def host_executor(folder):
    """The installed C kernel, or an instrumented build of it."""
    if not SANITIZED:
        _require_compiler()
        assert host.BUILT, "there is a compiler, so the install should have built the C kernel"
        return host.run
    command = ["gcc", "-std=c11", f"-I{sysconfig.get_path('include')}", KERNELS / "gather.c"]
    spec = importlib.util.spec_from_file_location("_host", _build(command, folder / "_host.so"))
    module = importlib.util.module_from_spec(spec)

    def run(gathers, device):
        with mock.patch.object(host, "_gather", module.gather):
            host.run(gathers, device)

    return run
