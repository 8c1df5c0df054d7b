"""`doctor` and the benchmarks on a machine with a GPU."""

import json
import sys

import pytest
import torch

from benchmarks import bandwidth
from gpuloader import _runtime
from gpuloader._kernels import cuda
from gpuloader._tools.bench import compare
from gpuloader._tools.cli import main
from tests.support import dali, processes

CUDA = int((torch.version.cuda or "13").partition(".")[0])


def test_every_executor_and_home_passes(device, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    done = {(check["executor"], check["home"]) for check in report["checks"] if check["device"] == str(device)}
    names = ["cuda", "torch"] if _runtime.has_cupy() else ["torch"]
    assert done == {(name, home) for name in names for home in ("device", "pinned", "host")}


@pytest.fixture
def report(mock, unchosen, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return lambda: (main(["doctor"]), capsys.readouterr().out)


@pytest.fixture
def uncompilable(monkeypatch):
    monkeypatch.setattr(cuda, "kernel", cuda.kernel.__wrapped__)
    monkeypatch.setattr(cuda, "source", lambda name: "not CUDA")


def test_all_is_well(report):
    status, text = report()
    assert (status, "Run:" in text) == (0, False)
    assert "cuda:0 (Mock H100)  85.0 GB  cuda" in text


def test_cupy_is_missing(report, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    status, text = report()
    assert status == 0
    assert f'missing, so batches are made by slower torch operations. Run: pip install "cupy-cuda{CUDA}x' in text


def test_cupy_is_for_another_cuda(report, monkeypatch):
    other = {12: 13, 13: 12}[CUDA]
    monkeypatch.setattr(torch.version, "cuda", f"{other}.0")
    assert f'Run: pip uninstall -y cupy-cuda{CUDA}x && pip install "cupy-cuda{other}x>=13,<15"' in report()[1]


@pytest.mark.usefixtures("uncompilable")
def test_the_advice_for_a_cupy_that_cannot_compile_keeps_torchs_cuda(report, monkeypatch):
    text = report()[1]
    assert "CuPy could not build the kernel (CompileException: " in text
    assert "not CUDA" in text  # The compiler quotes the line.
    pin = {12: "-cu12", 13: ""}[CUDA] + f"=={torch.version.cuda}.*"
    assert f'"cupy-cuda{CUDA}x>=14,<15" "nvidia-cuda-nvrtc{pin}" "nvidia-cuda-runtime{pin}"' in text
    assert "[ctk]" not in text
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert '"nvidia-cuda-nvrtc-cu12==12.6.*"' in _runtime.cupy_fix(RuntimeError())


def test_an_unwritable_cache_is_not_blamed_on_nvrtc(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "file").touch()
    env = {"CUPY_CACHE_DIR": str(tmp_path / "file" / "cache"), "CUDA_VISIBLE_DEVICES": "0"}
    (advice,) = json.loads(processes.succeed("-m", "gpuloader", "doctor", "--json", env=env).stdout)["advice"]
    assert "CUPY_CACHE_DIR" in advice
    assert "NVRTC" not in advice


def test_an_old_card_is_not_blamed_on_nvrtc(report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    status, text = report()
    assert (status, "NVRTC" in text, "Run:" in text) == (0, False, False)
    assert "compute capability 7.0 or later" in text


def test_a_kernel_that_writes_nothing_fails_the_check(report, mock):
    torch.cuda.empty_cache()
    with mock.ignoring("cuLaunchKernel"):
        status, text = report()
    assert (status, text.count("differs from the plain loop")) == (1, 3)


def test_an_error_is_a_failed_check(report, monkeypatch):
    monkeypatch.setattr("gpuloader._runtime.page_lock", None)
    status, text = report()
    assert (status, text.count("TypeError")) == (1, 2)


def test_bench_on_a_named_device_starts_cuda_itself():
    done = processes.script(
        """
        from gpuloader._tools.bench import compare
        from gpuloader._tools.cli import main
        compare.ROUNDS = 1
        options = ["--device", "cuda:0", "--workload", "tokens", "--samples", "5", "--batch-size", "2", "--json"]
        raise SystemExit(main(["bench", *options]))
        """
    )
    report = json.loads(done.stdout)
    assert report["device"] == f"cuda:0 ({torch.cuda.get_device_name(0)})"
    assert report["gpuloader"]["peak_bytes"] > 0


def test_every_peer_delivers_to_the_gpu(monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    pipelines = dali.install(monkeypatch)
    assert main(["bench", "--workload", "tiny", "--samples", "5", "--batch-size", "2", "--json"]) == 0
    peers = json.loads(capsys.readouterr().out)["peers"]
    assert [peer["name"] for peer in peers] == ["pad_sequence", "pre-padded", "plain torch on flat values", "DALI"]
    assert set(pipelines[0].streams) == {torch.cuda.current_stream(0)}


@pytest.mark.parametrize(("workload", "peers"), [("augmented", 3), ("vocoder", 1)])
def test_peers_augment_and_crop_on_the_gpu(workload, peers, monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    assert main(["bench", "--workload", workload, "--samples", "3", "--batch-size", "2", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["peers"]) == peers


@pytest.mark.parametrize("workload", ["speech", "log-mel"])
def test_audio_workloads_deliver_to_the_gpu(workload, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 1)
    monkeypatch.setitem(sys.modules, "soxr", None)
    pipelines = dali.install(monkeypatch)
    (path := tmp_path / "lengths.txt").write_text("30\n9\n21\n")
    assert main(["bench", "--workload", workload, "--lengths", str(path), "--batch-size", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["device"].startswith("cuda")
    assert [peer["name"] for peer in report["peers"]] == ["DALI"]
    assert len(report["torch_workers_tried"]) > 1, report["notes"]
    assert set(pipelines[0].streams) == {torch.cuda.current_stream(0)}


def test_the_bandwidth_benchmark_gathers_from_every_home(mock, monkeypatch, capsys):
    monkeypatch.setattr(bandwidth, "ROUNDS", 1)
    with mock.counting() as calls:
        bandwidth.main(4, 2)
    report = json.loads(capsys.readouterr().out)
    assert (report["executor"], report["tts"].keys()) == ("cuda", report["asr"].keys())
    assert calls["kernel reads of pinned memory"]
    assert calls["cudaEventElapsedTime"]


def test_the_advice_for_a_cache_that_cannot_be_written_names_its_variable():
    assert "CUPY_CACHE_DIR" in _runtime.cupy_fix(PermissionError(13, "Permission denied", ".cupy"))
