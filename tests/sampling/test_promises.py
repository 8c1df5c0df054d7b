"""What batching by length promises, for any lengths, limits and number of ranks."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, Subset, SubsetRandomSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._order.boundaries import best_boundaries
from tests.dataset.test_sources import Stream

any_lengths = st.one_of(
    st.lists(st.integers(0, 30), min_size=1, max_size=12), st.lists(st.integers(1, 60), min_size=30, max_size=120)
)


@st.composite
def loaders(draw, *, drop_last=False):
    """One loader for each rank, and the options they were given."""
    lengths, ranks, shuffle = draw(any_lengths), draw(st.integers(1, 5)), draw(st.booleans())
    multiple, window = draw(st.sampled_from([1, 1, 8])), draw(st.none() | st.integers(1, 40))
    widths = [-(-(window or length) // multiple) * multiple for length in lengths]
    options = {
        "max_tokens": draw(st.none() | st.integers(max(*widths, 1), 4 * max(*widths, 1))),
        "batch_size": draw(st.integers(1, 9)),
        "num_shapes": draw(st.none() | st.integers(1, 4)),
        "crop": window and {"x": window},
        "seed": draw(st.integers(0, 9)),
        "drop_last": drop_last,
    }
    samples = [{"x": np.ones(length, "u1"), "index": index} for index, length in enumerate(lengths)]
    fields = {"x": Field(axis=0, pad_to_multiple=multiple)}
    data, way = GPUDataset(samples, fields), {"bucket_by": "x"}
    if draw(st.integers(0, 3)) == 3:
        data, way = samples, {"bucket_by": lengths, "fields": fields}
    orders = [{"sampler": DistributedSampler(data, ranks, rank, shuffle)} for rank in range(ranks)]
    each = [DataLoader(data, **order, **way, **options) for order in (orders if ranks > 1 else [{"shuffle": shuffle}])]
    return each, options, widths


def count_cap(options):
    return float("inf") if options["max_tokens"] and options["batch_size"] == 1 else options["batch_size"]


def checked_epoch(ranks, options):
    """Every rank's batches, once they are shown to be in step and within the limits."""
    epochs = [list(loader) for loader in ranks]
    assert len({*map(len, epochs), *map(len, ranks)}) == 1
    batches = list(itertools.chain(*epochs))
    for batch in batches:
        assert 1 <= batch.batch_size <= count_cap(options)
        assert batch.x.numel() <= (options["max_tokens"] or float("inf"))
    assert len({batch.x.shape[1] for batch in batches}) <= (options["num_shapes"] or float("inf"))
    return batches


def fewest_batches(widths, options):
    left, count = sorted(widths), 0
    while left:
        by_tokens = options["max_tokens"] // max(left[-1], 1) if options["max_tokens"] else len(left)
        left, count = left[: -min(by_tokens, count_cap(options))], count + 1
    return count


