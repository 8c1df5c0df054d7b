"""`fields=` and `outputs=` on a loader over resident data. tests/test_combinations.py has them meet other features."""

import copy
import pickle
import re

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler, Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._storage.store import Store
from tests.support import memory, oracle
from tests.support.advice import evaluated, refusal

LENGTHS = (3, 1, 4, 2)
SAMPLES = [{"x": torch.arange(n) + 1.0, "fixed": torch.ones(2), "n": n, "path": f"{n}.wav"} for n in LENGTHS]
X = [each["x"] for each in SAMPLES]
OPTIONS = {"fields": {"x": Field(pad_side="left", pad_to_multiple=5)}, "outputs": {"y": "x", "real": "x_mask"}}
LEFT = oracle.pad(X, value=-1, sizes=[5], left=True)
EXPECTED = {"y": LEFT, "real": LEFT > 0}


def make(samples=SAMPLES, x=None, **options):
    return GPUDataset(samples, {"x": x or Field(pad_value=-1)}, device="cpu", **options)


def gathered_from(loader):
    """The columns that the loader's latest epoch read."""
    return [store.column("x") for store in loader._source._gatherer.stores]


@pytest.mark.parametrize(
    "loader_of",
    [
        lambda data: DataLoader(data, 4, **OPTIONS),
        lambda data: DataLoader(Subset(data + data, [0, 5, 2, 7]), 4, **OPTIONS),
        lambda data: DataLoader(data, 4, collate_fn=data.collate, **OPTIONS),
        lambda data: DataLoader(data, None, sampler=BatchSampler(SequentialSampler(data), 4, False), **OPTIONS),
        lambda data: torch.utils.data.DataLoader(data, 4, collate_fn=DataLoader(data, 4, **OPTIONS).collate_fn),
        lambda data: pickle.loads(pickle.dumps(DataLoader(data, 4, seed=0, **OPTIONS))),
        lambda data: copy.deepcopy(DataLoader(data, 4, reuse_buffers=True, **OPTIONS)),
    ],
)
def test_they_apply_to_that_loader_alone_in_one_gather(loader_of, monkeypatch):
    data = make(outputs=["x", "n"])
    monkeypatch.delattr(Store, "sample")
    (batch,) = loader_of(data)
    oracle.assert_same(batch, EXPECTED)
    for own in (data.batch(range(4)), *DataLoader(data, 4)):
        oracle.assert_same(own, {"x": oracle.pad(X, value=-1), "n": torch.tensor(LENGTHS)})


def test_the_loader_reads_the_datasets_own_memory():
    data = make()
    loader, address = DataLoader(data, 4, **OPTIONS), data._store.column("x").values.data_ptr()
    list(loader)
    assert [column.values.data_ptr() for column in gathered_from(loader)] == [address]
    data.write([1], {"x": [[9.0]]})
    assert next(iter(loader)).y[1].tolist() == [-1, -1, -1, -1, 9]
    assert data._store.column("x").values.data_ptr() == address
    data.close()
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)


