"""Where an error quotes a `Field`, giving that to the field it names mends the fault."""

import re

import numpy as np
import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._field import overridden
from tests.support.advice import evaluated, refusal


def stored(*values):
    return lambda field: GPUDataset([{"x": each} for each in values], {"x": field})


def streamed(*values, batch_size=1):
    return lambda field: list(DataLoader([{"x": each} for each in values], batch_size, fields={"x": field}))


def padded(array):
    return lambda field: GPUDataset.from_padded({"x": array}, {"x": [1, 3]}, {"x": field})


def mapped(given, shape=()):
    data = GPUDataset([{"y": torch.ones(n, *shape)} for n in (1, 3)], {"y": given})
    return lambda field: data.map(lambda batch: {"x": batch.y * 2, "x_lengths": batch.y_lengths}, {"x": field})


CASES = {
    "dtypes": (stored(np.ones(2, "int32"), np.ones(2, "float32")), Field()),
    "widths": (stored(np.ones(2, "int8"), np.full(2, 300)), Field()),
    "signs": (stored(np.ones(2, "uint8"), np.full(2, -1, "int8")), Field()),
    "two axes": (stored(np.ones((2, 3)), np.ones((4, 5))), Field()),
    "one shape": (stored(np.ones((2, 3))), Field(pad_value=1)),
    "undeclared": (streamed([1], [1, 2], batch_size=2), Field()),
    "undeclared, later": (streamed([1], [1, 2]), Field()),
    "began empty": (streamed([], [1]), Field()),
    "began with empty lists": (streamed([], [1.5]), Field(axis=0)),
    "streamed dtypes": (streamed(torch.ones(1).half(), torch.full((1,), 1e9)), Field()),
    "padded axis": (padded(np.ones((2, 2, 3))), Field()),
    "padded side": (padded(np.array([[0, 0, 5], [1, 2, 3]])), Field()),
    "mapped axis": (mapped(Field(), (2,)), Field()),
    "mapped side": (mapped(Field(pad_side="left")), Field()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_quoted_field(case):
    use, field = CASES[case]
    advised = evaluated(re.search(r"Field\((?:[^()]|\([^()]*\))*\)", refusal(lambda: use(field)))[0])
    assert len(use(overridden(field, advised)))


def test_the_way_to_change_sides_in_map():
    data = GPUDataset([{"y": torch.ones(n)} for n in (1, 3)])

    def doubled(batch):
        return {"x": batch.y * 2, "x_lengths": batch.y_lengths}

    call = re.search(r"map\(dict, .*\}\)", refusal(lambda: data.map(doubled, {"x": Field(pad_side="left")})))[0]
    assert evaluated(f"result.{call}", result=data.map(doubled)).batch([0, 1]).x[0].tolist() == [0, 0, 2]


def test_a_device_given_to_the_loader_belongs_on_another_dataset():
    data = GPUDataset([{"x": [1]}, {"x": [1, 2]}], {"x": Field(pad_value=-1)})
    assert "GPUDataset(data, ...)" in refusal(lambda: DataLoader(data, 2, device="cpu"))
    assert next(iter(DataLoader(GPUDataset(data, device="cpu"), 2))).x.tolist() == [[1, -1], [1, 2]]
