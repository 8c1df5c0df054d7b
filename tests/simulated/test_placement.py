"""`home`, `memory_limit` and `plan`."""

import contextlib
import gc
import mmap
import warnings

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset, MemoryPlanError, _runtime
from gpuloader._kernels import executors, host
from gpuloader._store import homes, store
from tests.standins import gpu
from tests.standins.device import Machine, machine
from tests.support import corpora, oracle

SAMPLE = {"large": torch.ones(1000), "small": torch.ones(100), "medium": torch.ones(500), "held": torch.ones(9)}


@pytest.fixture(autouse=True)
def _no_other_datasets():
    gc.collect()


def dataset(limit, **fields):
    return GPUDataset([SAMPLE], {"held": Field(device="cpu", home="pinned"), **fields}, memory_limit=limit)


def homes_of(data):
    return [place.home for place in data.plan().places]


def test_the_smallest_fields_go_first_and_a_plan_allocates_nothing():
    data, before = dataset(4500), machine.allocated()
    assert repr(data.plan()).splitlines() == [
        "field   bytes  delivered on  home",
        "large   4,000  sim:0         host    memory_limit leaves only 2.1 kB",
        "small     400  sim:0         device",
        "medium  2,000  sim:0         device",
        "held       36  cpu           host",
        "sim:0: 2.4 kB of the 4.5 kB that memory_limit leaves",
    ]
    assert machine.allocated() == before
    with pytest.warns(UserWarning, match=r"stay on the host.*'large' \(4.0 kB"):
        data.upload()
    assert machine.allocated() == before + 2400
    assert homes_of(data) == ["host", "device", "device", "host"]


def test_a_field_that_insists_comes_first_or_is_an_error():
    assert homes_of(dataset(4500, large=Field(home="device"))) == ["device", "device", "host", "host"]
    with pytest.raises(MemoryPlanError, match=r"(?s)home='device' exceed.* 4,000 bytes are needed.*home='host'"):
        dataset(3999, large=Field(home="device")).upload()


def test_a_home_that_was_asked_for_draws_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = dataset(400, large=Field(home="host"), medium=Field(home="pinned")).upload()
    assert homes_of(data) == ["host", "device", "pinned", "host"]


def test_a_share_is_of_total_memory_and_counts_every_live_dataset(monkeypatch):
    monkeypatch.setattr(Machine, "capacity", 20_000)
    first, second = dataset(0.5).upload(), dataset(0.5).upload
    assert homes_of(dataset(0.5)) == ["host", "device", "device", "host"]
    first.close()
    assert homes_of(dataset(0.5)) == ["device", "device", "device", "host"]
    second()
    del second
    assert homes_of(dataset(0.5)) == ["device", "device", "device", "host"]


def test_the_upload_goes_in_chunks_and_frees_the_host_copy(monkeypatch):
    monkeypatch.setattr(homes, "_CHUNK_BYTES", 1600)
    values = torch.arange(1000.0)
    data = GPUDataset([values]).upload()
    assert [nbytes for _, nbytes in machine.transfers] == [1600, 1600, 800]
    assert not data._store.arrays["data"].values.is_cpu
    oracle.assert_same(data[0], values)


def no_pages(*args):
    raise OSError("Cannot allocate memory")


@pytest.mark.parametrize(("owner", "name", "value"), [(gpu.host, "can_pin", False), (mmap, "mmap", no_pages)])
def test_a_failure_to_pin_can_be_tried_again(owner, name, value, monkeypatch):
    data = corpora.homed("pinned")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        with pytest.raises(MemoryPlanError, match=r"at field 'mel' \((CUDA could not pin|Cannot allocate)"):
            data.upload()
    oracle.assert_same(data.batch(range(10)), corpora.collated(corpora.utterances()))


def test_an_empty_field_needs_no_pinning():
    assert GPUDataset([[]], {"data": Field(axis=0, home="pinned", pad_to=2)}).batch([0]).tolist() == [[0, 0]]


