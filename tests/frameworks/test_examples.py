"""The examples run as written."""

from tests.frameworks.support import job, torchrun
from tests.support.processes import ROOT


def test_the_lightning_example_learns(tmp_path):
    printed = job(ROOT / "examples" / "lightning_classifier.py", cwd=tmp_path)
    assert float(printed.rpartition("accuracy: ")[2].split()[0]) > 0.9


def test_the_torchrun_example_learns(tmp_path):
    printed = torchrun(ROOT / "examples" / "torchrun_classifier.py", cwd=tmp_path)
    assert float(printed.rpartition("epoch 2: loss ")[2]) < 0.3
