"""What reaches the driver, and what crosses the bus."""

import threading
from types import SimpleNamespace

import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._kernels import cuda, executors, host
from gpuloader.transforms import Normalize, SpecAugment
from tests.support import corpora, oracle, processes


@pytest.fixture
def traffic(mock):
    """Runs a function, and gives its result and the copies that it made, as in {"pinned to device": (1, 64)}."""

    def run(make):
        mock.take_launches()
        with mock.counting() as calls:
            result = make()
        routes = [name.removeprefix("copies ") for name in calls if name.startswith("copies ")]
        return result, {route: (calls[f"copies {route}"], calls[f"bytes {route}"]) for route in routes}

    return run


def test_a_resident_batch_is_one_launch_and_no_copy(mock, traffic):
    samples = [{**each, "text": [1] * each["speaker"], "id": 5} for each in corpora.utterances(32)]
    data = GPUDataset(samples, {**corpora.FIELDS, "text": Field(mask=True, lengths_device="same")}).upload()
    with mock.counting() as calls:
        batch, copies = traffic(lambda: data.batch(range(32)))
    assert (copies, calls["cuLaunchKernel"], calls["launches by torch"]) == ({}, 1, 0)
    on_host = [name for name, value in batch.items() if torch.is_tensor(value) and value.is_cpu]
    assert on_host == ["speaker", "mel_lengths"]


@pytest.mark.parametrize(("count", "launches"), [(512, 1), (2000, 3)])
@pytest.mark.parametrize("members", [1, 3])
def test_a_large_batch_costs_no_copy(mock, traffic, count, launches, members):
    samples = [{f"f{k}": torch.arange(n + k) for k in range(6)} for n in range(1, 4)]
    data = torch.utils.data.ConcatDataset([GPUDataset(samples) for _ in range(members)])
    batches = iter(DataLoader(data, batch_sampler=[[0], [index % len(data) for index in range(count)]]))
    next(batches)
    batch, copies = traffic(batches.__next__)
    assert copies == {}
    assert len(mock.take_launches()) in ([launches] if members == 1 else range(launches, 2 * launches + 1))
    oracle.assert_same(batch.f5, oracle.pad([samples[index % 3]["f5"] for index in range(count)]))


def test_both_transforms_are_one_more_launch_and_no_copy(mock, traffic):
    loader = DataLoader(corpora.homed("device").upload(), 10, transform=[Normalize("mel"), SpecAugment("mel")])
    with mock.counting() as calls:
        _, copies = traffic(lambda: list(loader))
    assert (copies, calls["cuLaunchKernel"], calls["launches by torch"]) == ({}, 2, 0)


def test_a_pinned_field_takes_a_small_grid_of_its_own(mock):
    samples = [{"mel": torch.ones(80, 500), "text": torch.ones(30_000)}] * 64
    GPUDataset(samples, {"mel": Field(axis=1, home="pinned")}).batch(range(64))
    on_the_device, pinned = (launch[2] for launch in mock.take_launches())
    assert pinned <= 64 < 500 < on_the_device


def test_a_launch_that_cuda_refuses_is_an_error(mock, monkeypatch):
    data = corpora.homed("device").upload()
    monkeypatch.setattr(host.extension, "launch_gather", lambda *arguments: 400)
    with pytest.raises(RuntimeError, match="could not launch its kernel: CUDA error 400"):
        data.batch([0])


def test_a_sample_too_large_for_the_kernel_is_left_to_torch(mock, monkeypatch):
    monkeypatch.setattr(host.extension, "launch_gather", lambda *arguments: cuda.TOO_LARGE)
    oracle.assert_same(corpora.homed("device").batch(range(10)), corpora.collated(corpora.utterances()))


@pytest.mark.usefixtures("unchosen")
def test_with_no_compiler_torch_operations_serve(mock, monkeypatch, device):
    monkeypatch.setattr(host, "BUILT", False)
    for home in ("device", "host"):
        oracle.assert_same(corpora.homed(home).batch(range(10)), corpora.collated(corpora.utterances()))
    assert mock.take_launches() == []
    assert "C compiler" in executors.executor_for(device).fix


def test_torch_operations_send_only_sizes_too(mock, traffic, device):
    with executors.using(executors.available(device)[1], device):
        data = GPUDataset([torch.ones(80, 100 + n) for n in range(8)]).upload()
        count, nbytes = traffic(lambda: data.batch(range(8)))[1]["pinned to device"]
    assert (count <= 2, nbytes <= 6 * 8 * 8, mock.take_launches()) == (True, True, [])


def test_it_launches_on_the_current_stream_of_the_fields_device(mock, device, second):
    data = GPUDataset([{"a": [1], "b": [2]}], {"b": Field(device=second)})
    stream = torch.cuda.Stream(second)
    with torch.cuda.stream(stream), torch.cuda.device(device):
        batch = data.batch([0])
        assert torch.cuda.current_device() == 0
    assert [launch[:2] for launch in mock.take_launches()] == [(0, 0), (1, stream.cuda_stream)]
    assert (batch.a.device, batch.b.device) == (device, second)


def test_the_device_is_the_one_that_is_current_at_the_first_batch(device, second):
    data = corpora.homed("auto")
    assert data[0]["mel"].device == device
    with torch.cuda.device(second):
        data.batch([0])
    assert data.batch([0]).mel.device == data[0]["mel"].device == second
    with pytest.raises(ValueError, match=r"on cuda:[01] in one of the joined datasets and on cuda:[01] in another"):
        next(iter(DataLoader(data + corpora.homed("auto"))))


