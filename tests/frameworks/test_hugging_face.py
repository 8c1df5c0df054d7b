"""Accelerate and the `Trainer` of transformers, in one process."""

import pickle

import pytest
import torch
from torch import nn

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._storage.store import Store
from tests.frameworks.support import FIELDS, epochs_of, every_addition, ids, length_of, plain, resident, samples
from tests.support import oracle

accelerate = pytest.importorskip("accelerate")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def fast_path_only(monkeypatch):
    monkeypatch.setattr(Store, "sample", lambda *_: pytest.fail("a sample was fetched on its own"))


@pytest.mark.usefixtures("fast_path_only")
def test_prepare_keeps_the_fast_path_and_every_addition_and_starts_no_worker(accelerator):
    def make():
        return DataLoader(resident(), shuffle=True, num_workers=2, pin_memory=True, **every_addition())

    prepared = accelerator.prepare(make())
    assert not isinstance(prepared, DataLoader)
    assert (prepared.num_workers, prepared.pin_memory) == (0, False)
    assert epochs_of(prepared, 2) == epochs_of(make(), 2)


@pytest.mark.usefixtures("fast_path_only")
@pytest.mark.parametrize("options", [{"row_length": 20}, {"row_length": 4, "split_long": True}], ids=str)
def test_prepare_keeps_rows(accelerator, options):
    def make():
        return DataLoader(resident(), 2, True, seed=0, **options)

    prepared = accelerator.prepare(make())
    assert prepared.collate_fn.collation.request(()).shaping.rows.length == options["row_length"]
    assert epochs_of(prepared, 2) == epochs_of(make(), 2)


@pytest.mark.usefixtures("fast_path_only")
@pytest.mark.parametrize(
    "options", [every_addition(), {"batch_size": 2, "row_length": 20, "seed": 0}, {"batch_size": 4}]
)
def test_prepare_keeps_the_loaders_own_fields_and_outputs(accelerator, options):
    own = {"fields": {"x": Field(pad_value=-7)}, "outputs": {"x": "x", "n": "x_lengths", "real": "x_mask", "id": "id"}}
    prepared = accelerator.prepare(DataLoader(resident(), **own, **options))
    assert epochs_of(prepared, 2) == epochs_of(DataLoader(GPUDataset(resident(), **own), **options), 2)


def test_prepare_keeps_them_over_joined_datasets(accelerator):
    joined, own = resident() + resident(), {"fields": {"x": Field(pad_side="left")}, "outputs": {"y": "x"}}
    (batch,) = accelerator.prepare(DataLoader(joined, 46, **own))
    oracle.assert_same(batch, {"y": oracle.pad([each["x"] for each in samples() * 2], value=-1, left=True)})


def test_prepare_keeps_streaming(accelerator):
    def make():
        lengths = [length_of(number) for number in range(23)]
        return DataLoader(
            samples(), shuffle=True, fields=FIELDS, bucket_by=lengths, max_tokens=40, crop={"x": 8}, seed=0
        )

    assert epochs_of(accelerator.prepare(make()), 2) == epochs_of(make(), 2)


@pytest.mark.parametrize("stored", [False, True])
def test_workers_crop_each_batch_as_the_loader_itself_does(accelerator, stored):
    def make():
        data = torch.utils.data.Subset(resident(device="cpu") if stored else samples(), range(20, 2, -1))
        return DataLoader(data, 4, True, seed=0, crop={"x": 3}, **({} if stored else {"fields": FIELDS}))

    ours = make()
    parts = {"batch_sampler": ours.batch_sampler, "collate_fn": ours.collate_fn}
    prepared = accelerator.prepare(torch.utils.data.DataLoader(ours.dataset, num_workers=1, **parts))
    assert epochs_of(prepared, 2) == epochs_of(make(), 2)


def test_a_batch_sampler_shapes_nothing_for_another_collate_and_its_batches_pickle_as_lists():
    data = resident()
    cropping, other = (DataLoader(data, 4, seed=0, crop={"x": window}) for window in (2, 99))
    for collate_fn, expected in ((data.collate, DataLoader(data, 4)), (other.collate_fn, other)):
        mixed = torch.utils.data.DataLoader(data, batch_sampler=cropping.batch_sampler, collate_fn=collate_fn)
        assert epochs_of(mixed, 1) == epochs_of(expected, 1)
    assert b"gpuloader" not in pickle.dumps(list(cropping.batch_sampler))


