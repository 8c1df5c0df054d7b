"""Two pieces of a field get the same dtype and axes, or the same error, by whichever route they meet."""

import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._saved.description import Part
from gpuloader._saved.packing import pack


def ones(dtype, *shapes):
    return [np.ones(shape, dtype) for shape in shapes]


def samples(*pieces):
    """A list of samples for each piece, numbered through all of them."""
    numbers = iter(range(99))
    return [[{"x": value, "path": f"{next(numbers)}.npy"} for value in piece] for piece in pieces]


def stored(parts):
    return [GPUDataset(part, device="cpu") for part in parts]


def in_one_list(parts, fields, folder):
    return GPUDataset(parts[0] + parts[1], fields, device="cpu")


def in_two_tables(parts, fields, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpuloader._ingest.table.MAX_SAMPLES", len(parts[0]))
        return in_one_list(parts, fields, folder)


def as_frames(parts, fields, folder):
    return GPUDataset(ConcatDataset(map(pytest.importorskip("pandas").DataFrame, parts)), fields, device="cpu")


def as_results_of_map(parts, fields, folder):
    values = {each["path"]: each["x"] for part in parts for each in part}
    paths = GPUDataset([{"path": path} for path in values], device="cpu")
    return paths.map(lambda batch: {"x": [values[path] for path in batch.path]}, fields, batch_size=len(parts[0]))


def as_packed_parts(parts, fields, folder):
    for number, part in enumerate(parts):
        pack(part, str(folder / f"part{number}"), {}, overwrite=True, part=Part(number, 2, {}, {}))
    return pickle.loads(pickle.dumps(GPUDataset.load(folder / "part*", fields, device="cpu")))


def as_arrow(parts, fields, folder):
    pa = pytest.importorskip("pyarrow")

    def nested_scalars(array):
        return list(map(nested_scalars, array)) if array.ndim else array[()]

    def table(part):
        kind = pa.from_numpy_dtype(np.asarray(part[0]["x"]).dtype)
        for _ in np.shape(part[0]["x"]):
            kind = pa.list_(kind)
        values = pa.array([nested_scalars(np.asarray(each["x"])) for each in part], kind)
        return pa.table({"x": values, "path": [each["path"] for each in part]})

    return GPUDataset(ConcatDataset(map(table, parts)), fields, device="cpu")


def as_saved_files(parts, fields, folder):
    for number, data in enumerate(stored(parts)):
        data.save(folder / f"file{number}")
    return GPUDataset.load(folder / "file*", fields, device="cpu")


def as_joined_datasets(parts, fields, folder):
    return GPUDataset(ConcatDataset(stored(parts)), fields, device="cpu")


OF_ANY_VALUES = [in_one_list, in_two_tables, as_frames, as_results_of_map, as_packed_parts]
OF_ARRAYS = [*OF_ANY_VALUES, as_arrow, as_saved_files, as_joined_datasets]
"""In Arrow and in a finished dataset, Python's numbers have already been given a dtype."""

AGREEING = {
    "alike": (ones("int8", 1, 2), ones("int8", 3), {}, torch.int8, [[1], [2], [3]]),
    "ragged only together": (
        ones("f4", (2, 3), (2, 3)),
        ones("f4", (2, 1)),
        {},
        torch.float32,
        [[2, 3]] * 2 + [[2, 1]],
    ),
    "empty, of another dtype": (ones("f4", 0, 0), ones("int16", 2, 1), {}, torch.int16, [[0], [0], [2], [1]]),
    "empty, among grids": (ones("f4", 0), ones("f4", (3, 1), (3, 2)), {}, torch.float32, [[3, 0], [3, 1], [3, 2]]),
    "converted": (ones("f2", 1, 2), ones("int32", 3), {"dtype": torch.float32}, torch.float32, [[1], [2], [3]]),
    "two axes": (ones("f4", (1, 2)), ones("f4", (3, 4)), {"axis": (0, 1)}, torch.float32, [[1, 2], [3, 4]]),
}
AGREEING_IN_PYTHON = {
    "ints, then floats": ([[1], [1, 1]], [[1.0]], {}, torch.float64, [[1], [2], [1]]),
    "floats, then ints": ([[1.0], [1.0, 1.0]], [[1]], {}, torch.float64, [[1], [2], [1]]),
    "ints, then float64": ([[1], [1, 1]], ones("f8", 3), {}, torch.float64, [[1], [2], [3]]),
    "empty lists, then grids": ([[], []], ones("f2", (2, 3)), {}, torch.float16, [[0, 3], [0, 3], [2, 3]]),
}
REFUSED = {
    "dtypes": (
        ones("f4", 1, 2),
        ones("f2", 3),
        "sample 2 (2.npy): found float16, but sample 0 is float32. "
        "Convert it, or convert them all with Field(dtype=torch.float32)",
    ),
    "int64 and float64": (
        ones("i8", 0, 2),
        ones("f8", 0, 3),
        "sample 3 (3.npy): found float64, but sample 1 is int64. "
        "Convert it, or convert them all with Field(dtype=torch.float64)",
    ),
    "ranks": (
        ones("f4", 1, 2),
        ones("f4", (1, 3)),
        "sample 2 (2.npy): found shape [1, 3], with 2 axes, but sample 0 has 1. "
        "Squeeze or unsqueeze so that all samples agree",
    ),
    "transposed": (
        ones("f4", (8, 1), (8, 2)),
        ones("f4", (3, 8)),
        "sample 2 (2.npy): found shape [3, 8], but expected [8, *] as in sample 0. "
        "It looks transposed: transpose it, or pass Field(axis=(0, 1)) if both axes really vary",
    ),
    "empty and one number": (
        ones("f4", 0, 0),
        ones("f4", ()),
        "sample 0 (0.npy): found an empty sequence, but sample 2 is one number. Give it a number",
    ),
    "text": (
        ones("f4", 1, 2),
        ["text"],
        "sample 2 (2.npy): found a str ('text'), but sample 0 has numbers there. Give every sample numbers "
        "(an empty array, if it is a sequence with nothing in it), remove the field from the source, or leave this "
        "sample out",
    ),
}
REFUSED_IN_PYTHON = {
    "an inexact int": (
        [[1], [1, 2**53 + 1]],
        [[0.5]],
        "sample 1 (1.npy): the integer 9007199254740993 is among floats, and float64 cannot hold it exactly. "
        "Keep such integers in a field of their own",
    ),
    "ints and float32": (
        [[1], [1, 2]],
        ones("f4", 3),
        "sample 2 (2.npy): found float32, but sample 0 is int64. "
        "Convert it, or convert them all with Field(dtype=torch.float32)",
    ),
}


def cases(of_arrays, of_any_values):
    return [
        pytest.param(route, *case, id=f"{name}, {route.__name__}")
        for table, routes in ((of_arrays, OF_ARRAYS), (of_any_values, OF_ANY_VALUES))
        for name, case in table.items()
        for route in routes
    ]


@pytest.mark.parametrize(
    ("route", "first", "second", "options", "dtype", "shapes"), cases(AGREEING, AGREEING_IN_PYTHON)
)
def test_pieces_that_agree(route, first, second, options, dtype, shapes, tmp_path):
    data = route(samples(first, second), {"x": Field(**options)}, tmp_path)
    found = [data[index]["x"] for index in range(len(data))]
    assert [(each.dtype, list(each.shape)) for each in found] == [(dtype, shape) for shape in shapes]
    assert all(each.eq(1).all() for each in found)


@pytest.mark.parametrize(("route", "first", "second", "message"), cases(REFUSED, REFUSED_IN_PYTHON))
def test_pieces_that_do_not_agree(route, first, second, message, tmp_path):
    with pytest.raises(DataError) as caught:
        route(samples(first, second), {}, tmp_path)
    found, files = re.subn(rf", in {re.escape(str(tmp_path))}.\w+\)", ")", str(caught.value))
    assert found == f"field 'x', {message}."
    assert files == (route in (as_packed_parts, as_saved_files))


@pytest.mark.parametrize(("first", "second", "message"), REFUSED.values(), ids=REFUSED)
def test_a_loader_refuses_joined_datasets_in_the_same_words(first, second, message):
    with pytest.raises(DataError, match=re.escape(f"cannot be in one batch: field 'x', {message}. ")):
        DataLoader(ConcatDataset(stored(samples(first, second))), 2)


@pytest.mark.parametrize("route", [in_one_list, in_two_tables, as_frames, as_results_of_map, as_packed_parts])
def test_empty_lists_join_lists_of_words(route, tmp_path):
    assert route(samples([[], []], [["a"], []]), {}, tmp_path).values_of("x") == [[], [], ["a"], []]


@pytest.mark.parametrize("route", [in_one_list, as_frames, as_packed_parts, as_saved_files, as_joined_datasets])
def test_a_missing_key(route, tmp_path):
    parts = [[{"x": 1, "path": "0.npy"}], [{"y": 1, "path": "1.npy"}]]
    with pytest.raises(DataError, match=r"^field 'x', sample 1 \(1.npy.*\): the key is missing"):
        route(parts, {}, tmp_path)


@pytest.mark.parametrize("size", [1, 2, 4096])
def test_the_first_of_several_bad_samples_is_named_however_they_are_read(size, monkeypatch):
    monkeypatch.setattr("gpuloader._ingest.table.MAX_SAMPLES", size)
    rows = [{"a": 1, "b": 1}, {"a": 1, "b": True}, {"a": [1], "b": 1}, {"a": 2**70, "b": 1}]
    with pytest.raises(DataError, match=r"^field 'b', sample 1: found bool"):
        GPUDataset(rows)
