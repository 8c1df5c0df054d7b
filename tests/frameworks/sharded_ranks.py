"""What each rank of a job over sharded data does. It leaves reports in the working folder, for test_sharding.py."""

import gc
import sys
import warnings

import lightning.pytorch as pl
import pytest
from torch import distributed, nn
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader.lightning import GPUDataModule
from tests.frameworks.ranks import MAX_TOKENS, ROWS, OnRows, Reporting, odd_ones, report, train
from tests.frameworks.support import Indices, Model, trainer

WAYS = {"plain": {"batch_size": 6}, "length": {"max_tokens": MAX_TOKENS}}


def load():
    return GPUDataset.load("train", shard=True)


def torchrun():
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 2))
    for name, options in WAYS.items():
        data = load()
        planned = data.plan().places[0].nbytes
        loader = DataLoader(data.upload(), sampler=DistributedSampler(data), **options)
        train(f"torchrun-{name}", model, loader, loader.set_epoch)
        report("planned", before=planned, after=data.plan().places[0].nbytes)
    train("weighted", model, DataLoader(load(), **odd_ones()))
    if "accelerate" in sys.argv:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        for options in WAYS.values():
            with pytest.raises(DataError, match="would split again"):
                accelerator.prepare(DataLoader(data, sampler=DistributedSampler(data), **options))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            prepared = accelerator.prepare(DataLoader(load(), 6))
        report("accelerate", ids=[batch["id"].tolist() for batch in prepared], said=[str(w.message) for w in caught])
    del model  # As in ranks.py.
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()


def ddp():
    def runner(**options):
        return trainer(devices=int(sys.argv[2]), strategy="ddp", max_epochs=2, **options)

    for name, options in WAYS.items():
        runner().fit(Reporting(f"lightning-{name}"), DataLoader(load(), shuffle=True, **options))
        runner().fit(Reporting(f"module-{name}"), GPUDataModule(load, load(), **options))
        writer = Indices()
        batches = runner(callbacks=[writer]).predict(Model(), DataLoader(load(), **options))
        report(f"predicted-{name}", batches=batches, credited=writer.credited)
    runner().fit(OnRows("module-rows"), GPUDataModule(load, **ROWS))

    saving = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    runner(enable_checkpointing=True, callbacks=[saving]).fit(Reporting("unbroken"), GPUDataModule(load, batch_size=4))
    runner().fit(Reporting("resumed"), GPUDataModule(load, batch_size=4), ckpt_path="step=2.ckpt")


def ddp_spawn():
    trainer(devices=2, strategy="ddp_spawn", max_epochs=2).fit(Reporting("spawned"), DataLoader(load(), 6, True))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
