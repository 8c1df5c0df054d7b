"""After a checkpoint come the batches of an unbroken run."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.data import _update_dataloader
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler

from gpuloader import DataError, DataLoader
from gpuloader.lightning import GPUDataModule
from tests.frameworks.support import (
    FIELDS,
    QUIET,
    Model,
    Scheduled,
    epochs_of,
    every_addition,
    plain,
    resident,
    samples,
    trainer,
)

pytestmark = QUIET
COUNT = 13


class Saving(pl.Callback):
    """Saves wherever `ModelCheckpoint` can, and notes how many batches came before."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, runner, *_):
        path = self.folder / f"{len(self.saved)}.ckpt"
        runner.save_checkpoint(path)
        self.saved[path] = runner.global_step

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def loaders():
    return {"train_dataloaders": DataLoader(resident(COUNT), shuffle=True, **every_addition())}


def loaders_with_validation():
    return {**loaders(), "val_dataloaders": DataLoader(resident(2))}


def streaming():
    options = {"fields": FIELDS, "seed": 1, "crop": {"x": 3}}
    return {"train_dataloaders": DataLoader(samples(COUNT), 5, shuffle=True, **options)}


def own_batch_sampler():
    class Fives(BatchSampler):
        pass

    batches = Fives(SequentialSampler(range(COUNT)), 5, drop_last=False)
    return {"train_dataloaders": DataLoader(resident(COUNT), batch_sampler=batches, seed=1, crop={"x": 3})}


def unbatched():
    data = resident(6)
    ready = [dict(data.batch([first, first + 1])) for first in (0, 2, 4)]
    return {"train_dataloaders": DataLoader(ready, batch_size=None, shuffle=True, seed=1)}


def module():
    return {"datamodule": GPUDataModule(samples(COUNT), samples(2), fields=FIELDS, **every_addition())}


def fitted(data, model=Model, checkpoint=None, **options):
    model = model()
    trainer(**options).fit(model, **data(), ckpt_path=checkpoint)
    return model


def check_every_checkpoint(data, folder, model=Model, **options):
    saving = Saving(folder)
    whole = fitted(data, model, callbacks=[saving], **options)
    expected = whole.seen["train"]
    for path, done in saving.saved.items():
        if done < len(expected):
            resumed = fitted(data, model, path, **options)
            assert resumed.seen["train"] == expected[done:], f"{path.name}, after {done} batches"
            assert resumed.linear.weight.equal(whole.linear.weight)
    return expected


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 8}], ids=str)
@pytest.mark.parametrize("data", [loaders, loaders_with_validation, streaming, own_batch_sampler, unbatched, module])
def test_from_mid_epoch_from_the_last_step_and_from_the_end(data, limit, tmp_path):
    batches = check_every_checkpoint(data, tmp_path, **limit)
    assert batches[:3] != batches[3:6]
    if data is not module:
        assert batches == epochs_of(data()["train_dataloaders"], 3)[: len(batches)]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (loaders, {"max_steps": 7, "limit_train_batches": 2}),
        (module, {"max_steps": 7, "val_check_interval": 2}),
        (module, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (module, {"max_steps": 9, "reload_dataloaders_every_n_epochs": 1}),
        (module, {"max_steps": 9, "reload_dataloaders_every_n_epochs": 2}),
    ],
)
def test_with_short_epochs_validation_in_mid_epoch_and_reloading(data, options, tmp_path):
    check_every_checkpoint(data, tmp_path, **options)


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 5}], ids=str)
def test_although_estimated_stepping_batches_was_read(limit, tmp_path):
    check_every_checkpoint(loaders, tmp_path, Scheduled, **limit)


@pytest.mark.parametrize("data", [loaders, module])
@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_a_run_that_max_steps_stops_again_and_again(data, at_epoch_end, tmp_path):
    seen, checkpoint = [], None
    for stop in (2, 3, 4, 6, 8, 9, 13):
        model, saving = Model(), Saving(tmp_path / str(stop))
        runner = trainer(max_steps=stop, callbacks=[saving])
        runner.fit(model, **data(), ckpt_path=checkpoint)
        if not at_epoch_end:
            saving.save(runner)
        *_, checkpoint = saving.saved
        seen += model.seen["train"]
    assert seen == fitted(data, max_steps=13).seen["train"]


