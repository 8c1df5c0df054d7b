"""scripts/gpu-check, with made-up steps."""

import json
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")


@pytest.fixture
def check(tmp_path):
    """Runs steps given as {name: shell command}, and returns the verdict and the report."""
    script, path = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "gpu-check"))), tmp_path / "report.json"

    def run(commands, limit=60):
        steps = [
            script.Step(name, ["sh", "-c", each], limit, (("REPORT", str(path)),)) for name, each in commands.items()
        ]
        return script.check(steps, path), json.loads(path.read_text())

    return run


def test_the_report_is_written_after_each_step(check):
    passed, report = check({"first": "echo 1", "second": 'cat "$REPORT"'})
    assert (passed, report["passed"], report["left"]) == (True, True, [])
    assert report["steps"][1]["result"] == {"passed": False, "steps": report["steps"][:1], "left": ["second"]}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_step_that_times_out_keeps_its_output_and_loses_its_children(check):
    passed, report = check({"slow": "sleep 600 & echo child $!; wait", "next": "true"}, limit=2)
    assert (passed, [step["status"] for step in report["steps"]]) == (False, ["timed out", "passed"])
    child, deadline = int(report["steps"][0]["output"].split()[1]), time.monotonic() + 30
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(child)


@pytest.mark.parametrize(
    ("line", "status"),
    [("Error: Device not supported. Please refer to", "not run"), ("Invalid __global__ read of size 4", "failed")],
)
def test_a_sanitizer_that_refuses_the_device_did_not_run(line, status, check):
    passed, report = check({"compute-sanitizer": f"echo '========= {line}'; exit 1"})
    assert (passed, report["steps"][0]["status"]) == (status == "not run", status)


@pytest.mark.parametrize("code", [0, 255])
@pytest.mark.parametrize(
    "line", ["Target application terminated before first instrumented API call", "Unable to launch target application"]
)
def test_a_sanitizer_that_saw_no_cuda_call_failed(line, code, check):
    passed, report = check({"compute-sanitizer": f"echo '========= Error: {line}'; exit {code}"})
    assert (passed, report["passed"], report["steps"][0]["status"]) == (False, False, "failed")


def test_with_no_gpu_it_stops(check):
    passed, report = check({"find-gpu": "false", "tests": "true"})
    assert (passed, report["left"]) == (False, ["tests"])