@pytest.mark.parametrize("home", ["auto", "pinned"])
def test_another_kind_of_accelerator_is_served_by_torch_operations(home, monkeypatch):
    waits = []
    monkeypatch.setattr(_runtime, "CUDA", "cuda")
    monkeypatch.setattr("gpuloader._kernels.executors._chosen", {})
    monkeypatch.setattr(torch.sim, "synchronize", lambda: waits.append(1), raising=False)
    with corpora.homed(home) as data:
        oracle.assert_same(data.batch(range(10)), corpora.collated(corpora.utterances()))
        assert homes_of(data)[0] == ("device" if home == "auto" else "host")
    assert (gpu.launches, waits) == ([], [1])
    with pytest.raises(MemoryPlanError, match=r"4,000 bytes are needed on sim:0\.\n"):
        dataset(0, large=Field(home="device")).upload()


def test_before_torch_had_an_accelerator_module(monkeypatch):
    monkeypatch.delattr(torch, "accelerator")
    assert _runtime.accelerator() is None
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert _runtime.accelerator() == torch.device("cuda")


def test_reading_puts_the_gpus_random_state_back(monkeypatch):
    states = [torch.tensor([1])]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [state.clone() for state in states])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda saved: states.__setitem__(slice(None), saved))
    with pytest.warns(UserWarning, match="drew random numbers"):
        GPUDataset(states[0].add_(1).item() for _ in range(2))
    assert states[0].item() == 1


def test_what_is_not_a_device_a_limit_or_an_open_dataset_is_refused():
    with pytest.raises(DataError, match="'gpu' is not a device"):
        GPUDataset([1], device="gpu")
    with pytest.raises(DataError, match="torch finds 2 sim"):
        GPUDataset([1], device="sim:2")
    with pytest.raises(ValueError, match="memory_limit must be"):
        dataset(2.0)
    with dataset(0.5) as data:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        data.plan()


def test_a_forked_rank_may_upload_but_not_use_its_parents_upload(monkeypatch):
    fresh, uploaded = corpora.homed("device"), corpora.homed("device").upload()
    monkeypatch.setattr("os.getpid", lambda: -1)
    monkeypatch.setattr(store, "_placing", None)  # As if another thread had held the lock at the fork.
    store._unlock_in_child()
    assert fresh.batch([0]).mel.device.type == "sim"
    with pytest.raises(RuntimeError, match="forked process"):
        uploaded.batch([0])


def test_a_field_that_no_batch_holds_is_not_uploaded():
    data = GPUDataset([SAMPLE], outputs=["small"]).upload()
    assert [place.name for place in data.plan().places if place.home == "device"] == ["small"]
    assert "not in the outputs" in str(data.plan())


def test_a_thread_that_waited_for_anothers_upload_does_not_repeat_it(monkeypatch):
    data, lock = GPUDataset([SAMPLE]), store._placing

    @contextlib.contextmanager
    def won_by_another():
        monkeypatch.setattr(store, "_placing", lock)
        data.upload()
        monkeypatch.setattr(homes, "on_device", None)
        yield

    monkeypatch.setattr(store, "_placing", won_by_another())
    assert data.batch([0]).small.cpu().tolist() == [[1] * 100]


def test_staging_works_without_the_c_kernel(monkeypatch):
    monkeypatch.setattr(host, "BUILT", False)
    monkeypatch.setattr(executors, "_chosen", {})
    oracle.assert_same(corpora.homed("host").batch(range(10)), corpora.collated(corpora.utterances()))


def test_joined_datasets_that_went_to_different_gpus_are_refused():
    first, second = GPUDataset([SAMPLE]).upload(), GPUDataset([SAMPLE])
    with torch.cuda.device(1):
        second.upload()
    with pytest.raises(DataError, match=r"on sim:[01] in one of the joined datasets and on sim:[01] in another"):
        next(iter(DataLoader(first + second, 2)))
