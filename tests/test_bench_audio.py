"""The benchmark's audio workloads: that the peers do the job, and that the check catches one that does not."""

import json
import random
import sys

import numpy as np
import pytest
import torch

from benchmarks import log_mel
from benchmarks.workloads import lengths_of
from gpuloader._runtime import CPU
from gpuloader._tools.bench import audio_collate, augmentation, chain, checks, compare, contenders
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus
from gpuloader._tools.cli import main
from gpuloader.transforms import AddNoise
from tests.support import dali

SPEECH = WORKLOADS["speech"].chain


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs a workload for one round with no workers, checks its status, and returns all that it printed."""
    random.seed(0)  # In one run of 50, the masks of so few clips all hide the hum.
    monkeypatch.setattr(compare, "ROUNDS", 1)
    monkeypatch.setattr(compare, "shared_memory_shortage", lambda workers, sizes: workers and "not in this test")

    def run(workload, *options, lengths=(60, 3, 41, 4, 17), status=0):
        (path := tmp_path / "lengths.txt").write_text("\n".join(map(str, lengths)))
        found = main(["bench", "--workload", workload, "--lengths", str(path), "--batch-size", "2", *options])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.mark.parametrize(("workload", "claim"), [("speech", "only for lengths"), ("log-mel", "within 0.01")])
def test_the_report_claims_what_was_checked(workload, claim, bench, monkeypatch):
    dali.install(monkeypatch)
    report = json.loads(bench(workload, "--json", "--training-step"))
    assert [peer["name"] for peer in report["peers"]] == ["DALI"]
    assert (claim in report["checked"], "equal" in report["checked"]) == (True, False)
    assert report["gpuloader"]["data_bytes"] < 0.6 * report["torch"]["data_bytes"]
    assert any("DALI resamples" in note for note in report["notes"]) == (workload == "speech")
    assert 0 < report["peers"][0]["waiting_share"] < 1


def test_speech_runs_without_soxr_and_says_so(bench, monkeypatch):
    for name in ("soxr", "soundfile"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "as soxr is not installed" in bench("speech")


def test_clips_too_short_for_the_peers_are_refused(bench):
    assert "clips of 3 frames or more" in bench("speech", lengths=(9, 2), status=1)


def spoil(monkeypatch, owner, name, wrong):
    """`wrong` gets the right function before that one's arguments."""
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: wrong(right, *arguments))


@pytest.mark.parametrize(
    ("workload", "name", "wrong", "words"),
    [
        ("speech", "mixed", lambda right, wave, noise, level: wave, "a bin is off"),
        ("speech", "mixed", lambda right, wave, noise, level: right(wave, noise, 1.2 * level), "a bin is off"),
        ("speech", "by_matrix", lambda right, wave, speed: wave, "fit no speed"),
        ("speech", "by_matrix", lambda right, wave, speed: np.resize(wave, len(right(wave, speed))), "a bin is off"),
        ("speech", "_standardised", lambda right, mel: mel - mel.mean(0), "a bin is off"),
        ("speech", "_standardised", lambda right, mel: 0 * mel, "more is masked"),
        ("speech", "_standardised", lambda right, mel: mel * torch.nan, "off by nan"),
        ("speech", "_standardised", lambda right, mel: right(mel)[:, 1:], "79 bins, not 80"),
        ("speech", "_emphasised", lambda right, wave: wave, "a bin is off"),
        ("speech", "pad_sequence", lambda right, mels: right(mels, True, 1e-6), "a value is off"),
        ("log-mel", "pad_sequence", lambda right, mels: right([mel + 0.02 for mel in mels], True), "a value is off"),
        ("log-mel", "pad_sequence", lambda right, mels: right(mels, True)[..., 1:], "wrong dtype, device or shape"),
    ],
)
def test_a_wrong_collate_fails_the_benchmark(workload, name, wrong, words, bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    spoil(monkeypatch, audio_collate, name, wrong)
    printed = bench(workload, status=1)
    assert "torch, 0 workers" in printed
    assert words in printed


@pytest.mark.parametrize(("workload", "name"), [("speech", "normalize"), ("log-mel", "to_decibels")])
def test_a_wrong_pipeline_fails_the_benchmark(workload, name, bench, monkeypatch):
    right = getattr(dali, name)

    def wrong(*arguments, **options):
        return right(*arguments, **options) + 0.1

    wrong.__name__ = name
    monkeypatch.setattr(dali, name, wrong)
    dali.install(monkeypatch)
    assert "'DALI' is wrong" in bench(workload, status=1)


def test_gpuloader_is_checked_too(bench, monkeypatch):
    monkeypatch.setattr(chain, "AddNoise", lambda noise, **options: AddNoise(noise, p=0))
    assert "'gpuloader' is wrong" in bench("speech", status=1)


@pytest.mark.parametrize(
    ("owner", "name", "lazy"),
    [
        (augmentation, "mask", lambda right, mel: None),
        (chain.Augmentation, "draw", lambda right, *arguments: right(*arguments)._replace(speed=1)),
    ],
)
def test_a_peer_that_leaves_out_a_draw_fails_the_check(owner, name, lazy, monkeypatch):
    spoil(monkeypatch, owner, name, lazy)
    setting = Corpus(WORKLOADS["speech"], [90] * 100), 50, CPU
    with pytest.raises(checks.WrongBatch, match="never drew"):
        checks.Checker(*setting).check(contenders.torch_loader(*setting), contenders.torch_loader)


def test_peers_draw_as_gpuloader_does_by_default():
    settings = SPEECH.augmentation
    assert {"snr_db": settings.snr_db, "p": settings.p} == AddNoise.__init__.__kwdefaults__
    noise = settings.noise([torch.zeros(100)])
    speeds, recordings, _, levels = np.array([settings.draw(noise) for _ in range(6000)]).T
    assert [np.mean(speeds == each) for each in (0.9, 1, 1.1)] == pytest.approx([1 / 3] * 3, abs=0.04)
    assert np.mean(recordings >= 0) == pytest.approx(0.5, abs=0.04)
    assert np.quantile(-20 * np.log10(levels), [0, 0.5, 1]) == pytest.approx([10, 15, 20], abs=0.4)


@pytest.mark.parametrize("name", log_mel.RATES)
def test_the_collate_follows_every_recipe(name, monkeypatch):
    each = chain.Chain(name, log_mel.RATES[name])
    setting = log_mel.corpus_of(each, [50, 31, 44]), 3, CPU
    log_mel.check("torch", contenders.torch_loader(*setting), contenders.ours(*setting))
    monkeypatch.setitem(vars(each), "window", np.roll(each.window, 50))
    with pytest.raises(SystemExit, match="from gpuloader's on average"):
        log_mel.check("torch", contenders.torch_loader(*setting), contenders.ours(*setting))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the peak")
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_peak_memory_sees_what_a_transform_frees_again(ones):
    def wasteful(batch):
        ones(100 * batch["audio"].numel())
        return batch

    assert log_mel.growth_over_batch(Corpus(WORKLOADS["log-mel"], [400, 400]), [wasteful]) > 50


def test_real_lengths_are_spread_over_the_file(tmp_path):
    (tmp_path / "ljspeech_frames.txt").write_text("\n".join(map(str, range(3200))))
    assert lengths_of("speech", tmp_path) == list(range(0, 3200, 10))
    assert len(lengths_of("tts", tmp_path)) == 3200
