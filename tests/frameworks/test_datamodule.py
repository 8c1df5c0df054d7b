import inspect

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import Dataset, SequentialSampler, Subset, random_split

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.lightning import GPUDataModule
from gpuloader.transforms import LogMel, Normalize, SpecAugment, SpeedPerturb
from tests.frameworks.support import (
    FIELDS,
    QUIET,
    Model,
    Noting,
    Scheduled,
    ids,
    job,
    length_of,
    plain,
    resident,
    samples,
    trainer,
)

pytestmark = QUIET


class Corpus(Dataset):
    def __init__(self, count: int = 23):
        self.samples, self.reads = samples(count), 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.reads += 1
        return self.samples[index]


def negated(batch):
    return {**batch, "y": 1 - batch["y"]}


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_either_package_runs_every_stage_and_keeps_the_models_own_hooks(name):
    package = pytest.importorskip(name)

    class Hooked(Noting, package.LightningModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch["before"] = batch["id"]
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {**batch, "during": batch["before"]}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "after": batch["during"]}

    model, runner = Hooked(), trainer(package, max_epochs=1)
    data = GPUDataModule(samples(), samples(5, 30), samples(6, 40), samples(7, 50), fields=FIELDS, batch_size=4)
    runner.fit(model, data)
    runner.test(model, data, verbose=False)
    assert sorted(ids(model.seen["train"])) == list(range(23))
    assert ids(model.seen["val"]) == list(range(30, 35))
    assert ids(model.seen["test"]) == list(range(40, 46))
    assert ids(runner.predict(model, data)) == list(range(50, 57))
    assert all(batch["after"] == batch["id"] for batch in model.seen["train"])


