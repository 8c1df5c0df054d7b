"""What a `GPUDataset` offers once it is built."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support import corpora, hostile, oracle


@pytest.mark.parametrize(
    "indices", [[3, -1], (3, 9), np.array([3, 0, 9], "u1")[::2], torch.tensor([3, 9]), range(3, 10, 6), {3: 0, 9: 0}]
)
def test_batch_takes_any_sequence_of_integers(indices):
    samples = corpora.utterances()
    oracle.assert_same(corpora.resident().batch(indices), corpora.collated([samples[3], samples[9]]))


@pytest.mark.parametrize("index", [10, -11, 2**63 - 1, 2**63, 2**70])
def test_an_index_out_of_range_is_refused_before_any_kernel_runs(index):
    data = corpora.resident()
    with hostile.running(None) as calls:
        for use in (lambda: data[index], lambda: data.batch([index]), lambda: list(DataLoader(data, sampler=[index]))):
            with pytest.raises(IndexError, match=f"index {index} is out of range for a dataset of 10"):
                use()
    assert not calls


@pytest.mark.parametrize("indices", [[0.5], [True, False], [[0]], ["0"]])
def test_indices_that_are_not_integers(indices):
    with pytest.raises(TypeError, match="integers"):
        corpora.resident().batch(indices)


def test_a_slice_points_to_batch_and_subset():
    with pytest.raises(TypeError, match=r"\.batch\(indices\).*Subset"):
        corpora.resident()[:2]


def test_an_empty_batch_and_an_empty_dataset():
    assert corpora.resident().batch([])["mel"].shape == (0, 4, 0)
    empty = GPUDataset([], corpora.FIELDS)
    assert (len(empty), empty.nbytes, empty.fields, list(DataLoader(empty, 4))) == (0, 0, corpora.FIELDS, [])
    assert empty.lengths_of("mel").tolist() == []
    with pytest.raises(ValueError, match="num_samples"):
        DataLoader(empty, shuffle=True)


def test_nothing_shares_memory_with_the_dataset():
    samples = corpora.utterances()
    data = GPUDataset(samples, corpora.FIELDS)
    samples[0]["mel"].zero_()
    for tensor in (data[0]["mel"], data.lengths_of("mel"), data.batch([0])["mel"], data.batch([0])["mel_lengths"]):
        tensor.zero_()
    data.batch([0])["path"].clear()
    oracle.assert_same(data.batch([0]), corpora.collated(corpora.utterances(1)))


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[:, 1:], torch.Tensor.detach, torch.Tensor.numpy, torch.from_dlpack],
    ids=["itself", "view", "detached", "numpy", "dlpack"],
)
def test_large_outputs_are_recycled_only_when_nothing_refers_to_them(keep):
    data = GPUDataset([torch.full((100_000,), float(n)) for n in range(9)], device="cpu")
    assert len({data.batch([n]).data_ptr() for n in range(9)}) == 1
    kept = [keep(data.batch([n])) for n in range(9)]
    assert [(each.min(), each.max()) for each in kept] == [(n, n) for n in range(9)]


def test_a_batch_saved_for_backward_is_not_recycled():
    data = GPUDataset([torch.full((100_000,), float(n)) for n in range(9)], device="cpu")
    weight = torch.ones((), requires_grad=True)
    sum((data.batch([n]) * weight).mean() for n in range(9)).backward()
    assert weight.grad.item() == pytest.approx(36)


def test_lengths_of():
    assert corpora.resident(3).lengths_of("mel").tolist() == [1, 8, 2]
    images = GPUDataset([torch.zeros(3, 2, 5), torch.zeros(3, 4, 1)], {"data": Field(axis=(1, 2))})
    assert images.lengths_of("data").tolist() == [[2, 5], [4, 1]]
    assert images[1].shape == (3, 4, 1)
    with pytest.raises(DataError, match="'speaker' is not a sequence"):
        corpora.resident().lengths_of("speaker")


def test_stored_bytes_are_the_unpadded_data_and_its_offsets():
    mels = [torch.zeros(80, length) for length in (96, 583, 870)]
    assert GPUDataset(mels).nbytes == sum(mel.nbytes for mel in mels) + 4 * 8


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_copies_outlive_the_original(duplicate):
    with corpora.resident() as data:
        data.batch([0])
        twin = duplicate(data)
    oracle.assert_same(twin.batch(range(10)), corpora.collated(corpora.utterances()))


def test_dropping_a_dataset_frees_it_without_a_collection():
    data = corpora.resident()
    list(torch.utils.data.DataLoader(data, 3, collate_fn=data.collate))
    store = weakref.ref(data._store)
    gc.disable()
    try:
        del data
        assert store() is None
    finally:
        gc.enable()


def test_the_upload_waits_for_the_first_batch_and_skips_fields_left_out():
    data = GPUDataset([{"x": [1], "y": [2], "z": 3}], {"z": Field(device="cpu")}, outputs=("x", "z"), device="meta")

    def homes():
        return [column.values.device.type for column in data._store.arrays.values()]

    assert [value.device.type for value in data[0].values()] == ["meta", "meta", "cpu"]
    assert homes() == ["cpu", "cpu", "cpu"]
    assert [value.device.type for value in data.batch([0]).values()] == ["meta", "cpu"]
    assert homes() == ["meta", "cpu", "cpu"]


def test_it_names_its_own_devices_under_another_default():
    samples = corpora.utterances()
    with torch.device("meta"):
        data = GPUDataset(samples, {**corpora.FIELDS, "speaker": Field(storage_dtype=torch.int8)}, device="cpu")
        (batch,) = DataLoader(data, 10, shuffle=True)
    oracle.assert_same(batch, corpora.collated([samples[n] for n in batch["speaker"]]))