@memory.linux_only
@pytest.mark.parametrize("on_loader", [True, False])
def test_renaming_an_output_of_a_sharded_file_reads_nothing_and_keeps_the_shards(on_loader, tmp_path):
    memory.save_speech(path := tmp_path / "speech")
    data, outputs, seen = GPUDataset.load(path, device="cpu", shard=True), {"wave": "audio", "n": "n"}, []
    data = data if on_loader else GPUDataset(data, outputs=outputs)
    in_file, options = data._store.column("audio").values, {"outputs": outputs} if on_loader else {}
    loaders = [DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank), **options) for rank in range(2)]
    assert memory.resident_bytes(path) < memory.AUDIO_BYTES / 4
    for loader in loaders:
        for batch in loader:
            sizes = [memory.AUDIO_BYTES // 48 + n for n in batch.n.tolist()]
            oracle.assert_same(batch.wave, oracle.pad([torch.ones(size) for size in sizes]))
            seen += batch.n.tolist()
        (shard,) = loader._source._gatherer.stores
        addresses = torch.from_numpy(shard.column("audio").addresses_at(torch.arange(shard.count).numpy()))
        assert shard.count == 6
        assert ((in_file.data_ptr() <= addresses) & (addresses < in_file.data_ptr() + in_file.nbytes)).all()
    assert sorted(seen) == list(range(12))
    assert len(pickle.dumps(loaders[0])) < 50_000


def test_only_the_fields_that_some_batch_holds_are_uploaded():
    data = GPUDataset(SAMPLES, outputs=["fixed"], device="meta")

    def uploaded():
        return [name for name, column in data._store.arrays.items() if column.values.device.type == "meta"]

    list(DataLoader(data, 4, outputs=["n", "x_lengths"]))
    assert uploaded() == ["n"]
    assert [place.home for place in data.plan().places] == ["host", "device", "device"]
    data.upload()
    assert uploaded() == ["fixed", "n"]


@pytest.mark.parametrize(
    ("stored", "field", "expected"),
    [
        (Field(), Field(dtype=torch.float64), torch.float64),
        (Field(storage_dtype=torch.float16), Field(dtype=torch.float16), torch.float16),
        (Field(dtype=torch.uint8), Field(dtype=torch.int64, pad_value=-100), torch.int64),
        (Field(home="host"), Field(home="host", device="cpu", storage_dtype=torch.float32, axis=-1), torch.float32),
    ],
)
def test_a_dtype_that_holds_the_stored_values_and_a_restated_option_are_accepted(stored, field, expected):
    data = make(x=stored)
    loader = DataLoader(data, 4, fields={"x": field})
    (batch,) = loader
    oracle.assert_same(batch.x, oracle.pad([each.to(expected) for each in X], value=field.pad_value or 0))
    assert gathered_from(loader)[0].values is data._store.column("x").values


@pytest.mark.parametrize(
    ("name", "field", "cause"),
    [
        ("x", Field(storage_dtype=torch.float16, pad_value=-2), "storage_dtype=torch.float16"),
        ("x", Field(home="pinned"), "home='pinned'"),
        ("x", Field(dtype=torch.int32), "dtype=torch.int32"),
        ("x", Field(dtype=torch.float16), "dtype=torch.float16"),
        ("x", Field(device="meta"), "device='meta'"),
        ("fixed", Field(pad_to=3), "a new ragged axis"),
    ],
)
def test_an_option_about_storage_is_refused_with_a_fix_that_works(name, field, cause):
    data = make()
    message = refusal(lambda: DataLoader(data, 4, fields={name: field}))
    assert f"field {name!r}: {cause} changes how the field is stored" in message
    (batch,) = DataLoader(evaluated(re.search(r"GPUDataset\(data, .*\}\)", message)[0], data=data), 4)
    expected = make().fields | {name: Field(**vars(make().fields[name]) | {k: v for k, v in vars(field).items() if v})}
    (direct,) = DataLoader(GPUDataset(SAMPLES, expected, device="cpu"), 4)
    assert (batch[name].shape, batch[name].dtype, batch[name].device) == (
        direct[name].shape,
        direct[name].dtype,
        direct[name].device,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"x": Field(pad_to=3)}}, r"field 'x', sample 2 \(4.wav\).*pad_to=3"),
        ({"fields": {"z": Field()}}, "unknown field 'z'"),
        ({"fields": {"path": Field(mask=True)}}, "'path' holds objects"),
        ({"outputs": ["x_masks"]}, "Did you mean 'x_mask'"),
        ({"outputs": ["x"], "device": "cpu"}, "pass device to GPUDataset"),
    ],
)
def test_options_that_do_not_fit_are_refused_when_the_loader_is_built(options, message):
    with pytest.raises(DataError, match=message):
        DataLoader(make(), 4, **options)


@pytest.mark.parametrize("other", [Field(pad_value=7), Field(pad_value=-1, storage_dtype=torch.float16)])
def test_they_make_joined_datasets_alike_and_count_in_the_budget(other):
    joined = make(SAMPLES[:2]) + make(SAMPLES[2:], other)
    batches = list(DataLoader(joined, max_tokens=10, fields={"x": Field(pad_value=-3, pad_to_multiple=5)}))
    assert sorted(n for batch in batches for n in batch.n.tolist()) == sorted(LENGTHS)
    for batch in batches:
        oracle.assert_same(batch.x, oracle.pad([torch.arange(n) + 1.0 for n in batch.n], value=-3, sizes=[5]))
        assert batch.x.numel() <= 10


class Doubling(GPUDataset):
    def __getitem__(self, index):
        return {**(sample := super().__getitem__(index)), "x": 2 * sample["x"], "added": index}


@pytest.mark.parametrize(
    "options", [{"outputs": ["x"]}, {"fields": {"x": Field(axis=0), "added": Field()}, "outputs": ["x", "added"]}]
)
def test_a_subclass_with_its_own_samples_keeps_the_datasets_padding(options):
    (batch,) = DataLoader(Doubling(SAMPLES, {"x": Field(pad_value=-1)}, device="cpu"), 4, **options)
    assert list(batch) == options["outputs"]
    oracle.assert_same(batch.x, oracle.pad([2 * each for each in X], value=-1))


def test_a_write_does_not_take_the_loaders_batch_for_the_datasets():
    data, every = make(), range(4)
    (left,) = DataLoader(data, 4, fields={"x": Field(pad_side="left")})
    (swapped,) = DataLoader(renamed := make(), 4, outputs={"n": "x_lengths"})
    (cropped,) = DataLoader(other := make(), 4, fields={"x": Field(pad_to=6)}, crop={"x": 2})
    for target, values, message in [
        (data, left, "another pad_side"),
        (data, {"x": left.x}, "another pad_side"),
        (renamed, swapped, "'n' is field 'n' in this dataset's batches"),
        (other, {"x": cropped.x}, "a window cannot be written"),
    ]:
        with pytest.raises(DataError, match=message):
            target.write(every, values)
    data.write(every, data.batch(every))
    data.write(every, {"x": [2 * each for each in X]})
    oracle.assert_same([sample["x"] for sample in data], [2 * each for each in X])
