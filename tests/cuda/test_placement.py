"""`home`, `memory_limit` and `plan`."""

import threading
import warnings

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset, MemoryPlanError, _runtime
from gpuloader._kernels import host
from tests.support import corpora, oracle

pytestmark = pytest.mark.usefixtures("no_garbage")
SAMPLE = {"large": torch.ones(1000), "small": torch.ones(100), "medium": torch.ones(500), "held": torch.ones(9)}


def dataset(limit, **fields):
    return GPUDataset([SAMPLE], {"held": Field(device="cpu", home="pinned"), **fields}, memory_limit=limit)


def homes_of(data):
    return [place.home for place in data.plan().places]


def test_the_smallest_fields_go_first_and_a_plan_allocates_nothing():
    data, before = dataset(4500), torch.cuda.memory_allocated()
    assert repr(data.plan()).splitlines() == [
        "field   bytes  delivered on  home",
        "large   4,000  cuda:0        host    memory_limit leaves only 2.1 kB",
        "small     400  cuda:0        device",
        "medium  2,000  cuda:0        device",
        "held       36  cpu           host",
        "cuda:0: 2.4 kB of the 4.5 kB that memory_limit leaves",
    ]
    assert torch.cuda.memory_allocated() == before
    with pytest.warns(UserWarning, match=r"stay on the host.*'large' \(4.0 kB"):
        data.upload()
    assert torch.cuda.memory_allocated() == before + 512 + 2048  # torch rounds each up to 512 bytes.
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


def test_a_share_is_of_total_memory_and_counts_every_live_dataset(device):
    share = 10_000 / torch.cuda.get_device_properties(device).total_memory
    first, second = dataset(share).upload(), dataset(share).upload
    assert homes_of(dataset(share)) == ["host", "device", "device", "host"]
    first.close()
    assert homes_of(dataset(share)) == ["device", "device", "device", "host"]
    second()
    del second
    assert homes_of(dataset(share)) == ["device", "device", "device", "host"]


def test_the_upload_goes_in_chunks_and_frees_the_host_copy(mock):
    values = torch.arange(40 << 20, dtype=torch.int32)
    data = GPUDataset([values])
    with mock.counting() as calls:
        data.upload()
    assert (calls["copies pageable to device"], calls["bytes pageable to device"]) == (3, values.nbytes)
    assert data._store.arrays["data"].values.is_cuda
    oracle.assert_same(data[0], values)


def test_an_empty_field_needs_no_pinning():
    assert GPUDataset([[]], {"data": Field(axis=0, home="pinned", pad_to=2)}).batch([0]).tolist() == [[0, 0]]


@pytest.mark.usefixtures("unchosen")
@pytest.mark.parametrize("home", ["auto", "pinned"])
def test_another_kind_of_accelerator_is_served_by_torch_operations(home, mock, monkeypatch):
    monkeypatch.setattr(_runtime, "is_cuda", lambda device: False)
    with mock.counting() as calls, corpora.homed(home) as data:
        oracle.assert_same(data.batch(range(10)), corpora.collated(corpora.utterances()))
        assert homes_of(data)[0] == ("device" if home == "auto" else "host")
    assert (calls["cuLaunchKernel"], calls["cudaDeviceSynchronize"]) == (0, 1)
    with pytest.raises(MemoryPlanError, match=r"4,000 bytes are needed on cuda:0\.\n"):
        dataset(0, large=Field(home="device")).upload()


