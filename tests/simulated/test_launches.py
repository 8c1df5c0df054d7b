"""What reaches the driver, and what crosses the bus."""

import threading

import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._kernels import cuda, executors
from tests.standins import gpu
from tests.standins.device import machine
from tests.support import corpora, oracle

FIRST, SECOND = torch.device("sim", 0), torch.device("sim", 1)


def traffic(make):
    machine.transfers.clear()
    gpu.launches.clear()
    return make(), list(machine.transfers)


def test_a_resident_batch_is_one_launch_and_no_copy():
    samples = [{**each, "text": [1] * each["speaker"], "id": 5} for each in corpora.utterances(32)]
    data = GPUDataset(samples, {**corpora.FIELDS, "text": Field(mask=True, lengths_device="same")}).upload()
    batch, transfers = traffic(lambda: data.batch(range(32)))
    assert transfers == []
    assert gpu.launches == [gpu.Launch(0, machine.stream(), jobs=5, spilled=False, reads_host=False)]
    on_host = [name for name, value in batch.items() if torch.is_tensor(value) and value.is_cpu]
    assert on_host == ["speaker", "mel_lengths"]


def test_a_large_batch_sends_only_its_indices_and_sizes():
    data = corpora.homed("device").upload()
    _, ((direction, nbytes),) = traffic(lambda: data.batch([3] * 1000))
    assert (direction, [launch.spilled for launch in gpu.launches]) == ("to device", [True])
    assert nbytes < 2 * 8 * 1000 + 256


def test_torch_operations_send_only_sizes_too():
    data = GPUDataset([torch.ones(80, 100 + n) for n in range(8)]).upload()
    with executors.using(executors.available(FIRST)[1], FIRST):
        assert traffic(lambda: data.batch(range(8)))[1] == [("to device", 6 * 8 * 8)]
    assert not gpu.launches


def test_it_launches_on_the_current_stream_of_the_fields_device():
    data = GPUDataset([{"a": [1], "b": [2]}], {"b": Field(device=SECOND)})
    stream = torch.cuda.Stream(SECOND)
    with torch.cuda.stream(stream), torch.cuda.device(FIRST):
        batch = data.batch([0])
        assert machine.index == 0
    assert [(launch.device, launch.stream) for launch in gpu.launches] == [(0, machine.stream(FIRST)), (1, stream)]
    assert (batch.a.device, batch.b.device) == (FIRST, SECOND)


def test_the_device_is_the_one_that_is_current_at_the_first_batch():
    data = corpora.homed("auto")
    assert data[0]["mel"].device == FIRST
    with torch.cuda.device(SECOND):
        data.batch([0])
    assert data.batch([0]).mel.device == data[0]["mel"].device == SECOND
    with pytest.raises(ValueError, match="in one of the joined datasets"):
        next(iter(DataLoader(data + corpora.homed("auto"))))


def test_a_number_names_a_gpu():
    assert GPUDataset([1], device=1).batch([0]).device == SECOND


def test_a_pinned_field_is_locked_at_its_exact_size_and_read_where_it_is():
    with corpora.homed("pinned").upload() as data:
        nbytes = sum(sample["mel"].nbytes for sample in corpora.utterances())
        assert gpu.registered[address := data._store.arrays["mel"].values.data_ptr()] == nbytes
        assert traffic(lambda: data.batch([1, 2]))[1] == []
        assert [launch.reads_host for launch in gpu.launches] == [True]
    assert address not in gpu.registered


def test_pinned_memory_at_another_address_on_the_device_is_staged(monkeypatch):
    monkeypatch.setattr(gpu.host, "same_address", False)
    oracle.assert_same(corpora.homed("pinned").batch(range(10)), corpora.collated(corpora.utterances()))
    assert [launch.reads_host for launch in gpu.launches] == [False]


@pytest.mark.parametrize("streaming", [False, True])
def test_no_padding_and_no_widening_crosses_the_bus(streaming):
    mels = [torch.ones(80, length) for length in (1000, 8, 16)]
    fields = {"data": Field(axis=1, home="host", storage_dtype=torch.float16)}
    loader = DataLoader(mels, 3, fields=fields) if streaming else DataLoader(GPUDataset(mels, fields).upload(), 3)
    (batch,), transfers = traffic(lambda: list(loader))
    assert transfers == [("to device", 80 * 1024 * 2)]
    oracle.assert_same(batch, oracle.pad(mels, (1,)))


def test_a_subclasss_samples_are_padded_without_coming_back_to_the_host():
    class Louder(GPUDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return {**sample, "mel": sample["mel"] * 2}

    (batch,), transfers = traffic(lambda: list(DataLoader(Louder(corpora.utterances(), corpora.FIELDS), 10)))
    assert {direction for direction, _ in transfers} == {"to device"}
    oracle.assert_same(batch, corpora.collated([{**each, "mel": each["mel"] * 2} for each in corpora.utterances()]))


def test_threads_share_one_upload_and_keep_their_own_streams():
    data, results = corpora.homed("device"), {}

    def epoch(number):
        with torch.cuda.stream(torch.cuda.Stream(FIRST)):
            results[number] = [batch.cpu() for batch in DataLoader(data, 5)]

    threads = [threading.Thread(target=epoch, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = [corpora.collated(corpora.utterances()[at : at + 5]) for at in (0, 5)]
    oracle.assert_same(list(results.values()), [expected] * 4)
    assert [direction for direction, _ in machine.transfers].count("to device") == 1
    assert len({launch.stream for launch in gpu.launches}) == 4


def test_a_cupy_that_cannot_compile_falls_back_with_one_warning(monkeypatch):
    monkeypatch.setattr(executors, "_chosen", {})
    monkeypatch.setattr(cuda, "kernel", cuda.kernel.__wrapped__)
    monkeypatch.setattr(cuda, "source", lambda: "not CUDA")
    data = corpora.homed("pinned")
    with pytest.warns(UserWarning, match="slower torch operations.*CompileException") as caught:
        batches = [data.batch(range(10)) for _ in range(2)]
    assert (len(caught), gpu.launches) == (1, [])
    oracle.assert_same(batches[1], corpora.collated(corpora.utterances()))
