"""The transforms' kernels and torch forms against a plain loop. test_sanitizers.py runs this again, instrumented."""

import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
from tests.kernels import native
from tests.support import transform_cases

executors = pytest.mark.parametrize("executor", ["host", "torch", "cuda"], scope="session")


@executors
@settings(max_examples=120)
@given(case=transform_cases.cases())
def test_any_list_in_any_layout(executor, case):
    with native.in_charge(executor):
        transform_cases.check(case, "cpu")


@executors
@pytest.mark.parametrize("axis", [0, 1])
def test_mels_of_real_size_and_more_samples_than_one_launch_holds(executor, axis):
    for shapes in ([(1203, 80), (97, 80)], [(70, 131)], [(n % 9, 3) for n in range(200)]):
        samples = [(torch.randn(shape) * 2 - 5).movedim(0, axis) for shape in shapes]
        with native.in_charge(executor):
            transform_cases.check(transform_cases.Case(samples, axis, {}, [Normalize("x"), SpecAugment("x")]), "cpu")


@executors
@pytest.mark.parametrize("layout", [{}, {"batch_first": False}])
def test_a_long_waveform_far_from_zero_keeps_its_precision(executor, layout):
    samples = [torch.randn(n) + 1000 for n in (100_000, 10)]
    with native.in_charge(executor):
        transform_cases.check(transform_cases.Case(samples, 0, layout, [Normalize("x")]), "cpu", tolerance=1e-3)


@executors
@pytest.mark.parametrize("axis", [0, 1])
def test_a_constant_feature_becomes_zero_and_a_nan_stays_in_its_own(executor, axis):
    mel = torch.full((333, 3), -11.5)
    mel[7, 1] = torch.nan
    with native.in_charge(executor):
        data = GPUDataset([mel.movedim(0, axis)], {"data": Field(axis=axis)}, device="cpu")
        ((found,),) = DataLoader(data, transform=Normalize())
    found = found.movedim(axis, 0)
    assert (found[:, ::2] == 0).all()
    assert found[:, 1].isnan().all()


@pytest.mark.parametrize("lengths", [[9, 2], [-1, 2], [3]], ids=str)
@pytest.mark.parametrize("executor", ["host", "cuda"], scope="session")
def test_lengths_that_the_user_spoilt_never_reach_a_kernel(executor, lengths):
    batch = GPUDataset([{"x": torch.randn(n, 2)} for n in (3, 2)], device="cpu").batch([0, 1])
    batch.x_lengths = torch.tensor(lengths)
    with native.in_charge(executor), pytest.raises(DataError, match="does not fit its lengths"):
        Normalize("x")(batch)
