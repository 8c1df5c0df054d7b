"""`doctor` and the benchmarks on a machine with a GPU."""

import json

import pytest
import torch

from benchmarks import bandwidth
from gpuloader import _runtime
from gpuloader._bench import compare
from gpuloader._cli import main
from gpuloader._kernels import cuda, executors
from tests.standins import dali, gpu


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(executors, "_chosen", {})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.sim, "device_count", lambda: 1)
    return lambda: (main(["doctor"]), capsys.readouterr().out)


def test_all_is_well(report):
    status, text = report()
    assert (status, "Run:" in text) == (0, False)
    assert "sim:0 (stand-in)  1.1 GB  cuda" in text


def test_cupy_is_missing(report, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    status, text = report()
    assert status == 0
    assert 'CuPy is missing, so batches are made by slower torch operations. Run: pip install "cupy-cuda13x' in text


def test_cupy_is_for_another_cuda(report, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert 'Run: pip uninstall -y cupy-cuda13x && pip install "cupy-cuda12x>=13,<15"' in report()[1]


def test_cupy_cannot_compile(report, monkeypatch):
    monkeypatch.setattr(cuda, "kernel", lambda device: _runtime.Kernel("not CUDA", "gather", device))
    assert 'Run: pip install "cupy-cuda13x[ctk]' in report()[1]


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        (lambda gathers, device: [each.out.zero_() for each in gathers], "differs from the plain loop"),
        (None, "TypeError"),
    ],
)
def test_a_wrong_kernel_fails_the_check(broken, problem, report, monkeypatch):
    monkeypatch.setattr(cuda, "run", broken)
    status, text = report()
    assert (status, text.count(problem)) == (1, 3)


def test_bench(monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    assert main(["bench", "--samples", "5", "--batch-size", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["device"], report["executor"]) == ("sim:0 (stand-in)", "cuda")


def test_every_peer_delivers_to_the_gpu(monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    pipelines = dali.install(monkeypatch)
    assert main(["bench", "--workload", "tiny", "--samples", "5", "--batch-size", "2", "--json"]) == 0
    peers = json.loads(capsys.readouterr().out)["peers"]
    assert [peer["name"] for peer in peers] == ["pad_sequence", "pre-padded", "DALI"]
    assert {id(stream) for stream in pipelines[0].streams} == {id(torch.cuda.current_stream(0))}


def test_the_bandwidth_benchmark_gathers_from_every_home(monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    monkeypatch.setattr(bandwidth, "EPOCHS_ON_DEVICE", 2)
    bandwidth.main(4, 2)
    report = json.loads(capsys.readouterr().out)
    assert (report["executor"], report["tts"].keys()) == ("cuda", report["asr"].keys())
    assert {launch.reads_host for launch in gpu.launches} == {False, True}