def test_a_number_names_a_gpu(second):
    assert GPUDataset([1], device=1).batch([0]).device == second


@pytest.mark.usefixtures("second")
def test_a_loader_for_the_second_gpu_makes_no_context_on_the_first():
    processes.script(
        """
        import torch
        from gpuloader import DataLoader
        from gpuloader.transforms import Normalize
        from tests.support import corpora

        streamed = {"dataset": corpora.utterances(), "device": "cuda:1"}
        ways = [{"dataset": corpora.homed(home, device="cuda:1")} for home in ("device", "pinned", "host")]
        ways += [{**streamed, "fields": corpora.FIELDS, "num_workers": n} for n in (0, 1)]
        ways = [{**way, "transform": Normalize("mel")} for way in ways]
        for number, way in enumerate([{**streamed, "collate_fn": corpora.collated}, *ways]):
            assert {batch["mel"].device.index for batch in DataLoader(batch_size=2, **way)} == {1}
            assert not torch._C._cuda_hasPrimaryContext(0), number
        """
    )


@pytest.mark.usefixtures("no_garbage")
def test_a_pinned_field_is_locked_at_its_exact_size_and_read_where_it_is(mock, traffic):
    before = mock.pinned_bytes()
    with corpora.homed("pinned").upload() as data:
        assert mock.pinned_bytes() - before == sum(sample["mel"].nbytes for sample in corpora.utterances())
        with mock.counting() as calls:
            assert traffic(lambda: data.batch([1, 2]))[1] == {}
            torch.cuda.synchronize()
        assert calls["kernel reads of pinned memory"]
    assert mock.pinned_bytes() == before


def test_pinned_memory_at_another_address_on_the_device_is_staged(mock, monkeypatch):
    monkeypatch.setattr("cupy.cuda.runtime.pointerGetAttributes", lambda address: SimpleNamespace(devicePointer=0))
    torch.cuda.synchronize()
    with mock.counting() as calls:
        oracle.assert_same(corpora.homed("pinned").batch(range(10)), corpora.collated(corpora.utterances()))
    assert (calls["cuLaunchKernel"], calls["kernel reads of pinned memory"]) == (1, 0)


@pytest.mark.parametrize("streaming", [False, True])
def test_no_padding_and_no_widening_crosses_the_bus(streaming, traffic):
    mels = [torch.ones(80, length) for length in (1000, 8, 16)]
    fields = {"data": Field(axis=1, home="host", storage_dtype=torch.float16)}
    loader = DataLoader(mels, 3, fields=fields) if streaming else DataLoader(GPUDataset(mels, fields).upload(), 3)
    (batch,), copies = traffic(lambda: list(loader))
    count, nbytes = copies.pop("pinned to device")
    assert (copies, count) == ({}, 1)
    assert 0 <= nbytes - 80 * 1024 * 2 < 1024  # The samples' sizes may go along.
    oracle.assert_same(batch, oracle.pad(mels, (1,)))


def test_a_subclasss_samples_are_padded_without_coming_back_to_the_host(traffic):
    class Louder(GPUDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return {**sample, "mel": sample["mel"] * 2}

    (batch,), copies = traffic(lambda: list(DataLoader(Louder(corpora.utterances(), corpora.FIELDS), 10)))
    assert {route.partition(" to ")[2] for route in copies} == {"device"}
    oracle.assert_same(batch, corpora.collated([{**each, "mel": each["mel"] * 2} for each in corpora.utterances()]))


def test_threads_share_one_upload_and_keep_their_own_streams(mock, traffic):
    data, results = corpora.homed("device"), {}

    def epoch(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[number] = [batch.cpu() for batch in DataLoader(data, 5)]

    def four_epochs():
        threads = [threading.Thread(target=epoch, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    one_upload = traffic(corpora.homed("device").upload)[1]["pageable to device"]
    assert traffic(four_epochs)[1]["pageable to device"] == one_upload
    expected = [corpora.collated(corpora.utterances()[at : at + 5]) for at in (0, 5)]
    oracle.assert_same(list(results.values()), [expected] * 4)
    assert len({launch.stream for launch in mock.take_launches()}) == 4


@pytest.mark.usefixtures("unchosen")
def test_a_cupy_that_cannot_compile_falls_back_with_one_warning(mock, monkeypatch):
    monkeypatch.setattr(cuda, "kernel", cuda.kernel.__wrapped__)
    monkeypatch.setattr(cuda, "source", lambda name: "not CUDA")
    data = corpora.homed("pinned")
    with pytest.warns(UserWarning, match="(?s)slower torch operations.*CompileException") as caught:
        batches = [data.batch(range(10)) for _ in range(2)]
    assert (len(caught), mock.take_launches()) == (1, [])
    oracle.assert_same(batches[1], corpora.collated(corpora.utterances()))


@pytest.mark.usefixtures("mock")
def test_the_idle_mock_takes_a_users_own_kernel():
    processes.script(
        """
        import cupy, mockcuda, torch
        out = torch.empty(1, device="cuda")
        kernel = cupy.RawKernel('extern "C" __global__ void gather(float* x) { *x = 1; }', "gather")
        kernel((1,), (1,), (out.data_ptr(),))
        assert mockcuda.counts()["launches by others"] == 1
        """,
        env={"MOCKCUDA_IDLE": "1"},
    )
