"""Both executors and every home against the plain loop."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._kernels import executors
from gpuloader._kernels.description import Form, Gather, Windows
from tests.support import oracle
from tests.support.cases import cases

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


@settings(max_examples=40)
@given(case=cases())
def test_streaming(case):
    (batch,) = DataLoader(case.samples, batch_sampler=[case.indices], fields=case.fields)
    oracle.assert_same(batch, case.expected)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("axis", [0, 1])
def test_mels_of_real_size_in_a_batch_too_large_for_the_kernels_arguments(home, axis):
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
    source = torch.empty(2**31 + 100, dtype=torch.uint8, device=device)
    source[-50:] = torch.arange(50, device=device)
    out = torch.empty(60, dtype=torch.uint8, device=device)
    windows = Windows(np.array([len(source) - 50]), None, 60, np.array([50]))
    executors.execute([Gather(Form(torch.uint8, torch.uint8, b"\x07"), (source,), windows, out, (60, 60, 1))], device)
    assert out.tolist() == [*range(50), *[7] * 10]
