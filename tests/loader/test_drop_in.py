"""What works with torch's loader works with ours, and what cannot work says so."""

import collections
import dataclasses
import functools
import gc
import io
import pickle
import warnings
import weakref
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler, Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._gather.program import GatherProgram
from tests.support import corpora, oracle

loaders = pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


def warned(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make()
    return [str(each.message) for each in caught if each.category is UserWarning]


# ---- Wrappers ----


class Scaled:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index] * 100

    def forward(self, name):
        return getattr(vars(self)["inner"], name)


class ThroughAHelper(Scaled):
    def __getattr__(self, name):
        return self.forward(name)


class UnderAnotherName(Scaled):
    __getattr__ = Scaled.forward


class ThroughAPartial(Scaled):
    __getattr__ = functools.partialmethod(lambda self, prefix, name: self.forward(prefix + name), "")


class PassingForOne(UnderAnotherName):
    __class__ = GPUDataset


@loaders
@pytest.mark.parametrize("wrapper", [ThroughAHelper, UnderAnotherName, ThroughAPartial, PassingForOne])
def test_a_wrapper_is_not_bypassed_however_it_forwards(loader_class, wrapper):
    wrapped = wrapper(GPUDataset([0, 1, 2, 3], device="cpu"))
    assert next(iter(loader_class(wrapped, 4))).tolist() == [0, 100, 200, 300]
    assert next(iter(loader_class(Subset(wrapped, [3, 1]), 4))).tolist() == [300, 100]


class Copying(Scaled):
    def __init__(self, inner):
        vars(self).update({name: getattr(inner, name) for name in dir(inner) if not hasattr(self, name)}, inner=inner)


@loaders
@pytest.mark.parametrize("wrapper", [Copying, UnderAnotherName])
def test_nor_if_it_copies_the_hook_or_lies_over_a_subset(loader_class, wrapper):
    data = GPUDataset([0, 1, 2, 3], device="cpu")
    over = wrapper(Subset(data, [3, 1, 2]))
    for dataset in wrapper(data), over, Subset(over, [2, 0]), wrapper(Subset(over, [2, 0])):
        assert next(iter(loader_class(dataset, 4))).tolist() == [dataset[at] for at in range(len(dataset))]
    assert next(iter(loader_class(range(4), 4, collate_fn=data.__getitems__))) == [0, 1, 2, 3]


@loaders
def test_code_that_asks_for_the_hook_on_purpose_gets_it(loader_class):
    class Delegating(Scaled):
        def __getitems__(self, indices):
            return self.inner.__getitems__(indices)

    data = GPUDataset([0, 1, 2, 3], device="cpu")
    assert next(iter(loader_class(Delegating(data), 2))).tolist() == [0, 1]
    (batch,) = loader_class(range(4), 4, collate_fn=lambda indices: data.collate(data.__getitems__(indices)))
    assert batch.tolist() == [0, 1, 2, 3]


def test_an_attribute_that_the_source_had_is_explained_and_the_source_is_let_go():
    class Clips(list):
        lengths = (1, 2)

    source = Clips([[1], [1, 2]])
    data, alive = GPUDataset(source), weakref.ref(source)
    del source
    gc.collect()
    assert alive() is None
    for each in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(AttributeError, match=r"Its source, a Clips, had one.*data.lengths = source.lengths"):
            each.lengths  # noqa: B018
    with pytest.raises(AttributeError, match=r"has no attribute 'other'$"):
        data.other  # noqa: B018


# ---- Orders ----


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("options", [{"max_tokens": 30}, {"batch_size": 3, "num_shapes": 2}])
def test_batching_by_length_follows_a_subset_that_changes(options, rebuilt):
    def make(subset):
        ours = DataLoader(subset, shuffle=True, seed=0, **options)
        ours.set_epoch(1)
        parts = {"batch_sampler": ours.batch_sampler, "collate_fn": ours.collate_fn}
        return torch.utils.data.DataLoader(subset, **parts) if rebuilt else ours

    pool = Subset(corpora.resident(20), [0, 2, 4, 6])
    loader = make(pool)
    list(loader)
    for indices in ([1, 3, 5, 7], list(range(20)), [9]):
        pool.indices[:] = indices
        fresh = make(Subset(pool.dataset, indices))
        assert len(loader) == len(fresh)
        oracle.assert_same(list(loader), list(fresh))
        assert sorted(speaker for batch in loader for speaker in batch.speaker.tolist()) == indices


