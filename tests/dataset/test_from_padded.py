import numpy as np
import pytest
import torch

from gpuloader import DataError, Field, GPUDataset
from tests.support import corpora, oracle

TOKENS = torch.tensor([[0, 0, 5], [0, 6, 7], [8, 9, 3]])


def test_it_stores_and_delivers_no_more_padding_than_needed():
    samples = corpora.utterances()
    padded = corpora.collated(samples)
    lengths = {"mel": padded.pop("mel_lengths")}
    data = GPUDataset.from_padded(padded, lengths, corpora.FIELDS)
    oracle.assert_same(data.batch([2, 0]), corpora.collated([samples[2], samples[0]]))
    assert data.nbytes == corpora.resident().nbytes


def test_left_padding():
    data = GPUDataset.from_padded({"x": TOKENS}, {"x": [1, 2, 3]}, {"x": Field(pad_side="left")})
    assert data.batch([0, 1])["x"].tolist() == [[0, 5], [6, 7]]


def test_two_ragged_axes():
    images = np.arange(18).reshape(2, 3, 3)
    data = GPUDataset.from_padded({"x": images}, {"x": [[1, 2], [2, 1]]}, {"x": Field(axis=(0, 1))})
    assert [data[n]["x"].tolist() for n in range(2)] == [[[0, 1]], [[9], [12]]]


def test_equal_lengths_are_still_a_sequence():
    assert GPUDataset.from_padded({"x": TOKENS}, {"x": [3, 3, 3]}).batch([0])["x_lengths"].tolist() == [3]


@pytest.mark.parametrize(
    ("tensors", "lengths", "message"),
    [
        ({"x": TOKENS}, {"x": [1, 2, 3]}, r"padded on the left.*pad_side='left'"),
        ({"x": TOKENS}, {"x": [3, 4, 3]}, "sample 1: its length is 4"),
        ({"x": TOKENS}, {"x": [3, -1, 3]}, "sample 1: its length is -1"),
        ({"x": TOKENS}, {"x": [3, 3]}, r"integers of shape \[3\]"),
        ({"x": TOKENS}, {"x": [0.5, 1, 1]}, "integers"),
        ({"x": TOKENS}, {"xs": [3, 3, 3]}, "Did you mean 'x'"),
        ({"x": TOKENS, "y": [1]}, {}, "different numbers of samples"),
        ({"x": TOKENS[None]}, {"x": [3]}, r"Field\(axis=-1\)"),
        (TOKENS, [3, 3, 3], "two dicts"),
    ],
)
def test_bad_input(tensors, lengths, message):
    with pytest.raises(DataError, match=message):
        GPUDataset.from_padded(tensors, lengths)


@pytest.mark.parametrize(
    ("rows", "lengths", "side"),
    [
        ([[5, 6, 0, 0], [7, 8, 9, 1]], [2, 4], "left"),
        ([[1, 1, 0, 0], [1, 1, 1, 0]], [2, 3], "left"),
        ([[np.nan, np.nan, 1, 2], [np.nan, 3, 4, 5]], [2, 3], "right"),
    ],
)
def test_padding_on_the_other_side_is_not_taken_for_data(rows, lengths, side):
    with pytest.raises(DataError, match="would be cut"):
        GPUDataset.from_padded({"x": np.array(rows)}, {"x": lengths}, {"x": Field(pad_side=side)})
