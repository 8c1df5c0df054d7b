"""Ordering: no waiting on the batch path, and right batches however far the host runs ahead."""

import contextlib

import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
from tests.standins import SIMULATED
from tests.support import corpora, oracle

SAMPLES = corpora.utterances(60)


def loader_for(way, **options):
    if way == "streaming":
        return DataLoader(SAMPLES, 4, fields=corpora.FIELDS, **options)
    if way == "workers":
        return DataLoader(SAMPLES, 4, num_workers=2, fields=corpora.FIELDS, **options)
    if way == "ready-made":
        held = {"speaker": Field(device="cpu"), "mel_lengths": Field(device="cpu")}
        return DataLoader(SAMPLES, 4, collate_fn=corpora.collated, fields=held, **options)
    return DataLoader(corpora.homed(way, 60).upload(), 4, **options)


WAYS = ["device", "pinned", "host", "streaming", "workers", "ready-made"]


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_check_for_waiting_can_fail(device):
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting():
        torch.ones(1, device=device).item()


@pytest.mark.usefixtures("each_executor")
@pytest.mark.parametrize("way", WAYS)
def test_an_epoch_never_waits_for_the_gpu(way):
    loader = loader_for(way, shuffle=True)
    with no_waiting():
        batches = list(loader)
    assert sum(batch.batch_size for batch in batches) == 60


@pytest.mark.parametrize("lengths_device", ["cpu", "same"])
def test_crops_sorting_and_transforms_never_wait(lengths_device):
    data = GPUDataset(SAMPLES, {"mel": Field(lengths_device=lengths_device, pad_side="left")}).upload()
    steps = [Normalize("mel"), Normalize("mel", mean=[0.0] * 4, std=2.0), SpecAugment("mel", freq_width=2)]

    def transform(batch):
        for step in steps:
            batch = step(batch)
        return batch

    loader = DataLoader(data, max_tokens=40, crop={"mel": 9}, sort_within_batch="mel", transform=transform)
    with no_waiting():
        assert sum(batch.batch_size for batch in loader) == 60


@pytest.mark.usefixtures("each_executor")
@pytest.mark.parametrize("way", WAYS)
def test_a_slow_consumer_on_a_stream_of_its_own(way, device):
    loader, stream, copies = loader_for(way), torch.cuda.Stream(device), []
    with torch.cuda.stream(stream):
        for batch in loader:
            if not SIMULATED:  # The stand-in takes every stream to be slow.
                torch.cuda._sleep(20_000_000)
            assert (batch.mel.device, batch.speaker.is_cpu, batch.mel_lengths.is_cpu) == (device, True, True)
            copies.append(batch.mel.clone())
        del batch, loader  # The store goes too, while its gathers may still be queued.
    torch.full((1 << 16,), 7.0, device=device)
    stream.synchronize()
    oracle.assert_same(copies, [corpora.collated(SAMPLES[at : at + 4])["mel"] for at in range(0, 60, 4)])


@pytest.mark.parametrize("way", ["device", "pinned", "host", "streaming"])
def test_with_the_gpu_as_torchs_default_device(way, device):
    data = SAMPLES if way == "streaming" else corpora.homed(way, 60)
    with device:
        batches = list(DataLoader(data, 7, shuffle=True, **({"fields": corpora.FIELDS} if data is SAMPLES else {})))
    for batch in batches:
        assert (batch.mel.device, batch.speaker.is_cpu, batch.mel_lengths.is_cpu) == (device, True, True)
        oracle.assert_same(batch, corpora.collated([SAMPLES[n] for n in batch.speaker]))
