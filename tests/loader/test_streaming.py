"""Ordinary and iterable datasets with an addition."""

import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.utils import data as torch_data

from gpuloader import Batch, DataError, DataLoader, Field, GPUDataset, TupleBatch
from tests.dataset.test_sources import Lazy
from tests.support import corpora, oracle
from tests.support.cases import cases

SAMPLES = corpora.utterances()
workers = pytest.mark.parametrize("num_workers", [0, 2])


class Sharded(torch_data.IterableDataset):
    def __iter__(self):
        worker = torch_data.get_worker_info()
        return iter(SAMPLES[worker.id :: worker.num_workers] if worker else SAMPLES)


@settings(max_examples=150)
@given(case=cases())
def test_any_fields_give_the_resident_batch(case):
    (batch,) = DataLoader(case.samples, batch_sampler=[case.indices], fields=case.fields)
    oracle.assert_same(batch, case.expected)
    assert type(batch) is type(GPUDataset(case.samples, case.fields).batch([0]))


def test_an_aligned_field_that_happens_to_be_as_long_gives_the_resident_class():
    samples, fields = [{"a": [1], "b": [2]}], {"a": Field(axis=0), "b": Field(axis=0, aligned_with="a", rate=2)}
    (batch,) = DataLoader(samples, fields=fields)
    assert type(batch) is type(GPUDataset(samples, fields).batch([0]))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand_as(x),
        lambda x: (x * 1j).conj().imag,
        lambda x: (x * 1j).conj(),
    ],
    ids=["contiguous", "transposed", "expanded", "negated", "conjugate"],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_samples_are_read_by_value_whatever_their_memory_and_are_not_shared(view, axis):
    samples = [view(torch.randn(n, 3).movedim(0, axis).contiguous()) for n in (2, 5, 1)]
    *batches, last = DataLoader(samples, 2, fields={"data": Field(axis=axis)})
    oracle.assert_same([*batches, last], [oracle.pad(each, (axis,)) for each in (samples[:2], samples[2:])])
    assert last.data_ptr() != samples[2].data_ptr()


@workers
def test_tuples_with_names_outputs_and_their_indices(num_workers):
    rows = [(each["mel"].numpy(), each["speaker"]) for each in SAMPLES]
    options = {"fields": {0: Field(pad_value=-11.5)}, "names": ("mel", "n"), "outputs": ("sample_index", "mel", "n")}
    for index, mel, number in DataLoader(rows, 5, True, num_workers=num_workers, sort_within_batch="mel", **options):
        assert index.tolist() == number.tolist()
        oracle.assert_same(mel, corpora.collated([SAMPLES[n] for n in index])["mel"])


@workers
def test_an_iterable_dataset(num_workers):
    batches = list(DataLoader(Sharded(), 3, num_workers=num_workers, fields=corpora.FIELDS))
    assert sorted(n for batch in batches for n in batch.speaker.tolist()) == list(range(10))
    for batch in batches:
        oracle.assert_same(batch, corpora.collated([SAMPLES[n] for n in batch.speaker]))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("additions", [{}, {"device": "cpu"}])
def test_order_and_fresh_augmentation_are_torchs(options, additions):
    def epochs(loader):
        torch.manual_seed(1)
        return [[batch.tolist() for batch in loader] for _ in range(3)]

    source = Lazy(lambda index: torch.tensor([index, torch.rand(())]), 10)
    expected = epochs(torch_data.DataLoader(source, 4, True, **options))
    assert epochs(DataLoader(source, 4, True, **options, **additions)) == expected
    assert expected[0] != expected[1]


def test_a_workers_init_function_sees_the_users_dataset():
    def init(worker):
        torch_data.get_worker_info().dataset.get = lambda index: -index

    loader = DataLoader(Lazy(None, 3), 3, num_workers=1, worker_init_fn=init, device="cpu")
    assert [batch.tolist() for batch in loader] == [[0, -1, -2]]


@workers
@pytest.mark.parametrize("batch_size", [1, 4])
def test_an_undeclared_ragged_field_shows_the_field_to_add(batch_size, num_workers):
    with pytest.raises(DataError, match=r"fields=\{'mel': Field\(axis=1\)\}"):
        list(DataLoader(SAMPLES, batch_size, num_workers=num_workers, device="cpu"))


@workers
@pytest.mark.parametrize(
    ("mel", "problem"), [(None, "found None"), (torch.zeros(9, 4), "transposed"), (torch.zeros(4, 99), "pad_to=20")]
)
def test_a_bad_sample_is_named_and_the_epoch_can_go_on(mel, problem, num_workers):
    samples = [{**each, "mel": mel} if each["speaker"] == 5 else each for each in SAMPLES]
    batches = iter(DataLoader(samples, 3, num_workers=num_workers, fields={"mel": Field(axis=1, pad_to=20)}))
    next(batches)
    with pytest.raises(DataError, match=rf"'mel', sample 2 \(.*index 5 of the dataset, 5.npy\).*{problem}"):
        next(batches)
    assert [batch.speaker.tolist() for batch in batches] == [[6, 7, 8], [9]]


