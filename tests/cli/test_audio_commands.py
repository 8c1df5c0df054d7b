import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import GPUDataset
from gpuloader._saved.file import SavedFile
from gpuloader._tools.bench import own
from tests.support.audio import noise, record


@pytest.fixture
def clips():
    return [record(f"wavs/{n}.wav", noise(8000 * (n + 1), n), 8000) for n in range(4)]


def suspects(report):
    return {each["problem"]: [sample["file"] for sample in each["samples"]] for each in report["suspects"]}


@pytest.mark.parametrize("workers", [0, 2])
def test_inspect_reports_hours_rates_silence_and_clipping(run, clips, workers):
    record("wavs/0.wav", clips[3], 16000)
    record("wavs/1.wav", clips[1] / 1000, 8000)
    record("wavs/2.wav", np.clip(clips[2] * 9, -1, 1), 8000)
    record("wavs/3.wav", np.r_[1.0, -1.0, clips[3][2:]], 8000)
    Path("list.csv").write_text("id,text\n0,a\n1,b\n2,c\n3,d\n")
    arguments = ("inspect", "list.csv", "--file", "audio=wavs/{id}.wav", "--workers", workers)
    report = json.loads(run(*arguments, "--json"))
    rates = [{"rate": 8000, "samples": 3}, {"rate": 16000, "samples": 1}]
    times = {"hours": 11 / 3600, "shortest_seconds": 2, "longest_seconds": 4}
    assert report["audio"] == [{"field": "audio", **times, "sample_rate": 8000, "rates": rates}]
    assert suspects(report) == {"silent": ["wavs/1.wav"], "clipped": ["wavs/2.wav"], "other rate": ["wavs/0.wav"]}
    exec(report["code"], made := {})
    assert made["data"].lengths_of("audio").tolist() == [16000, 16000, 24000, 32000]
    assert report["memory"]["nbytes"] == 88000 * 4 + 4 * 8
    text = run(*arguments, "--sample-rate", 4000)
    assert "(0:00:11)" in text
    assert "8000 Hz (3 samples), 16000 Hz (1 sample), resampled to 4000 Hz" in text
    assert "clipped, 1 sample" in text
    assert "other rate" not in text


def test_errors_name_the_flags(run, clips, monkeypatch):
    assert "use --audio" in run("inspect", "wavs", status=1)
    record("wavs/4.wav", noise(99, channels=2), 16000)
    assert "use --channel" in run("pack", "wavs", "out", "--audio", status=1)
    assert "use --sample-rate" in run("pack", "wavs", "out", "--channel", 0, status=1)
    assert "--channel does not apply" in run("bench", "--channel", 0, status=2)
    assert "FIELD=TEMPLATE" in run("inspect", "wavs", "--file", "a.wav", status=2)
    assert "twice" in run("inspect", "wavs", "--file", "a=b", "--file", "a=c", status=2)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert "pip install soundfile soxr" in run("inspect", "wavs", "--audio", status=1)


def test_floats_are_packed_as_pcm_only_when_named(run, clips):
    assert "FIELD=int16" in run("pack", "wavs", "out", "--audio", "--storage-dtype", "int16", status=1)
    Path("list.jsonl").write_text("".join(f'{{"wav": "wavs/{n}.wav", "ids": [{n}]}}\n' for n in range(4)))
    run("pack", "list.jsonl", "out", "--audio", "--storage-dtype", "int16")
    assert [GPUDataset.load("out").fields[name].storage_dtype for name in ("ids", "audio")] == [torch.int16, None]


def test_inspect_and_bench_of_saved_pcm(run, clips):
    clips[1] = record("wavs/1.wav", clips[1] * 0, 8000)
    run("pack", "wavs", "out", "--audio", "--storage-dtype", "audio=int16")
    report = json.loads(run("inspect", "out", "--json"))
    assert [report["fields"][0][key] for key in ("dtype", "storage_dtype", "nbytes")] == ["float32", "int16", 160_000]
    assert suspects(report) == {"silent": ["wavs/1.wav"]}
    corpus = own.take(SavedFile.open("out"), 4, None, {}, 0)
    assert [corpus[n]["audio"].tolist() for n in range(4)] == [clip.tolist() for clip in clips]
    for arguments in (["out"], ["wavs", "--sample-rate", 4000, "--storage-dtype", "audio=int16"]):
        assert json.loads(run("bench", *arguments, "--samples", 3, "--json"))["samples"] == 3


def test_a_manifest_whose_recordings_would_be_left_as_text_is_not_packed(run, clips):
    Path("list.csv").write_text("wav,text\nwavs/0.wav,a\nwavs/1.wav,b\n")
    assert "Pass --audio" in run("pack", "list.csv", "text.safetensors", status=1)
    assert "Pass --audio" in run("inspect", "list.csv")
    assert "Pass --audio" not in run("pack", "list.csv", "audio.safetensors", "--audio")
