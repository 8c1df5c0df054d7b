"""A dataset's options pass to the datasets and the loaders that are made of it."""

import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._storage.sharding import ShardedStore
from tests.support.advice import advised_fields, evaluated, refusal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make(field=None, lengths=(1, 3), dtype="float32", **options):
    samples = [{"x": np.ones(n, dtype), "path": f"{n}.wav"} for n in lengths]
    return GPUDataset(samples, {"x": field or Field()}, device="cpu", **options)


def address(data):
    return data._store.column("x").values.data_ptr()


def test_another_dataset_is_shared_and_overridden_option_by_option():
    data = make(Field(pad_value=-1, storage_dtype=torch.float16), outputs={"y": "x"}, memory_limit=0.25)
    other = GPUDataset(data, {"x": Field(pad_side="left")})
    assert other.batch([0, 1]).y[0].tolist() == [-1, -1, 1]
    assert (address(other), other._store.memory_limit) == (address(data), 0.25)
    assert GPUDataset(data, memory_limit=0.5)._store.memory_limit == 0.5
    assert GPUDataset(data, outputs={"z": "x"}).batch([0, 1]).z[0].tolist() == [1, -1, -1]
    assert GPUDataset(data, {"x": Field(storage_dtype=torch.float32)}).nbytes == data.nbytes + 8


def test_each_of_two_that_share_is_written_and_closed_alone():
    data = make()
    other = GPUDataset(data)
    other.write([0], {"x": [[5.0]], "path": ["new"]})
    data.write([1], {"x": [[7.0] * 3]})
    assert (data[0]["x"].tolist(), data[0]["path"]) == ([1], "1.wav")
    data.close()
    assert other.batch([0, 1]).x.tolist() == [[5, 0, 0], [1, 1, 1]]


def test_an_override_is_checked_against_the_samples():
    with pytest.raises(DataError, match=r"sample 1 \(3.wav\).*pad_to=2"):
        GPUDataset(make(), {"x": Field(pad_to=2)})


def test_the_file_and_the_sharding_are_kept(tmp_path):
    make(lengths=range(2000, 2008)).save(tmp_path / "file")
    other = GPUDataset(GPUDataset.load(tmp_path / "file", shard=True), outputs={"y": "x"})
    assert len(pickle.dumps(other)) < 4000
    other = pickle.loads(pickle.dumps(other))
    (batch,) = DataLoader(other, 4, sampler=DistributedSampler(other, 2, 0))
    assert isinstance(other._store, ShardedStore)
    assert (len(batch.y), other._store.latest.count) == (4, 4)


def test_a_device_moves_all_but_the_held_fields():
    data = GPUDataset([{"x": 1, "y": 2}], {"y": Field(device="cpu")}, device="meta")
    assert GPUDataset(data)._stored.schema.specs["x"].target.device.type == "meta"
    batch = GPUDataset(data, device="cpu").batch([0]).to("meta")
    assert (batch.x.device.type, batch.y.tolist()) == ("meta", [2])


def test_a_copy_of_a_subset_a_join_or_renamed_tuples_keeps_the_options():
    data = make(Field(pad_value=-1), outputs={"y": "x"})
    assert GPUDataset(Subset(data + data, [0, 3])).batch([0, 1]).y[0].tolist() == [1, -1, -1]
    pairs = GPUDataset([([1] * n, [2] * n) for n in (1, 2)], {0: Field(pad_value=-1), 1: Field(aligned_with=0)})
    named = GPUDataset(pairs, names=("a", "b"))
    assert (named.batch([0, 1]).a[0].tolist(), named.fields["b"].aligned_with) == ([1, -1], "a")


@pytest.mark.parametrize(
    "options", [{"batch_size": 4}, {"max_tokens": 12}, {"batch_size": 4, "fields": {"x": Field(mask=True)}}]
)
def test_joined_datasets_that_differ_in_storage_keep_their_padding(options):
    joined = make(Field(pad_value=-1)) + make(Field(pad_value=-1, storage_dtype=torch.float16))
    (batch,) = DataLoader(joined, **options)
    assert sorted(batch.x.tolist()) == [[1, -1, -1]] * 2 + [[1, 1, 1]] * 2


def test_joined_datasets_that_disagree_on_an_option_need_it_named():
    joined = make(Field(pad_value=-1)) + make(Field(pad_value=-2))
    (fields,) = advised_fields(lambda: GPUDataset(joined))
    assert GPUDataset(joined, fields).batch([2, 3]).x[0].tolist() == [1, -1, -1]
    assert advised_fields(lambda: DataLoader(joined, 4, fields={})) == [fields]
    assert next(iter(DataLoader(joined, 4, fields=fields))).x[2].tolist() == [1, -1, -1]


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (make(dtype="int64"), make(dtype="int32")),
        lambda: (make(dtype="uint16"), make(Field(storage_dtype=torch.int8), dtype="int32")),
        lambda: (make(dtype="float16"), make(dtype="float64")),
        lambda: (make(), make(Field(pad_value=-1, pad_side="left", mask=True))),
        lambda: (make(Field(pad_to=4)), make(Field(pad_to=6), lengths=(1, 6))),
        lambda: (make(), make(Field(layout="packed"))),
        lambda: (make(lengths=(2, 2)), make()),
        lambda: (make(lengths=(2, 2)), make(lengths=(3, 3))),
        lambda: (make(), make(outputs={"y": "x", "path": "path"})),
    ],
)
def test_the_advice_for_unlike_datasets_makes_them_alike(pair):
    first, second = pair()
    call = re.search(r"GPUDataset\(data, .*\)", refusal(lambda: DataLoader(first + second, 4)))[0]
    (batch,) = DataLoader(evaluated(call, data=first) + evaluated(call, data=second), max_tokens=24)
    assert batch.batch_size == 4
