"""Threads, forks, spawning, and what is left behind."""

import concurrent.futures
import gc
import multiprocessing
import os
import pickle
import threading
import tracemalloc

import pytest
import torch

from gpuloader import DataLoader, GPUDataset, MemoryPlanError
from tests.dataset.test_sources import Lazy
from tests.support import corpora, oracle

SAMPLES = corpora.utterances()


def test_iterators_of_one_loader_do_not_disturb_each_other():
    for loader in (DataLoader(corpora.resident(), 3), DataLoader(SAMPLES, 3, fields=corpora.FIELDS)):
        for first, second in zip(loader, loader, strict=True):
            oracle.assert_same(first, second)


def test_threads_share_a_dataset_until_it_is_closed():
    data = GPUDataset([torch.full((50_000 + n,), float(n)) for n in range(16)], device="cpu")
    started = threading.Barrier(5, timeout=60)

    def until_closed():
        for epoch in range(100_000):
            for number, batch in enumerate(DataLoader(data, 2)):
                assert batch[:, 0].tolist() == batch[:, 49_999].tolist() == [2 * number, 2 * number + 1]
            if epoch == 20:
                started.wait()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        threads = [pool.submit(until_closed) for _ in range(4)]
        started.wait()
        data.close()
    assert ["is closed" in str(thread.exception()) for thread in threads] == [True] * 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_torchs_workers_are_served_by_a_cpu_dataset(method):
    data = corpora.resident().upload()
    (batch,) = torch.utils.data.DataLoader(
        data, 10, num_workers=1, collate_fn=data.collate, multiprocessing_context=method
    )
    oracle.assert_same(batch, corpora.collated(SAMPLES))
    oracle.assert_same(data.batch(range(10)), batch)


def test_streaming_with_spawned_workers():
    (batch,) = DataLoader(SAMPLES, 10, num_workers=1, multiprocessing_context="spawn", fields=corpora.FIELDS)
    oracle.assert_same(batch, corpora.collated(SAMPLES))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_loader_in_use_pickles_with_its_additions(streaming):
    options = {"fields": corpora.FIELDS, "bucket_by": [each["mel"].shape[1] for each in SAMPLES]} if streaming else {}
    loader = DataLoader(
        SAMPLES if streaming else corpora.resident(), 3, True, max_tokens=20, crop={"mel": 6}, **options
    )
    list(loader)
    oracle.assert_same(list(pickle.loads(pickle.dumps(loader))), list(loader))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
@pytest.mark.parametrize(
    ("make", "epochs"),
    [
        (lambda: DataLoader(corpora.resident(), 2, True, crop={"mel": 3}), 1000),
        (lambda: DataLoader(SAMPLES, 2, True, fields=corpora.FIELDS), 1000),
        (lambda: DataLoader(SAMPLES, 2, num_workers=1, persistent_workers=True, fields=corpora.FIELDS), 1000),
        (lambda: DataLoader(SAMPLES, 2, num_workers=1, fields=corpora.FIELDS), 20),
    ],
    ids=["resident", "streaming", "persistent workers", "workers"],
)
def test_abandoned_iterators_leak_nothing(make, epochs):
    def abandon(count):
        for _ in range(count):
            next(iter(loader))
        for thread in threading.enumerate():  # A queue's feeder ends a moment after its queue is closed.
            if not loader.persistent_workers and thread.name == "QueueFeederThread":
                thread.join(5)
        gc.collect()
        return {
            "threads": threading.active_count(),
            "children": len(multiprocessing.active_children()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "bytes": tracemalloc.get_traced_memory()[0],
        }

    loader = make()
    loader.worker_init_fn = lambda _: tracemalloc.stop()  # A forked worker would go on tracing, which is slow.
    gc.collect()
    tracemalloc.start()
    try:
        before, after = abandon(20), abandon(epochs)
    finally:
        tracemalloc.stop()
    assert after["threads"] <= before["threads"]
    assert after["children"] <= before["children"]
    assert after["descriptors"] - before["descriptors"] < 10  # Batches that a live worker has fetched ahead hold a few.
    assert after["bytes"] - before["bytes"] < 300_000


def test_a_read_that_runs_out_of_memory_says_how_much_it_needs():
    def sample(index):
        if index == 7:
            raise MemoryError
        return {"mel": torch.zeros(1 << 20)}

    with pytest.raises(
        MemoryPlanError, match=r"(?s)after reading 7 of 100.*mel +29,360,128 +419,430,400.*storage_dtype"
    ):
        GPUDataset(Lazy(sample, 100))


@pytest.mark.parametrize("limit", [1.5, -1, "2GB", True])
def test_a_memory_limit_that_is_neither_bytes_nor_a_share(limit):
    with pytest.raises(ValueError, match="memory_limit must be"):
        GPUDataset([1], memory_limit=limit)