def test_a_resumed_loader_starts_over_for_another_trainer(tmp_path):
    runner, data = trainer(max_steps=2), loaders()
    runner.fit(Model(), **loaders())
    runner.save_checkpoint(tmp_path / "cut.ckpt")
    fitted(lambda: data, checkpoint=tmp_path / "cut.ckpt", max_steps=5)
    assert fitted(lambda: data, max_steps=4).seen["train"] == fitted(loaders, max_steps=4).seen["train"]


def test_a_subclass_that_only_calls_super_resumes_as_the_class_does(tmp_path):
    class Logged(DataLoader):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    seen = []
    for kind in (DataLoader, Logged):
        runner, model = trainer(max_steps=3), Model()
        runner.fit(Model(), kind(resident(12), 4, shuffle=True, seed=1))
        runner.save_checkpoint(tmp_path / "end.ckpt")
        trainer(max_steps=5).fit(model, kind(resident(12), 6, shuffle=True, seed=1), ckpt_path=tmp_path / "end.ckpt")
        seen.append(model.seen["train"])
    assert seen[0] == seen[1]
    assert [len(batch["id"]) for batch in seen[0]] == [6, 6]


def unseeded_with_a_distributed_sampler():
    return DataLoader(data := resident(), 4, sampler=DistributedSampler(data, 2, 0))


@pytest.mark.parametrize(
    ("make", "epochs"), [(lambda: loaders()["train_dataloaders"], 1), (unseeded_with_a_distributed_sampler, 2)]
)
def test_under_fabric_which_counts_epochs_from_zero_again(make, epochs, tmp_path):
    fabric = Fabric(accelerator="cpu")
    first, second = (fabric.setup_dataloaders(make()) for _ in range(2))
    epochs_of(first, epochs)
    batches = iter(first)
    next(batches)
    fabric.save(tmp_path / "fabric.ckpt", {"loader": first})
    fabric.load(tmp_path / "fabric.ckpt", {"loader": second})
    assert epochs_of(second, 3) == [*map(plain, batches), *epochs_of(first, 2)]


class Clips(IterableDataset):
    def __iter__(self):
        return iter(samples(COUNT))


class SizedClips(Clips):
    def __len__(self):
        return COUNT


def distributed_with_no_seed():
    data = resident(COUNT)
    return {"train_dataloaders": DataLoader(data, 5, sampler=DistributedSampler(data, 1, 0))}


def sequential():
    return {"train_dataloaders": DataLoader(resident(COUNT), 5)}


def iterable():
    return {"train_dataloaders": DataLoader(Clips(), 5, fields=FIELDS)}


def sized_iterable():
    return {"train_dataloaders": DataLoader(SizedClips(), 5, fields=FIELDS)}


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 5}], ids=str)
@pytest.mark.parametrize("data", [distributed_with_no_seed, sequential, iterable, sized_iterable])
def test_loaders_with_no_seed_and_iterable_datasets(data, limit, tmp_path):
    assert len(check_every_checkpoint(data, tmp_path, **limit)) in (5, 6)


@pytest.mark.parametrize("data", [distributed_with_no_seed, sequential, iterable])
def test_loaders_with_no_seed_although_estimated_stepping_batches_was_read(data, tmp_path):
    check_every_checkpoint(data, tmp_path, Scheduled, max_epochs=2)


def test_a_reloaded_loader_keeps_the_seed_that_the_checkpoint_had(tmp_path):
    def fitted_from(seed, checkpoint=None, **options):
        model = Model()
        torch.manual_seed(seed)
        data = GPUDataModule(samples(COUNT), fields=FIELDS, max_tokens=40)
        trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, **options).fit(model, data, ckpt_path=checkpoint)
        return model.seen["train"]

    whole = fitted_from(1, callbacks=[Saving(tmp_path)])
    assert fitted_from(2) != whole
    assert fitted_from(2, tmp_path / "0.ckpt") == whole[1:]


def test_a_state_that_rebuilding_for_more_ranks_would_lose_is_refused():
    loader = loaders()["train_dataloaders"]
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(DataError, match="Load the state afterwards"):
        _update_dataloader(loader, DistributedSampler(loader.dataset, 2, 0))


