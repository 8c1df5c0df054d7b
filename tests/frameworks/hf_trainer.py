"""Training under Hugging Face's `Trainer`, unbroken and resumed. As a script, it is one of two processes."""

import json
import os
from pathlib import Path

import torch
import transformers
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader.transforms import CausalLM

COUNT, EPOCHS, ACCUMULATED = 40, 3, 2
ROWS = {"batch_size": 2, "row_length": 24}
BUDGET = {"max_tokens": 48}


def data():
    """Each sample begins with its number, and no other token is below `COUNT`."""
    return GPUDataset([{"input_ids": [number, *range(COUNT, COUNT + 1 + number * 5 % 11)]} for number in range(COUNT)])


def loader(dataset=None, **options):
    shuffled = {} if "sampler" in options else {"shuffle": True}
    return DataLoader(data() if dataset is None else dataset, transform=CausalLM(), **shuffled, **options)


class Trainer(transformers.Trainer):
    """Trains a tiny model that has dropout, saves at every step, and notes its batches."""

    def __init__(self, folder, make_loader, **arguments):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
        steps = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": ACCUMULATED, "save_steps": 1}
        arguments = transformers.TrainingArguments(folder, learning_rate=0.01, **quiet | steps | arguments)
        super().__init__(transformers.GPT2LMHeadModel(config), arguments)
        self.make_loader, self.batches = make_loader, []

    def get_train_dataloader(self):
        return self.make_loader(self)

    def training_step(self, model, inputs, *rest):
        self.batches.append((self.state.global_step, inputs["input_ids"].tolist()))
        return super().training_step(model, inputs, *rest)


def trained(folder, make_loader, step=None, **arguments):
    """Return each batch with its step, and the last weights. With `step`, resume from that step's checkpoint."""
    trainer = Trainer(str(folder), make_loader, **arguments, **({} if step is None else {"save_strategy": "no"}))
    torch.manual_seed(step or 0)
    trainer.train(None if step is None else f"{folder}/checkpoint-{step}")
    return trainer.batches, trainer.model.lm_head.weight.tolist()


def check_resuming(folder, make_loader):
    """Resume inside the first epoch, between epochs and inside a later one. Return each epoch's samples."""
    batches, weights = trained(folder, make_loader)
    steps = (batches[-1][0] + 1) // EPOCHS
    assert steps > 1
    for step in (1, steps, steps + 1):
        assert trained(folder, make_loader, step) == ([each for each in batches if each[0] >= step], weights), step
    epochs = [[] for _ in range(EPOCHS)]
    for step, rows in batches:
        epochs[step // steps] += [row[at] for row in rows for at in range(len(row) - 1) if row[at + 1] == COUNT]
    return epochs


def predicted(make_loader):
    """Return the number of predictions, or the error."""
    trainer = Trainer("predicted", make_loader)
    trainer.get_test_dataloader = lambda dataset: make_loader(trainer)
    try:
        return len(trainer.predict(data()).label_ids)
    except DataError as error:
        return str(error)


def main():
    def with_sampler(trainer):
        return loader(dataset := data(), sampler=DistributedSampler(dataset), **BUDGET)

    report = {
        "prepared": check_resuming("prepared", lambda trainer: trainer.accelerator.prepare(loader(**ROWS))),
        "sampler": check_resuming("sampler", with_sampler),
    }
    report["predicted"] = [
        predicted(lambda trainer: trainer.accelerator.prepare(loader(**ROWS))),
        predicted(with_sampler),
        predicted(lambda trainer: trainer.accelerator.prepare(loader(batch_size=7))),
        predicted(lambda trainer: trainer.accelerator.prepare(loader(batch_size=COUNT // 2, bucket_by="input_ids"))),
    ]
    try:
        trained("unsplit", lambda trainer: loader(**ROWS))
    except DataError as error:
        report["unsplit"] = str(error)
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
