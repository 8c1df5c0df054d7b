"""Forking, spawning and exiting with data on the GPU."""

import multiprocessing
import pickle
import weakref

import pytest
import torch

from gpuloader import GPUDataset, _runtime
from tests.support import corpora, oracle, processes

forking = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


@forking
@pytest.mark.parametrize("uploaded", [False, True])
def test_a_forked_worker_gets_a_clear_error(uploaded):
    data = corpora.homed("pinned")
    if uploaded:
        data.upload()
    batches = iter(
        torch.utils.data.DataLoader(data, num_workers=1, collate_fn=data.collate, multiprocessing_context="fork")
    )
    with pytest.raises(RuntimeError, match=r"forked process cannot use.*num_workers=0"):
        next(batches)
    batches._shutdown_workers()
    assert data.batch([0]).batch_size == 1


@forking
def test_a_forked_worker_is_served_by_a_cpu_dataset(device):
    torch.ones(1, device=device)
    data = corpora.resident().upload()
    (batch,) = torch.utils.data.DataLoader(
        data, 10, num_workers=1, collate_fn=data.collate, multiprocessing_context="fork"
    )
    oracle.assert_same(batch, corpora.collated(corpora.utterances()))


@pytest.mark.parametrize("home", ["device", "pinned"])
@pytest.mark.usefixtures("no_garbage")
def test_a_pickled_dataset_starts_on_the_host_again(home, device):
    with corpora.homed(home).upload() as data:
        pickled = pickle.dumps(data)
    before, twin = torch.cuda.memory_allocated(device), pickle.loads(pickled)
    assert torch.cuda.memory_allocated(device) == before
    assert twin.batch([0]).mel.device == device
    oracle.assert_same(twin.batch(range(10)), corpora.collated(corpora.utterances()))


def test_a_source_that_mixes_devices_keeps_them(device):
    samples = [{"x": torch.ones(n).to(device), "y": torch.tensor(n), "z": n} for n in (1, 2)]
    batch = GPUDataset(samples).batch([0, 1]).to(device)
    assert [batch[name].device.type for name in "xyz"] == [device.type, "cpu", device.type]


def test_leaving_in_mid_epoch_or_from_a_forked_child_prints_nothing():
    done = processes.script(
        """
        import os, threading, warnings
        from gpuloader import DataLoader
        from tests.support import corpora

        warnings.filterwarnings("ignore", category=DeprecationWarning)
        datasets = [corpora.homed(home) for home in ("device", "pinned", "host")]
        epochs = [iter(DataLoader(data, 2)) for data in datasets]
        epochs.append(iter(DataLoader(corpora.utterances(), 2, fields=corpora.FIELDS)))
        kept = [next(epoch) for epoch in epochs]
        if hasattr(os, "fork"):
            if os.fork() == 0:
                datasets[1].close()
                os._exit(0)
            assert os.wait()[1] == 0
        assert next(epochs[1]).speaker.tolist() == [2, 3]
        streamed = iter(DataLoader(corpora.utterances(99), num_workers=2, prefetch_factor=40, fields=corpora.FIELDS))
        next(streamed)
        threading.Thread.start = None  # Python 3.12 starts no thread at exit.
        """
    )
    assert (done.stdout, done.stderr) == ("", "")


@forking
def test_a_forked_child_may_collect_close_and_exit_with_our_tensors_alive():
    done = processes.script(
        """
        import gc, os, sys, torch, warnings
        from gpuloader import DataLoader
        from tests.cuda.test_streams import WAYS, loader_for

        warnings.filterwarnings("ignore", category=DeprecationWarning)
        gc.disable()
        loaders = [loader_for(way) for way in WAYS if way != "workers"]
        with torch.cuda.stream(torch.cuda.Stream()):
            garbage = [list(loader) for loader in loaders]
        epochs = [iter(loader) for loader in loaders]
        kept = [next(epoch).mel.detach()[0] for epoch in epochs]
        garbage.append(garbage)
        del garbage

        def close():
            for loader in loaders[:3]:
                loader.dataset.close()

        for action in (gc.collect, close, kept.clear, epochs.clear, loaders.clear, sys.exit):
            if os.fork() == 0:
                action()
                os._exit(0)
            assert os.wait()[1] == 0, action
        assert [next(epoch).speaker.tolist() for epoch in epochs] == [[4, 5, 6, 7]] * 5
        """
    )
    assert (done.stdout, done.stderr) == ("", "")


@forking
def test_streaming_workers_are_forked_again_after_events_were_freed():
    processes.script(
        """
        import torch
        from gpuloader import DataLoader

        loader = DataLoader([torch.ones(4)] * 40, 4, num_workers=2, device="cuda", multiprocessing_context="fork")
        assert [sum(batch.is_cuda for batch in loader) for _ in range(3)] == [10] * 3
        """
    )


@forking
def test_a_forked_rank_may_upload_what_its_parent_built():
    processes.script(
        """
        import os
        from tests.support import corpora, oracle

        data = corpora.homed("device")
        if os.fork() == 0:
            batch = data.batch(range(10))
            oracle.assert_same(batch, corpora.collated(corpora.utterances()))
            os._exit(not batch.mel.is_cuda)
        assert os.wait()[1] == 0
        """
    )


def test_an_event_that_is_freed_is_forgotten(monkeypatch, device):
    monkeypatch.setattr(_runtime, "_calling_cuda_when_freed", watched := set())
    event = _runtime.record_event(device)
    assert len(watched) == 1
    del event
    assert len(watched) == 0


def test_memory_that_a_child_inherits_outlives_its_tensor(monkeypatch, device):
    monkeypatch.setattr(_runtime, "_calling_cuda_when_freed", set())
    tensor = torch.ones(1, device=device)
    _runtime.keep_for_current_stream([tensor], device)
    _runtime._leak_inherited()
    before = torch.cuda.memory_allocated(device)
    del tensor
    assert torch.cuda.memory_allocated(device) == before


def test_what_a_child_inherits_is_never_freed(monkeypatch, device):
    monkeypatch.setattr(_runtime, "_calling_cuda_when_freed", set())
    event = weakref.ref(_runtime.record_event(device))
    assert event() is None
    event = weakref.ref(inherited := _runtime.record_event(device))
    _runtime._leak_inherited()
    del inherited
    assert event() is not None
