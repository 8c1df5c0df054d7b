import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.standins import SIMULATED, native

if SIMULATED:
    from tests.standins import gpu
else:
    collect_ignore = ["simulated"]

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    """Show what tests recorded as their summary."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if summary := dict(getattr(report, "user_properties", ())).get("summary"):
            terminalreporter.write_line(summary)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=SIMULATED)
def _no_races():
    """Under the stand-in GPU, every test also checks that its streams were in order."""
    for log in (gpu.timeline.faults, gpu.launches, gpu.machine.transfers):
        log.clear()
    yield
    gc.collect(1)
    gpu.timeline.finish()
    assert not gpu.timeline.faults


@pytest.fixture(scope="session")
def cuda_on_host(tmp_path_factory):
    """gather.cu, built for this machine's processor."""
    return native.load_cuda_kernel(tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="session", params=["host", "torch", "cuda"])
def executor(request, tmp_path_factory):
    """Each executor's `run`, for CPU tensors."""
    from gpuloader._kernels import torch_ops

    if request.param == "torch":
        return torch_ops.run
    if request.param == "host":
        return native.host_executor(tmp_path_factory.mktemp("native"))
    return native.cuda_executor(request.getfixturevalue("cuda_on_host"))
