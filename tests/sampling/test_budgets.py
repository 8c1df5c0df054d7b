"""What `max_tokens` drops with `drop_last`, and what it counts of a crop."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from gpuloader import DataLoader, Field, GPUDataset

LENGTHS = np.clip(np.random.default_rng(0).lognormal(3, 0.8, 200), 2, 120).astype(int).tolist()
SAMPLES = [{"x": torch.ones(length), "id": number} for number, length in enumerate(LENGTHS)]


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


def dropping(folder, ranks, *, shard, count=200, **options):
    GPUDataset(SAMPLES[:count]).save(folder / "data")
    data, options = GPUDataset.load(folder / "data", shard=shard), {"max_tokens": 480, "drop_last": True, **options}
    return [DataLoader(data, sampler=DistributedSampler(data, ranks, rank), **options) for rank in range(ranks)]


@pytest.mark.parametrize(("ranks", "shard"), [(1, False), (3, False), (3, True)])
def test_batches_that_vary_in_size_drop_nothing(ranks, shard, tmp_path):
    epochs = list(map(ids, dropping(tmp_path, ranks, shard=shard)))
    assert len(set(map(len, epochs))) == 1
    assert sorted(number for epoch in epochs for batch in epoch for number in batch) == list(range(200))


@pytest.mark.parametrize("shard", [False, True])
def test_too_few_samples_for_equal_steps_are_dropped_and_not_repeated(shard, tmp_path):
    longest = max(LENGTHS[:7])
    epochs = list(map(ids, dropping(tmp_path, 5, shard=shard, count=7, max_tokens=longest)))
    seen = [number for epoch in epochs for batch in epoch for number in batch]
    assert set(map(len, epochs)) == {1}
    assert len(seen) == len(set(seen)) >= 5


def test_batches_of_one_size_keep_it(tmp_path):
    (loader,) = dropping(tmp_path, 1, shard=False, crop={"x": 16})
    assert list(map(len, ids(loader))) == [30] * 6


PAIRS = [{"mel": torch.ones(40 + n, 4), "text": [1] * (5 + n % 3), "id": n} for n in range(20)]
SEQUENCES = {"mel": Field(axis=0), "text": Field(axis=0)}


def cropping(field):
    lengths = [len(sample[field]) for sample in PAIRS]
    return DataLoader(PAIRS, shuffle=True, fields=SEQUENCES, bucket_by=lengths, max_tokens=80, crop={"mel": 16})


@pytest.mark.parametrize("field", SEQUENCES)
def test_given_lengths_count_the_crop_of_the_field_that_has_them(field):
    stored = DataLoader(GPUDataset(PAIRS, SEQUENCES), bucket_by=field, max_tokens=80, crop={"mel": 16})
    assert sorted(map(len, ids(cropping(field)))) == sorted(map(len, ids(stored)))


@pytest.mark.parametrize(("declared", "cropped"), [(0, "x"), ("x", 0)])
def test_a_crop_counts_whether_its_field_is_named_or_numbered(declared, cropped):
    kind = collections.namedtuple("Pair", "x y")
    samples, options = [kind(torch.ones(n), 1) for n in (30, 50, 40)], {"bucket_by": [30, 50, 40], "max_tokens": 16}
    loader = DataLoader(samples, fields={declared: Field(axis=0)}, crop={cropped: 8}, **options)
    assert [batch.x.shape for batch in loader] == [(2, 8), (1, 8)]


def test_given_lengths_count_the_pad_to_of_the_field_that_has_them():
    fields, lengths = {**SEQUENCES, "mel": Field(axis=0, pad_to=64)}, [len(sample["mel"]) for sample in PAIRS]
    assert {
        batch["mel"].shape[:2] for batch in DataLoader(PAIRS, fields=fields, bucket_by=lengths, max_tokens=170)
    } == {(2, 64)}


EARLIER = {
    "one rank": lambda folder: dropping(folder, 1, shard=False, count=40, max_tokens=240)[0],
    "three shards": lambda folder: dropping(folder, 3, shard=True, count=90, max_tokens=240)[1],
    "streamed crop": lambda folder: cropping("mel"),
}


@pytest.mark.parametrize("way", EARLIER)
def test_a_state_that_was_planned_in_the_earlier_way_goes_on_in_that_way(way, tmp_path):
    saved = json.loads(Path(__file__).with_name("states_of_earlier_plans.json").read_text())[way]
    loader, later = EARLIER[way](tmp_path), EARLIER[way](tmp_path)
    assert len(loader) != saved["state"]["settings"]["batches"]
    loader.load_state_dict(saved["state"])
    assert ids(loader) == saved["rest"]
    later.load_state_dict(loader.state_dict())
    assert ids(later) == saved["next"]
