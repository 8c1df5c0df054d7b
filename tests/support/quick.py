"""`pytest --quick`, which leaves out what takes seconds.

A test is skipped at the moment when it starts a process or calls `torch.compile`, so a new test of that kind needs
no mark. A test that is slow for another reason is marked `slow`. Property tests run fewer examples.
"""

import multiprocessing.process
import subprocess
import sys

import hypothesis
import pytest
import torch

EXAMPLES = 20


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip("is marked slow"))
        if hypothesis.is_hypothesis_test(test := item.function):
            own = test._hypothesis_internal_use_settings
            test._hypothesis_internal_use_settings = hypothesis.settings(own, max_examples=EXAMPLES)


@pytest.fixture(scope="session", autouse=True)
def _skipping_what_is_slow():
    start = subprocess.Popen.__init__

    def start_unless_python(process, args, *more, **options):
        if sys.executable in args:
            pytest.skip("starts a process")
        start(process, args, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_unless_python)
        patch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: pytest.skip("starts a process"))
        patch.setattr(torch, "compile", lambda *_, **__: pytest.skip("compiles"))
        yield
