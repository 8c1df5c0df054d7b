import gc
import multiprocessing
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.combinations")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
if sys.platform == "linux":  # The default before Python 3.14. Many tests give workers sources that cannot be pickled.
    multiprocessing.set_start_method("fork", force=True)


def pytest_collection_finish():
    """Each later collection of garbage would walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["host", "torch", "cuda", "staged"])
def executor(request):
    """Each way to make a batch, for `hostile.running`."""
    return request.param