class Stopping(Saving):
    """Stops as `max_time` does, and saves only at the end of that epoch, as `save_last` does."""

    on_validation_end = pl.Callback.on_validation_end

    def __init__(self, folder, step):
        super().__init__(folder)
        self.step = step

    def on_train_batch_end(self, runner, *_):
        runner.should_stop = runner.global_step == self.step


class Decaying(Model):
    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize("at_epoch_end", [False, True])
@pytest.mark.parametrize(
    ("data", "kind", "options"),
    [
        (module, Decaying, {}),
        (module, Model, {"max_steps": 99, "reload_dataloaders_every_n_epochs": 1}),
        (streaming, Scheduled, {}),
        (sequential, Model, {"limit_train_batches": 2}),
        (iterable, Model, {}),
    ],
)
def test_a_run_that_stops_in_mid_epoch_still_has_all_its_epochs(data, kind, options, at_epoch_end, tmp_path):
    whole, seen, checkpoint = fitted(data, kind, max_epochs=2, **options), [], None
    steps = len(whole.seen["train"])
    for step in sorted({1, steps // 2 + 1, steps - 1, steps}):
        model, stopping = kind(), Stopping(tmp_path / str(step), step)
        runner = trainer(max_epochs=2, callbacks=[stopping], **options)
        runner.fit(model, **data(), ckpt_path=checkpoint)
        if not at_epoch_end:
            stopping.save(runner)
        *_, checkpoint = stopping.saved
        seen += model.seen["train"]
    assert seen == whole.seen["train"]
    assert model.linear.weight.equal(whole.linear.weight)
    assert runner.current_epoch == 2


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 5}], ids=str)
@pytest.mark.parametrize("data", [loaders_with_validation, streaming, sequential, iterable])
def test_a_batch_whose_step_failed_comes_again(data, limit, tmp_path):
    class Failing(Model):
        def training_step(self, batch):
            if self.global_step == step:
                raise MemoryError
            return super().training_step(batch)

    class Rescuing(pl.Callback):
        def on_exception(self, runner, *_):
            runner.save_checkpoint(tmp_path / "failed.ckpt")

    expected = fitted(data, **limit).seen["train"]
    for step in range(len(expected)):
        with pytest.raises(MemoryError):
            fitted(data, Failing, callbacks=[Rescuing()], **limit)
        assert fitted(data, Model, tmp_path / "failed.ckpt", **limit).seen["train"] == expected[step:], step


def stopped(data, folder, model=Model):
    """Return a checkpoint of a run that stopped after its first batch."""
    fitted(data, model, max_epochs=2, callbacks=[stopping := Stopping(folder, 1)])
    return [*stopping.saved][-1]


@pytest.mark.parametrize("kind", [Model, Scheduled])
def test_a_stopped_epoch_that_another_loader_cannot_finish_is_passed_over_with_a_warning(kind, tmp_path):
    def smaller():
        return {"train_dataloaders": DataLoader(resident(COUNT), 4)}

    with pytest.warns(UserWarning, match="the loader has changed"):
        resumed = fitted(smaller, kind, stopped(sequential, tmp_path), max_epochs=2)
    assert resumed.seen["train"] == epochs_of(smaller()["train_dataloaders"], 1)


@pytest.mark.parametrize(("other", "steps"), [(DataLoader, 5), (torch.utils.data.DataLoader, 3)])
def test_a_stopped_epoch_of_several_loaders_goes_on_only_if_they_stay_in_step(other, steps, tmp_path):
    class Paired(Model):
        def training_step(self, batch):
            assert batch[0]["id"].tolist() == batch[1].tolist()
            return super().training_step(batch[0])

    def pair():
        return {"train_dataloaders": [DataLoader(resident(COUNT), 5), other(range(COUNT), 5)]}

    assert len(fitted(pair, Paired, stopped(pair, tmp_path, Paired), max_epochs=2).seen["train"]) == steps


def test_a_batch_that_was_trained_before_its_step_saved_does_not_come_again(tmp_path):
    class SavingInside(Model):
        def optimizer_step(self, *arguments, **options):
            super().optimizer_step(*arguments, **options)
            if len(self.seen["train"]) == 2:
                self.trainer.save_checkpoint(tmp_path / "inside.ckpt")

    whole = fitted(sequential, SavingInside, max_epochs=2).seen["train"]
    assert fitted(sequential, Model, tmp_path / "inside.ckpt", max_epochs=2).seen["train"] == whole[2:]
