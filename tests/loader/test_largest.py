"""`largest_batches`. The test of combinations also holds it to the batches of every kind of loader."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, SubsetRandomSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import SpeedPerturb
from tests.dataset.test_sources import Stream
from tests.support import oracle

SIZES = np.random.default_rng(0).integers(1, (200, 40), (300, 2)).tolist()
SAMPLES = [{"audio": torch.rand(n), "text": torch.arange(m)} for n, m in SIZES]
DATA = GPUDataset(SAMPLES, device="cpu")
STREAMED = {"fields": {"audio": Field(axis=0), "text": Field(axis=0)}, "device": "cpu"}


def costs(batches, name):
    """The most padded steps, the longest sample and the most samples."""
    return np.max([(each[name].numel(), each[f"{name}_lengths"].max(), len(each[name])) for each in batches], axis=0)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"batch_size": 7}, ["audio", "text"]),
        ({"max_tokens": 900, "bucket_by": "audio"}, ["audio"]),
        ({"max_tokens": {"audio": 900, "text": 200}}, ["audio", "text"]),
        ({"max_tokens": 900, "bucket_by": "audio", "num_shapes": 3}, ["audio"]),
    ],
)
def test_no_batch_of_any_rank_or_epoch_costs_more_and_some_cost_as_much(options, names):
    loaders = [DataLoader(DATA, sampler=DistributedSampler(DATA, 3, rank), seed=0, **options) for rank in range(3)]
    largest, batches = loaders[0].largest_batches(), []
    oracle.assert_same(loaders[2].largest_batches(), largest)
    assert len(largest) <= 3 * len(names)
    for epoch, loader in itertools.product(range(12), loaders):
        loader.set_epoch(epoch)
        batches += loader
    for name in names:
        assert (costs(batches, name) <= costs(largest, name)).all()
        assert (costs(batches, name) >= 0.97 * costs(largest, name)).all()


def test_with_fixed_shapes_a_second_budgets_field_may_be_largest_in_a_middle_shape():
    sizes = [(10, 1), (20, 9), (30, 9), (40, 10)] * 12
    data = GPUDataset([{"audio": torch.rand(n), "text": torch.arange(m)} for n, m in sizes], device="cpu")
    loader = DataLoader(data, max_tokens={"audio": 120, "text": 60}, num_shapes=4)
    assert (
        max(each.text.numel() for each in loader.largest_batches()) == max(each.text.numel() for each in loader) == 54
    )


def test_rows_give_the_most_samples_and_the_longest():
    loader = DataLoader(DATA, 4, True, bucket_by="audio", row_length=500, seed=0)
    largest, batches = loader.largest_batches(), [batch for _ in range(5) for batch in loader]
    for cost in (len, max):
        assert max(cost(each.audio_lengths) for each in largest) >= max(cost(each.audio_lengths) for each in batches)


def test_only_the_samplers_samples_count_and_a_collate_fn_gets_them():
    (batch,) = DataLoader(DATA, 2, sampler=SubsetRandomSampler([4, 5]), collate_fn=list).largest_batches()
    assert sorted(len(sample["audio"]) for sample in batch) == sorted([SIZES[4][0], SIZES[5][0]])


def test_a_dataset_without_sequences_or_without_batches():
    data = GPUDataset([torch.ones(2)] * 5, device="cpu")
    assert [batch.shape for batch in DataLoader(data, 3).largest_batches()] == [(3, 2)]
    assert DataLoader(data, 6, drop_last=True).largest_batches() == []


def test_every_sample_is_played_at_the_slowest_speed():
    options = {"max_tokens": 900, "bucket_by": "audio"}
    slowed = DataLoader(DATA, transform=SpeedPerturb(speeds=(1, 0.5, 2)), **options).largest_batches()
    plain = DataLoader(DATA, **options).largest_batches()
    oracle.assert_same([each.audio_lengths for each in slowed], [2 * each.audio_lengths for each in plain])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (DATA, {"reuse_buffers": True}),
        (DATA, {"num_workers": 1, "crop": {"audio": 9}}),
        (SAMPLES, {**STREAMED, "bucket_by": [n for n, _ in SIZES], "num_workers": 1, "persistent_workers": True}),
    ],
)
def test_no_state_moves(data, options):
    def noisy(batch):
        batch["draws"] = torch.rand(()) + random.random()
        return batch

    def history(asks):
        torch.manual_seed(0), random.seed(0)
        loader = DataLoader(data, 100, True, generator=torch.Generator().manual_seed(1), transform=noisy, **options)
        seen = [asks and loader.largest_batches()]
        for batch in itertools.chain(loader, loader):
            assert not asks or loader.largest_batches()
            seen += [batch.audio.clone(), batch.draws, repr(loader.state_dict()), loader.generator.get_state()]
        return seen[1:]

    oracle.assert_same(history(True), history(False))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (SAMPLES, STREAMED, r"bucket_by=\[length"),
        (Stream(), {}, "not known in advance"),
        (DATA, {"batch_sampler": [[0, 1]]}, "no batch_sampler"),
        (DATA, {"batch_size": None}, "Give it a batch_size"),
    ],
)
def test_a_loader_that_cannot_know_says_so(data, options, message):
    with pytest.raises(DataError, match=message):
        DataLoader(data, **options).largest_batches()
