import json

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads import summary
from gpuloader import Field, GPUDataset
from gpuloader._tools.bench import augmentation, compare, contenders
from gpuloader._tools.bench.report import Report, Result, plot
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus
from gpuloader._tools.cli import bench, main

FLAT = "plain torch on flat values"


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
    assert (FLAT in [peer["name"] for peer in report["peers"]]) == (not WORKLOADS[workload].chain), report["notes"]
    assert len(tried) > 1, report["notes"]


def test_the_default_corpus_is_shaped_like_ljspeech(capsys):
    assert main(["bench", "--samples", "21"]) == 0
    printed = capsys.readouterr().out
    for expected in ("96 to 870 steps (median 583)", "executor", "batches/s", "memory", "set-up", "x as fast"):
        assert expected in printed


def test_loaders_that_disagree_fail_the_benchmark(monkeypatch, capsys):
    wrong = {"x": Field(axis=0, pad_value=1)}
    monkeypatch.setattr(contenders, "GPUDataset", lambda samples, _, **options: GPUDataset(samples, wrong, **options))
    assert main(["bench", "--workload", "tokens", "--samples", "9"]) == 1
    assert "'gpuloader' is wrong: field 'x' of batch 0 differs" in capsys.readouterr().err


def test_lengths_from_a_file(tmp_path, capsys):
    path = tmp_path / "lengths.txt"
    path.write_bytes(b"\xef\xbb\xbf3\r\n\r\n 9 \r\n5\r\n")
    assert main(["bench", "--lengths", str(path)]) == 0
    assert "3 samples of 3 to 9 steps" in capsys.readouterr().out
    path.write_text("3\nfour\n")
    assert main(["bench", "--lengths", str(path)]) == 1
    assert "line 2: found 'four'" in capsys.readouterr().err


def test_peers_the_limit_the_training_step_and_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "bench.svg"
    arguments = ["--workload", "tiny", "--samples", "50", "--training-step", "--plot", str(picture), "--json"]
    assert main(["bench", *arguments]) == 0
    report = json.loads(capsys.readouterr().out)
    peers = {peer["name"]: peer for peer in report["peers"]}
    assert ("DALI" in peers) != any("Skipped DALI: it is not installed" in note for note in report["notes"])
    assert peers["pre-padded"]["data_bytes"] > peers["pad_sequence"]["data_bytes"] == report["torch"]["data_bytes"]
    assert all(0 < each["waiting_share"] < 1 for each in (report["gpuloader"], report["torch"], *peers.values()))
    assert all(name in picture.read_text() for name in ("gpuloader", "plain copy", *peers))


def test_when_time_is_short_three_rounds_are_run_and_the_report_says_so(monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROUNDS", 7)
    monkeypatch.setattr(bench, "_SECONDS", 0)
    assert main(["bench", "--workload", "tokens", "--samples", "9"]) == 0
    printed = capsys.readouterr().out
    for expected in ("best of 3 interleaved", "--all-rounds runs all 7", "so few batches"):
        assert expected in printed


def test_the_training_step_refuses_empty_samples(tmp_path, capsys):
    (tmp_path / "lengths.txt").write_text("0\n5\n")
    assert main(["bench", "--workload", "tts", "--lengths", str(tmp_path / "lengths.txt"), "--training-step"]) == 1
    assert "empty samples of 'x'" in capsys.readouterr().err


def test_a_peer_that_pads_wrongly_fails_the_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "pad_sequence", lambda tensors, first, value: pad_sequence(tensors, first, 7))
    assert main(["bench", "--workload", "asr", "--samples", "4"]) == 1
    assert "'pad_sequence' is wrong" in capsys.readouterr().err


@pytest.mark.parametrize("lengths", ["0 0 0", "1", "0 1 2 31 32 33 90"])
@pytest.mark.parametrize("workload", ["six-fields", "asr", "vocoder", "augmented"])
def test_flat_values_serve_empty_and_short_samples(workload, lengths, tmp_path, capsys):
    (path := tmp_path / "lengths.txt").write_text(lengths.replace(" ", "\n"))
    assert main(["bench", "--workload", workload, "--lengths", str(path), "--batch-size", "2", "--json"]) == 0
    assert FLAT in [peer["name"] for peer in json.loads(capsys.readouterr().out)["peers"]]


