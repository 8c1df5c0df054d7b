"""Both executors and every home against the plain loop."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
from tests.support import corpora, oracle, transform_cases
from tests.support.cases import cases, in_rows, row_cases

HOMES = ["device", "pinned", "host"]
pytestmark = pytest.mark.usefixtures("each_executor")


def homed(fields, home):
    return {name: dataclasses.replace(field, home=home) for name, field in fields.items()}


@pytest.mark.parametrize("home", HOMES)
@settings(max_examples=60)
@given(case=cases())
def test_any_fields_with_any_options(device, home, case):
    batch = GPUDataset(case.samples, homed(case.fields, home)).batch(case.indices)
    oracle.assert_same(batch, case.expected)
    for name, value in batch.items():
        assert not torch.is_tensor(value) or value.device.type == ("cpu" if name.endswith("_lengths") else device.type)


@settings(max_examples=40)
@given(case=cases())
def test_joined_datasets_in_different_homes(case):
    parts = [GPUDataset([each], homed(case.fields, HOMES[n % 3])) for n, each in enumerate(case.samples)]
    (batch,) = DataLoader(torch.utils.data.ConcatDataset(parts), batch_sampler=[case.indices])
    oracle.assert_same(batch, case.expected)


@pytest.mark.parametrize("home", HOMES)
@settings(max_examples=30)
@given(drawn=row_cases())
def test_rows(home, drawn):
    case, request = drawn
    found = in_rows([GPUDataset(case.samples, homed(case.fields, home))], case.indices, request)
    oracle.assert_same(found, dict(sorted(case.expected.items())))
    assert found["x_cu_seqlens"].is_cuda


@settings(max_examples=40)
@given(case=cases())
def test_streaming(case):
    batches = list(DataLoader(case.samples, batch_sampler=[case.indices] * 2, fields=case.fields))
    oracle.assert_same(batches, [case.expected] * 2)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("axis", [0, 1])
def test_mels_of_real_size_in_a_batch_larger_than_the_grid(home, axis):
    mels = [torch.randn(80, length).movedim(1, axis) for length in (97, 301, 2)]
    indices = [0, 2, 1] * 90
    batch = GPUDataset(mels, {"data": Field(axis=axis, home=home)}).batch(indices)
    oracle.assert_same(batch, oracle.pad([mels[index] for index in indices], (axis,)))


@pytest.mark.parametrize("home", HOMES)
def test_crops_and_numbers_made_on_the_device(device, home):
    samples = [{"mel": torch.arange(2.0 * n).view(2, n), "audio": torch.arange(4 * n + n % 3)} for n in range(1, 30)]
    fields = {
        "mel": Field(mask=True, lengths_device="same"),
        "audio": Field(aligned_with="mel", rate=4, layout="packed"),
    }
    loaders = [
        DataLoader(GPUDataset(samples, homed(fields, home), device=where), 7, seed=1, shuffle=True, crop={"mel": 9})
        for where in (device, "cpu")
    ]
    for found, expected in zip(*loaders, strict=True):
        oracle.assert_same(found, expected)
        assert found.mel_lengths.device == found.mel_mask.device == found.audio_cu_seqlens.device == device


def test_offsets_above_2_to_the_31(device):
    rows = [torch.randint(1, 255, (1, length), dtype=torch.uint8) for length in (70, 33)]
    oracle.assert_same(corpora.after_a_gap(rows, 2**31 + 5, device).batch([2, 1]), oracle.pad(rows[::-1], (1,)))


@settings(max_examples=40)
@given(case=transform_cases.cases())
def test_any_list_of_transforms_in_any_layout(device, case):
    transform_cases.check(case, device)


@pytest.mark.parametrize("axis", [0, 1])
def test_transforms_of_mels_of_real_size(device, axis):
    mels = [(torch.randn(length, 80) * 2 - 5).movedim(0, axis) for length in (870, 97)]
    transform_cases.check(transform_cases.Case(mels, axis, {}, [Normalize("x"), SpecAugment("x")]), device)


@pytest.mark.parametrize("home", HOMES)
def test_time_major_mels_of_real_size(home):
    mels = [torch.randn(80, length) for length in (97, 301, 2)]
    batch = GPUDataset(mels, {"data": Field(axis=1, home=home, batch_first=False)}).batch(range(3))
    oracle.assert_same(batch, oracle.pad(mels, (1,), batch_first=False))


@pytest.mark.parametrize("home", HOMES)
def test_samples_for_the_users_own_collate_fn(device, home):
    (samples,) = DataLoader(corpora.homed(home), 10, collate_fn=list)
    assert samples[0]["mel"].device == device
    oracle.assert_same([each["mel"] for each in samples], [each["mel"] for each in corpora.utterances()])


def test_a_streamed_batch_that_stays_on_the_cpu_is_pinned_and_transformed():
    options = {"batch_size": 5, "fields": corpora.FIELDS, "device": "cpu", "transform": Normalize("mel")}
    oracle.assert_same(*(list(DataLoader(corpora.utterances(), pin_memory=pin, **options)) for pin in (True, False)))


@pytest.mark.parametrize("home", [*HOMES, "streamed"])
def test_a_loader_splits_long_samples(home):
    samples = [{"x": torch.arange(n), "y": torch.rand(2, 3 * n), "z": torch.arange(n)} for n in (40, 3, 0, 17, 600)]
    fields = {
        "x": Field(axis=0),
        "y": Field(axis=1, aligned_with="x", rate=3),
        "z": Field(axis=0, aligned_with="x", layout="packed"),
    }
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "row_length": 32, "split_long": True}
    expected = DataLoader(GPUDataset(samples, fields, device="cpu"), **options)
    if home == "streamed":
        loader = DataLoader(samples, fields=fields, bucket_by=[len(each["x"]) for each in samples], **options)
    else:
        loader = DataLoader(GPUDataset(samples, homed(fields, home)), **options)
    batches = [*loader, *loader.largest_batches()]
    oracle.assert_same(batches, [*expected, *expected.largest_batches()])
    assert all(batch.x.is_cuda for batch in batches)