def test_the_default_device_is_the_same_before_cuda_has_started(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert _runtime.concrete(None) == device


def test_before_torch_had_an_accelerator_module(monkeypatch):
    monkeypatch.delattr(torch, "accelerator", raising=False)
    assert _runtime.accelerator() == torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert _runtime.accelerator() is None


def test_reading_puts_the_gpus_random_state_back(device):
    before = torch.cuda.get_rng_state()
    with pytest.raises(DataError, match="drew random numbers"):
        GPUDataset(torch.rand(2, device=device) for _ in range(2))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_what_is_not_a_device_a_limit_or_an_open_dataset_is_refused():
    with pytest.raises(DataError, match="'gpu' is not a device"):
        GPUDataset([1], device="gpu")
    with pytest.raises(DataError, match=f"torch finds {torch.cuda.device_count()} cuda"):
        GPUDataset([1], device="cuda:99")
    with pytest.raises(ValueError, match="memory_limit must be"):
        dataset(2.0)
    with dataset(0.5) as data:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        data.plan()


def test_a_field_that_no_batch_holds_is_not_uploaded():
    data = GPUDataset([SAMPLE], outputs=["small"]).upload()
    assert [place.name for place in data.plan().places if place.home == "device"] == ["small"]
    assert "not in the outputs" in str(data.plan())


def test_threads_that_upload_at_once_do_it_once(mock):
    data, barrier = GPUDataset([torch.ones(8 << 20)]), threading.Barrier(4)
    threads = [threading.Thread(target=lambda: (barrier.wait(), data.upload())) for _ in range(4)]
    with mock.counting() as calls:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert calls["bytes pageable to device"] + calls["bytes device to device"] == data.nbytes


@pytest.mark.usefixtures("unchosen")
def test_staging_works_without_the_c_kernel(monkeypatch):
    monkeypatch.setattr(host, "BUILT", False)
    oracle.assert_same(corpora.homed("host").batch(range(10)), corpora.collated(corpora.utterances()))


def test_loaders_with_their_own_outputs_upload_each_field_once(mock):
    data = GPUDataset([{"a": torch.ones(n << 18), "b": torch.ones(n << 19)} for n in (1, 2)], outputs=["a"])
    first, before = DataLoader(data, 2), torch.cuda.memory_allocated()
    second = DataLoader(data, 2, fields={"b": Field(pad_side="left")}, outputs={"x": "a", "y": "b"})
    assert int(next(iter(first)).a.sum()) == 3 << 18
    address = data._store.column("a").values.data_ptr()
    assert (homes_of(data), (torch.cuda.memory_allocated() - before) >> 20) == (["device", "host"], 3)
    oracle.assert_same(next(iter(second)).y, oracle.pad([torch.ones(n << 19) for n in (1, 2)], left=True))
    assert (homes_of(data), (torch.cuda.memory_allocated() - before) >> 20) == (["device", "device"], 9)
    assert data._store.column("a").values.data_ptr() == address
    assert int(next(iter(first)).a.sum()) == 3 << 18


def test_a_later_upload_counts_the_earlier_one_against_the_limit():
    data = GPUDataset([SAMPLE], outputs=["large"], memory_limit=4500).upload()
    with pytest.warns(UserWarning, match=r"stay on the host.*: 'medium' \(2.0 kB"):
        (batch,) = DataLoader(data, 1, outputs=["large", "small", "medium"])
    oracle.assert_same(batch, {name: SAMPLE[name][None] for name in ("large", "small", "medium")})
    assert homes_of(data) == ["device", "device", "host", "host"]


def test_map_uploads_only_its_inputs_batches(mock):
    data = GPUDataset([{"audio": torch.ones(1 << 20), "n": n} for n in range(4)])
    with mock.counting() as calls:
        new = data.map(lambda batch: {"twice": 2 * batch.n}, inputs=["n"])
    assert sum(count for name, count in calls.items() if name.startswith("bytes")) < 1 << 12
    assert new.values_of("twice").tolist() == [0, 2, 4, 6]


def test_a_new_home_is_honoured_for_a_field_that_is_already_on_the_device():
    data = GPUDataset([SAMPLE]).upload()
    other = GPUDataset(data, {"large": Field(home="host"), "small": Field(home="pinned")}).upload()
    assert homes_of(other) == ["host", "pinned", "device", "device"]
    oracle.assert_same(other[0], SAMPLE)
