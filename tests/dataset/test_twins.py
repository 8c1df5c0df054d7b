"""Fields that are equally long in every sample share a side, a crop's window and rows."""

import pickle
import re

import pytest
import torch
from torch.utils.data import Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support.advice import advised_fields, evaluated, refusal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIRS = [{"a": torch.arange(1, n + 1), "other": torch.arange(90), "b": torch.arange(1, n + 1)} for n in (30, 50, 3, 41)]
LEFT, CROP = {"a": Field(pad_side="left")}, {"a": 4, "b": 4}
DECLARED = {"a": Field(axis=0), "b": Field(axis=0)}


def only(dataset, **options):
    (batch,) = DataLoader(dataset, len(dataset), seed=0, **options)
    return batch


def saved(data, path):
    data.save(path)
    return GPUDataset.load(path)


WAYS = {
    "read": lambda data, _: data,
    "saved": saved,
    "pickled": lambda data, _: pickle.loads(pickle.dumps(data)),
    "mapped": lambda data, _: data.map(lambda batch: {"a": batch.a * 2, "b": batch.b * 2}),
    "joined": lambda data, _: data + data,
    "stored apart": lambda data, _: data + GPUDataset(data, {"b": Field(storage_dtype=torch.int8)}),
}


@pytest.mark.parametrize("way", WAYS)
def test_one_side_and_one_window(way, tmp_path):
    data = WAYS[way](GPUDataset(PAIRS, LEFT | {"other": Field(axis=0)}), tmp_path / "file")
    for options in ({}, {"crop": {"b": 4, "other": 9, "a": 4}, "sort_within_batch": "b"}):
        batch = only(data, **options)
        assert torch.equal(batch.a, batch.b)
        assert torch.equal(batch.a_lengths, batch.b_lengths)
        assert batch.b[:, -1].all()
    assert batch.a[:, 0].max() > 2


def test_each_keeps_its_own_padded_length_and_a_side_that_it_names():
    batch = only(GPUDataset(PAIRS, LEFT | {"b": Field(pad_side="right", pad_to_multiple=8)}), crop=CROP)
    assert (batch.a[2].tolist(), batch.b[2].tolist()) == ([0, 1, 2, 3], [1, 2, 3, 0, 0, 0, 0, 0])
    assert torch.equal(batch.a[0], batch.b[0, :4])


def test_a_side_that_was_only_followed_changes_with_the_other_field():
    batch = only(GPUDataset(GPUDataset(PAIRS, LEFT), {"a": Field(pad_side="right")}))
    assert batch.b[:, 0].all()


def test_an_independent_field_goes_its_own_way(tmp_path):
    data = saved(GPUDataset(PAIRS, LEFT | {"b": Field(aligned_with=False)}), tmp_path / "file")
    batch = only(data, crop=CROP)
    assert (batch.b[2].tolist(), batch.b_lengths.tolist()) == ([1, 2, 3, 0], [4, 4, 3, 4])
    assert not torch.equal(batch.a[:2], batch.b[:2])
    (rows,) = DataLoader(GPUDataset(data, {"a": Field(pad_side="right")}), 2, row_length=80, bucket_by="a")
    assert (rows.a.shape, rows.b.shape) == ((2, 80), (4, 50))


def test_fields_that_differ_in_a_joined_dataset_are_no_twins():
    joined = GPUDataset(PAIRS) + GPUDataset([pair | {"b": pair["b"][1:]} for pair in PAIRS])
    (rows,) = DataLoader(joined, 4, row_length=80, bucket_by="a")
    assert (rows.a.shape, rows.b.shape) == ((4, 80), (8, 50))


@pytest.mark.parametrize("bucket_by", [None, "a", "b"])
def test_rows(bucket_by):
    samples = [pair | {"fine": pair["b"].repeat_interleave(2), "c": pair["b"]} for pair in PAIRS]
    data = GPUDataset(samples, {"fine": Field(aligned_with="b", rate=2), "c": Field(layout="packed")})
    (rows,) = DataLoader(data, 2, row_length=80, bucket_by=bucket_by)
    assert (rows.a.shape, rows.c.shape) == ((2, 80), (124,))
    assert torch.equal(rows.a, rows.b)
    assert torch.equal(rows.a, rows.fine[:, ::2])
    assert torch.equal(rows.a_lengths, rows.b_lengths)


def test_a_twin_that_rows_cannot_hold_is_refused_when_the_loader_is_built():
    def loader(field):
        return DataLoader(
            GPUDataset(GPUDataset(PAIRS, {"b": Field(pad_to=50)}), field), 2, row_length=80, bucket_by="a"
        )

    (fields,) = advised_fields(lambda: loader(None))
    assert next(iter(loader(fields))).b.shape == (4, 50)


