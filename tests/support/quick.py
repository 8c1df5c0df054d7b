"""`pytest --quick`, which leaves out what takes seconds.

A test is skipped at the moment when it starts a process or calls `torch.compile`, so a new test of that kind needs
no mark. A test that is slow for another reason is marked `slow`. Property tests run fewer examples,
and a test with many cases runs some of them, evenly spaced.
"""

import itertools
import multiprocessing.process
import subprocess
import sys

import hypothesis
import pytest
import torch

EXAMPLES, CASES = 10, 5


def evenly_spaced(cases):
    return [cases[at] for at in sorted({len(cases) * number // CASES for number in range(CASES)})]


@pytest.hookimpl(tryfirst=True)  # Before pytest parts a test's cases to group them by fixture.
def pytest_collection_modifyitems(items):
    tests = itertools.groupby(items, lambda item: item.function)
    items[:] = [item for _, cases in tests for item in evenly_spaced(list(cases))]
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
