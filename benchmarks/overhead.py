"""What the loader itself costs: as the dataset grows, around ordinary datasets, and on the way to a CUDA launch.

Run it as `python -m benchmarks.overhead`. Loaders are interleaved, since a machine's speed drifts.
"""

import contextlib
import importlib.util
import itertools
import random
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from gpuloader import DataLoader, GPUDataset
from gpuloader._bench.workloads import WORKLOADS, Corpus
from gpuloader._kernels import cuda, executors

ROUNDS = 15


def microseconds(*loaders: Iterable[Any], batches: int | None = None) -> list[float]:
    """For each batch of an epoch. With `batches`, for just so many, after the first."""
    best = [float("inf")] * len(loaders)
    for _ in range(ROUNDS):
        for number, loader in enumerate(loaders):
            epoch = iter(loader) if batches else loader
            if batches:
                next(epoch)
            began = time.perf_counter()
            count = sum(1 for _ in itertools.islice(epoch, batches))
            best[number] = min(best[number], (time.perf_counter() - began) / count * 1e6)
    return best


def batch_by_batch(*loaders: Iterable[Any]) -> list[float]:
    """Mean microseconds, with the loaders taking turns at each batch, in an order that is drawn anew each time."""
    spent, count = [0.0] * len(loaders), 0
    for _ in range(ROUNDS):
        epochs = list(map(iter, loaders))
        for _ in range(len(epochs[0])):
            count += 1
            for number in random.sample(range(len(loaders)), len(loaders)):
                began = time.perf_counter()
                next(epochs[number])
                spent[number] += time.perf_counter() - began
    return [each / count * 1e6 for each in spent]


def corpus(name: str) -> tuple[Corpus, int]:
    workload = WORKLOADS[name]
    return Corpus(workload, workload.spread.lengths(workload.samples)), workload.batch_size


def as_the_dataset_grows() -> None:
    lengths = np.random.default_rng(0).integers(12, 189, 1_000_000)
    loaders = [
        DataLoader(GPUDataset(np.ones(n, np.int64) for n in lengths[:count]), 32, True) for count in (10_000, None)
    ]
    small, large = microseconds(*loaders, batches=300)
    print(f"32 token sequences: {small:.1f} µs from 10,000 samples, {large:.1f} µs from 1,000,000")


def around_ordinary_datasets() -> None:
    for name in ("tts", "asr", "keywords", "tokens", "six-fields"):
        data, size = corpus(name)
        theirs, again, ordinary, streaming = batch_by_batch(
            torch.utils.data.DataLoader(data, size, True, collate_fn=data.collate),
            torch.utils.data.DataLoader(data, size, True, collate_fn=data.collate),
            DataLoader(data, size, True, collate_fn=data.collate),
            DataLoader(data, size, True, fields=data.fields, device="cpu"),
        )
        print(
            f"{name}: torch {theirs:.0f} µs; torch again {again / theirs:.3f}x, "
            f"unchanged {ordinary / theirs:.3f}x, streaming {streaming / theirs:.2f}x"
        )


def on_the_way_to_a_launch() -> None:
    """Real CuPy over a driver that does nothing. Tensors are on the CPU, and torch's CUDA calls cost nothing."""
    from tests.standins import driver

    driver.import_cupy(lambda: 0, lambda *launch: None)
    data, size = corpus("tiny")
    loader = DataLoader(GPUDataset(data.samples, data.fields, device="cpu"), size, True)
    stream = SimpleNamespace(cuda_stream=0)
    with (
        mock.patch.multiple(torch.cuda, device=contextlib.nullcontext, current_stream=lambda device: stream),
        executors.using(executors.Executor("cuda", cuda.run, ""), torch.device("cpu")),
    ):
        print(f"a six-field batch, up to the stand-in driver: {microseconds(loader)[0]:.1f} µs")


if __name__ == "__main__":
    as_the_dataset_grows()
    around_ordinary_datasets()
    if importlib.util.find_spec("cupy"):
        on_the_way_to_a_launch()
