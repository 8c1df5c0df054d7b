"""Which datasets take the fast path, and that taking it never changes a result."""

import sys
import traceback
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._storage.store import Store
from tests.support import corpora, oracle

SAMPLES = corpora.utterances() + corpora.utterances(5, first=10)
loaders = pytest.mark.parametrize("loader_class", [DataLoader, torch_data.DataLoader])


@pytest.fixture
def fast_path_only(monkeypatch):
    monkeypatch.delattr(Store, "sample")


def expect(*numbers):
    return corpora.collated([SAMPLES[number] for number in numbers])


@pytest.mark.usefixtures("fast_path_only")
@pytest.mark.parametrize(
    ("combine", "numbers"),
    [
        (lambda a, b: Subset(Subset(a, [9, 4, 2, -3]), torch.tensor([3, 0])), [7, 9]),
        (lambda a, b: a + b, range(15)),
        (lambda a, b: Subset(ConcatDataset([b, GPUDataset([]), a]), [14, 0, 5]), [9, 10, 0]),
        (lambda a, b: Subset(a, [1]) + Subset(b + a, [6, 2]) + Subset(a, []) + b, [1, 1, 12, 10, 11, 12, 13, 14]),
    ],
)
def test_subsets_and_concatenations_are_gathered(combine, numbers):
    (batch,) = DataLoader(combine(corpora.resident(), corpora.resident(5, first=10)), batch_size=99)
    oracle.assert_same(batch, expect(*numbers))


def test_sample_index_counts_in_the_underlying_datasets():
    a, b = (GPUDataset(range(4), outputs=["sample_index"]) for _ in range(2))
    (batch,) = DataLoader(Subset(a, [3]) + Subset(b, [1]), 2)
    assert batch.sample_index.tolist() == [3, 5]


def test_ordinary_datasets_get_exactly_torchs_loader():
    loader = DataLoader([{"x": 1}, {"x": 2}], 2, num_workers=1)
    assert (loader.num_workers, loader.collate_fn) == (1, torch_data.default_collate)
    assert [type(batch) for batch in loader] == [dict]


def test_a_resident_loader_reports_no_workers_and_no_pinning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = DataLoader(corpora.resident(), 4, num_workers=99, pin_memory=True, persistent_workers=True, timeout=5)
        assert len(list(loader)) == len(loader) == 3
    assert (loader.num_workers, loader.pin_memory, loader.persistent_workers) == (0, False, False)


def test_an_iterator_carries_on_after_a_failed_batch():
    batches = iter(DataLoader(corpora.resident(), batch_sampler=[[99], [1]]))
    with pytest.raises(IndexError):
        next(batches)
    oracle.assert_same(next(batches), expect(1))


def test_the_python_work_of_a_batch_does_not_grow_with_its_size():
    data = GPUDataset([{"x": [1] * (1 + n % 5), "y": n, "name": "a"} for n in range(2048)], {"x": Field(mask=True)})

    def events_in_one_batch(batch_size):
        batches, events = iter(DataLoader(Subset(data, range(2048)), batch_size, shuffle=True)), []
        next(batches)

        def trace(frame, event, arg):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            next(batches)
        finally:
            sys.settrace(previous)
        return len(events)

    assert 0 < events_in_one_batch(512) <= events_in_one_batch(4) + 5


@pytest.mark.usefixtures("fast_path_only")
def test_torchs_loader_takes_the_fast_path_with_our_collate():
    data = corpora.resident()
    (batch,) = torch_data.DataLoader(Subset(data, [4, 1]), 2, collate_fn=data.collate)
    oracle.assert_same(batch, expect(4, 1))


@loaders
def test_one_datasets_collate_gives_anothers_data(loader_class):
    train, val = corpora.resident(), corpora.resident(5, first=10)
    oracle.assert_same(next(iter(loader_class(val, 2, collate_fn=train.collate))), expect(10, 11))
    padded_with_zeros = GPUDataset(SAMPLES[10:])
    oracle.assert_same(next(iter(loader_class(padded_with_zeros, 2, collate_fn=train.collate))), expect(10, 11))


