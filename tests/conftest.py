import pytest
import torch
from hypothesis import HealthCheck, settings

from gpuloader._kernels import torch_ops
from tests.kernels import native

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cuda_on_host(tmp_path_factory):
    """gather.cu, built for this machine's processor."""
    return native.load_cuda_kernel(tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="session", params=["host", "torch", "cuda"])
def executor(request, tmp_path_factory):
    """Each executor's `run`, for CPU tensors."""
    if request.param == "torch":
        return torch_ops.run
    if request.param == "host":
        return native.host_executor(tmp_path_factory.mktemp("native"))
    return native.cuda_executor(request.getfixturevalue("cuda_on_host"))
