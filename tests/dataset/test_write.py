"""`write`."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support import oracle
from tests.support.cases import cases
from tests.support.histories import histories, play


@settings(max_examples=150)
@given(history=histories)
def test_any_history(history, tmp_path_factory):
    play(history, tmp_path_factory.mktemp("history"), "cpu")


@settings(max_examples=150)
@given(case=cases())
def test_writing_a_batch_into_zeros_gives_that_batch(case):
    zeros = [
        {name: torch.zeros(value.shape).to(value.dtype) for name, value in sample.items()} for sample in case.samples
    ]
    data = GPUDataset(zeros, case.fields, device="cpu")
    data.write(case.indices, {name: case.expected[name] for name in case.fields})
    oracle.assert_same(data.batch(case.indices), case.expected)
    for index in set(range(len(data))) - set(case.indices):
        oracle.assert_same(data[index], zeros[index])


def make():
    samples = [{"x": [1.0] * n, "more": {"y": n}, "text": "old"} for n in (2, 1, 3)]
    return GPUDataset(samples, {"more.y": Field(storage_dtype=torch.int8)}, device="cpu")


def test_lists_nested_names_and_a_whole_batch():
    data = make()
    data.write([-1, 0], {"x": [[4, 5, 6], [7.5, 8]], "more": {"y": [9, 10]}})
    data.write([], {"more.y": []})
    batch = data.batch([2, 1])
    batch.x.add_(1).requires_grad_()
    data.write(torch.tensor([2, 1]), batch)
    batch = data.batch(range(3))
    assert (batch.x.tolist(), batch.more.y.tolist()) == ([[7.5, 8, 0], [2, 0, 0], [5, 6, 7]], [10, 1, 9])


def test_the_source_earlier_batches_and_reused_addresses_are_left_alone():
    source = torch.zeros(3, 2)
    data = GPUDataset({"x": row} for row in source).map(dict)
    earlier, loader = data.batch([0]), DataLoader(data, 3, reuse_buffers=True)
    address = next(iter(loader)).x.data_ptr()
    with torch.inference_mode():
        data.write([0], {"x": torch.ones(1, 2)})
    data.write([1], {"x": torch.ones(1, 2)})
    (batch,) = loader
    assert (batch.x.data_ptr(), batch.x.sum(), source.sum(), earlier.x.sum()) == (address, 4, 0, 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"more.y": [1, 300]}, "field 'more.y', sample 2: the value 300 does not fit storage_dtype"),
        ({"more.y": [1, 0.5]}, "the value 0.5 does not fit dtype"),
        ({"more.y": [1]}, r"expected shape \[2\]; found \[1\]"),
        ({"more.y": ["a", "b"]}, "it holds numbers"),
        ({"x": torch.zeros(2, 2)}, r"field 'x': found shape \[2, 2\].* \[2, 3\]"),
        ({"x": [[0, 0], [0, 0]]}, r"sample 2 has shape \[3\]"),
        ({"x": [[0, 0]]}, "one for each index"),
        ({"x": [torch.zeros(2), torch.zeros(3, device="meta")]}, "differ in dtype or device"),
        ({"more.y": [torch.tensor(1), 0.5]}, "field 'more.y': sample 2: the value 0.5 does not fit"),
        ({"x_lengths": [2, 2]}, "cannot change the lengths"),
        ({"text": "ab"}, "a list of 2"),
        ({"txet": ["a", "b"]}, "Did you mean 'text'"),
    ],
)
def test_a_refused_write_changes_nothing(values, message):
    data = make()
    with pytest.raises(DataError, match=message):
        data.write([0, 2], {"x": torch.zeros(2, 3), "text": ["a", "b"]} | values)
    oracle.assert_same(data.batch(range(3)), make().batch(range(3)))


def test_bad_indices_and_a_closed_dataset():
    with make() as data, pytest.raises(IndexError, match="index 3"):
        data.write([3], {"more.y": [0]})
    with pytest.raises(RuntimeError, match="closed"):
        data.write([0], {"more.y": [0]})


def test_a_batch_is_written_by_the_names_of_its_outputs():
    samples = [{"a": [n] * n, "b": 10 * n, "text": "old"} for n in (1, 2)]
    outputs = {"b": "a", "a": "b", "words": "text", "real": "a_mask", "sample_index": "sample_index"}
    data = GPUDataset(samples, outputs=outputs, device="cpu")
    batch = data.batch([1, 0])
    batch["a"] += 1
    data.write(batch.sample_index, batch)
    data.write([0], {"words": ["new"], "a": [[7]]})
    assert (data.values_of("b").tolist(), data.values_of("text")) == ([11, 21], ["new", "old"])
    assert data.batch([0, 1]).b.tolist() == [[7, 0], [2, 2]]
    with pytest.raises(DataError, match="'text' twice"):
        data.write([0], {"words": ["one"], "text": ["other"]})
    with pytest.raises(DataError, match="'real' is not stored"):
        data.write([0], {"real": batch.real})


def test_samples_in_a_list_may_be_of_any_kind_and_are_not_rounded():
    data, large = GPUDataset([{"x": [0] * n, "y": 0, "z": [0, 0]} for n in (1, 2)], device="cpu"), 2**60 + 1
    values = {"x": [[large], [1.0, 2]], "y": (torch.tensor(large), np.float32(1))}
    data.write([0, 1], values | {"z": [np.array([large, 0]), np.ones(2)]})
    batch = data.batch([0, 1])
    assert [batch[name].tolist() for name in "xyz"] == [[[large, 0], [1, 2]], [large, 1], [[large, 0], [1, 1]]]


def test_a_dataset_that_was_made_in_inference_mode():
    with torch.inference_mode():
        made, mapped = make(), make().map(lambda batch: {"more.y": batch.more.y + 1})
    for data in (made, mapped):
        data.write([0], {"more.y": [9]})
        assert data[0]["more"]["y"] == 9


def test_datasets_that_were_pickled_together_share_nothing():
    old = make()
    old, new = pickle.loads(pickle.dumps((old, old.map(dict))))
    old.write([0], {"text": ["new"]})
    assert new[0]["text"] == "old"


@pytest.mark.parametrize("field", [Field(pad_to_multiple=8), Field(pad_to=8), Field(pad_to=8, batch_first=False)])
def test_a_crop_is_not_written_over_whole_samples_however_wide_it_is_padded(field):
    samples = [{"x": torch.arange(1.0, n + 1)} for n in (3, 7, 5)]
    data = GPUDataset(samples, {"x": field}, outputs=("x", "sample_index"))
    (batch,) = DataLoader(data, 3, crop={"x": 4}, seed=0)
    for values in (batch, {"x": batch.x + 1}):
        with pytest.raises(DataError, match="crop to 4 steps"):
            data.write(batch.sample_index, values)
    assert data[1]["x"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    whole = data.batch([1])
    whole.x += 1
    data.write([1], whole)
    data.write([2], {"x": [torch.zeros(5)]})
    assert (data[1]["x"].tolist(), data[2]["x"].tolist()) == ([2, 3, 4, 5, 6, 7, 8], [0] * 5)