@loaders
def test_a_subclasss_getitem_is_always_called(loader_class):
    class Doubled(GPUDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return {**sample, "speaker": 2 * sample["speaker"], "extra": 1}

    data = Doubled(SAMPLES, corpora.FIELDS)
    (batch,) = loader_class(Subset(data, [2, 3]), 2, collate_fn=data.collate)
    assert batch["speaker"].tolist() == data.batch([2, 3])["speaker"].tolist() == [4, 6]
    assert batch["extra"].tolist() == [1, 1]
    oracle.assert_same(batch["mel"], expect(2, 3)["mel"])


@loaders
def test_a_wrapper_that_forwards_attributes_is_not_bypassed(loader_class):
    class Reversed:
        inner = corpora.resident()

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.inner[9 - index]

        def __getattr__(self, name):
            return getattr(self.inner, name)

    oracle.assert_same(next(iter(loader_class(Reversed(), 2, collate_fn=Reversed.inner.collate))), expect(9, 8))


@loaders
def test_a_collate_fn_may_sort_and_edit_its_samples(loader_class):
    data = corpora.resident()

    def collate(samples):
        assert isinstance(samples, list)
        samples.sort(key=lambda sample: -sample["mel"].shape[1])
        samples[0]["path"] = "edited"
        return data.collate(samples)

    oracle.assert_same(
        next(iter(loader_class(data, 3, collate_fn=collate))), expect(1, 2, 0) | {"path": ["edited", "2.npy", "0.npy"]}
    )


@loaders
@pytest.mark.parametrize(
    "collate_fn",
    [
        torch.stack,
        torch_data.default_collate,
        lambda samples: pad_sequence(samples, batch_first=True),
        lambda samples: torch.stack([] + samples),  # noqa: RUF005
        lambda samples: torch.stack(type(samples)(each for each in samples)),
    ],
)
def test_collates_written_for_plain_lists(loader_class, collate_fn):
    (batch,) = loader_class(GPUDataset([[1, 2], [3, 4]]), 2, collate_fn=collate_fn)
    assert batch.tolist() == [[1, 2], [3, 4]]


def test_a_collate_that_expects_numpy_is_told_what_it_gets():
    with pytest.raises(TypeError) as caught:
        list(DataLoader(GPUDataset([[1, 2]]), collate_fn=lambda samples: torch.from_numpy(samples[0])))
    assert "gives a collate_fn tensors" in "".join(traceback.format_exception(caught.value))


def test_the_epoch_can_be_set_on_the_batch_sampler():
    first, second = (DataLoader(GPUDataset(range(20)), 20, shuffle=True, seed=0) for _ in range(2))
    second.batch_sampler.set_epoch(1)
    assert next(iter(first)).tolist() != next(iter(first)).tolist() == next(iter(second)).tolist()


def test_collate_pads_the_sources_own_samples():
    oracle.assert_same(corpora.resident().collate(SAMPLES[11:14]), expect(11, 12, 13))
    data = GPUDataset([{"x": [[0.5, 1]], "y": 0.5}, {"x": [], "y": 1}])
    oracle.assert_same(data.collate([{"x": [], "y": 1}]), data.batch([1]))


def test_collate_refuses_unlike_samples():
    with pytest.raises(DataError, match=r"'mel', sample 1 .*transposed"):
        corpora.resident().collate([SAMPLES[1], {**SAMPLES[1], "mel": SAMPLES[1]["mel"].T}])
    with pytest.raises(DataError, match=r"fields=\{'x': Field\(axis=0\)\}"):
        GPUDataset([{"x": [1]}]).collate([{"x": [1]}, {"x": [1, 2]}])


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"mel": torch.ones(1, 4, 3)}, r"expected float32\[4, \*\]"), ({"speaker": None}, "objects")],
)
def test_collate_holds_a_single_sample_to_the_datasets_fields(change, problem):
    with pytest.raises(DataError, match=problem):
        GPUDataset(SAMPLES).collate([SAMPLES[0] | change])


def test_collate_gives_python_numbers_the_datasets_dtype():
    assert GPUDataset([torch.ones(1), torch.ones(2)]).collate([[1, 2]]).dtype == torch.float32


def test_a_subclass_may_change_its_samples_items_and_its_length():
    class Numbered(GPUDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return (super().__getitem__(index)[0], index, -index)

    class Shorter(GPUDataset):
        def __len__(self):
            return 1

    (batch,) = DataLoader(
        Numbered([([1], "a"), ([1, 2], "b"), ([], "c")], {1: Field()}, outputs=(0, "sample_index")), 9
    )
    assert [each.tolist() for each in batch] == [[[1, 0], [1, 2]], [0, 1]]
    assert [each.tolist() for each in DataLoader(Shorter([1, 2]) + GPUDataset([3]), 9)] == [[1, 3]]


@pytest.mark.usefixtures("fast_path_only")
def test_key_order_does_not_make_datasets_unlike():
    backwards = GPUDataset([dict(reversed(each.items())) for each in SAMPLES[10:]], corpora.FIELDS, device="cpu")
    oracle.assert_same(next(iter(DataLoader(corpora.resident() + backwards, 15))), expect(*range(15)))
