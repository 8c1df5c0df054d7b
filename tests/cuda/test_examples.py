"""Whole programs on the GPU: the examples, and an epoch over real mels."""

import re

import numpy as np
import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.sources import read
from tests.support import oracle
from tests.support.processes import REAL_DATA
from tests.test_examples import test_digits_on_made_up_beeps, test_tacotron2_before_and_after, test_the_loss_falls

__all__ = ["test_digits_on_made_up_beeps", "test_tacotron2_before_and_after", "test_the_loss_falls"]


@pytest.mark.usefixtures("second")
def test_the_examples_for_several_gpus_learn(tmp_path):
    pytest.importorskip("lightning")
    from tests.frameworks.support import job, torchrun
    from tests.support.processes import ROOT

    printed = job(ROOT / "examples" / "lightning_classifier.py", cwd=tmp_path, gpus="0,1")
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.9
    printed = torchrun(ROOT / "examples" / "torchrun_classifier.py", cwd=tmp_path, gpus="0,1")
    assert float(printed.rpartition("epoch 2: loss ")[2]) < 0.3


@pytest.mark.skipif(not (REAL_DATA / "vctk_mels").exists(), reason="needs the real data")
@pytest.mark.usefixtures("each_executor")
@pytest.mark.parametrize("home", ["device", "pinned", "host"])
def test_an_epoch_over_real_mels(home, device):
    data = GPUDataset(read(REAL_DATA / "vctk_mels"), {"data": Field(pad_value=-11.5, home=home)})
    batches = list(DataLoader(data, 6, shuffle=True))
    assert sum(batch.batch_size for batch in batches) == 20
    for batch in batches:
        mels = [torch.from_numpy(np.load(REAL_DATA / "vctk_mels" / path)) for path in batch.path]
        assert batch.data.device == device
        oracle.assert_same(batch.data, oracle.pad(mels, (0,), -11.5))
        assert batch.data_lengths.tolist() == list(map(len, mels))