def test_flat_values_crop_at_every_start():
    peer = contenders.flat_values(Corpus(WORKLOADS["vocoder"], [35] * 200), 200, torch.device("cpu"))
    assert set(next(iter(peer))["mel"][:, 0, 0].tolist()) == {0, 1, 2, 3}


def test_flat_values_that_are_left_unmasked_fail_the_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(torch.Tensor, "masked_fill_", lambda tensor, mask, value: tensor)
    assert main(["bench", "--workload", "tokens", "--samples", "4"]) == 1
    assert f"{FLAT!r} is wrong" in capsys.readouterr().err


@pytest.mark.parametrize("make", ["ours", "torch_loader", "device_tensors", "pre_padded", "flat_values"])
def test_every_loader_masks_as_much_as_the_others(make):
    """Two bands of 0 to 27 in 80 bins cover 31% on average, and two stretches of 0 to 10 in 50 steps 19%."""
    loader = getattr(contenders, make)(Corpus(WORKLOADS["augmented"], [50] * 1000), 1000, torch.device("cpu"))
    zeros = next(iter(loader))["x"] == 0
    assert zeros.all(2).float().mean() == pytest.approx(0.306, abs=0.025)
    assert zeros.all(1).float().mean() == pytest.approx(0.189, abs=0.02)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda mels: mels.mul_(1.001), id="another scale"),
        pytest.param(lambda mels: mels[:, :60].zero_(), id="too many bins"),
        pytest.param(lambda mels: mels[:, :, :90].zero_(), id="too many steps"),
        pytest.param(lambda mels: mels[:, ::2, ::2].zero_(), id="scattered zeros"),
        pytest.param(lambda mels: mels[:, :, -1].add_(1), id="padding"),
    ],
)
def test_a_wrong_augmentation_fails_the_benchmark(spoil, monkeypatch, capsys):
    right = augmentation.whole_batch
    monkeypatch.setattr(augmentation, "whole_batch", lambda mels, lengths: (right(mels, lengths), spoil(mels)))
    assert main(["bench", "--workload", "augmented", "--samples", "3"]) == 1
    assert "'pad_sequence' is wrong" in capsys.readouterr().err


def report_of(ours, theirs=(10, 11), flat=(90, 100)):
    rates = {
        "gpuloader": ours,
        "torch, 0 workers": theirs,
        "pad_sequence": (1, 2),
        FLAT: flat,
        "plain copy": (900, 999),
    }
    results = [Result(name, 1, None, 0, rates=list(each)) for name, each in rates.items()]
    return Report("cpu", "host", "a reason", 1, {0: 10}, results, [], "Nothing was checked.")


@pytest.mark.parametrize(
    ("ours", "verdict", "words"),
    [
        ((101, 150), "faster", "gpuloader is faster"),
        ((50, 89), "slower", "gpuloader is slower"),
        ((100, 300), "unclear", "too wide to tell which is faster"),
        ((20, 95), "unclear", "too wide to tell which is faster"),
        ((300,), "unclear", "too wide to tell which is faster"),
    ],
)
def test_the_verdict_is_against_the_fastest_peer(ours, verdict, words):
    report, ratio = report_of(ours), max(ours) / 100
    found = report.as_json()
    assert (found["fastest_peer"], found["ratio_to_fastest_peer"], found["verdict"]) == (FLAT, ratio, verdict)
    assert found["ratio"] == max(ours) / 11
    assert f"{ratio:.2f}x as fast as that of the fastest peer ({FLAT})" in report.text()
    assert words in report.text()


def test_torch_may_be_the_fastest_peer_in_the_table_and_the_picture(tmp_path):
    reports = {"a": report_of((300, 400), theirs=(150, 200)), "b": report_of((95, 120))}
    assert [" ".join(line.split()) for line in summary(reports).splitlines()[1:]] == [
        "a torch, 0 workers 400 200 2.00x faster",
        f"b {FLAT} 120 100 1.20x too much spread to tell",
    ]
    pytest.importorskip("matplotlib")
    plot(reports, str(tmp_path / "bench.svg"))
    for expected in ("2.00x the fastest peer: faster", "1.20x the fastest peer: too much spread to tell"):
        assert expected in (tmp_path / "bench.svg").read_text()


def test_a_missing_device_is_an_error_not_a_fall_back(capsys):
    assert main(["bench", "--device", f"cuda:{torch.cuda.device_count()}"]) == 1
    assert "asks for device" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["bench", "--samples", "0"], ["bench", "--workload", "images"]])
def test_bad_usage(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2