def test_a_streamed_subset_that_is_swapped_at_the_same_size_is_planned_again():
    pool, lengths = Subset([{"x": torch.ones(n + 1)} for n in range(8)], [0, 1, 2, 3]), [1, 2, 3, 4]
    loader = DataLoader(pool, 2, bucket_by=lengths, fields={"x": Field(axis=0)})
    list(loader)
    pool.indices, lengths[:] = [7, 0, 6, 1], [8, 1, 7, 2]
    assert sorted(sorted(batch.x_lengths.tolist()) for batch in loader) == [[1, 2], [7, 8]]


def test_given_lengths_that_no_longer_fit_are_refused():
    pool = Subset(corpora.utterances(), [0, 1])
    loader = DataLoader(pool, 2, fields=corpora.FIELDS, bucket_by=[1, 8])
    pool.indices.append(2)
    with pytest.raises(DataError, match="for each of the 3 samples"):
        list(loader)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_batch_is_sorted_by_its_lengths_after_the_crop(streaming):
    samples = [{"mel": torch.arange(n), "audio": torch.arange(4 * n - 3), "n": n} for n in range(3, 13)]
    fields = {"mel": Field(axis=0), "audio": Field(aligned_with="mel", rate=4, lengths=True)}
    source = {"dataset": samples, "fields": fields} if streaming else {"dataset": GPUDataset(samples, fields)}
    loader = DataLoader(**source, batch_size=10, seed=0, crop={"mel": 4}, sort_within_batch="audio")
    for batch in (batch for _ in range(9) for batch in loader):
        keys = list(zip(batch.audio_lengths.tolist(), batch.n.tolist(), strict=True))
        assert keys == sorted(keys, reverse=True)
        for (length, n), mel, audio in zip(keys, batch.mel.tolist(), batch.audio.tolist(), strict=True):
            assert audio[:length] == list(range(4 * n - 3))[4 * mel[0] :][:16]


@pytest.mark.parametrize("options", [{}, {"seed": 0, "crop": {"mel": 99}}, {"reuse_buffers": True}])
def test_a_batch_sampler_as_the_sampler_is_one_gather_for_each_list(options, monkeypatch):
    data, runs, run = Subset(corpora.resident(), range(9, -1, -1)), [], GatherProgram.run
    lists = BatchSampler(SequentialSampler(data), 4, False)
    expected = [batch.to(copy=True) for batch in DataLoader(data, batch_sampler=lists, **options)]
    monkeypatch.setattr(GatherProgram, "run", lambda *arguments: runs.append(1) or run(*arguments))
    oracle.assert_same([batch.to(copy=True) for batch in DataLoader(data, None, sampler=lists, **options)], expected)
    assert len(runs) == 3


def test_a_batch_sampler_as_the_sampler_keeps_torchs_order():
    source = torch.utils.data.TensorDataset(torch.arange(10))
    epochs = []
    for kind, data in ((torch.utils.data.DataLoader, source), (DataLoader, GPUDataset(source, device="cpu"))):
        torch.manual_seed(3)
        loader = kind(data, None, sampler=BatchSampler(RandomSampler(data), 4, False))
        epochs.append([batch[0].tolist() for _ in range(2) for batch in loader])
    assert epochs[0] == epochs[1]


@pytest.mark.parametrize("collate_fn", [None, dict])
def test_any_sampler_of_lists_gives_batches(collate_fn):
    found = list(DataLoader(corpora.resident(), None, sampler=[[1, 2], torch.tensor([3])], collate_fn=collate_fn))
    oracle.assert_same(found, [corpora.collated(corpora.utterances()[first:end]) for first, end in ((1, 3), (3, 4))])