def test_padded_arrays_are_read_from_the_side_of_their_twin():
    ids, mask, lengths = torch.tensor([[0, 0, 5], [5, 6, 7]]), torch.tensor([[0, 0, 1], [1, 1, 1]]), [1, 3]
    data = GPUDataset.from_padded({"a": ids, "mask": mask}, {"a": lengths, "mask": lengths}, LEFT)
    assert data.batch([0, 1]).mask.tolist() == mask.tolist()


def test_a_field_between_two_sides_is_refused():
    samples, sides = [pair | {"c": pair["a"]} for pair in PAIRS], LEFT | {"c": Field(pad_side="right")}
    together, apart = advised_fields(lambda: GPUDataset(samples, sides))
    assert only(GPUDataset(samples, sides | together)).b[:, -1].all()
    assert only(GPUDataset(samples, sides | apart)).b[:, 0].all()


def test_two_windows_of_different_lengths_are_refused():
    (fields,) = advised_fields(lambda: DataLoader(GPUDataset(PAIRS), crop={"a": 4, "b": 6}))
    assert only(GPUDataset(PAIRS, fields), crop={"a": 4, "b": 6}).b.shape == (4, 6)


@pytest.mark.parametrize("streamed", [False, True])
def test_crops_in_the_ratio_of_their_fields_are_refused(streamed):
    def batch(fields, crop):
        return (
            only(samples, fields=DECLARED | fields, crop=crop)
            if streamed
            else only(GPUDataset(samples, fields), crop=crop)
        )

    samples, crop = [{"a": pair["a"], "b": pair["a"].repeat_interleave(8)[:-3]} for pair in PAIRS], {"a": 4, "b": 32}
    together, apart = advised_fields(lambda: batch({}, crop))
    found = batch(together, {"a": 4})
    assert torch.equal(found.a, found.b[:, ::8])
    assert batch(apart, crop).b.shape == (4, 32)
    assert batch({}, {"a": 4, "b": 9}).b.shape == (4, 9)


@pytest.mark.parametrize(("fields", "crop"), [(DECLARED | LEFT, {}), (DECLARED, CROP)], ids=["sides", "crops"])
def test_streamed_twins_that_would_go_apart_are_refused(fields, crop):
    together, apart = advised_fields(lambda: only(PAIRS, fields=fields, crop=crop))
    batch = only(PAIRS, fields=fields | together, crop={name: crop[name] for name in crop if name not in together})
    assert torch.equal(batch.a, batch.b)
    batch = only(PAIRS, fields=fields | apart, crop=crop)
    assert not torch.equal(batch.a, batch.b)


def test_a_stream_is_refused_only_while_its_fields_have_always_been_equally_long():
    even, uneven = [PAIRS[0]] * 2, [PAIRS[0] | {"b": PAIRS[1]["b"]}] * 2
    assert len(list(DataLoader(uneven + PAIRS, 2, fields=DECLARED | LEFT, crop=CROP))) == 3
    batches = iter(DataLoader(even + PAIRS, 2, fields=DECLARED | LEFT))
    next(batches)
    with pytest.raises(DataError, match="aligned_with"):
        next(batches)


@pytest.mark.parametrize(
    ("first", "options"),
    [(Field(axis=(0, 1)), {"max_tokens": 99}), (Field(layout="packed"), {"batch_size": 2, "row_length": 9})],
)
def test_the_field_that_is_offered_for_bucket_by_is_accepted(first, options):
    data = GPUDataset([{"x": torch.ones(n + 1, 2), "y": torch.ones(n)} for n in (2, 3)], {"x": first})
    name = evaluated(re.search(r"bucket_by=('\w+')", refusal(lambda: DataLoader(data, **options)))[1])
    assert len(list(DataLoader(data, bucket_by=name, **options))) == 1


def test_crops_of_fields_that_are_nearly_equally_long_are_refused():
    samples = [*PAIRS, PAIRS[0] | {"b": PAIRS[0]["b"][:-1]}]
    data = GPUDataset(samples)
    for source, options in ((data, {}), (GPUDataset(PAIRS) + data, {}), (samples, {"fields": DECLARED})):
        with pytest.raises(DataError, match=r"has 29 and 30 steps.*cut them to one length"):
            only(source, crop=CROP, **options)
    (apart,) = advised_fields(lambda: DataLoader(data, crop=CROP))
    assert only(GPUDataset(data, apart), crop=CROP).b.shape == (5, 4)


def test_fields_that_are_equally_long_only_in_a_subset_are_refused():
    def subset(fields):
        return Subset(GPUDataset([*PAIRS, PAIRS[0] | {"b": PAIRS[1]["b"]}], fields), range(4))

    with pytest.raises(DataError, match=r"GPUDataset\(subset\)"):
        DataLoader(subset(None), 4, crop=CROP)
    together, apart = advised_fields(lambda: DataLoader(subset(LEFT), 4))
    for batch in (
        only(GPUDataset(subset(None)), crop=CROP),
        only(GPUDataset(subset(LEFT))),
        only(subset(LEFT | together)),
    ):
        assert torch.equal(batch.a, batch.b)
    assert only(subset(LEFT | apart)).b[:, 0].all()
