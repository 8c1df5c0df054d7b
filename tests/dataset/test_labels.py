"""Ragged integer labels are padded with -100."""

import pickle

import numpy as np
import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from tests.support.advice import advised_fields

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BOTH = {"input_ids": "tokens", "labels": "tokens"}


def samples(name, dtype="int64"):
    return [{name: np.full(n, 5, dtype)} for n in (1, 2)]


def saved(data, path):
    data.save(path)
    return GPUDataset.load(path)


@pytest.mark.parametrize(
    ("name", "field", "outputs", "expected"),
    [
        ("labels", Field(), None, {"labels": -100}),
        ("labels", Field(storage_dtype=torch.uint8), None, {"labels": -100}),
        ("labels", Field(pad_value=0), None, {"labels": 0}),
        ("labels", Field(dtype=torch.float32), None, {"labels": 0}),
        ("labels", Field(), {"target": "labels"}, {"target": -100}),
        (
            "labels",
            Field(),
            {"decoder_input_ids": "labels", "labels": "labels"},
            {"decoder_input_ids": 0, "labels": -100},
        ),
        ("tokens", Field(), {"labels": "tokens"}, {"labels": -100}),
        ("tokens", Field(pad_value=-1), {"labels": "tokens"}, {"labels": -1}),
        ("tokens", Field(), BOTH, {"input_ids": 0, "labels": -100}),
        ("tokens", Field(pad_value=7), BOTH, {"input_ids": 7, "labels": -100}),
    ],
)
def test_padding_is_the_same_on_every_way(name, field, outputs, expected, tmp_path):
    data = GPUDataset(samples(name), {name: field}, outputs=outputs)
    stored = (data, saved(data, tmp_path / "file"), pickle.loads(pickle.dumps(data)), GPUDataset(data))
    (streamed,) = DataLoader(samples(name), 2, fields=data.fields, outputs=outputs)
    for batch in (*(each.batch([0, 1]) for each in stored), streamed, data.collate(samples(name))):
        assert {key: batch[key][0].tolist() for key in expected} == {key: [5, pad] for key, pad in expected.items()}
    (rows,) = DataLoader(data, 1, row_length=4)
    assert {key: rows[key].tolist() for key in expected} == {key: [[5, 5, 5, pad]] for key, pad in expected.items()}


def test_nested_and_mapped_labels():
    assert GPUDataset([{"y": each} for each in samples("labels")]).batch([0, 1])["y.labels"][0].tolist() == [5, -100]
    mapped = GPUDataset([{"n": 1}, {"n": 2}]).map(lambda batch: {"labels": [[5] * n for n in batch.n.tolist()]})
    assert mapped.batch([0, 1]).labels[0].tolist() == [5, -100]


def test_the_default_joins_with_the_same_value_written_out():
    joined = GPUDataset(samples("labels")) + GPUDataset(samples("labels"), {"labels": Field(pad_value=-100)})
    assert next(iter(DataLoader(joined, 4))).labels[:, 1].tolist() == [-100, 5, -100, 5]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint64"])
@pytest.mark.parametrize(("name", "outputs"), [("labels", None), ("tokens", BOTH)])
def test_unsigned_labels_are_refused_with_a_fix_that_spares_the_tokens(name, outputs, dtype):
    (fields,) = advised_fields(lambda: GPUDataset(samples(name, dtype), outputs=outputs))
    batch = GPUDataset(samples(name, dtype), fields, outputs=outputs).batch([0, 1])
    assert batch.labels[0].tolist() == [5, -100]
    assert outputs is None or batch.input_ids[0].tolist() == [5, 0]