@pytest.mark.parametrize(
    ("present", "absent"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning")]
)
def test_one_package_is_enough_and_none_is_an_error_with_the_fix(present, absent, tmp_path):
    pytest.importorskip(present)
    code = f"""
import sys
sys.modules["{absent}"] = sys.modules["{present}"] = None
try:
    import gpuloader.lightning
except ModuleNotFoundError as error:
    print(error)
del sys.modules["{present}"]
import {present}
from gpuloader.lightning import GPUDataModule
data = GPUDataModule([[1], [2, 3]], batch_size=2, shuffle=False)
print(isinstance(data, {present}.LightningDataModule), next(iter(data.train_dataloader())).tolist())
"""
    error, result = job("-c", code, cwd=tmp_path).splitlines()
    assert "pip install lightning" in error
    assert result == "True [[1, 0], [2, 3]]"


def test_each_split_is_built_once_and_only_when_a_stage_needs_it():
    made = []

    def split(name):
        return lambda: made.append(name) or samples()

    data = GPUDataModule(split("train"), split("val"), split("test"), split("predict"), batch_size=8)
    model, runner = Model(), trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert made == []
    runner.fit(model, data)
    assert made == ["train", "val"]
    runner.test(model, data, verbose=False)
    runner.validate(model, data, verbose=False)
    assert made == ["train", "val", "test"]


def test_only_training_is_shuffled_cropped_augmented_and_cut_short():
    options = {
        "batch_size": 4,
        "drop_last": True,
        "crop": {"x": 3},
        "transform": negated,
        "val_options": {"transform": None},
    }
    model = Model()
    trainer(max_epochs=1).fit(model, GPUDataModule(samples(), samples(), **options))
    train, val = model.seen["train"], model.seen["val"]
    assert len(ids(train)) == 20
    assert ids(train) != sorted(ids(train))
    assert all(len(batch["x"][0]) == 3 and batch["y"][0] != batch["id"][0] % 2 for batch in train)
    assert ids(val) == list(range(23))
    assert all(batch["x_lengths"][0] == length_of(batch["id"][0]) and batch["y"][0] == 0 for batch in val)


def test_evaluation_gets_the_built_in_transforms_that_are_not_random():
    clips = [{"audio": torch.rand(n) - 0.5} for n in (3000, 5000)]
    features = [LogMel("kaldi", sample_rate=16000), Normalize("mel")]
    steps = [SpeedPerturb(speeds=[0.5]), *features, SpecAugment("mel")]
    module = GPUDataModule(clips, clips, clips, clips, transform=steps, batch_size=2)
    (expected,) = DataLoader(GPUDataset(clips), 2, transform=features)
    for loader in (module.val_dataloader(), module.test_dataloader(), module.predict_dataloader()):
        torch.testing.assert_close(dict(next(iter(loader))), dict(expected), rtol=0, atol=0)
    assert sorted(next(iter(module.train_dataloader())).audio_lengths.tolist()) == [6000, 10_000]


def test_a_split_must_say_whether_it_gets_a_transform_of_the_users():
    options = {"transform": [Normalize("x"), negated], "val_options": {"transform": [negated]}}
    with pytest.raises(DataError, match=r"your own negated.*test_options=\{'transform': None\}"):
        GPUDataModule(samples(), samples(), samples(), **options)
    module = GPUDataModule(samples(), samples(), samples(), test_options={"transform": None}, **options)
    assert [next(iter(each))["y"].item() for each in (module.val_dataloader(), module.test_dataloader())] == [1, 0]


def test_splits_at_two_sample_rates_are_refused():
    train, val = (
        [{"audio": {"array": torch.ones(n), "sampling_rate": rate}} for n in (1, 2)] for rate in (8000, 16000)
    )
    with pytest.raises(DataError, match=r"the val split.*8,000 and 16,000 Hz"):
        GPUDataModule(train, val).setup("fit")


def test_the_advice_for_splits_of_two_dtypes_works():
    splits = [GPUDataset([torch.ones(n, dtype=dtype) for n in (1, 2)]) for dtype in (torch.int32, torch.int64)]
    with pytest.raises(DataError, match="anew with") as refusal:
        GPUDataModule(*splits).setup("fit")
    call = str(refusal.value).partition("anew with ")[2].rstrip(".")
    module = GPUDataModule(*(eval(call, globals(), {"data": each}) for each in splits))
    assert next(iter(module.val_dataloader())).dtype == torch.int64


def test_an_evaluation_split_takes_options_of_its_own():
    own = {"batch_size": 7, "transform": negated, "outputs": ("y",)}
    data = GPUDataModule(samples(), samples(), samples(), batch_size=4, val_options=own)
    assert {name: each.tolist() for name, each in next(iter(data.val_dataloader())).items()} == {"y": [1, 0] * 3 + [1]}
    assert next(iter(data.test_dataloader()))["y"].tolist() == [0, 1, 0, 1]


def test_a_sampler_and_given_lengths_are_for_training_alone():
    lengths = [length_of(number) for number in range(23)]
    data = GPUDataModule(samples(), samples(5), sampler=SequentialSampler(range(23)), bucket_by=lengths, batch_size=5)
    assert next(iter(data.train_dataloader()))["x_lengths"].tolist() == sorted(lengths, reverse=True)[:5]
    assert [batch["id"].tolist() for batch in data.val_dataloader()] == [[0, 1, 2, 3, 4]]


def test_a_split_of_equal_lengths_gets_the_structure_of_a_training_dataset_that_is_already_built():
    pairs = [(sample["x"], sample["y"]) for sample in samples()]
    train = GPUDataset(pairs, names=("x", "y"), outputs=("x", "x_lengths", "y"))
    batch = next(iter(GPUDataModule(train, pairs[:1]).val_dataloader()))
    assert batch.keys() == ("x", "x_lengths", "y")


def test_subsets_of_a_resident_dataset_are_used_as_they_are():
    train, val = random_split(resident(), [18, 5])
    data = GPUDataModule(train, lambda: val)
    assert data.train_dataloader().dataset is train
    assert data.val_dataloader().dataset is val


def test_the_split_to_predict_on_may_lack_its_labels():
    data = GPUDataModule(samples(), predict=[{"x": torch.ones(2, 3), "id": 0}], fields=FIELDS)
    assert list(next(iter(data.predict_dataloader()))) == ["x", "id", "x_lengths"]


def test_saved_datasets_are_loaded_from_their_paths(tmp_path):
    resident().save(tmp_path / "train.safetensors")
    GPUDataset(samples(1, 30)).save(tmp_path / "val.safetensors")
    data = GPUDataModule(tmp_path / "train.safetensors", str(tmp_path / "val.safetensors"), batch_size=4)
    model = Model()
    trainer(max_epochs=1).fit(model, data)
    assert sorted(ids(model.seen["train"])) == list(range(23))
    assert model.seen["val"][0]["x_lengths"] == [length_of(30)]


@pytest.mark.parametrize("val", [lambda: samples(3), lambda: resident(3), lambda: Subset(resident(), range(3))])
def test_fields_and_outputs_apply_to_splits_that_are_resident_already(val):
    train, options = resident(), {"fields": {"x": Field(pad_value=7)}, "outputs": {"x": "x", "labels": "y"}}
    own = {"fields": {"x": Field(pad_to=20)}}
    data = GPUDataModule(train, val, resident(3), test_options=own, batch_size=3, shuffle=False, **options)
    expected = torch.nn.utils.rnn.pad_sequence([each["x"] for each in samples(3)], True, 7)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        assert plain(next(iter(loader))) == {"x": expected.tolist(), "labels": [0, 1, 0]}
    assert data.train_dataloader().dataset is train
    assert train.batch([0, 1])["x"][0, -1, 0] == -1
    batch = next(iter(data.test_dataloader()))
    assert (list(batch.keys()), batch["x"].shape[1]) == (["x", "labels"], 20)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: GPUDataModule(batchsize=4), TypeError, "Did you mean 'batch_size'"),
        (lambda: GPUDataModule(val_options={"shufle": True}), TypeError, "Did you mean 'shuffle'"),
        (lambda: GPUDataModule(fields={"x": {"pad": 1}}), DataError, r"fields\['x'\] has an unknown option 'pad'"),
        (lambda: GPUDataModule(samples()).test_dataloader(), DataError, r"GPUDataModule\(test=...\)"),
        (lambda: GPUDataModule(resident(), device="cpu").setup("fit"), DataError, "already a GPUDataset"),
        (lambda: GPUDataModule(resident(), GPUDataset(samples(1))).setup("fit"), DataError, "anew with GPUDataset"),
        (lambda: GPUDataModule(samples(), predict=[{"y": 1}]).setup("predict"), DataError, "in predict_options"),
    ],
)
def test_mistakes_are_errors_that_name_the_fix(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_command_line_can_set_every_option_of_the_dataset_and_the_loader():
    jsonargparse = pytest.importorskip("jsonargparse")
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    names = {*inspect.signature(GPUDataset).parameters, *inspect.signature(DataLoader).parameters}
    assert set(parser.add_class_arguments(GPUDataModule)) >= names - {"source", "dataset"}
    parsed = parser.parse_args(["--max_tokens=40", "--crop.x=3", "--bucket_by=x", "--collate_fn=builtins.sorted"])
    assert (parsed.max_tokens, parsed.crop, parsed.bucket_by, parsed.collate_fn) == (40, {"x": 3}, "x", sorted)
    with pytest.raises(jsonargparse.ArgumentError, match="max_tokens"):
        parser.parse_args(["--max_tokens=many"])


def test_the_tuner_changes_the_batch_size_and_the_data_is_not_read_again(tmp_path):
    source, model, runner = Corpus(), Scheduled(), trainer(max_epochs=1, max_steps=99, default_root_dir=tmp_path)
    data = GPUDataModule(source, samples(2), batch_size=1, seed=0, crop={"x": 4})
    data.setup("fit")
    reads = source.reads
    found = Tuner(runner).scale_batch_size(model, datamodule=data, max_trials=2)
    model.seen["train"].clear()
    runner.fit(model, data)
    assert len(model.seen["train"][0]["id"]) == data.batch_size == found > 1
    assert sorted(ids(model.seen["train"])) == list(range(23))
    assert {len(batch["x"][0]) for batch in model.seen["train"]} == {4}
    assert source.reads == reads


def test_a_subclass_can_save_its_hyperparameters_and_be_loaded_from_a_checkpoint(tmp_path):
    class Clips(GPUDataModule):
        def __init__(self, batch_size=2):
            super().__init__(samples, batch_size=batch_size)
            self.save_hyperparameters()

    runner = trainer(max_steps=1)
    runner.fit(Model(), Clips(5))
    runner.save_checkpoint(tmp_path / "last.ckpt")
    assert Clips.load_from_checkpoint(tmp_path / "last.ckpt").batch_size == 5


def test_lightning_cli_configures_it_and_can_read_the_config_that_it_saved(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    (tmp_path / "given.yaml").write_text(f"""
trainer: {{max_epochs: 1, accelerator: cpu, logger: false, enable_progress_bar: false}}
data:
  train: {{class_path: {__name__}.Corpus, init_args: {{count: 9}}}}
  val: {{class_path: {__name__}.Corpus}}
  fields: {{x: {{pad_value: -7.5, pad_to: 20}}, y: {{dtype: int64}}}}
  transform: {__name__}.negated
  val_options: {{batch_size: 23, transform: null}}
""")
    for arguments in (["--config=given.yaml", "--data.batch_size=5"], ["--config=config.yaml"]):
        cli = LightningCLI(Model, GPUDataModule, args=["fit", *arguments], save_config_kwargs={"overwrite": True})
        train, val = cli.model.seen["train"], cli.model.seen["val"]
        assert [len(batch["id"]) for batch in (*train, val[-1])] == [5, 4, 23]
        assert ids(train) != list(range(9))
        assert train[0]["x"][0][19] == [-7.5] * 3
        assert train[0]["y"][0] != train[0]["id"][0] % 2


def test_it_is_a_lightning_data_module_whose_fields_may_be_plain_dicts():
    data = GPUDataModule(samples(), fields={"x": {"pad_to": 15}, "id": Field(device="cpu")})
    assert isinstance(data, pl.LightningDataModule)
    assert next(iter(data.train_dataloader()))["x"].shape == (1, 15, 3)


def test_a_splits_own_fields_join_the_shared_ones_and_an_unlabelled_split_is_checked():
    clips = [{"mel": torch.ones(1 + n), "y": n} for n in range(2)]
    options = {"fields": {"mel": Field(pad_value=-11)}, "batch_size": 2}
    module = GPUDataModule(clips, clips, val_options={"fields": {"y": Field(device="cpu")}}, **options)
    assert next(iter(module.val_dataloader())).mel[0].tolist() == [1, -11]
    unlabelled = GPUDataset([{"mel": clip["mel"]} for clip in clips])
    with pytest.raises(DataError, match="pad_value -11 in one and 0"):
        GPUDataModule(GPUDataset(clips, options["fields"]), predict=unlabelled).predict_dataloader()
    module = GPUDataModule(clips, predict=unlabelled, **options)
    assert next(iter(module.predict_dataloader())).mel[0].tolist() == [1, -11]