class Overriding(GPUDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("loader_class", "kind", "batch_size"),
    [(DataLoader, GPUDataset, 1), (DataLoader, Overriding, None)]
    + [(torch.utils.data.DataLoader, GPUDataset, size) for size in (1, None)],
)
def test_a_batch_sampler_that_cannot_be_the_sampler_is_told_where_to_go(loader_class, kind, batch_size):
    data, lists = kind(range(4), device="cpu"), BatchSampler(range(4), 2, False)
    with pytest.raises(TypeError, match="as batch_sampler="):
        list(loader_class(data, batch_size, sampler=lists))
    assert [batch.tolist() for batch in loader_class(data, batch_sampler=lists)] == [[0, 1], [2, 3]]


# ---- Workers ----


class Unsharded(IterableDataset):
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(2))


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"persistent_workers": True}])
def test_torchs_warning_of_more_samples_than_the_length_is_kept(options):
    loader = DataLoader(Unsharded(), num_workers=2, **options)
    assert len(loader) == 2
    assert any("samples have been fetched" in message for message in warned(lambda: list(loader)))


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_the_iterator_has_torchs_worker_handles(options):
    batches = iter(DataLoader(range(4), num_workers=1, **options))
    (worker,) = batches._workers
    assert worker.is_alive()
    batches._shutdown_workers()
    assert not worker.is_alive()


def test_a_resident_iterator_has_no_workers_to_stop():
    batches = iter(DataLoader(GPUDataset(range(4)), num_workers=1))
    batches._shutdown_workers()
    assert (len(batches._workers), len(list(batches))) == (0, 4)


def test_persistent_workers_can_be_stopped_through_the_loader_as_lightning_does():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    list(loader)
    (worker,) = loader._iterator._workers
    assert len(pickle.loads(pickle.dumps(loader))) == len(list(loader)) == 2
    assert loader._iterator._workers == [worker]
    loader._iterator._shutdown_workers()
    loader._iterator = None
    assert (worker.is_alive(), [batch.tolist() for batch in loader]) == (False, [[0, 1], [2, 3]])


# ---- Batches ----


class Pair(NamedTuple):
    x: torch.Tensor
    y: int

    def total(self, scale=1):
        return scale * (self.x.sum() + self.y.sum())

    @property
    def size(self):
        return len(self.y)


PAIRS = [Pair(torch.ones(2), n) for n in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": GPUDataset(PAIRS)},
        {"dataset": GPUDataset(PAIRS), "transform": lambda batch: batch._replace(x=batch.x + 0)},
        {"dataset": GPUDataset(PAIRS), "transform": lambda batch: Pair(*batch)},
        {"dataset": PAIRS, "device": "cpu"},
        {"dataset": PAIRS, "device": "cpu", "num_workers": 1},
        {"dataset": PAIRS, "device": "cpu", "collate_fn": torch.utils.data.default_collate},
    ],
)
def test_a_batch_of_namedtuples_has_their_methods(options):
    (batch,) = DataLoader(batch_size=3, **options)
    assert (batch._fields, list(batch._asdict()), batch._replace(y=5).y) == (("x", "y"), ["x", "y"], 5)
    assert (batch.to("cpu").total(2), batch.size, batch._make([1, 2]).y) == (18, 3, 2)
    with pytest.raises(ValueError, match="unknown field 'z'"):
        batch._replace(z=1)


@pytest.mark.parametrize("streaming", [False, True])
def test_fields_win_over_index_and_count_and_private_methods_are_borrowed(streaming):
    class Row(NamedTuple):
        index: int
        count: int

        def _total(self):
            return self.index + self.count

    rows = [Row(1, 10), Row(2, 20)]
    (batch,) = DataLoader(rows, 2, device="cpu") if streaming else DataLoader(GPUDataset(rows), 2)
    assert (batch.index.tolist(), batch._total().tolist()) == ([1, 2], [11, 22])
    batch.count = 5
    assert pickle.loads(pickle.dumps(batch)).count == batch[1] == 5


