"""The mock itself: it runs the torch that was asked for, and refuses what CUDA refuses."""

import concurrent.futures
import ctypes
import mmap
import os
import subprocess

import pytest
import torch

from tests.support import processes

pytestmark = pytest.mark.usefixtures("mock")
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
INVALIDATED = 901


def test_the_torch_that_runs_is_the_one_asked_for():
    assert torch.__version__.partition("+")[0] == os.environ["MOCKCUDA_TORCH"]
    other = processes.run("-c", "import torch", env={"MOCKCUDA_TORCH": "2.3.0"})
    assert (other.returncode, "asked for the CUDA build of torch 2.3.0" in other.stderr) == (1, True)


@pytest.mark.parametrize("version", ["2.8.0", "2.11", "2.15.0", "latest"])
def test_a_torch_that_cannot_be_served_is_refused(version):
    command, env = [processes.ROOT / "scripts" / "mock-cuda", "true"], {**os.environ, "MOCKCUDA_TORCH": version}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, f"cannot serve MOCKCUDA_TORCH={version}. Name a release" in done.stderr) == (2, True)


def on_another_thread(action):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def breaks_a_capture(call, cuda, mode=GLOBAL, run=lambda action: action()):
    """It goes straight to the runtime, because torch does not recover from a broken capture."""
    stream, event, out = ctypes.c_void_p(), torch.cuda.current_stream().record_event(), ctypes.c_void_p()
    cuda.cudaStreamCreateWithPriority(ctypes.byref(stream), 0, 0)
    arguments = {
        "cudaEventQuery": [event],
        "cudaEventSynchronize": [event],
        "cudaHostAlloc": [ctypes.byref(out), ctypes.c_size_t(0), 0],
        "cudaStreamWaitEvent": [stream, event, 0],
        "cudaStreamSynchronize": [stream],
        "cudaDeviceSynchronize": [],
    }[call]
    assert cuda.cudaStreamBeginCapture(stream, mode) == 0
    refused = run(lambda: getattr(cuda, call)(*arguments)) >= 900
    assert cuda.cudaStreamEndCapture(stream, ctypes.byref(out)) == INVALIDATED * refused
    cuda.cudaGetLastError()
    return refused


@pytest.mark.parametrize("call", ["cudaEventQuery", "cudaEventSynchronize", "cudaHostAlloc"])
def test_an_unsafe_call_breaks_a_capture_as_its_mode_says(call, mock):
    modes = GLOBAL, THREAD_LOCAL, RELAXED
    assert [breaks_a_capture(call, mock.library, mode) for mode in modes] == [True, True, False]
    assert [breaks_a_capture(call, mock.library, mode, on_another_thread) for mode in modes] == [True, False, False]


@pytest.mark.parametrize("call", ["cudaStreamWaitEvent", "cudaStreamSynchronize", "cudaDeviceSynchronize"])
def test_a_call_that_conflicts_with_a_capture_breaks_it_in_any_mode(call, mock):
    assert breaks_a_capture(call, mock.library, RELAXED, on_another_thread)


@pytest.mark.parametrize("fault", [None, "unmapped while registered", "unregistered before it is read"])
def test_registered_memory_must_stay_so_while_it_is_used(fault, mock, device):
    cudart, pages = torch.cuda.cudart(), mmap.mmap(-1, 4096)
    values = torch.frombuffer(pages, dtype=torch.uint8)
    address = values.data_ptr()
    cudart.cudaHostRegister(address, len(pages), 0)
    with mock.setting("lag", 1000), mock.ignoring("illegal accesses"), mock.counting() as calls:
        values.to(device, non_blocking=True)
        if fault != "unregistered before it is read":
            torch.cuda.synchronize()
        if fault == "unmapped while registered":
            del values, pages
        cudart.cudaHostUnregister(address)
        torch.cuda.synchronize()
    assert calls["illegal accesses"] == (fault is not None)