def test_a_batch_is_not_changed_by_the_one_that_accelerate_reads_ahead(accelerator):
    data = resident()
    batches = list(accelerator.prepare(DataLoader(data, 4)))
    assert [plain(batch) for batch in batches] == [plain(data.batch(batch["id"])) for batch in batches]
    assert len(batches) == 6


def test_skipping_batches_resumes_with_the_same_order_and_crops(accelerator):
    def make():
        return DataLoader(resident(), shuffle=True, **every_addition())

    prepared = accelerator.prepare(make())
    prepared.set_epoch(1)
    assert epochs_of(accelerator.skip_first_batches(prepared, 2), 1) == epochs_of(make(), 2)[len(prepared) + 2 :]


def test_find_batch_size_reads_a_batch_but_not_a_tuple_batch():
    assert accelerate.utils.find_batch_size(resident().batch([0, 1])) == 2
    batch = GPUDataset([(torch.ones(2), 0), (torch.ones(3), 1)]).batch([0, 1])
    with pytest.raises(TypeError, match="TupleBatch"):
        accelerate.utils.find_batch_size(batch)
    assert accelerate.utils.find_batch_size(tuple(batch)) == batch.batch_size == 2


class Classifier(nn.Linear):
    def __init__(self):
        torch.manual_seed(1)
        super().__init__(3, 2)

    def forward(self, x, labels):
        logits = super().forward(x.mean(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("remove_unused_columns", [False, True])
def test_the_trainer_ends_with_the_weights_and_loss_that_a_list_gives(remove_unused_columns, tmp_path, request):
    transformers = pytest.importorskip("transformers")
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(reset_partial_state=True))
    rows = [{"x": sample["x"], "labels": sample["y"], "id": sample["id"]} for sample in samples()]

    def by_hand(batch):
        labels = torch.tensor([row["labels"] for row in batch])
        return {"x": oracle.pad([row["x"] for row in batch], (0,), 0), "labels": labels}

    def trained(data, collate):
        options = {"use_cpu": True, "save_strategy": "no", "report_to": [], "learning_rate": 0.1}
        arguments = transformers.TrainingArguments(tmp_path, remove_unused_columns=remove_unused_columns, **options)
        trainer = transformers.Trainer(Classifier(), arguments, collate, train_dataset=data, eval_dataset=data)
        trainer.train()
        return trainer.model.weight.tolist(), trainer.evaluate()["eval_loss"]

    if not remove_unused_columns:
        request.getfixturevalue("fast_path_only")
    data = GPUDataset(rows, outputs=("x", "labels"))
    assert trained(data, data.collate) == trained(rows, by_hand)


def test_prepare_refuses_reused_buffers(accelerator):
    with pytest.raises(DataError, match="leave the loader out of prepare"):
        list(accelerator.prepare(DataLoader(resident(), 4, reuse_buffers=True)))


class Clips(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"label": n, "x": torch.ones(10 + n, 3)} for n in range(8))


@pytest.mark.parametrize("layout", [{"batch_first": False}, {"layout": "packed"}])
def test_the_dispatcher_is_refused_fields_that_it_would_cut(accelerator, layout):
    fields = {"x": Field(axis=0, **layout)}
    streamed, stored = DataLoader(Clips(), 4, fields=fields), DataLoader(GPUDataset(Clips(), fields), 4)
    with pytest.raises(DataError, match="dispatch_batches=False"):
        accelerator.prepare(streamed)
    oracle.assert_same(list(accelerator.prepare(stored)), list(stored))
    accelerator.dataloader_config.dispatch_batches = True
    with pytest.raises(DataError, match="dispatch_batches=False"):
        accelerator.prepare(stored)
    accelerator.dataloader_config.dispatch_batches = False
    oracle.assert_same(list(accelerator.prepare(streamed)), list(streamed))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
@pytest.mark.parametrize("layout", [{"batch_first": False}, {"layout": "packed"}])
def test_the_dispatcher_is_refused_whoever_calls_collate(accelerator, layout, workers):
    data = GPUDataset(Clips(), {"x": Field(axis=0, **layout)}, device="cpu")
    for kind, collate_fn in (torch.utils.data.DataLoader, data.collate), (DataLoader, lambda each: data.collate(each)):
        loader = kind(Clips(), 4, collate_fn=collate_fn, **workers)
        expected = list(loader)
        accelerator.dataloader_config.dispatch_batches = None
        with pytest.raises(DataError, match="dispatch_batches=False"):
            list(accelerator.prepare(loader))
        accelerator.dataloader_config.dispatch_batches = False
        oracle.assert_same(list(accelerator.prepare(loader)), expected)


