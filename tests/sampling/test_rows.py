"""Which samples `row_length` puts in which row and batch."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, Subset, SubsetRandomSampler

from benchmarks.batching import row_planner, row_quality, rows_of
from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._gather.shaping import Rows
from gpuloader._order import row_search
from gpuloader._order.plan import Share
from tests.dataset.test_sources import Stream
from tests.loader.test_resume import check_every_stop
from tests.sampling.test_quality import LENGTHS, MADE

RANDOM = np.random.default_rng(0)
LONG_TAILED = np.minimum(RANDOM.lognormal(5, 1.2, 8000).astype(np.int64), 4096)
UNEQUAL = RANDOM.choice(np.arange(20_000, 300_000), 2000, replace=False)


def dataset(lengths):
    samples = [{"x": np.ones(length, "u1")} for length in lengths]
    return GPUDataset(samples, {"x": Field(axis=0)}, outputs=["x", "sample_index"])


def indices(loader):
    return [batch.sample_index.tolist() for batch in loader]


def planned_rows(loader):
    return loader._ordering.fixed().shaping.rows


@st.composite
def cases(draw, longest=60):
    row_length = draw(st.integers(1, longest))
    length = st.integers(0, row_length) | st.integers(0, row_length // 4) | st.sampled_from([0, row_length])
    lengths = draw(st.lists(length, min_size=1, max_size=8) | st.lists(length, min_size=30, max_size=120))
    return np.array(lengths), row_length, draw(st.integers(1, 5)), draw(st.integers(1, 5)), draw(st.booleans())


def check_epochs(lengths, row_length, batch_size, ranks, shuffle, drop_last, *, exactly):
    shares = [Share(shuffle, rank, ranks) for rank in range(ranks)]
    each = [row_planner(lengths, row_length, batch_size, share, drop_last=drop_last) for share in shares]
    (steps,), (most,) = set(map(len, each)), {planner.fits[0].most_sequences for planner in each}
    for epoch in range(3):
        seen = []
        for rank, planner in enumerate(each):
            batches = [batch.tolist() for batch in planner.plan(np.random.default_rng(epoch)).batches()]
            table = planner.fits[0].fill(np.random.default_rng(epoch) if shuffle else None).rows[rank::ranks]
            rows, heights = (rows := np.sort(table))[rows >= 0], (table >= 0).sum(axis=1)
            assert len(batches) == steps
            assert set(heights[: None if drop_last else -2]) <= {batch_size}
            for batch, planned in zip(batches, np.split(planner.sizes[rows], heights.cumsum()), strict=False):
                found = rows_of(batch, lengths, row_length)
                assert 1 <= len(found) <= len(planned) <= batch_size
                assert len(batch) + len(found) <= most
                assert not exactly or list(map(len, found)) == planned.tolist()
                seen += batch
        if drop_last:
            assert len(set(seen)) == len(seen)
            assert len(each[0].sizes) - steps * ranks * batch_size < ranks * batch_size
        else:
            assert set(seen) == set(range(len(lengths)))
            assert len(seen) == max(len(lengths), steps * ranks) < len(lengths) + ranks


@settings(max_examples=300, deadline=None, derandomize=True)
@given(cases(), st.booleans())
def test_every_sample_comes_once_and_the_gather_finds_the_planned_rows(case, drop_last):
    check_epochs(*case, drop_last, exactly=True)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(cases(longest=5000), st.booleans())
def test_swapping_unequal_lengths_never_adds_a_row(case, drop_last):
    check_epochs(*case, drop_last, exactly=False)


@pytest.mark.parametrize(("lengths", "row_length"), [(MADE[:3000], 4096), (LONG_TAILED, 4096), (UNEQUAL, 1_000_000)])
def test_the_gather_finds_the_planned_rows_of_a_corpus(lengths, row_length):
    check_epochs(lengths, row_length, 4, 2, True, False, exactly=True)


def test_a_large_corpus_repeats_rows_and_keeps_every_promise(monkeypatch):
    monkeypatch.setattr(row_search, "_ITEMS_TO_A_COPY", 200)
    lengths = np.random.default_rng(1).integers(0, 60, 5000)
    check_epochs(lengths, 100, 4, 3, True, False, exactly=True)
    assert row_quality(lengths, 100).waste < 0.01


@pytest.mark.parametrize("lengths", [[3, 3, 3], [3] * 50, [0, 0]])
def test_to_predict_no_sample_is_repeated_and_as_many_ranks_as_can_get_a_batch(lengths):
    shares = [Share(False, rank, 3, in_step=False) for rank in range(3)]
    each = [row_planner(np.array(lengths), 9, 4, share, drop_last=False) for share in shares]
    batches = [batch for planner in each for batch in planner.plan(np.random.default_rng(0)).batches()]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert sum(len(planner) > 0 for planner in each) == min(3, len(lengths))


@pytest.mark.parametrize(
    ("corpus", "row_length", "meet_again"),
    [
        ("ljspeech_frames", 20_000, 0.03),
        ("ljspeech_tokens", 256, 0.03),
        ("ljspeech_tokens", 1024, 0.03),
        ("librispeech_train-clean-100_frames", 20_000, 0.03),
        ("librispeech_dev-clean_frames", 4096, 0.1),
    ],
)
def test_real_corpora(corpus, row_length, meet_again):
    if not LENGTHS.is_dir():
        pytest.skip("set GPULOADER_TEST_DATA to the folder of real data")
    found = row_quality(np.loadtxt(LENGTHS / f"{corpus}.txt", dtype=np.int64), row_length)
    assert found.waste <= 0.01
    assert found.meet_again <= meet_again


@pytest.mark.parametrize(
    ("lengths", "row_length"),
    [(MADE, 20_000), (LONG_TAILED, 4096), (UNEQUAL, 1_000_000), (np.full(4000, 25), 100), (np.arange(4000) % 9, 32)],
    ids=["speech", "long-tailed", "no two equal", "all equal", "some empty"],
)
def test_rows_are_full_and_mix_and_the_bound_on_sequences_is_close(lengths, row_length):
    found = row_quality(lengths, row_length)
    assert found.waste <= 0.01
    assert found.meet_again <= 0.05
    assert found.spare <= 1.3


def test_short_samples_are_saved_for_the_rows_that_need_them(monkeypatch):
    generator = np.random.default_rng(0)
    lengths = np.concatenate([generator.integers(1250, 1650, 4000), generator.integers(200, 1250, 1400)])
    waste = row_quality(lengths, 4096).waste
    monkeypatch.setattr(row_search, "_WORTH_LESS_MIXING", 1)
    assert waste < 0.04 < row_quality(lengths, 4096).waste


def test_lengths_on_either_side_of_half_a_row_are_not_taken_as_equal():
    assert len(row_planner(np.array([2049, 2048, 2047]), 4096, 1, Share(True), drop_last=False)) == 2


def test_samples_of_exactly_a_row_and_empty_ones():
    batches = indices(DataLoader(dataset([8, 0] * 6), 2, True, row_length=8))
    assert [[index % 2 for index in batch] for batch in batches] == [[0, 1, 0, 1]] * 3
    assert indices(DataLoader(dataset([0] * 3), 2, row_length=8)) == [[0, 1, 2]]
    assert list(DataLoader(Subset(dataset([1]), []), 2, row_length=8)) == []


SIZES = [1 + number * 7 % 13 for number in range(40)]
DATA = dataset(SIZES)


def test_epochs_differ_only_when_shuffled_and_the_seed_decides_how():
    def epochs(**options):
        loader = DataLoader(DATA, 3, row_length=20, **options)
        return indices(loader), indices(loader)

    first, second = epochs(shuffle=True, seed=0)
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(40))
    assert epochs(shuffle=True, seed=0) == (first, second) != epochs(shuffle=True, seed=1)
    assert epochs()[0] == epochs(seed=1)[1]


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_gather_is_told_of_the_rows(drop_last):
    loader = DataLoader(DATA, 3, True, drop_last=drop_last, row_length=np.int64(20))
    most = max(len(batch) + len(rows_of(batch, SIZES, 20)) for _ in range(30) for batch in indices(loader))
    rows = planned_rows(loader)
    assert rows == Rows("x", 20, rows.most_sequences, 3 if drop_last else None, 3)
    assert most <= rows.most_sequences <= most + 2


def test_drop_last_shuts_no_sample_out_for_good():
    loader = DataLoader(dataset(range(1, 21)), 4, True, drop_last=True, row_length=20)
    epochs = [set(itertools.chain(*indices(loader))) for _ in range(20)]
    assert max(map(len, epochs)) < 20 == len(set.union(*epochs))


def test_a_changed_subset_is_planned_again():
    part = Subset(DATA, list(range(6)))
    loader = DataLoader(part, 4, True, row_length=40)
    before = len(loader), planned_rows(loader).most_sequences
    part.indices = list(range(4, 40))
    assert sorted(itertools.chain(*indices(loader))) == part.indices
    assert len(loader) > before[0]
    assert planned_rows(loader).most_sequences > before[1]


FEW = Subset(DATA, range(14))


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"shuffle": True, "drop_last": True}, lambda: {"sampler": DistributedSampler(FEW, 2, 1), "seed": 4}],
)
def test_resuming_at_every_position(options):
    check_every_stop(lambda: DataLoader(FEW, 2, row_length=14, **options()), later_epochs_repeat=True)


def test_a_state_of_rows_is_not_for_buckets_and_names_row_length_only_when_there_is_one():
    rows, buckets = DataLoader(DATA, 2, row_length=20), DataLoader(DATA, 2, bucket_by="x")
    with pytest.raises(DataError, match="row_length is 20 here and None"):
        rows.load_state_dict(buckets.state_dict())
    with pytest.raises(DataError, match="other settings"):
        buckets.load_state_dict(DataLoader(DATA, 2, bucket_by="x", row_length=20).state_dict())
    assert "row_length" not in buckets.state_dict()["settings"]


ALIGNED = GPUDataset(
    [{"mel": torch.ones(n), "pitch": torch.ones(n), "audio": torch.ones(4 * n), "text": [1] * n} for n in (2, 3)],
    {"pitch": Field(aligned_with="mel"), "audio": Field(aligned_with="mel", rate=4)},
)


def test_naming_an_aligned_field_packs_its_leader():
    assert planned_rows(DataLoader(ALIGNED, bucket_by="pitch", row_length=9)).field == "mel"


class Changing(GPUDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[1:]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        *((DATA, {"row_length": bad}, "row_length must be a positive integer") for bad in (0, -1, 2.5, True, "20")),
        (DATA, {"row_length": 7}, "sample 1 has length 8 in 'x'.*split_long=True.*Raise row_length to 13"),
        (DATA, {"max_tokens": 40}, "cannot be combined with max_tokens"),
        (DATA, {"num_shapes": 2}, "cannot be combined with num_shapes"),
        (DATA, {"sort_within_batch": "x"}, "cannot be combined with sort_within_batch"),
        (DATA, {"crop": {"x": 9}, "row_length": 7}, "Crop it to at most 7"),
        (DATA, {"crop": {"x": 3}, "split_long": True}, "crop keeps one window of 'x'"),
        (DATA, {"split_long": 1}, "split_long must be True or False"),
        (DATA, {"split_long": True, "row_length": None}, "needs a row_length"),
        (DATA, {"collate_fn": list}, "row_length cannot apply.*drop the collate_fn"),
        (DATA, {"batch_size": None}, "row_length needs a batch_size"),
        (DATA, {"batch_sampler": [[0]]}, "no batch_sampler"),
        (DATA, {"bucket_by": SIZES}, "must name the rows' field"),
        (DATA, {"sampler": SubsetRandomSampler([0])}, "cannot follow a SubsetRandomSampler"),
        ([[1], [1, 2]], {}, r"bucket_by=\[length of each sample"),
        (Stream(), {}, "Wrap an iterable in GPUDataset"),
        (Changing([[1], [1, 2]]), {}, "no __getitem__ of your own"),
        (GPUDataset([([1], [1, 2]), ([1, 2], [1])]), {}, "say which field"),
        (GPUDataset([[1], [1, 2]], {"data": Field(pad_side="left")}), {}, "has pad_side='left'"),
        (ALIGNED, {"bucket_by": "audio"}, "4 steps to each of 'mel'.*bucket_by='mel'"),
    ],
)
def test_what_cannot_be_in_rows_is_refused_up_front(data, options, message):
    with pytest.raises(DataError, match=message):
        DataLoader(data, **{"row_length": 20, **options})
