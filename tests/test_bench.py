import dataclasses
import json

import pytest
import torch

from gpuloader import Field
from gpuloader._bench import compare
from gpuloader._bench.workloads import WORKLOADS
from gpuloader._cli import main


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(compare, "ROUNDS", 1)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_workload_is_checked_and_measured(workload, capsys):
    assert main(["bench", "--workload", workload, "--samples", "21", "--batch-size", "4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ratio"] == report["gpuloader"]["batches_per_second"] / report["torch"]["batches_per_second"]
    tried = report["torch_workers_tried"]
    assert str(report["torch_workers"]) == max(tried, key=tried.get)


def test_the_default_corpus_is_shaped_like_ljspeech(capsys):
    assert main(["bench", "--samples", "21"]) == 0
    printed = capsys.readouterr().out
    for expected in ("96 to 870 steps (median 583)", "executor", "batches/s", "memory", "set-up", "x as fast"):
        assert expected in printed


def test_loaders_that_disagree_fail_the_benchmark(monkeypatch, capsys):
    wrong = dataclasses.replace(WORKLOADS["tokens"], fields={"x": Field(pad_value=1)})
    monkeypatch.setitem(WORKLOADS, "tokens", wrong)
    assert main(["bench", "--workload", "tokens", "--samples", "9"]) == 1
    assert "field 'x' of batch 0 differs" in capsys.readouterr().err


def test_lengths_from_a_file(tmp_path, capsys):
    path = tmp_path / "lengths.txt"
    path.write_bytes(b"\xef\xbb\xbf3\r\n\r\n 9 \r\n5\r\n")
    assert main(["bench", "--lengths", str(path)]) == 0
    assert "3 samples of 3 to 9 steps" in capsys.readouterr().out
    path.write_text("3\nfour\n")
    assert main(["bench", "--lengths", str(path)]) == 1
    assert "line 2: found 'four'" in capsys.readouterr().err


def test_a_missing_device_is_an_error_not_a_fall_back(capsys):
    assert main(["bench", "--device", f"cuda:{torch.cuda.device_count()}"]) == 1
    assert "asks for device" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["bench", "--samples", "0"], ["bench", "--workload", "images"]])
def test_bad_usage(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2
