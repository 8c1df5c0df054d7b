"""A `WeightedRandomSampler` under batching by length."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import WeightedRandomSampler

from benchmarks.batching import loader_over
from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.loader.test_resume import AUGMENT, DATA, LENGTHS, SAMPLES, check_every_stop
from tests.sampling.test_promises import any_lengths, checked_epoch
from tests.sampling.test_quality import MADE
from tests.sampling.test_rows import dataset, indices
from tests.support import corpora

SPREAD = np.random.default_rng(0).integers(5, 200, 300)


@pytest.fixture
def become_rank(monkeypatch):
    def become(rank, ranks):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)

    return become


@pytest.mark.parametrize("power", [-1, 1])
@pytest.mark.parametrize(
    ("num_samples", "options"),
    [
        (1500, {"max_tokens": 800}),
        (40, {"max_tokens": 800}),
        (1500, {"batch_size": 8}),
        (1500, {"max_tokens": 800, "num_shapes": 3, "drop_last": True}),
    ],
)
def test_shares_are_the_weights_even_when_those_follow_length(power, num_samples, options):
    weights = SPREAD.astype(float) ** power
    loader = loader_over(SPREAD, sampler=WeightedRandomSampler(weights, num_samples), **options)
    epochs = [np.concatenate(list(loader.batch_sampler)) for _ in range(max(150_000 // num_samples // 4, 100))]
    counts = np.bincount(np.concatenate(epochs), minlength=len(SPREAD))
    expected = counts.sum() * weights / weights.sum()
    assert ((counts - expected) ** 2 / expected).sum() < 400  # Chi-squared, of 299 degrees of freedom: p = 0.0001.
    assert counts @ SPREAD == pytest.approx(expected @ SPREAD, rel=0.01 if num_samples > 40 else 0.03)
    assert np.mean(list(map(len, epochs))) == pytest.approx(num_samples, abs=12)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(any_lengths, st.data())
def test_limits_and_length_hold_and_a_zero_weight_is_never_drawn(lengths, data):
    weights = data.draw(st.lists(st.sampled_from([0, 1e-9, 1, 50]), min_size=len(lengths), max_size=len(lengths)))
    weights[0], longest = 1, max(*lengths, 1)
    options = {
        "max_tokens": data.draw(st.none() | st.integers(longest, 4 * longest)),
        "batch_size": data.draw(st.integers(1, 9)),
        "num_shapes": data.draw(st.none() | st.integers(1, 4)),
        "drop_last": data.draw(st.booleans()),
    }
    sampler = WeightedRandomSampler(weights, data.draw(st.integers(1, 100)))
    loader = DataLoader(dataset(lengths), sampler=sampler, bucket_by="x", **options)
    epochs = [checked_epoch([loader], options) for _ in range(2)]
    assert len(epochs[0]) == len(epochs[1]) > 0
    assert all(weights[index] for batch in itertools.chain(*epochs) for index in batch.sample_index)
    if options["drop_last"]:
        assert len({batch.x.shape for batch in itertools.chain(*epochs)}) <= (options["num_shapes"] or np.inf)


def test_padding_stays_low_and_batches_are_full_and_have_few_copies():
    batches = list(loader_over(MADE, sampler=WeightedRandomSampler(MADE, len(MADE)), max_tokens=20_000).batch_sampler)
    steps = sum(MADE[batch].sum() for batch in batches)
    assert steps > 0.97 * sum(MADE[batch].max() * len(batch) for batch in batches)
    assert steps > 0.93 * 20_000 * len(batches)
    assert sum(len(set(batch)) for batch in batches) > 0.96 * sum(map(len, batches))


def test_a_sample_that_is_never_drawn_has_no_say_in_the_cap_or_the_shapes():
    data = GPUDataset([{"a": [0] * n, "b": [0] * n} for n in (99, 2, 3, 12)])
    options = {"bucket_by": "a", "max_tokens": 9, "num_shapes": 1}
    loader = DataLoader(data, sampler=WeightedRandomSampler([0, 1, 1, 0], 9), **options)
    assert {(batch.a.shape, batch.b.shape) for batch in loader} == {((3, 3), (3, 3))}
    with pytest.raises(DataError, match="sample 3 has length 12"):
        DataLoader(data, sampler=WeightedRandomSampler([0, 1, 1, 1], 9), **options)


def test_shapes_suit_the_lengths_that_are_drawn_most():
    sampler = WeightedRandomSampler([100, 1, 1, 1, 1], 400)
    loader = DataLoader(dataset([10, 20, 20, 20, 30]), 2, sampler=sampler, num_shapes=2)
    assert {batch.x.shape[1] for batch in loader} == {10, 30}


def test_one_very_short_sample_is_not_copied_to_fill_the_budget():
    sampler = WeightedRandomSampler([1] * 11, 110)
    loader = DataLoader(dataset([1] + [100] * 10), sampler=sampler, max_tokens=500)
    assert all(5 <= list(itertools.chain(*indices(loader))).count(0) <= 25 for _ in range(10))


def test_ranks_take_equal_steps_through_one_draw(become_rank):
    def loader():
        return DataLoader(dataset(SPREAD), sampler=WeightedRandomSampler(SPREAD, 600), max_tokens=800, seed=0)

    parts, loaders = [], [loader() for _ in range(3)]
    for rank, each in enumerate(loaders):  # They were made before there was a process group.
        become_rank(rank, 3)
        parts.append(indices(each))
        assert len(each) == len(parts[-1]) == len(parts[0])
    batches = list(itertools.chain(*parts))
    assert len(set(map(tuple, batches))) > 0.9 * len(batches)  # A bucket of eight samples can repeat a batch by chance.
    assert sum(map(len, batches)) == pytest.approx(600, abs=30)
    assert loaders[0].state_dict()["settings"]["ranks"] == 3


@pytest.mark.parametrize(("ranks", "draws"), [(2, 4000), (8, 4000), (4, 40_000)])
def test_copies_meet_in_a_step_of_several_ranks_no_more_often_than_in_one_batch(ranks, draws, become_rank):
    def meeting(count):
        parts = []
        for rank in range(count):
            become_rank(rank, count)
            sampler = WeightedRandomSampler([1] * 3900 + [10] * 100, draws)
            loader = loader_over(MADE[:4000], sampler=sampler, max_tokens=40_000 // count)
            parts.append([batch.tolist() for batch in loader._ordering.order.batches(0, {})])
        steps = [[*itertools.chain(*step)] for step in zip(*parts, strict=True)]
        return sum(len(step) - len(set(step)) for step in steps) / sum(map(len, steps))

    assert meeting(ranks) <= meeting(1)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("options", [{"row_length": 400, "batch_size": 2}, {"max_tokens": 800}, {"batch_size": 8}])
def test_rows_and_shards_follow_the_weights(ranks, options, become_rank, tmp_path):
    """One sample outweighs a rank's whole share, and some are never drawn."""
    weights = np.where(SPREAD % 7, 1000 / SPREAD, 0)
    weights[0] = weights.sum()
    dataset(SPREAD).save(tmp_path / "data")
    counts, steps = np.zeros(len(SPREAD)), set()
    for rank in range(ranks):
        become_rank(rank, ranks)
        data = GPUDataset.load(tmp_path / "data", shard=True)
        loader = DataLoader(data, sampler=WeightedRandomSampler(weights, 1500), seed=0, **options)
        for _ in range(12):
            steps |= {len(epoch := indices(loader)), len(loader)}
            counts += np.bincount(np.concatenate(epoch), minlength=len(SPREAD))
        assert ranks == 1 or data.plan().places[0].nbytes < 0.75 * SPREAD.sum()
    expected = counts.sum() * weights / weights.sum()
    assert len(steps) == 1
    assert counts.sum() == pytest.approx(12 * 1500, rel=0.02)
    assert not counts[weights == 0].any()
    assert ((counts - expected)[weights > 0] ** 2 / expected[weights > 0]).sum() < 360  # Chi-squared: p = 0.0001.


