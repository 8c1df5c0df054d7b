"""What each rank of a two-process job does. It leaves a report in the working folder, for test_ranks.py."""

import gc
import json
import re
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.fabric import Fabric
from torch import distributed, nn
from torch.utils.data import DistributedSampler, WeightedRandomSampler

import gpuloader
from gpuloader import DataLoader, GPUDataset
from gpuloader.lightning import GPUDataModule
from tests.frameworks.support import (
    FIELDS,
    Indices,
    Model,
    epochs_of,
    every_addition,
    plain,
    resident,
    samples,
    trainer,
)
from tests.support.processes import ROOT

COUNT, MAX_TOKENS = 37, 40
BY_LENGTH = {"shuffle": True, "max_tokens": MAX_TOKENS}
ROWS = {"batch_size": 2, "row_length": 20}


def odd_ones():
    return {"sampler": WeightedRandomSampler([number % 2 for number in range(COUNT)], 60), "max_tokens": MAX_TOKENS}


def seeded_by_rank(data, **options):
    torch.manual_seed(distributed.get_rank())
    return DataLoader(data, **options)


def report(name, **values):
    assert Path(gpuloader.__file__).is_relative_to(ROOT)
    Path(f"{name}-{distributed.get_rank()}.json").write_text(json.dumps(values))


class Reporting(Model):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def on_train_end(self):
        report(self.name, weights=self.linear.weight.tolist(), **self.seen)


class OnRows(Reporting):
    def training_step(self, batch):
        self.seen["train"].append(plain(batch))
        return self.linear(batch["x"]).square().mean()  # Labels are for samples, not rows.


class Providing(Reporting):
    def train_dataloader(self):
        return DataLoader(resident(COUNT), 1, True, max_tokens=MAX_TOKENS)


def noted_samples():
    with Path(f"reads-{distributed.get_rank()}").open("a") as file:
        file.write("read\n")
    return samples(COUNT)


def module(train=noted_samples, **options):
    return GPUDataModule(train, samples(7, 50), samples(6, 60), fields=FIELDS, **options)


def two_ranks(strategy="ddp", **options):
    return trainer(devices=2, strategy=strategy, **{"max_epochs": 2, **options})


def ddp_spawn():
    two_ranks("ddp_spawn").fit(Reporting("spawned"), GPUDataModule(resident(COUNT), **BY_LENGTH))


def ddp():
    runner, model, data = two_ranks(), Reporting("module"), module(**BY_LENGTH)
    runner.fit(model, data)
    runner.test(model, data, verbose=False)
    report("tested", test=model.seen["test"])
    two_ranks().fit(Reporting("passed"), DataLoader(resident(COUNT), **BY_LENGTH))
    two_ranks().fit(Providing("hook"))
    data = resident(COUNT)
    two_ranks().fit(Reporting("sharded"), DataLoader(data, sampler=DistributedSampler(data), max_tokens=MAX_TOKENS))

    for attempt in range(2):
        sampler, model = WeightedRandomSampler([1.0] * COUNT, 36, replacement=False), Reporting(f"weighted{attempt}")
        torch.manual_seed(10 * attempt + distributed.get_rank())
        two_ranks().fit(model, DataLoader(data, 4, sampler=sampler, seed=1))

    two_ranks().fit(Reporting("drawn-wrapped"), DataLoader(data, **odd_ones()))
    two_ranks().fit(Reporting("drawn-module"), module(samples(COUNT), **odd_ones()))
    two_ranks(use_distributed_sampler=False).fit(Reporting("drawn-unwrapped"), seeded_by_rank(data, **odd_ones()))
    two_ranks().fit(OnRows("rows"), module(samples(COUNT), **ROWS))

    saving = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    for seed, (name, checkpoint) in enumerate({"unbroken": None, "resumed": "step=2.ckpt"}.items()):
        pl.seed_everything(seed)
        runner = two_ranks(enable_checkpointing=not checkpoint, callbacks=[] if checkpoint else [saving])
        runner.fit(Reporting(name), module(samples(COUNT), **every_addition()), ckpt_path=checkpoint)

    for name, count in {"predicted": COUNT, "few": 3}.items():
        writer, loader = Indices(), DataLoader(resident(count), max_tokens=MAX_TOKENS, sort_within_batch="x")
        report(name, batches=two_ranks(callbacks=[writer]).predict(Model(), loader), credited=writer.credited)


def train(name, model, loader, begin=lambda epoch: None):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for epoch in range(2):
        begin(epoch)
        for batch in loader:
            seen.append(plain(batch))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["x"].mean(1)), batch["y"]).backward()
            optimizer.step()
    report(name, weights=next(model.parameters()).tolist(), train=seen)


def torchrun():
    distributed.init_process_group("gloo")
    data, model = resident(COUNT), nn.parallel.DistributedDataParallel(nn.Linear(3, 2))
    loader = DataLoader(data, sampler=DistributedSampler(data, seed=distributed.get_rank()), max_tokens=MAX_TOKENS)
    train("torchrun", model, loader, loader.set_epoch)
    train("drawn-torchrun", model, seeded_by_rank(data, **odd_ones()))

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    train("fabric", model, fabric.setup_dataloaders(DataLoader(data, **BY_LENGTH)))
    report("augmented", train=epochs_of(fabric.setup_dataloaders(DataLoader(data, **every_addition())), 1))

    if "accelerate" in sys.argv:
        from accelerate import Accelerator

        train("accelerate", model, Accelerator(cpu=True).prepare(seeded_by_rank(data, **BY_LENGTH)))
        train("drawn-accelerate", model, Accelerator(cpu=True).prepare(seeded_by_rank(data, **odd_ones())))
    # A DDP model that outlives the group ends gloo's threads while it holds the GIL, which they may be waiting for.
    del model
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()


def saved():
    distributed.init_process_group("gloo")
    data = GPUDataset.load("saved.safetensors")
    total = sum(batch.sum().item() for batch in DataLoader(data, 8))
    distributed.barrier()
    mappings = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text())
    ours = "\n".join(mapping for mapping in mappings if "saved.safetensors" in mapping)
    shared = sum(int(size) * 1024 for size in re.findall(r"Shared_(?:Clean|Dirty): +(\d+) kB", ours))
    report("saved", total=total, shared=shared)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
