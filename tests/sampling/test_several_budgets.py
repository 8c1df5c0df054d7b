"""`max_tokens` with a budget for each of several fields."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from benchmarks.batching import quality_of_fields
from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.sampling.test_quality import LENGTHS, MADE


def dataset(lengths, **fields):
    samples = [
        {**{name: [1] * n for name, n in zip("abc", each, strict=False)}, "id": at} for at, each in enumerate(lengths)
    ]
    return GPUDataset(samples, {name: Field(axis=0) for name in "abc"[: len(lengths[0])]} | fields)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([1, 4, 30, 200]), st.integers(1, 4), st.booleans(), st.booleans())
def test_every_budget_holds_and_every_sample_comes_once(seed, count, ranks, has_shapes, drop_last):
    generator = np.random.default_rng(seed)
    lengths = generator.lognormal(2, 1, (count, 3)).astype(int).clip(1)
    data = dataset(lengths.tolist(), b=Field(axis=0, pad_to_multiple=4))
    caps = (lengths.max(axis=0) + 3) * generator.choice([1, 3, 50], 3)
    budgets = dict(zip("abc"[: generator.integers(2, 4)], caps, strict=False))
    options = {"max_tokens": budgets, "num_shapes": 3 if has_shapes else None, "drop_last": drop_last}
    size = int(generator.choice([1, 5]))
    loaders = [
        DataLoader(data, size, sampler=DistributedSampler(data, ranks, rank), **options) for rank in range(ranks)
    ]
    epochs = list(map(list, loaders))
    assert len({*map(len, epochs), *map(len, loaders)}) == 1
    batches = list(itertools.chain(*epochs))
    assert all(batch[name].numel() <= cap for batch in batches for name, cap in budgets.items())
    assert size == 1 or all(len(batch["id"]) <= size for batch in batches)
    assert not has_shapes or len({tuple(batch[name].shape[1] for name in "abc") for batch in batches}) <= 3
    seen = [at for batch in batches for at in batch["id"].tolist()]
    if drop_last:
        assert len(seen) == len(set(seen))
    else:
        assert set(seen) == set(range(count))
        assert len(seen) == max(count, len(batches))


@pytest.mark.parametrize("is_real", [False, True])
def test_padding_is_low_in_both_fields(is_real):
    mel, text = MADE, (MADE / 5.7 * np.random.default_rng(0).normal(1, 0.09, len(MADE))).astype(int)
    if is_real and not LENGTHS.is_dir():
        pytest.skip("set GPULOADER_TEST_DATA to the folder of real data")
    if is_real:
        mel, text = (np.loadtxt(LENGTHS / f"ljspeech_{name}.txt", dtype=np.int64) for name in ("frames", "tokens"))
    padding, fill, meet_again = quality_of_fields({"mel": mel, "text": text}, {"mel": 20_000, "text": 2800})
    assert padding["mel"] <= 0.03
    assert padding["text"] <= 0.06
    assert fill >= 0.88
    assert meet_again <= 0.4
    assert quality_of_fields({"mel": mel, "text": text}, {"mel": 10**7, "text": 2800})[0]["mel"] <= 0.03


def test_the_order_of_the_keys_does_not_matter_and_one_key_is_bucket_by():
    data = dataset(np.random.default_rng(0).integers(1, 30, (90, 2)).tolist())

    def batches(**options):
        return list(DataLoader(data, shuffle=True, seed=0, **options).batch_sampler)

    assert batches(max_tokens={"a": 90, "b": 70}) == batches(max_tokens={"b": 70, "a": 90}, bucket_by="b")
    assert batches(max_tokens={"b": 70}) == batches(max_tokens=70, bucket_by="b")


DATA = dataset([(2, 9), (3, 1)])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"max_tokens": {"a": 9, "b": 8}}, r"sample 0 has length 9.*Raise max_tokens\['b'\] to 9"),
        (DATA, {"max_tokens": {"a": 9, "d": 8}}, "'d'"),
        (DATA, {"max_tokens": {"a": 9, "id": 8}}, "max_tokens names 'id', which is not a sequence"),
        (DATA, {"max_tokens": {"a": 9, "b": 0}}, r"max_tokens\['b'\] must be a positive integer"),
        (DATA, {"max_tokens": {}}, "max_tokens must be a positive integer"),
        (DATA, {"max_tokens": {"a": 9}, "bucket_by": "b"}, "drop bucket_by"),
        ([{"a": [1]}], {"max_tokens": {"a": 9}, "bucket_by": [1]}, "Wrap the dataset in GPUDataset"),
    ],
)
def test_what_cannot_be_budgeted_is_refused_up_front(data, options, message):
    with pytest.raises(DataError, match=message):
        DataLoader(data, **options)
