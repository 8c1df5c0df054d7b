"""Data that does not fit."""

import contextlib
from unittest import mock

import pytest
import torch

from gpuloader import Field, GPUDataset, MemoryPlanError
from tests.standins import SIMULATED
from tests.support import corpora, oracle

MB = 1 << 20


@contextlib.contextmanager
def only(nbytes, device):
    """Let torch allocate just so much more."""
    if SIMULATED:
        from tests.standins.device import Machine

        with mock.patch.object(Machine, "capacity", torch.cuda.memory_allocated(device) + nbytes):
            yield
        return
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + nbytes) / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def test_running_out_leaves_the_dataset_whole_and_the_device_as_it_was(device):
    samples = [{"small": torch.full((MB,), n), "large": torch.full((10 * MB,), float(n))} for n in range(3)]
    data, before = GPUDataset(samples, memory_limit=10**12), torch.cuda.memory_allocated(device)
    with only(80 * MB, device), pytest.raises(MemoryPlanError) as caught:
        data.batch([0])
    assert isinstance(caught.value, torch.cuda.OutOfMemoryError)
    for expected in ("at field 'large'", "150,994,944 bytes are needed", "are free", "25,165,824", "storage_dtype"):
        assert expected in str(caught.value)
    assert torch.cuda.memory_allocated(device) == before
    oracle.assert_same(data.batch([2]), {name: value[None] for name, value in samples[2].items()})


def test_what_exceeds_the_limit_stays_on_the_host_and_gives_the_same_batches(device):
    samples = corpora.utterances()
    data = GPUDataset(samples, {"mel": Field(pad_value=-11.5)}, memory_limit=0.0)
    with pytest.warns(UserWarning, match="'mel'.*memory_limit leaves only") as caught:
        batches = [data.batch(range(10)) for _ in range(2)]
    assert len(caught) == 1
    assert batches[1].mel.device == device
    oracle.assert_same(batches[1], corpora.collated(samples))


def test_closing_gives_the_memory_back(device):
    before = torch.cuda.memory_allocated(device)
    with GPUDataset([torch.ones(MB)]).upload():
        assert torch.cuda.memory_allocated(device) >= before + 4 * MB
    assert torch.cuda.memory_allocated(device) <= before
