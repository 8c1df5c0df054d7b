"""Tests for a GPU, real or under `scripts/mock-cuda`. With neither they are skipped."""

import gc
import importlib.util

import pytest
import torch

from gpuloader import _runtime
from gpuloader._kernels import executors


@pytest.fixture(scope="session", autouse=True)
def device():
    if not torch.cuda.is_available():
        assert not importlib.util.find_spec("mockcuda"), "torch finds no device under the mock: nothing would be tested"
        pytest.skip("needs a CUDA GPU, or scripts/mock-cuda")
    return torch.device("cuda", 0)


@pytest.fixture
def second():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


@pytest.fixture
def no_garbage():
    """Earlier tests' datasets and batches are gone, so that memory can be counted."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.fixture
def mock():
    """The mock's controls, with no launch yet noted."""
    mockcuda = pytest.importorskip("mockcuda", reason="needs scripts/mock-cuda")
    mockcuda.take_launches()
    return mockcuda


@pytest.fixture
def unchosen(monkeypatch):
    """Each device's executor is chosen anew."""
    monkeypatch.setattr(executors, "_chosen", {})


@pytest.fixture(params=["cuda", "torch"])
def each_executor(request, device):
    if request.param == "cuda" and not _runtime.has_cupy():
        pytest.skip("needs CuPy")
    (executor,) = (each for each in executors.available(device) if each.name == request.param)
    with executors.using(executor, device):
        yield executor
