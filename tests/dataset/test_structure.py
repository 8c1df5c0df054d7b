"""The containers of samples, and what batches of them hold."""

import collections
import dataclasses

import pytest
import torch

from gpuloader import Batch, DataError, Field, GPUDataset, TupleBatch
from tests.support import corpora, oracle

Pair = collections.namedtuple("Pair", "tokens label")
TOKENS, LABELS, LENGTHS = torch.tensor([[1, 0], [2, 3]]), torch.tensor([7, 8]), torch.tensor([1, 2])


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    tokens: list
    label: int

    def __post_init__(self):
        assert isinstance(self.tokens, list)


def two(make, fields=None, **options):
    return GPUDataset([make([1], 7), make([2, 3], 8)], fields, **options)


def as_dict(tokens, label):
    return {"tokens": tokens, "label": label}


@pytest.mark.parametrize("make", [as_dict, Record, lambda *pair: collections.OrderedDict(as_dict(*pair))])
def test_mappings_and_dataclasses_give_a_batch_with_lengths(make):
    data = two(make)
    assert isinstance(data.batch([0, 1]), Batch)
    oracle.assert_same(data.batch([0, 1]), {"tokens": TOKENS, "label": LABELS, "tokens_lengths": LENGTHS})
    assert type(data[0]) is type(make([], 0))
    oracle.assert_same(data.collate([data[0], data[-1]]), data.batch([0, 1]))


@pytest.mark.parametrize("make", [Pair, lambda *pair: pair, lambda *pair: list(pair)])
def test_tuples_and_lists_unpack_as_in_torch(make):
    data = two(make)
    assert isinstance(data.batch([0, 1]), TupleBatch)
    oracle.assert_same(data.batch([0, 1]), (TOKENS, LABELS))
    assert type(data[0]) is type(make([], 0))
    oracle.assert_same(data[1], (TOKENS[1], LABELS[1]))


def test_tuples_take_fields_and_outputs_by_position_or_name():
    data = two(lambda *pair: pair, {0: Field(pad_value=-1)}, outputs=(1, 0, "0_lengths"))
    oracle.assert_same(data.batch([0, 1]), (LABELS, torch.tensor([[1, -1], [2, 3]]), LENGTHS))
    assert data.fields == {0: Field(pad_value=-1, axis=0), 1: Field()}
    assert two(Pair, {-2: Field(pad_to=3)}).batch([0]).tokens.tolist() == [[1, 0, 0]]


def test_a_list_of_numbers_is_an_array_unless_it_has_names():
    assert GPUDataset([[1, 2], [3, 4]]).batch([1, 0]).tolist() == [[3, 4], [1, 2]]
    assert GPUDataset([[1, 2], [3, 4]], names=("a", "b")).batch([1, 0]).b.tolist() == [4, 2]
    assert GPUDataset([1.5, 2]).batch([1]).tolist() == [2]


def test_bare_arrays_get_lengths_through_outputs():
    batch = two(lambda tokens, _: tokens, outputs=("data", "data_lengths", "data_mask", "sample_index")).batch([0, -1])
    assert isinstance(batch, TupleBatch)
    oracle.assert_same(batch, (TOKENS, LENGTHS, TOKENS != 0, torch.tensor([0, 1])))


def test_nesting_is_kept_and_additions_go_to_the_nearest_mapping():
    def make(tokens, label):
        return {"target": {"tokens": tokens}, "views": [torch.tensor(tokens), label], 3: label}

    batch = two(make, {"target.tokens": Field(mask=True)}).batch([0, 1])
    target = {"tokens": TOKENS, "tokens_lengths": LENGTHS, "tokens_mask": TOKENS != 0}
    oracle.assert_same(batch, {"target": target, "views": (TOKENS, LABELS), 3: LABELS, "views.0_lengths": LENGTHS})
    assert batch["target.tokens"] is batch.target.tokens
    flat = two(make, outputs=("target.tokens_lengths", "views")).batch([0, 1])
    oracle.assert_same(flat, {"target.tokens_lengths": LENGTHS, "views": (TOKENS, LABELS)})


def test_lengths_and_masks_can_be_renamed_or_left_out():
    batch = two(as_dict, {"tokens": Field(lengths=False, mask="attention_mask")}).batch([0, 1])
    assert list(batch) == ["tokens", "label", "attention_mask"]
    assert list(two(as_dict, {"tokens": Field(lengths="n")}).batch([0])) == ["tokens", "label", "n"]


def test_outputs_select_and_order():
    batch = corpora.resident(outputs=("mel_lengths", "path")).batch([1])
    oracle.assert_same(batch, {"mel_lengths": torch.tensor([8]), "path": ["1.npy"]})


def test_resolved_fields_give_another_split_the_same_structure():
    train = GPUDataset(corpora.utterances())
    assert train.fields == {"mel": Field(axis=1), "speaker": Field(), "path": Field()}
    assert "mel_lengths" not in GPUDataset(corpora.utterances(1)).batch([0])
    assert list(GPUDataset(corpora.utterances(1), train.fields).batch([0])) == list(train.batch([0]))


def test_a_field_that_another_aligns_with_is_a_sequence_even_at_one_length():
    batch = GPUDataset([{"a": [1, 2], "b": [3, 4]}], {"b": Field(aligned_with="a")}).batch([0])
    assert list(batch) == ["a", "b", "a_lengths"]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"token": Field()}, {}, "unknown field 'token'. Did you mean 'tokens'"),
        ({"tokens": {"pad_value": 1}}, {}, "must be a Field"),
        ({"tokens": Field(aligned_with="lable")}, {}, "Did you mean 'label'"),
        ({"tokens": Field(aligned_with="tokens")}, {}, "itself aligned"),
        ({"tokens": Field(axis=1)}, {}, "axis=1, but its samples have 1 axes"),
        ({"label": Field(pad_value=1)}, {}, "'label' is one number"),
        ({"tokens": Field(lengths="label")}, {}, "two things named 'label'"),
        ({"tokens": Field(mask="label")}, {"outputs": ["label"]}, "two things named 'label'"),
        ({"tokens": Field(storage_dtype=torch.float16)}, {}, "cannot have storage_dtype"),
        ({"tokens": Field(device="cuda:99")}, {}, "field 'tokens' asks for device 'cuda:99'"),
        (None, {"device": "cuda:99"}, "asks for device 'cuda:99'"),
        (None, {"outputs": ("tokens_length",)}, "Did you mean 'tokens_lengths'"),
        (None, {"outputs": ("label_lengths",)}, "'label' is no sequence"),
        ({"tokens": Field(pad_side="left")}, {"outputs": ["tokens_positions"]}, "as it has pad_side='left'"),
        ({"tokens": Field(layout="packed")}, {"outputs": ["tokens_mask"]}, "as it has layout='packed'"),
        ({"tokens": Field(lengths="n")}, {"outputs": ["tokens_lengths"]}, "List 'n' instead"),
        (None, {"outputs": ("label", "label")}, "more than once"),
        (None, {"outputs": "label"}, "sequence of names"),
        (None, {"names": ("a", "b")}, "names is for tuple samples"),
    ],
)
def test_declarations_that_do_not_fit_the_samples(fields, options, message):
    with pytest.raises(DataError, match=message):
        two(as_dict, fields, **options)


@pytest.mark.parametrize(("names", "message"), [(("a",), "1 entries"), (("a", "a"), "both named"), ("ab", "strings")])
def test_names_that_do_not_fit(names, message):
    with pytest.raises(DataError, match=message):
        two(Pair, names=names)