def test_weighted_rows_are_full_and_differ_between_epochs():
    loader = DataLoader(dataset(SPREAD), 4, sampler=WeightedRandomSampler(SPREAD, 700), row_length=1000, seed=0)
    first, second = indices(loader), indices(loader)
    assert sorted(itertools.chain(*first)) != sorted(itertools.chain(*second))
    assert sum(map(len, first)) == 700
    assert sum(SPREAD[batch].sum() for batch in first[:-1]) > 0.98 * 4000 * (len(first) - 1)


def test_ranks_crop_the_same_sample_differently(become_rank):
    data, windows = GPUDataset([torch.arange(999)], {"data": Field(axis=0)}), []
    for rank in range(2):
        become_rank(rank, 2)
        loader = DataLoader(data, sampler=WeightedRandomSampler([1], 8), max_tokens=2, crop={"data": 2}, seed=0)
        windows.append(torch.cat(list(loader)).tolist())
    assert windows[0] != windows[1]


def test_changed_weights_are_followed_from_the_next_epoch():
    sampler = WeightedRandomSampler([1, 0], 4)
    loader = DataLoader(dataset([2, 3]), sampler=sampler, max_tokens=6)
    assert set(itertools.chain(*indices(loader))) == {0}
    sampler.weights[:] = torch.tensor([0, 1])
    assert indices(loader) == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("data", "options", "ranks"),
    [
        (DATA, {"max_tokens": 30, **AUGMENT}, 1),
        (DATA, {"batch_size": 3, "num_shapes": 2, "seed": 3}, 2),
        (SAMPLES, {"batch_size": 4, "bucket_by": LENGTHS, "fields": corpora.FIELDS}, 1),
    ],
)
def test_resuming_at_every_position(data, options, ranks, become_rank):
    become_rank(ranks - 1, ranks)
    check_every_stop(
        lambda: DataLoader(data, sampler=WeightedRandomSampler(LENGTHS, 16), **options), later_epochs_repeat=True
    )


@pytest.mark.parametrize(
    ("weights", "num_samples", "message"),
    [([1.0] * 13 + [1.001], 16, "checksum of the weights"), ([1.0] * 14, 17, "num_samples is 17 here and 16")],
)
def test_a_state_from_another_draw_is_refused(weights, num_samples, message):
    state = DataLoader(DATA, sampler=WeightedRandomSampler([1.0] * 14, 16), max_tokens=30).state_dict()
    with pytest.raises(DataError, match=message):
        DataLoader(DATA, sampler=WeightedRandomSampler(weights, num_samples), max_tokens=30).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], 2, False), "replacement=False.*Pass replacement=True"),
        (([1, 1, 1], 2), "3 weights for 2 samples"),
        (([1, -1], 2), "sample 1 has the weight -1"),
        (([float("nan"), 1], 2), "sample 0 has the weight nan"),
        (([0, 0], 2), "no weight above 0"),
    ],
)
def test_a_sampler_that_cannot_be_followed_is_refused_up_front(arguments, message):
    with pytest.raises(DataError, match=message):
        DataLoader(dataset([1, 2]), sampler=WeightedRandomSampler(*arguments), max_tokens=9)
