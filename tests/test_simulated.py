"""Runs tests/simulated and tests/cuda in a process with the stand-in GPU, and requires every line of the CUDA path."""

import importlib.util
import json

import pytest

from tests.standins import native
from tests.support import processes

CUDA_PATH = [
    "_runtime.py",
    "_kernels/cuda.py",
    "_kernels/executors.py",
    "_kernels/wire.py",
    "_store/placement.py",
    "_store/homes.py",
    "_store/store.py",
    "_collate/staging.py",
    "_loading/prefetch.py",
    "_loading/epoch.py",
]


def test_the_cuda_path_runs_line_by_line_under_the_stand_ins(tmp_path, record_property):
    native.require_stand_in_gpu()
    if not importlib.util.find_spec("pytest_cov"):
        pytest.skip("needs pytest-cov")
    report = tmp_path / "coverage.json"
    options = ("-q", "-p", "no:cacheprovider", "--cov=gpuloader", f"--cov-report=json:{report}")
    env = {"GPULOADER_TESTS_SIMULATED": "1", "COVERAGE_FILE": str(tmp_path / "data")}
    done = processes.succeed("-m", "pytest", *options, "tests/simulated", "tests/cuda", env=env)
    files = {name: json.loads(report.read_text())["files"][f"gpuloader/{name}"] for name in CUDA_PATH}
    lines = [f"Under the stand-in GPU: {done.stdout.splitlines()[-1].replace(' passed', ' tests ran')}"]
    for name, file in files.items():
        lines.append(f"  {name:24} {file['summary']['covered_lines']}/{file['summary']['num_statements']} lines")
    record_property("summary", "\n".join(lines))
    assert {name: file["missing_lines"] for name, file in files.items() if file["missing_lines"]} == {}
