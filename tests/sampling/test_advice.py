"""Doing what an error about batching by length says to do works."""

import re

import pytest
import torch
from torch.utils.data import Subset, WeightedRandomSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.dataset.test_sources import Stream


def advised(pattern, data, **options):
    with pytest.raises(DataError, match=pattern) as error:
        DataLoader(data, **options)
    return re.search(pattern, str(error.value)).groups()


def count(data, **options):
    return sum(len(batch["id"]) for batch in DataLoader(data, **options))


def samples(*lengths):
    return [{"id": n, "grid": torch.ones(n, n + 1), "a": torch.ones(n + 2), "b": torch.ones(n)} for n in lengths]


@pytest.mark.parametrize(("options", "expected"), [({"max_tokens": 40}, "a"), ({"row_length": 40}, "b")])
def test_the_field_that_is_suggested_is_accepted(options, expected):
    data = GPUDataset(samples(2, 3, 5), {"grid": Field(axis=(0, 1)), "a": Field(pad_side="left")})
    assert advised(r"bucket_by='(\w+)'", data, **options) == (expected,)
    assert count(data, bucket_by=expected, **options) == 3


@pytest.mark.parametrize("option", ["max_tokens", "row_length"])
@pytest.mark.parametrize("field", [Field(), Field(pad_to_multiple=4)])
def test_the_limit_that_is_suggested_is_enough(option, field):
    data = GPUDataset([{"id": n, "x": torch.ones(n)} for n in (3, 9, 13)], {"x": field})
    (limit,) = advised(rf"Raise {option} to (\d+)", data, **{option: 8})
    assert count(data, **{option: int(limit)}) == 3
    assert count(Subset(data, [0]), **{option: 8}) == 1


def test_declaring_equally_long_arrays_a_sequence():
    rows = [{"id": n, "x": torch.ones(4)} for n in range(3)]
    advised(r"fields=\{name: Field\(axis=\.\.\.\)\}", GPUDataset(rows), max_tokens=8)
    assert count(GPUDataset(rows, fields={"x": Field(axis=0)}), bucket_by="x", max_tokens=8) == 3


def test_packing_the_field_that_another_is_aligned_with():
    rows = [{"id": n, "mel": torch.ones(n), "audio": torch.ones(4 * n)} for n in (2, 3)]
    data = GPUDataset(rows, {"audio": Field(aligned_with="mel", rate=4)})
    (field,) = advised(r"bucket_by='(\w+)'", data, bucket_by="audio", row_length=32)
    assert count(data, bucket_by=field, row_length=8) == 2


def test_giving_a_streams_lengths_or_wrapping_it():
    rows, fields = [{"id": n, "x": torch.ones(n)} for n in (2, 3)], {"x": Field(axis=0)}
    advised(r"bucket_by=\[length of each sample\]", rows, fields=fields, max_tokens=8)
    assert count(rows, fields=fields, bucket_by=[2, 3], max_tokens=8) == count(GPUDataset(rows), max_tokens=8) == 2
    advised("Wrap an iterable in GPUDataset", Stream(), max_tokens=99)
    assert len(DataLoader(GPUDataset(Stream()), max_tokens=99)) > 0


def test_drawing_with_replacement():
    data = GPUDataset([{"id": n, "x": torch.ones(n)} for n in (2, 3)])
    advised("Pass replacement=True", data, sampler=WeightedRandomSampler([1, 1], 2, replacement=False), max_tokens=3)
    assert count(data, sampler=WeightedRandomSampler([1, 1], 2, replacement=True), max_tokens=3) == 2
