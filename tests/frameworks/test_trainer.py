"""A plain loader under Lightning's `Trainer`, in one process."""

import pytest
import torch
from lightning.fabric.utilities.data import _update_dataloader
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.lightning import GPUDataModule
from tests.frameworks.support import (
    FIELDS,
    QUIET,
    Indices,
    Model,
    epochs_of,
    every_addition,
    ids,
    resident,
    samples,
    trainer,
)
from tests.support import oracle

pytestmark = QUIET


def by_hand(batch):
    padded = oracle.pad([sample["x"] for sample in batch], (0,), -1)
    return {"x": padded, "y": torch.tensor([sample["y"] for sample in batch])}


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("way", ["resident", "streaming", "module"])
def test_training_ends_with_the_weights_that_torchs_loader_gives(way, own_generator):
    def weights(make):
        options = {"batch_size": 4, "shuffle": True, "generator": torch.Generator() if own_generator else None}
        model = Model()
        trainer(max_epochs=3).fit(model, make(options))
        return model.linear.weight

    ours = {
        "resident": lambda options: DataLoader(resident(), **options),
        "streaming": lambda options: DataLoader(samples(), fields=FIELDS, **options),
        "module": lambda options: GPUDataModule(samples(), fields=FIELDS, **options),
    }
    expected = weights(lambda options: TorchLoader(samples(), collate_fn=by_hand, **options))
    assert weights(ours[way]).equal(expected)
    assert not Model().linear.weight.equal(expected)


class Forwarding(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


LOADERS = {
    "own fields and outputs": lambda **options: DataLoader(
        resident(), fields={"x": Field(pad_value=-7)}, outputs=["x", "x_mask", "y"], **every_addition(), **options
    ),
    "every addition": lambda **options: DataLoader(resident(), **every_addition(), **options),
    "positional": lambda **options: DataLoader(resident(), 4, seed=3, crop={"x": 3}, **options),
    "no batch size": lambda **options: DataLoader(resident(), batch_size=None, max_tokens=30, **options),
    "streaming": lambda **options: DataLoader(
        [tuple(sample.values()) for sample in samples()],
        fields=FIELDS,
        names=("x", "y", "id"),
        outputs=("id", "x", "x_lengths", "y"),
        device="cpu",
        bucket_by=[len(sample["x"]) for sample in samples()],
        max_tokens=40,
        transform=lambda batch: dict(zip(batch.keys(), batch, strict=True)),
        **options,
    ),
    "subclass": lambda **options: Forwarding(resident(), **every_addition(), **options),
}


class Providing(Model):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(shuffle=True)

    def predict_dataloader(self):
        return self.make()


@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_additions_survive_being_rebuilt_to_overfit_and_to_predict(kind, in_hook):
    make = LOADERS[kind]
    model, runner = Providing(make), trainer(max_epochs=2, overfit_batches=1.0, limit_val_batches=0)
    runner.fit(model, None if in_hook else make(shuffle=True))
    assert model.seen["train"] == epochs_of(make(), 2)
    assert trainer().predict(model, None if in_hook else make()) == epochs_of(make(), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "shuffle": True, "drop_last": True},
        {"batch_size": 4, "sort_within_batch": "x"},
        {"batch_size": 4, "bucket_by": "x", "drop_last": True},
        every_addition(),
    ],
    ids=lambda options: "+".join(options),
)
def test_a_prediction_writer_gets_the_indices_of_the_rows(options):
    loader = DataLoader(resident(), **options)
    for _ in range(2):
        writer = Indices()
        batches = trainer(callbacks=[writer]).predict(Model(), loader)
        assert writer.credited == [batch["id"] for batch in batches]
        assert sorted(ids(batches)) == list(range(23))


def test_predicting_leaves_drop_last_as_it_was_for_a_later_fit():
    loader, model = DataLoader(resident(), 4, True, drop_last=True, seed=0), Model()
    assert len(trainer().predict(model, loader)) == 6
    trainer(max_epochs=1, overfit_batches=1.0, limit_val_batches=0).fit(model, loader)
    assert len(model.seen["train"]) == 5


def test_batching_by_length_is_refused_rather_than_lost_when_torchs_loader_is_rebuilt():
    ours = DataLoader(resident(), max_tokens=40)
    with pytest.raises(DataError, match="would not batch by length"):
        trainer().predict(
            Model(), TorchLoader(ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn)
        )


def test_a_prediction_writer_gets_the_indices_from_workers_too():
    writer, loader = Indices(), DataLoader(samples(), 4, num_workers=1, fields=FIELDS, sort_within_batch="x")
    batches = trainer(callbacks=[writer]).predict(Model(), loader)
    assert writer.credited == [batch["id"] for batch in batches]


@pytest.mark.parametrize(
    ("field", "is_inferred"), [(Field(), True), (Field(batch_first=False), False), (Field(layout="packed"), False)]
)
def test_logging_weighs_by_the_true_batch_size_or_takes_one_argument(field, is_inferred):
    class Logging(Model):
        def validation_step(self, batch):
            mean = batch["id"].double().mean()
            self.log("inferred", mean)
            self.log("given", mean, batch_size=batch.batch_size)

    loader = DataLoader(GPUDataset(samples(), {"x": field}), max_tokens=40)
    (logged,) = trainer().validate(Logging(), loader, verbose=False)
    assert logged["given"] == pytest.approx(11)
    assert (logged["inferred"] == pytest.approx(11)) == is_inferred


def test_reused_buffers_give_the_same_batches_unless_lightning_reads_ahead():
    class WithoutLength:
        def __iter__(self):
            return iter([[0, 1], [2, 3]])

    model = Model()
    trainer(max_epochs=2).fit(model, DataLoader(resident(), 4, reuse_buffers=True))
    assert model.seen["train"] == epochs_of(DataLoader(resident(), 4), 2)
    endless = torch.utils.data.DataLoader(range(4), batch_sampler=WithoutLength())
    for loaders in (
        DataLoader(resident(), batch_sampler=WithoutLength(), reuse_buffers=True),
        [DataLoader(resident(), 4, reuse_buffers=True), endless],
    ):
        with pytest.raises(DataError, match="reads one batch ahead"):
            trainer(max_epochs=1).fit(Model(), loaders)


def doubled(batch):
    return {"y": batch["y"] * 2}


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"crop": {"x": 2}}], ids=str)
@pytest.mark.parametrize("rebuilt", [False, True])
def test_an_assigned_collate_fn_must_call_the_loaders_own_which_transforms_once(options, rebuilt):
    def batches(function):
        loader = DataLoader(data := resident(4), 4, transform=doubled, **options)
        own = loader.collate_fn
        loader.collate_fn = lambda samples: function(own, samples)
        if rebuilt:
            loader = _update_dataloader(loader, DistributedSampler(data, 1, 0, shuffle=False))
        return list(loader)

    assert batches(lambda own, samples: own(samples)["y"].tolist()) == [[0, 2, 0, 2]]
    other = DataLoader(resident(4), 4, transform=lambda batch: batch).collate_fn
    for function in (len, resident(4).collate, other):
        with pytest.raises(DataError, match="would drop its transform"):
            batches(lambda own, samples, function=function: function(samples))
