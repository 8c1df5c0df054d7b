"""A dataset that is already uploaded, as the source of another."""

import pytest
import torch
from torch.utils.data import Subset

from gpuloader import GPUDataset
from tests.support import corpora, oracle
from tests.support.columns import assert_as_rows


@pytest.mark.parametrize("home", ["device", "pinned", "host"])
@pytest.mark.parametrize("order", [range(3, 17), [19, 0, 12, 3, 3, 11] * 20])
def test_it_gives_what_its_rows_give_and_held_fields_stay_held(home, order, device):
    source = Subset(corpora.homed(home).upload() + corpora.homed(home, first=10).upload(), order)
    found = assert_as_rows(source, source.dataset.datasets[0].fields)
    assert found["origins"] == {"mel": device, "speaker": torch.device("cpu")}
    batch, samples = GPUDataset(source).batch([1, 0]), corpora.utterances() + corpora.utterances(first=10)
    assert (batch["mel"].device, batch["speaker"].device.type) == (device, "cpu")
    oracle.assert_same(batch["mel"], oracle.pad([samples[order[at]]["mel"] for at in (1, 0)], (1,), -11.5))
