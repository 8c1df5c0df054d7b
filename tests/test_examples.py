"""The examples run as written, and their models learn."""

import re
import runpy
import wave

import numpy as np
import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


def run(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["quickstart.py", "vocoder.py", "tokens.py", "cuda_graphs.py", "distillation.py"])
def test_the_loss_falls(name, capsys):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run(name, capsys))]
    assert losses[-1] < losses[0] / 2


def test_the_causal_model_learns(capsys):
    pytest.importorskip("transformers")
    assert float(run("causal_lm.py", capsys).split()[-1]) < 1


def test_tacotron2_before_and_after(capsys):
    assert "The batches are equal" in run("tacotron2.py", capsys)


def test_digits_on_made_up_beeps(tmp_path, capsys, monkeypatch):
    pytest.importorskip("soundfile")
    rng = np.random.default_rng(0)
    for digit in range(3):
        for take in range(20):
            beep = np.sin(np.arange(rng.integers(800, 2400)) * (0.3 + 0.6 * digit))
            audio = np.pad(beep, 600) * 8000 + rng.normal(0, 100, len(beep) + 1200)
            with wave.open(str(tmp_path / f"{digit}_beep_{take}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(audio.astype("<i2").tobytes())
    monkeypatch.setattr("sys.argv", ["digits.py", str(tmp_path), "--epochs", "8"])
    assert "accuracy on 15 test recordings: 100.0%" in run("digits.py", capsys)


def test_tar_shards_stops_on_two_ranks_and_resumes_on_one(tmp_path):
    pytest.importorskip("soundfile")
    from tests.frameworks.support import torchrun

    def epochs(*arguments, ranks):
        printed = torchrun(ROOT / "examples" / "tar_shards.py", "beeps", *arguments, ranks=ranks, cwd=tmp_path)
        return [tuple(map(float, each)) for each in re.findall(r"epoch (\d): (\d+) of 120 .* loss (\S+)", printed)]

    ((_, before, _),), (rest, *later) = epochs("--steps=4", ranks=2), epochs(ranks=1)
    assert 0 < before < 120
    assert [each[:2] for each in (rest, *later)] == [(0, 120 - before), (1, 120), (2, 120)]
    assert later[-1][2] < 0.1
