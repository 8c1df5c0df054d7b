"""Tests for a real GPU. With none they are skipped, and tests/test_simulated.py rehearses them on the stand-in."""

import pytest
import torch

from gpuloader import _runtime
from gpuloader._kernels import executors
from tests.standins import SIMULATED


@pytest.fixture(scope="session", autouse=True)
def device():
    if not (SIMULATED or torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU")
    return torch.device(_runtime.CUDA, 0)


@pytest.fixture(scope="module", params=["cuda", "torch"])
def each_executor(request, device):
    if request.param == "cuda" and not _runtime.has_cupy():
        pytest.skip("needs CuPy")
    (executor,) = (each for each in executors.available(device) if each.name == request.param)
    with executors.using(executor, device):
        yield executor
