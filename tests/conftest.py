import gc
import multiprocessing
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.disable()  # Until the tests are collected. Imports make many objects and little garbage.
pytest.register_assert_rewrite("tests.support", "tests.combinations")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
if sys.platform == "linux":  # The default before Python 3.14. Many tests give workers sources that cannot be pickled.
    multiprocessing.set_start_method("fork", force=True)
# torch waits this long for each worker of an iterator that the garbage collector ends. The default is 5 seconds.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 1.0


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that take seconds; see support/quick.py")


def pytest_configure(config):
    if config.getoption("--quick"):
        config.pluginmanager.import_plugin("tests.support.quick")


def pytest_collection_finish():
    """Each later collection of garbage would walk through all that has been imported."""
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["host", "torch", "cuda", "staged"])
def executor(request):
    """Each way to make a batch, for `hostile.running`."""
    return request.param