@workers
@pytest.mark.parametrize(
    ("later", "problem"),
    [({"x": np.float32(1)}, r"Field\(dtype="), ({"x": "a"}, "numbers there"), ({"y": 1.0}, "key|fields")],
)
def test_a_later_batch_cannot_have_another_structure(later, problem, num_workers):
    with pytest.raises(DataError, match=problem):
        list(DataLoader([{"x": 0.5}, later], num_workers=num_workers, device="cpu"))


def test_what_one_batch_leaves_open_follows_the_earlier_ones():
    samples = [{"x": [[0.5, 1]], "y": 0.5}, {"x": [[1, 2]] * 2, "y": 1}, {"x": [], "y": 2}]
    _, last = DataLoader(samples, 2, fields={"x": Field(pad_value=0)})
    assert (last.x.shape, last.x.dtype, last.y.dtype) == ((1, 0, 2), torch.float64, torch.float64)


@workers
def test_a_sources_error_surfaces_as_in_torch(num_workers):
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Lazy(lambda index: 1 / (3 - index)), num_workers=num_workers, device="cpu"))


def test_a_workers_death_surfaces_as_in_torch():
    source = Lazy(lambda index: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(DataLoader(source, num_workers=1, device="cpu"))


@pytest.mark.parametrize("source", [SAMPLES, GPUDataset(SAMPLES)], ids=["ordinary", "resident"])
def test_ready_made_batches_hold_their_held_fields(source):
    def collate(samples):
        return {"inputs": corpora.collated(samples), "note": "text", "array": np.ones(2)}

    fields = {"inputs.mel_lengths": Field(device="cpu"), "array": Field(device="meta")}
    batch = next(iter(DataLoader(source, 2, collate_fn=collate, fields=fields))).to("meta")
    assert isinstance(batch, Batch)
    assert (batch.inputs.mel.is_meta, batch.inputs.mel_lengths.is_cpu, batch.array.is_meta) == (True, True, True)
    assert (batch.note, batch.inputs.path) == ("text", ["0.npy", "1.npy"])


def test_unbatched_samples_are_ready_made_too():
    options = {"names": ("x", "n", "unused"), "outputs": ("n", 0), "fields": {"n": Field(device="cpu")}}
    (batch,) = DataLoader([(np.ones(2), np.arange(3), 0)], batch_size=None, device="meta", **options)
    assert isinstance(batch, TupleBatch)
    assert (batch.n.tolist(), batch.x.is_meta, len(batch)) == ([0, 1, 2], True, 2)


def test_a_collate_fn_that_ends_in_ours_keeps_what_is_held():
    data = corpora.resident()
    batch = next(iter(DataLoader(data, 2, collate_fn=lambda samples: data.collate(samples[::-1]), device="meta")))
    assert (batch.mel.is_meta, batch.speaker.tolist(), batch.to("meta").mel_lengths.is_cpu) == (True, [1, 0], True)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (corpora.resident(), {"device": "cpu"}, "pass device to GPUDataset"),
        (SAMPLES, {"collate_fn": list, "fields": {0: Field(pad_value=1)}}, "only device applies"),
        (SAMPLES, {"collate_fn": list, "crop": {"mel": 2}}, "crop cannot apply to a ready-made batch"),
        (SAMPLES, {"collate_fn": corpora.collated, "fields": {"mell": Field()}}, "Did you mean 'mel'"),
        (SAMPLES, {"fields": {"mell": Field()}}, "Did you mean 'mel'"),
        (SAMPLES, {"device": "cuda:99"}, "asks for device"),
        (Sharded(), {"outputs": ["sample_index"]}, "'sample_index' is unknown"),
    ],
)
def test_additions_that_cannot_apply(dataset, options, message):
    with pytest.raises(DataError, match=message):
        list(DataLoader(dataset, **options))


def test_sample_index_counts_under_subsets_as_it_does_when_resident():
    options = {"batch_sampler": [torch.tensor([1, 0]), (0,)], "outputs": ["sample_index"]}
    assert [each[0].tolist() for each in DataLoader(torch_data.Subset(range(10), [9, 4]), **options)] == [[4, 9], [9]]


def test_a_collate_fn_may_return_none_to_skip_a_batch():
    assert list(DataLoader([0], collate_fn=lambda _: None, fields={"x": Field(device="cpu")})) == [None]


def test_sample_index_under_subsets_and_concatenations_is_that_of_stored_samples():
    def indices(first, second, **options):
        subset, join = torch.utils.data.Subset, torch.utils.data.ConcatDataset
        joined = subset(join([subset(first, [4, -1]), second, subset(first, [1])]), [5, 0, 1, 3, -3])
        return next(iter(DataLoader(joined, 5, **options))).sample_index.tolist()

    sources, options = [[{"x": n} for n in range(count)] for count in (6, 3)], {"outputs": ("x", "sample_index")}
    stored = [GPUDataset(source, **options) for source in sources]
    assert indices(*sources, **options) == indices(*stored) == [1, 4, 5, 7, 7]


def test_a_collate_fn_that_is_assigned_later_is_used_or_refused():
    plain, stored = DataLoader([1, 2], 2), DataLoader(GPUDataset([1, 2]), 2)
    streamed = DataLoader([1, 2], 2, device="cpu")
    plain.collate_fn = stored.collate_fn = streamed.collate_fn = len
    assert list(plain) == list(stored) == [2]
    with pytest.raises(DataError, match="with device cannot take another collate_fn"):
        list(streamed)
