"""gpuloader's own loader under Hugging Face's `Trainer`."""

import json
import math

import pytest
import torch

pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from gpuloader import DataError, DataLoader, Field  # noqa: E402
from gpuloader.transforms import CausalLM  # noqa: E402
from tests.frameworks import hf_trainer  # noqa: E402
from tests.frameworks.hf_trainer import BUDGET, COUNT, ROWS, check_resuming, data, loader, trained  # noqa: E402
from tests.frameworks.support import torchrun  # noqa: E402

ONE_STEP = {"max_steps": 1, "save_strategy": "no"}
resumes = pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers resumes only on torch 2.6 or later")


@pytest.fixture(autouse=True)
def _forget_the_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def streamed():
    samples = [{"input_ids": each["input_ids"].tolist()} for each in data()]
    lengths = [len(each["input_ids"]) for each in samples]
    return loader(samples, bucket_by=lengths, fields={"input_ids": Field(axis=0)}, **BUDGET)


LOADERS = {
    "rows": lambda trainer: loader(**ROWS),
    "prepared budget": lambda trainer: trainer.accelerator.prepare(loader(**BUDGET)),
    "only shuffled": lambda trainer: loader(batch_size=6),
    "streamed budget": lambda trainer: streamed(),
}


def assert_whole_and_shuffled(epochs):
    assert all(sorted(epoch) == list(range(COUNT)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == len(epochs)


@resumes
@pytest.mark.parametrize("name", LOADERS)
def test_a_resumed_run_has_the_batches_and_weights_of_an_unbroken_one(name, tmp_path):
    assert_whole_and_shuffled(check_resuming(tmp_path, LOADERS[name]))


@resumes
def test_crops_resume(tmp_path):
    check_resuming(tmp_path, lambda trainer: loader(batch_size=8, crop={"input_ids": 4}))


@resumes
def test_pieces_of_long_samples_resume(tmp_path):
    epochs = check_resuming(
        tmp_path, lambda t: t.accelerator.prepare(loader(batch_size=6, row_length=8, split_long=True))
    )
    assert_whole_and_shuffled(epochs)


def test_the_trainers_seed_decides_the_order_unless_the_loader_has_its_own(tmp_path):
    def first(make_loader, **arguments):
        return trained(tmp_path, make_loader, **ONE_STEP, **arguments)[0][0][1]

    seeded = {seed: next(iter(loader(seed=seed, **ROWS))).input_ids.tolist() for seed in (1, 2)}
    assert seeded[1] != seeded[2]
    assert first(LOADERS["rows"], seed=1) == seeded[1]
    assert first(lambda trainer: trainer.accelerator.prepare(loader(**ROWS)), seed=1, data_seed=2) == seeded[2]
    assert first(lambda trainer: loader(seed=2, **ROWS), seed=1) == seeded[2]
    for earlier, prepares in ((loader(**ROWS), False), (loader(**ROWS), True)):
        assert first(lambda t, e=earlier, p=prepares: t.accelerator.prepare(e) if p else e, seed=1) == seeded[1]


def test_evaluation_takes_rows(tmp_path):
    class Evaluating(hf_trainer.Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return self.accelerator.prepare(DataLoader(data(), transform=CausalLM(model=self.model), **ROWS))

    trainer = Evaluating(tmp_path, LOADERS["rows"], **ONE_STEP)
    with torch.no_grad():
        losses = [trainer.model.eval()(**batch).loss for batch in DataLoader(data(), transform=CausalLM(), **ROWS)]
    assert math.isclose(trainer.evaluate(data())["eval_loss"], torch.stack(losses).mean(), rel_tol=1e-5)


def test_reused_buffers_are_refused(tmp_path):
    with pytest.raises(DataError, match="Drop reuse_buffers"):
        trained(tmp_path, lambda trainer: loader(reuse_buffers=True, **ROWS), **ONE_STEP)


@resumes
def test_two_processes_split_each_epoch_and_resume(tmp_path):
    torchrun(hf_trainer.__file__, cwd=tmp_path)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("prepared", "sampler"):
        assert_whole_and_shuffled([a + b for a, b in zip(*(report[name] for report in reports), strict=True)])
    assert all("self.accelerator.prepare(loader)" in report["unsplit"] for report in reports)
    for rows, budget, plain, even in (report["predicted"] for report in reports):
        assert "a plain batch_size" in rows
        assert "a plain batch_size" in budget
        assert plain == even == COUNT
