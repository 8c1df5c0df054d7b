"""Ordering: no waiting on the batch path, and right batches however far the host runs ahead."""

import contextlib
from unittest.mock import patch

import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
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


def refuse(*args):
    raise RuntimeError("called a synchronizing CUDA operation")


@contextlib.contextmanager
def no_waiting():
    """torch's debug mode sees copies and streams, but neither events nor whole devices."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        with patch.object(torch.cuda.Event, "synchronize", refuse), patch.object(torch.cuda, "synchronize", refuse):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "wait",
    [
        lambda: torch.ones(1, device="cuda").item(),
        lambda: torch.cuda.current_stream().record_event().synchronize(),
        lambda: torch.cuda.synchronize(),
    ],
)
def test_the_check_for_waiting_can_fail(wait):
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting():
        wait()


@pytest.mark.usefixtures("each_executor")
@pytest.mark.parametrize("way", WAYS)
def test_an_epoch_never_waits_for_a_gpu_that_keeps_up(way):
    batches, count = iter(loader_for(way, shuffle=True)), 0
    for _ in range(len(batches)):
        torch.cuda.synchronize()
        with no_waiting():
            count += next(batches).batch_size
    assert count == 60


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("way", WAYS)
def test_the_host_runs_ahead_of_a_busy_gpu(way, mock):
    """It waits only to bound its memory, which data on the device does not need, and never for the latest step."""
    loader, steps = loader_for(way), []
    with mock.counting() as calls:
        for _ in loader:
            assert not any(step.query() for step in steps[-2:])
            torch.cuda._sleep(1)
            steps.append(torch.cuda.current_stream().record_event())
    assert calls["cudaStreamSynchronize"] == calls["cudaDeviceSynchronize"] == 0
    assert way != "device" or not calls["cudaEventSynchronize"]
    torch.cuda.synchronize()


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("way", ["pinned", "host", "streaming"])
def test_batches_do_not_pile_up_behind_a_busy_gpu(way, device):
    samples, fields = [torch.ones(1 << 18)] * 60, {"data": Field(home="host" if way == "streaming" else way)}
    loader = DataLoader(samples, fields=fields) if way == "streaming" else DataLoader(GPUDataset(samples, fields))
    addresses = set()
    for batch in loader:
        torch.cuda._sleep(20_000_000)
        addresses.add(batch.data_ptr())
    assert len(addresses) <= 10
    torch.cuda.synchronize()


@pytest.mark.parametrize("way", WAYS)
def test_inference_mode_leaves_no_mark_on_a_later_batch(way):
    batches = iter(loader_for(way))
    with torch.inference_mode():
        next(batches)
    assert [value.is_inference() for batch in batches for value in (batch.mel, batch.mel_lengths)] == [False] * 28


@pytest.mark.parametrize("way", [way for way in WAYS if way != "workers"])
def test_a_batch_cannot_be_taken_while_a_graph_is_captured(way, device):
    loader, total = loader_for(way), torch.zeros(1, device=device)
    batches = iter(loader)
    next(batches)
    takes = [batches.__next__, *([] if isinstance(loader.dataset, list) else [lambda: loader.dataset.batch([0])])]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        total += 1
        for take in takes:
            with pytest.raises(RuntimeError, match="every replay would use the same samples"):
                take()
    assert next(batches).speaker.tolist() == [4, 5, 6, 7]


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


def copies_by_a_consumer(way, *, slow):
    """Each batch's mels, as they were when a stream of the consumer's own came to them."""
    loader, stream, copies = loader_for(way), torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        for batch in loader:
            if slow:
                torch.cuda._sleep(20_000_000)
            assert (batch.mel.is_cuda, batch.speaker.is_cpu, batch.mel_lengths.is_cpu) == (True, True, True)
            copies.append(torch.empty_like(batch.mel).copy_(batch.mel))
        del batch, loader  # The store goes too, while its gathers may still be queued.
    _reusing = [torch.full((size,), 7.0, device="cuda") for size in range(128, 4096, 128)]
    stream.synchronize()
    return copies


EXPECTED = [corpora.collated(SAMPLES[at : at + 4])["mel"] for at in range(0, 60, 4)]


@pytest.mark.usefixtures("each_executor")
@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_consumer_on_a_stream_of_its_own(way, slow):
    oracle.assert_same(copies_by_a_consumer(way, slow=slow), EXPECTED)


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize(
    ("way", "removed", "lag"),
    [
        ("host", "cudaStreamWaitEvent", 1000),
        ("ready-made", "cudaStreamWaitEvent", 1000),
        ("host", "cudaEventSynchronize", 1000),
        ("ready-made", "record_stream", 0),
        ("device", "record_stream", 0),
    ],
)
def test_each_safeguard_is_needed(way, removed, lag, mock):
    without = patch.object(torch.Tensor, removed) if removed == "record_stream" else mock.ignoring(removed)
    with mock.setting("lag", lag), mock.ignoring("illegal accesses"):
        oracle.assert_same(copies_by_a_consumer(way, slow=not lag), EXPECTED)
        torch.cuda.empty_cache()
        with without:
            copies = copies_by_a_consumer(way, slow=not lag)
        torch.cuda.synchronize()
    assert not all(map(torch.equal, [copy.cpu() for copy in copies], EXPECTED))


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("waits", [True, False])
def test_a_pinned_field_is_unlocked_only_once_its_gathers_are_done(waits, mock):
    data = corpora.homed("pinned").upload()
    with mock.setting("lag", 1000), mock.ignoring("illegal accesses"), mock.counting() as calls:
        data.batch([0])
        with contextlib.nullcontext() if waits else mock.ignoring("cudaEventSynchronize"):
            del data
        torch.cuda.synchronize()
    assert (calls["cudaHostUnregister"], calls["illegal accesses"]) == (1, not waits)


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("end", ["dropped", "closed"])
def test_a_pinned_field_that_two_gpus_share_is_unlocked_once_both_are_done(end, second, mock):
    with mock.setting("lag", 1000), mock.ignoring("illegal accesses"), mock.counting() as calls:
        held = [GPUDataset([{"x": torch.ones(4)}] * 2, {"x": Field(home="pinned")}).upload()]
        held.append(held[0].map(dict))
        with torch.cuda.device(second), torch.cuda.stream(torch.cuda.Stream()):
            batches = [data.batch([0, 1]).x for data in held]
        for _ in range(2):
            held.pop().close() if end == "closed" else held.pop()
        for index in range(2):
            torch.cuda.synchronize(index)
    assert (calls["cudaHostRegister"], calls["cudaHostUnregister"], calls["illegal accesses"]) == (1, 1, 0)
    assert [(batch.device.index, batch.sum().item()) for batch in batches] == [(0, 8), (1, 8)]


@pytest.mark.parametrize("way", ["device", "pinned", "host", "streaming"])
def test_with_the_gpu_as_torchs_default_device(way, device):
    data = SAMPLES if way == "streaming" else corpora.homed(way, 60)
    with device:
        batches = list(DataLoader(data, 7, shuffle=True, **({"fields": corpora.FIELDS} if data is SAMPLES else {})))
    for batch in batches:
        assert (batch.mel.device, batch.speaker.is_cpu, batch.mel_lengths.is_cpu) == (device, True, True)
        oracle.assert_same(batch, corpora.collated([SAMPLES[n] for n in batch.speaker]))