def test_the_dispatcher_is_refused_rows_and_workers_that_are_not_forked(accelerator):
    rows = DataLoader(resident(), 2, row_length=20)
    data = GPUDataset(Clips(), {"x": Field(axis=0, batch_first=False)}, device="cpu")
    spawning = torch.utils.data.DataLoader(
        Clips(), 4, collate_fn=data.collate, num_workers=1, multiprocessing_context="spawn"
    )
    accelerator.dataloader_config.dispatch_batches = True
    for loader in (rows, spawning):
        with pytest.raises(DataError, match="dispatch_batches=False"):
            list(accelerator.prepare(loader))
    accelerator.dataloader_config.dispatch_batches = False
    assert sorted(ids(epochs_of(accelerator.prepare(rows), 1))) == list(range(23))


def on_ranks(make, ranks, **options):
    prepare = accelerate.data_loader.prepare_data_loader
    return [prepare(make(), num_processes=ranks, process_index=rank, **options) for rank in range(ranks)]


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 40}, {"shuffle": True, "seed": 1, "max_tokens": 40}, {"batch_size": 2, "row_length": 20}],
)
def test_by_length_every_sample_comes_once_over_the_ranks(ranks, options):
    prepared = on_ranks(lambda: DataLoader(resident(), **options), ranks)
    for _ in range(2):
        epochs = [epochs_of(loader, 1) for loader in prepared]
        assert len({*map(len, epochs), *map(len, prepared)}) == 1
        assert sorted(number for epoch in epochs for number in ids(epoch)) == list(range(23))


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize(("ranks", "split_batches"), [(2, False), (5, False), (2, True)])
def test_batches_that_accelerate_cuts_or_fills_up_resume_with_the_same_crops(ranks, split_batches):
    def prepared():
        return on_ranks(lambda: DataLoader(resident(), 4, seed=0, crop={"x": 2}), ranks, split_batches=split_batches)

    for unbroken, resumed in zip(prepared(), prepared(), strict=True):
        first, second = epochs_of(unbroken, 1), epochs_of(unbroken, 1)
        resumed.set_epoch(1)
        assert epochs_of(accelerate.skip_first_batches(resumed, 1), 1) == second[1:] != first[1:]


@pytest.mark.usefixtures("accelerator")
def test_ranks_that_cannot_agree_or_would_be_split_twice_are_refused():
    data = resident()
    with pytest.raises(DataError, match="same seed="):
        on_ranks(lambda: DataLoader(data, shuffle=True, max_tokens=40), 2)
    with pytest.raises(DataError, match="would split again"):
        on_ranks(lambda: DataLoader(data, sampler=torch.utils.data.DistributedSampler(data, 2, 0), max_tokens=40), 2)


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_prepared_loader_follows_a_loaded_state(accelerator, loads_first):
    loader, later = (DataLoader(resident(), shuffle=True, max_tokens=40, crop={"x": 8}) for _ in range(2))
    epochs_of(loader, 1)
    next(batches := iter(loader))
    if loads_first:
        later.load_state_dict(loader.state_dict())
    prepared = accelerator.prepare(later)
    if not loads_first:
        later.load_state_dict(loader.state_dict())
    assert epochs_of(prepared, 2) == [*map(plain, batches), *epochs_of(loader, 1)]
    assert later.state_dict() == loader.state_dict()


def test_states_that_accelerate_would_lose_or_outrun_are_refused_and_the_advice_works(accelerator):
    data = resident()
    loader, later, seeded = DataLoader(data, 4), DataLoader(data, 4), DataLoader(data, 4, seed=0)
    next(batches := iter(loader))
    later.load_state_dict(loader.state_dict())
    with pytest.raises(DataError, match="skip_first_batches"):
        accelerator.prepare(later)
    next(iter(prepared := accelerator.prepare(seeded)))
    with pytest.raises(DataError, match="skip_first_batches"):
        seeded.state_dict()
    prepared.set_epoch(0)
    assert epochs_of(accelerator.skip_first_batches(prepared, 1), 1) == list(map(plain, batches))
