"""Input past a limit is refused at once, and input within it takes a time in proportion."""

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._schema.outputs import Output


def holding_itself(*items):
    values = list(items)
    values += [values, values]
    return values


def in_a_dict():
    values = []
    values += [{"a": values, "b": values}]
    return values


@pytest.mark.parametrize("value", [holding_itself(), holding_itself(1), holding_itself("a"), in_a_dict()], ids=range(4))
def test_a_list_that_holds_itself(value):
    for samples in ([{"x": value}], [{"x": [1]}, {"x": value}], [{"x": ["a"]}, {"x": value}], [value]):
        with pytest.raises(DataError, match="32 deep"):
            GPUDataset(samples)
        with pytest.raises(DataError, match="32 deep"):
            next(iter(DataLoader(samples, 2, fields={"x" if type(samples[0]) is dict else "data": Field()})))
    with pytest.raises(DataError, match="32 deep"):
        GPUDataset([{"x": "a"}]).write([0], {"x": [value]})


@pytest.mark.parametrize("size", [2**31 + 1, 2**63])
def test_sizes_that_would_overflow(size):
    for options in ({"pad_to": size}, {"pad_to_multiple": size}, {"rate": size, "aligned_with": "x"}):
        with pytest.raises(DataError, match=r"at most 2\*\*31"):
            Field(**options)
    data = GPUDataset([torch.ones(2), torch.ones(3)], device="cpu")
    for options in ({"crop": {"data": size}}, {"row_length": size}, {"num_shapes": size}, {"max_tokens": size * 2**32}):
        with pytest.raises(DataError, match="must be at most"):
            DataLoader(data, **options)
    with pytest.raises(DataError, match="batch_size must be at most"):
        DataLoader(data, size, row_length=4)
    with pytest.raises(DataError, match="batch_size must be at most"):
        DataLoader(data, size * 2**32)


@pytest.mark.parametrize("options", [{"num_shapes": 2**31}, {"max_tokens": 2**63 - 1}, {"batch_size": 2**63 - 1}])
def test_the_largest_sizes_work(options):
    data = GPUDataset([torch.ones(2), torch.ones(3)], device="cpu")
    assert sum(batch.sum() for batch in DataLoader(data, **options)) == 5


def test_outputs_are_not_compared_in_pairs(monkeypatch):
    comparisons, equal = [], Output.__eq__
    monkeypatch.setattr(Output, "__eq__", lambda *pair: comparisons.append(1) or equal(*pair))
    batch = GPUDataset([{f"c{n}": n for n in range(200)}], device="cpu").batch([0])
    assert (batch["c199"].tolist(), len(comparisons) < 1000) == ([199], True)


def test_arrows_other_layouts_keep_their_dtypes():
    pa, pc = pytest.importorskip("pyarrow", "16"), pytest.importorskip("pyarrow.compute")
    overlapping = pa.ListViewArray.from_arrays([1, 0], [2, 2], pa.array([1, 2, 3], pa.float32()))
    large = pa.array([[[1], [2]], [[3]]], pa.large_list_view(pa.list_view(pa.int8())))
    table = pa.table({"x": overlapping, "y": large, "z": pc.run_end_encode(pa.array([4, 5], pa.int16()))})
    for source, order in [(table, [0, 1]), (torch.utils.data.Subset(table, [1, 0]), [1, 0])]:
        batch = GPUDataset(source, device="cpu").batch(order)
        assert [(batch[name].dtype, batch[name].tolist()) for name in "xyz"] == [
            (torch.float32, [[2, 3], [1, 2]]),
            (torch.int8, [[[1], [2]], [[3], [0]]]),
            (torch.int16, [4, 5]),
        ]
