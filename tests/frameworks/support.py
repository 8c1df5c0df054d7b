"""A small corpus, a model that notes what it is given, and processes that talk over loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from gpuloader import Field, GPUDataset
from gpuloader.transforms import SpecAugment
from tests.support.processes import ROOT

FIELDS = {"x": Field(axis=0, pad_value=-1), "id": Field(device="cpu")}
QUIET = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:pytorch_lightning")


def samples(count=23, first=0):
    generator = torch.Generator().manual_seed(first)
    return [
        {"x": torch.randn(length_of(number), 3, generator=generator), "y": number % 2, "id": number}
        for number in range(first, first + count)
    ]


def length_of(number):
    return 2 + number * 7 % 13


def resident(count=23, **options):
    return GPUDataset(samples(count), FIELDS, **options)


def every_addition():
    return {
        "seed": 5,
        "max_tokens": 40,
        "num_shapes": 3,
        "bucket_by": "x",
        "sort_within_batch": "x",
        "crop": {"x": 8},
        "transform": SpecAugment("x", freq_masks=0, time_masks=1, time_width=2),
    }


def plain(batch):
    """A batch as values that compare exactly, and that JSON keeps."""
    return {name: value if isinstance(value, int) else value.tolist() for name, value in batch.items()}


def epochs_of(loader, count):
    return [plain(batch) for _ in range(count) for batch in loader]


def ids(batches):
    return [number for batch in batches for number in batch["id"]]


class Noting:
    """A `LightningModule`, once mixed with either package's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.linear = nn.Linear(3, 2)
        self.seen = {"train": [], "val": [], "test": []}

    def training_step(self, batch):
        self.seen["train"].append(plain(batch))
        return nn.functional.cross_entropy(self.linear(batch["x"].mean(1)), batch["y"])

    def validation_step(self, batch):
        self.seen["val"].append(plain(batch))

    def test_step(self, batch):
        self.seen["test"].append(plain(batch))

    def predict_step(self, batch):
        return plain(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Noting, pl.LightningModule):
    pass


class Scheduled(Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # As for a one-cycle schedule.
        return super().configure_optimizers()


class Counting(pl.LightningModule):
    """Notes the samples of each of Lightning's epochs, and after how many batches the work of an epoch's end came."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.epochs, self.events = [[]], []

    def report(self):
        return {"epochs": [epoch for epoch in self.epochs if epoch] or [[]], "events": self.events}

    def note(self, event):
        self.events.append([event, sum(map(len, self.epochs))])

    def training_step(self, batch):
        self.epochs[-1].append(batch["id"].tolist())
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        if not batch_idx:
            self.note("validation")

    def on_before_optimizer_step(self, optimizer):
        self.note("step")

    def lr_scheduler_step(self, scheduler, metric):
        self.note("schedule")

    def on_train_epoch_end(self):
        self.note("end")
        self.epochs.append([])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Indices(pl.callbacks.BasePredictionWriter):
    """Notes the indices that Lightning credits each batch to."""

    def __init__(self):
        super().__init__("batch")
        self.credited = []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        self.credited.append(list(batch_indices))


def trainer(package=pl, **options):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return package.Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0, **off, **options})


def job(*arguments, cwd, gpus="", killed=False):
    """Run Python on this checkout, and end the ranks that it started if it hangs. Returns what it printed."""
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback(),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": gpus,
        "HF_HUB_OFFLINE": "1",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=120)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=40)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    assert "Signal 9 (SIGKILL)" in err if killed else process.returncode == 0, f"{out[-3000:]}\n{err[-9000:]}"
    return out


def torchrun(*arguments, ranks=2, **options):
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return job("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, *arguments, **options)


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