@settings(max_examples=400)
@given(loaders())
def test_every_sample_comes_once_and_repeats_are_only_what_the_ranks_need(drawn):
    ranks, options, widths = drawn
    for _ in range(2):
        seen = [index for batch in checked_epoch(ranks, options) for index in batch["index"].tolist()]
        assert set(seen) == set(range(len(widths)))
        needed = -(-fewest_batches(widths, options) // len(ranks)) * len(ranks)
        if options["num_shapes"] is None or not options["max_tokens"]:
            assert len(seen) == max(len(widths), needed)
        assert len(seen) < len(widths) + len(ranks)


@settings(max_examples=200)
@given(loaders(drop_last=True))
def test_with_drop_last_there_are_only_whole_shapes(drawn):
    ranks, options, _ = drawn
    batches = checked_epoch(ranks, options)
    seen = [index for batch in batches for index in batch["index"].tolist()]
    assert len(seen) == len(set(seen))
    assert len({batch.x.shape for batch in batches}) <= (options["num_shapes"] or float("inf"))
    assert options["max_tokens"] or {batch.batch_size for batch in batches} <= {options["batch_size"]}


@given(st.lists(st.integers(0, 25), min_size=1, max_size=14), st.integers(1, 5))
def test_boundaries_are_optimal(lengths, most):
    def total(boundaries):
        return sum(min(each for each in boundaries if each >= length) for length in lengths)

    found, values = best_boundaries(np.array(lengths), most).tolist(), sorted(set(lengths))
    rivals = itertools.combinations(values[:-1], min(most, len(values)) - 1)
    assert found == sorted(set(found))
    assert len(found) <= most
    assert total(found) == min(total([*rival, values[-1]]) for rival in rivals)


def dataset(*lengths, **fields):
    return GPUDataset([{"x": [0] * n, "index": at} for at, n in enumerate(lengths)], {"x": Field(axis=0), **fields})


def test_one_sample_on_two_ranks():
    data = dataset(5)
    for rank in range(2):
        assert [
            b["index"].tolist() for b in DataLoader(data, sampler=DistributedSampler(data, 2, rank), max_tokens=5)
        ] == [[0]]


def test_drop_last_does_not_always_drop_the_shortest():
    loader = DataLoader(dataset(*range(1, 44)), 4, True, drop_last=True, bucket_by="x")
    missing = [set(range(43)) - {index for batch in loader for index in batch["index"].tolist()} for _ in range(10)]
    assert {len(each) for each in missing} == {3}
    assert max(set().union(*missing)) > 30


def test_subsets_concatenations_and_empty_datasets():
    data = Subset(dataset(9, 1, 5) + dataset(2, 8), [4, 1, 0, 3])
    assert [batch.x_lengths.tolist() for batch in DataLoader(data, None, max_tokens=18)] == [[9, 8], [2, 1]]
    assert list(DataLoader(GPUDataset([]), max_tokens=5)) == []


def test_the_budget_may_count_an_aligned_fields_elements():
    samples = [{"mel": [0] * n, "audio": [0] * (10 * n)} for n in (4, 4, 4, 2)]
    data = GPUDataset(samples, {"audio": Field(aligned_with="mel", rate=10)})
    assert [batch.audio.shape for batch in DataLoader(data, bucket_by="audio", max_tokens=85)] == [(2, 40)] * 2


def test_lengths_that_understate_the_data_are_an_error_not_an_overrun():
    options = {"fields": {"data": Field(axis=0)}, "bucket_by": [2, 2]}
    for limit in ({"max_tokens": 4}, {"num_shapes": 1}):
        with pytest.raises(DataError, match="true length"):
            list(DataLoader([[0] * 2, [0] * 3], 2, **options, **limit))


TWO = GPUDataset([{"a": [0] * n, "b": [0] * n} for n in (1, 2)], {"b": Field(layout="packed")})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (dataset(3, 11, 12), {"max_tokens": 10}, "sample 1 has length 11.*Raise max_tokens to 12"),
        (dataset(3, 9, x=Field(pad_to_multiple=8)), {"max_tokens": 10}, "sample 1 has length 9, which is padded to 16"),
        (TWO, {"max_tokens": 9}, r"bucket_by='a'.*\['a', 'b'\]"),
        (TWO, {"bucket_by": "a", "num_shapes": 2}, "packed field 'b'"),
        (TWO, {"bucket_by": "a", "batch_size": None}, "needs a batch_size"),
        (TWO, {"bucket_by": "a", "sampler": SubsetRandomSampler([0, 1])}, "cannot follow a SubsetRandomSampler"),
        (TWO, {"bucket_by": "a", "batch_sampler": [[0]]}, "no batch_sampler"),
        (TWO, {"max_tokens": 2.5}, "positive integer"),
        (dataset(1), {"bucket_by": "index"}, "not a sequence"),
        ([[1]], {"bucket_by": "data"}, "not known in advance"),
        ([[1]], {"bucket_by": torch.ones(2)}, "each of the 1 samples"),
        ([[1]], {"bucket_by": [1], "num_shapes": 2}, "exactly one declared sequence"),
        (Stream(), {"bucket_by": [1]}, "map-style"),
    ],
)
def test_what_cannot_be_planned_is_refused_up_front(data, options, message):
    with pytest.raises(DataError, match=message):
        DataLoader(data, **options)


def test_with_drop_last_a_rare_shape_is_merged_rather_than_never_seen():
    loader = DataLoader(dataset(1, *[10] * 40, 90, 100), 8, True, drop_last=True, num_shapes=4)
    assert {index for _ in range(20) for batch in loader for index in batch["index"].tolist()} == set(range(43))


def test_a_sampler_over_part_of_the_dataset_is_refused():
    with pytest.raises(DataError, match="made for 1 samples"):
        DataLoader(dataset(1, 2), sampler=torch.utils.data.SequentialSampler([0]), max_tokens=9)


def test_lengths_that_fit_none_of_several_fields_are_an_error():
    options = {"fields": {"a": Field(axis=0), "b": Field(axis=0)}, "max_tokens": 4, "bucket_by": [2, 2]}
    assert len(list(DataLoader([{"a": [0] * 2, "b": [0] * 9}] * 2, **options))) == 1
    with pytest.raises(DataError, match="'a' is padded to 3 and 'b' is padded to 9"):
        list(DataLoader([{"a": [0] * 3, "b": [0] * 9}] * 2, **options))