@pytest.mark.parametrize("streaming", [False, True])
def test_a_namedtuples_own_names_win_unless_a_batch_needs_them(streaming):
    class Row(NamedTuple):
        batch_size: int

        def to(self, device):
            return type(self)(self.batch_size.to(device) * 2)

    def batch(rows, **options):
        return next(
            iter(DataLoader(rows, 2, seed=0, **options) if streaming else DataLoader(GPUDataset(rows, **options), 2))
        )

    assert batch([Row(5), Row(6)]).batch_size.tolist() == [5, 6]
    assert batch([Row(5), Row(6)]).to("cpu").batch_size.tolist() == [10, 12]
    edges = [collections.namedtuple("Edge", "to")(1)]
    with pytest.raises(DataError, match=r"Edge has 'to'.*outputs="):
        batch(edges)
    assert batch(edges, outputs={"end": "to"}).end.tolist() == [1]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.load is not weights_only by default")
@pytest.mark.parametrize("samples", [[{"a": {"x": [1] * n}, "name": "n"} for n in (1, 2)], PAIRS])
def test_torch_load_reads_a_saved_batch_by_default(samples):
    batch, file = GPUDataset(samples, device="cpu").batch([0, 1]), io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    loaded = torch.load(file)
    oracle.assert_same(loaded, batch)
    assert repr(loaded.to("meta")) == repr(batch.to("meta"))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("words", [[["a"], ["b", "c"], [], []], [[], [], [], [], ["a"], []]])
