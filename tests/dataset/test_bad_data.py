"""Bad samples fail in the constructor, with the field, the sample, what was found and the fix."""

import numpy as np
import pytest
import torch

from gpuloader import DataError, Field, GPUDataset


def samples_with(odd, usual=lambda n: torch.zeros(80, 10 + n), at=3):
    return [{"mel": odd if n == at else usual(n), "path": f"clips/{n}.npy"} for n in range(6)]


def message_of(samples, field=None, **fields):
    with pytest.raises(DataError) as caught:
        GPUDataset(samples, {"mel": field or Field(), **fields})
    return str(caught.value)


@pytest.mark.parametrize(
    ("odd", "field", "found", "fix"),
    [
        (torch.zeros(1, 80, 5), None, "[1, 80, 5]", "Squeeze"),
        (torch.zeros(80, 5).double(), None, "found float64", "Field(dtype=torch.float32)"),
        (torch.zeros(33, 80), None, "[33, 80], but expected [80, *]", "transpose it"),
        (torch.zeros(33, 80), Field(axis=-1), "[33, 80], but expected [80, *]", "transpose it"),
        (torch.zeros(1, 12), None, "[1, 12]", "Field(axis=(0, 1))"),
        (None, None, "found None", "leave this sample out"),
        ("oops", None, "'oops'", "Give every sample numbers"),
        (torch.full((80, 2), 7e4), Field(storage_dtype=torch.float16), "70000.0", "Choose a storage_dtype"),
        (torch.full((80, 2), 0.5), Field(dtype=torch.int64), "0.5", "Choose a dtype"),
        (torch.zeros(80, 99), Field(pad_to=20), "length 99", "Raise pad_to to 99"),
        (torch.zeros(80, 2).to_sparse(), None, "sparse", "dense"),
        (np.ma.masked_equal(np.ones((80, 2), "f4"), 1), None, "masked", ".filled()"),
        ([[1.0, 2.0], [3.0]], None, "differ in length", "field of its own"),
    ],
)
def test_an_odd_array(odd, field, found, fix):
    message = message_of(samples_with(odd), field)
    assert message.startswith("field 'mel', sample 3 (clips/3.npy): ")
    assert found in message
    assert fix in message


@pytest.mark.parametrize("odd", [torch.zeros(33, 80), None])
def test_the_first_sample_can_be_the_odd_one(odd):
    assert "sample 0 (clips/0.npy)" in message_of(samples_with(odd, at=0))


@pytest.mark.parametrize(
    ("odd", "usual", "field", "found"),
    [
        (2**53 + 1, 0.5, None, "float64 cannot hold it"),
        ([0.5, 2**53 + 1], [1], None, "float64 cannot hold it"),
        (2**63, 1, None, "does not fit in int64"),
        (True, 1, None, "found bool"),
        ([True, 2], [1], None, "booleans among"),
        ([], 1, None, "empty sequence"),
        ([300], [1], Field(storage_dtype=torch.uint8), "300"),
        ([-1], [1], Field(storage_dtype=torch.uint32), "-1"),
        ([-1], [1], Field(dtype=torch.uint64), "-1"),
        ([2], [1], Field(dtype=torch.bool), "2"),
        ([float("nan")], [1.0], Field(dtype=torch.int32), "nan"),
        ([2.0**63], [1.0], Field(dtype=torch.int64), "e+18"),
        ([1j], [1 + 0j], Field(dtype=torch.float64), "1j"),
        ([1e3], [1.0], Field(storage_dtype=torch.float8_e4m3fn), "1000"),
    ],
)
def test_a_number_that_would_change(odd, usual, field, found):
    message = message_of(samples_with(odd, lambda _: usual), field)
    assert "field 'mel', sample 3 " in message
    assert found in message


def test_an_int_that_floats_join_later_must_be_exact_too():
    values = [1, 2**53 + 1, *range(5000), 0.5]
    assert "sample 1: the integer 9007199254740993" in message_of([{"mel": value} for value in values])


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"path": "x.npy"}, "field 'mel', sample 1 (x.npy): the key is missing"),
        ({"mel": 1, "path": "x.npy", "f0": 1}, "field 'f0', sample 1 (x.npy): the first sample has no such key"),
        (None, "sample 1: expected a mapping as in the first sample, found None"),
    ],
)
def test_a_changed_structure(odd, message):
    assert message in message_of([{"mel": 1, "path": "a.npy"}, odd])


def test_a_tuple_of_another_length():
    with pytest.raises(DataError, match=r"sample 1: expected 2 items .* found 3"):
        GPUDataset([(1, 2), (1, 2, 3)])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", -1), ("int8", 128), ("int64", 0.5), ("bool", 2), ("float16", 1e9), ("float16", 1e-12), ("float32", 1j)],
)
def test_a_pad_value_that_the_dtype_cannot_hold(dtype, value):
    message = message_of([{"mel": np.zeros(2, dtype)}], Field(pad_value=value))
    assert f"field 'mel' is torch.{dtype}, which cannot hold pad_value={value}" in message


@pytest.mark.parametrize(("rate", "length"), [(1, 6), (4, 29), (4, 11)])
def test_aligned_lengths_that_disagree(rate, length):
    samples = [{"mel": [0] * 5, "audio": [0] * size} for size in (5 * rate, length)]
    message = message_of(samples, audio=Field(aligned_with="mel", rate=rate))
    assert f"field 'audio', sample 1: its length is {length}, but 'mel' has 5 steps" in message


def test_a_sequence_whose_axis_cannot_be_inferred():
    assert "Field(axis=-1)" in message_of([{"mel": torch.zeros(2, 3)}], Field(pad_value=1))


def test_array_options_on_text():
    assert "drop pad_value" in message_of([{"mel": "text"}], Field(pad_value=1))


@pytest.mark.parametrize("source", ["folder", {"mel": [1]}, 3])
def test_a_source_that_holds_no_samples(source):
    with pytest.raises(DataError, match="the source must"):
        GPUDataset(source)


@pytest.mark.parametrize(
    "options",
    [
        {"pad_to": 0},
        {"pad_side": "top"},
        {"axis": (0, 1, 2)},
        {"dtype": float},
        {"device": "gpu"},
        {"pad_value": "0"},
        {"pad_to": 8, "pad_to_multiple": 4},
        {"rate": 2},
        {"aligned_with": "mel", "pad_side": "left"},
        {"axis": (0, 1), "mask": True},
        {"axis": (0, 1), "batch_first": False},
        {"lengths": False, "lengths_device": "same"},
    ],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(DataError):
        Field(**options)


@pytest.mark.parametrize(("first", "second"), [("", {"x": torch.ones(3)}), ([], [np.ones(4)])])
def test_arrays_do_not_ride_along_because_the_first_sample_had_none(first, second):
    assert "field 'mel', sample 1: found a" in message_of([{"mel": first}, {"mel": second}])


def test_declaring_a_float_dtype_does_not_excuse_an_inexact_integer():
    assert "cannot hold it exactly" in message_of([{"mel": 2**53 + 1}, {"mel": 0.5}], Field(dtype=torch.float64))
    assert "pad_value=-1001" in message_of([{"mel": torch.ones(1).bfloat16()}], Field(pad_value=-1001))
