"""Every kind of value that a sample may hold."""

import enum
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import Field, GPUDataset
from tests.support import oracle

GRID = np.arange(12.0).reshape(3, 4)


def batch_of(values, field=None):
    return GPUDataset([{"x": value} for value in values], field and {"x": field}).batch(range(len(values)))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "array",
    [GRID.T, GRID[::-1, ::-2], GRID.astype(">f8"), GRID.astype(">i2").T, read_only(GRID.copy()), GRID > 4, GRID * 1j],
    ids=["fortran", "reversed", "big-endian", "big-endian fortran", "read-only", "bool", "complex"],
)
def test_numpy_arrays_of_any_layout(array):
    found = batch_of([array, array])["x"].cpu().numpy()
    assert found.dtype == array.dtype.newbyteorder("=")
    assert found.tolist() == [array.tolist()] * 2


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(GRID).T,
        torch.tensor(GRID).bfloat16().T,
        torch.tensor([1.5]).expand(3, 4),
        (torch.tensor(GRID) * (1 + 2j)).conj(),
        (torch.tensor(GRID) * 1j).conj().imag,
        torch.tensor(2.5, dtype=torch.bfloat16),
    ],
    ids=["transposed", "bfloat16", "expanded", "conjugate", "negated", "no axes"],
)
def test_tensors_of_any_layout(tensor):
    found = batch_of([tensor, tensor])["x"]
    oracle.assert_same(found, torch.stack([tensor, tensor]))


class Emotion(enum.IntEnum):
    SAD = 4


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, 2**62], torch.int64, [1, 2**62]),
        ([0.1, 0.2], torch.float64, [0.1, 0.2]),
        ([1, 0.5, 2, 2**60], torch.float64, [1, 0.5, 2, 2**60]),
        ([True, False], torch.bool, [True, False]),
        ([1j, 2 + 0j], torch.complex128, [1j, 2]),
        ([Emotion.SAD, 1], torch.int64, [4, 1]),
        ([np.float32(0.5), np.array(2, "f4")], torch.float32, [0.5, 2]),
        ([[1, 2], [], [3]], torch.int64, [[1, 2], [0, 0], [3, 0]]),
        ([[], [1], [2, 0.5]], torch.float64, [[0, 0], [1, 0], [2, 0.5]]),
        ([[np.int16(1)], [np.int16(2), np.int16(3)]], torch.int16, [[1, 0], [2, 3]]),
        ([list(torch.arange(2.0)), []], torch.float32, [[0, 1], [0, 0]]),
        ([[], [(1, 2)]], torch.int64, [[[0, 0]], [[1, 2]]]),
        ([[[1], [2]], [[], []]], torch.int64, [[[1], [2]], [[0], [0]]]),
        ([torch.tensor([]), torch.tensor([7])], torch.int64, [[0], [7]]),
        ([np.zeros((0, 1)), np.ones((1, 1), "i4")], torch.int32, [[[0]], [[1]]]),
        ([[], []], torch.int64, [[], []]),
    ],
)
def test_numbers_and_lists_of_them(values, dtype, expected):
    found = batch_of(values)["x"]
    assert (found.dtype, found.tolist()) == (dtype, expected)


def test_floats_that_join_ints_many_chunks_later():
    values = [*range(10_000), 0.5, 3]
    assert batch_of(values)["x"].tolist() == values


@pytest.mark.parametrize(
    "values",
    [
        ["a", None, "[bold]é"],
        [Path("a"), b"b", object()],
        [["two", "words"], [], ["one"]],
        [[], [{"box": 1}, {"box": 2}]],
        [np.array(["a", "b"]), np.array(["c"])],
    ],
)
def test_objects_ride_along_by_reference(values):
    found = batch_of(values)["x"]
    assert type(found) is list
    assert all(each is value or each == value == [] for each, value in zip(found, values, strict=True))


def test_a_declared_dtype_converts_every_sample():
    found = batch_of([np.array([0.1]), torch.tensor([2, 3]), [4]], Field(dtype=torch.float32))["x"]
    oracle.assert_same(found, torch.tensor([[0.1, 0], [2, 3], [4, 0]]))


def test_storage_is_narrow_but_padding_is_not():
    data = GPUDataset(
        [torch.full((n,), 0.1) for n in (1, 999)], {"data": Field(storage_dtype="float16", pad_value=1e9)}
    )
    assert data.nbytes == 2 * 1000 + 8 * 3
    assert data.batch([0, 1])[0, :2].tolist() == [torch.tensor(0.1).half().item(), 1e9]
    assert data[0].dtype == torch.float32
