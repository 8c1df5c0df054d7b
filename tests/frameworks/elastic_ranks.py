"""What each rank does in the jobs of test_elastic.py. It leaves reports in the working folder.

A job that is to be killed starts each case from inside a step of the case before. One SIGKILL then finds them all in
mid-epoch, each with a batch in hand that its last checkpoint does not count.
"""

import functools
import gc
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch import distributed
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from gpuloader import DataLoader, GPUDataset
from gpuloader.lightning import GPUDataModule
from tests.frameworks.support import FIELDS, Counting, length_of, resident, samples, trainer

COUNT, STEPS = 96, 2
"""A job that is killed gets `STEPS` steps further in each case."""
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIZE = {1: 3, 2: 2, 3: 1}.get(RANKS)
WAYS = {
    "plain": lambda: {"batch_size": 2 + SIZE},
    "buckets": lambda: {"max_tokens": 20 + 10 * SIZE},
    "rows": lambda: {"batch_size": 2, "row_length": 12 + 4 * SIZE},
    "weights": lambda: WAYS["plain"]() | weights(),
    "weighted-buckets": lambda: WAYS["buckets"]() | weights(),
}
EVERY = list(itertools.product(["resident", "shards", "streamed"], WAYS))
CASES = [
    *((launcher, *each) for launcher in ("torchrun", "fabric") for each in EVERY),
    *(("trainer", *each) for each in EVERY[::2]),
    *(("module", *each) for each in EVERY[1:9:2]),
]


def weights():
    return {"sampler": WeightedRandomSampler([number % 3 for number in range(COUNT)], COUNT)}


def arguments(source, way):
    """Return a dataset, and the options of a loader that is for any number of ranks."""
    options = {"seed": 3, **WAYS[way]()}
    options.setdefault("shuffle", "sampler" not in options)
    if source != "streamed":
        return GPUDataset.load("train", shard=source == "shards"), options
    lengths = list(map(length_of, range(COUNT))) if "buckets" in way or way == "rows" else None
    return samples(COUNT), options | {"fields": FIELDS, "bucket_by": lengths}


def loader_for(launcher, source, way):
    """Return the loader that this rank has under a launcher, built without the launcher."""
    data, options = arguments(source, way)
    if RANKS > 1 and "sampler" not in options:
        options |= {"shuffle": None, "sampler": DistributedSampler(data)}
    elif RANKS > 1 and launcher != "torchrun":
        options["sampler"] = DistributedSamplerWrapper(options["sampler"], shuffle=launcher != "fabric")
    return DataLoader(data, **options)


def by_hand(case, load, save, on_step):
    """Train for two epochs in a plain loop, under torchrun or Fabric. Return each epoch's batches."""
    if case[0] == "torchrun":
        loader = loader_for(*case)
        if load:
            loader.load_state_dict(json.loads(load.read_text()))
    else:
        fabric = Fabric(accelerator="cpu", devices=RANKS, strategy="ddp" if RANKS > 1 else "auto")
        fabric.launch()
        data, options = arguments(*case[1:])
        loader = fabric.setup_dataloaders(DataLoader(data, **options))
        if load:
            fabric.load(load, {"loader": loader})
    epochs = [[], []]
    for seen in epochs:
        for batch in loader:
            on_step({"epochs": epochs})
            seen.append(batch["id"].tolist())
            if RANKS > 1:
                distributed.all_reduce(torch.zeros(1))
            if save and case[0] == "fabric":
                fabric.save(save, {"loader": loader})
            elif save and RANK == RANKS - 1:
                save.write_text(json.dumps(loader.state_dict()))
    return {"epochs": epochs}


def under_trainer(case, load, save, on_step):
    class Model(Counting):
        def on_train_batch_start(self, *_):
            on_step(self.report())

    data, options = arguments(*case[1:])
    if case[0] == "module":
        given = {"datamodule": GPUDataModule(data, resident(6), **options)}
    else:
        given = {"train_dataloaders": DataLoader(data, **options), "val_dataloaders": DataLoader(resident(6), 2)}
    saving = save and pl.callbacks.ModelCheckpoint(".", save.stem, every_n_train_steps=1)
    model, strategy = Model(), "ddp" if RANKS > 1 else "auto"
    options = {"enable_checkpointing": True, "callbacks": [saving]} if save else {"accumulate_grad_batches": 4}
    trainer(devices=RANKS, strategy=strategy, max_epochs=2, **options).fit(model, **given, ckpt_path=load)
    return model.report()


def run(case, load, save=None, on_step=lambda found: None):
    """Run a case, from and to the checkpoints that have these names."""
    paths = (name and Path("-".join([name, *case]) + ".ckpt") for name in (load, save))
    return (by_hand if case[0] in ("torchrun", "fabric") else under_trainer)(case, *paths, on_step)


def report(name, found):
    Path(f"{name}-{RANK}.json").write_text(json.dumps({"-".join(case): each for case, each in found.items()}))


def until_killed(load, save, found):
    if len(found) == len(CASES):
        report(save, found)
        distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def on_step(case, so_far):
        if len(so_far["epochs"][0]) == STEPS:
            until_killed(load, save, found | {case: so_far})

    case = CASES[len(found)]
    run(case, load, save, functools.partial(on_step, case))
    raise AssertionError(f"{case} came to its end")


def epoch_of(case, epoch):
    loader = loader_for(*case)
    loader.set_epoch(epoch)
    return [batch["id"].tolist() for batch in loader]


def main():
    sys.setrecursionlimit(5000)
    gc.freeze()  # Lightning collects garbage in each fit.
    if RANKS > 1:
        distributed.init_process_group("gloo")
    load = {2: None, 3: "two", 1: "three"}[RANKS]
    if load is None:
        report("unbroken", {case: {"epochs": [epoch_of(case, 0)]} for case in CASES})
    else:
        report(f"after-{load}", {case: run(case, load) | {"fresh": epoch_of(case, 1)} for case in CASES})
    if RANKS > 1:
        until_killed(load, {2: "two", 3: "three"}[RANKS], {})


if __name__ == "__main__":
    main()