def test_lists_of_text_may_all_be_empty_in_a_streamed_batch(words, workers):
    rows = [{"id": number, "words": each} for number, each in enumerate(words)]
    streamed = list(DataLoader(rows, 2, device="cpu", num_workers=workers))
    oracle.assert_same(streamed, list(DataLoader(GPUDataset(rows, device="cpu"), 2)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([[1.5], [1.0, 2.0], [], [], [], [], [3], [4, 5]], Field(axis=0)),
        ([[True], [], [], []], Field(axis=0)),
        ([1.5, 2.5, 1, 2], Field()),
        ([[[1.0, 2.0]], [[1.0, 2.0], [3.0, 4.0]], [], []], Field(axis=0, dtype=torch.float32)),
        ([[[1, 2]], [], [], []], Field(axis=0)),
        ([torch.ones(1, 2).long()] * 2 + [torch.tensor([])] * 2, Field(axis=0)),
        ([["a"], ["b"], [], []], Field(device="cpu")),
        ([[], [], ["a"], ["b"]], Field(device="cpu")),
    ],
)
def test_python_numbers_and_empty_lists_take_the_streams_type(values, field, workers):
    rows, options = [{"v": value} for value in values], {"fields": {"v": field}, "device": "cpu"}
    streamed = list(DataLoader(rows, 2, num_workers=workers, **options))
    oracle.assert_same(streamed, list(DataLoader(GPUDataset(rows, **options), 2)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[], [[1, 2]]], r"only empty lists.*torch.empty\(\(0, 2\), dtype=torch.int64\)\.$"),
        ([[], [1.5]], r"only empty lists.*Field\(dtype=torch.float64\)"),
        ([[1.5], torch.tensor([1])], "Convert them all"),
        ([[1.5], [2**53 + 1]], "cannot hold it exactly"),
    ],
)
def test_what_cannot_take_it_is_refused(values, message, workers):
    with pytest.raises(DataError, match=message):
        list(DataLoader([{"v": value} for value in values], fields={"v": Field(axis=0)}, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("first", "later"), [(None, torch.ones(2)), (None, {"x": 1}), ({"x": None}, {"x": 1})])
def test_a_first_batch_of_nones_is_blamed(first, later, workers):
    with pytest.raises(DataError, match=r"first sample is None.*failed to load"):
        list(DataLoader([first, first, later, later], 2, device="cpu", num_workers=workers))


def test_numbers_after_empty_lists_are_told_to_be_declared():
    with pytest.raises(DataError, match=r"began empty, pass fields=\{'x': Field\(axis=0\)\}"):
        list(DataLoader([{"x": []}, {"x": [1]}], device="cpu"))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_stream_that_begins_with_none_is_blamed_on_that(batch_size):
    with pytest.raises(DataError, match="the first sample is None, but a later one is a dict"):
        list(DataLoader([None, {"x": 1}, {"x": 2}], batch_size, device="cpu"))


def test_a_small_batch_that_is_kept_holds_no_larger_block():
    data = GPUDataset([torch.ones(4_000_000), torch.ones(50_000)], device="cpu")
    large = data.batch([0])
    first, end = large.data_ptr(), large.data_ptr() + large.nbytes
    del large
    assert not first <= (small := data.batch([1])).data_ptr() < end
    assert data.batch([0]).data_ptr() == first != small.data_ptr()


# ---- What would be lost ----


@pytest.mark.parametrize("workers", [0, 1])
def test_streamed_samples_that_require_grad_are_refused(workers):
    samples = [{"x": torch.ones(2, requires_grad=n > 2), "y": torch.ones(2)} for n in range(8)]
    with pytest.raises(DataError, match="'x' requires grad"):
        list(DataLoader(samples, 2, device="cpu", num_workers=workers))


def test_one_streamed_sample_is_too_few_to_tell():
    rows = [{"ids": [1, 1], "target_mask": [1] * n} for n in (2, 7, 2, 2)]
    fields = {"ids": Field(pad_side="left"), "target_mask": Field(axis=0)}
    assert len(list(DataLoader(rows, fields=fields))) == 4


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_a_collate_fn_that_leaves_padding_to_the_dataset_is_accepted(options):
    data = corpora.resident()

    def speakers(samples):
        return torch.stack([each["speaker"] for each in samples])

    for collate_fn in list, speakers, lambda samples: data.batch(speakers(samples)):
        assert len(list(DataLoader(data, 2, collate_fn=collate_fn, **options))) == 5


def test_a_size_in_a_ready_made_batch_stays_one():
    (batch,) = DataLoader([1], device="cpu", collate_fn=lambda _: {"shape": torch.Size([1, 2])})
    assert (type(batch.shape), batch.shape) == (torch.Size, (1, 2))


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_padding_options_beside_the_users_collate_fn_are_refused(options):
    data = corpora.resident()
    loader = DataLoader(data, 2, collate_fn=corpora.collated, **options)
    for _ in range(2):
        with pytest.raises(DataError, match="pad_value of 'mel' would have no effect"):
            list(loader)
    list(torch.utils.data.DataLoader(data, 2, collate_fn=corpora.collated))
    list(DataLoader(data, 2, collate_fn=lambda samples: data.collate(samples[::-1]), **options))
    list(DataLoader(GPUDataset(corpora.utterances()), 2, collate_fn=corpora.collated, **options))


@pytest.mark.parametrize("maker", ["collate_fn", "transform"])
def test_a_container_keeps_its_methods_and_may_have_no_values_beside_its_items(maker):
    class Mine(dict):
        def tokens(self):
            return self["ids"].numel()

    def noted(ids):
        batch = Mine(ids=torch.as_tensor(ids))
        batch.note = "beside the items"
        return batch

    loader = DataLoader([1, 2, 3], 2, device="cpu", **{maker: lambda ids: Mine(ids=torch.as_tensor(ids))})
    assert [batch.to("meta").tokens() for batch in loader] == [2, 1]
    with pytest.raises(DataError, match=f"the {maker} gives a Mine.*would lose note"):
        list(DataLoader([1], device="cpu", **{maker: noted}))


@dataclasses.dataclass
class Record:
    ids: torch.Tensor


@pytest.mark.parametrize("container", [dict, collections.OrderedDict, Record, collections.namedtuple("Ids", "ids")])
def test_a_container_that_loses_nothing_is_accepted(container):
    (batch,) = DataLoader([1, 2], 2, device="cpu", collate_fn=lambda ids: container(ids=torch.tensor(ids)))
    assert batch.ids.tolist() == [1, 2]
