"""What the loader itself costs: as the dataset grows, and around ordinary datasets.

Run it as `python -m benchmarks.overhead`. Loaders are interleaved, since a machine's speed drifts.
"""

import itertools
import random
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gpuloader import DataLoader, GPUDataset
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus

ROUNDS = 101


def microseconds(*loaders: Iterable[Any], batches: int | None = None) -> npt.NDArray[np.float64]:
    """`[loaders, rounds]`: the time for each batch of an epoch. With `batches`, of just so many, after the first."""
    times = np.empty((len(loaders), ROUNDS))
    for round_ in range(ROUNDS):
        for number in random.sample(range(len(loaders)), len(loaders)):
            epoch = iter(loaders[number]) if batches else loaders[number]
            if batches:
                next(epoch)
            began = time.perf_counter()
            count = sum(1 for _ in itertools.islice(epoch, batches))
            times[number, round_] = (time.perf_counter() - began) / count * 1e6
    return times


def corpus(name: str) -> tuple[Corpus, int]:
    workload = WORKLOADS[name]
    return Corpus(workload, workload.spread.lengths(workload.samples)), workload.batch_size


def as_the_dataset_grows() -> None:
    lengths = np.random.default_rng(0).integers(12, 189, 1_000_000)
    loaders = [
        DataLoader(GPUDataset(np.ones(n, np.int64) for n in lengths[:count]), 32, True) for count in (10_000, None)
    ]
    small, large = microseconds(*loaders, batches=300).min(axis=1)
    print(f"32 token sequences: {small:.1f} µs from 10,000 samples, {large:.1f} µs from 1,000,000")


def around_ordinary_datasets() -> None:
    """The median of each round's ratio. A second loader of torch's shows how small a difference can be told."""
    for name in ("tts", "asr", "keywords", "tokens", "six-fields", "tiny"):
        data, size = corpus(name)
        theirs, *others = microseconds(
            torch.utils.data.DataLoader(data, size, True, collate_fn=data.collate),
            torch.utils.data.DataLoader(data, size, True, collate_fn=data.collate),
            DataLoader(data, size, True, collate_fn=data.collate),
            DataLoader(data, size, True, fields=data.fields, device="cpu"),
        )
        again, ordinary, streaming = np.median(others / theirs, axis=1)
        print(f"{name}, over torch's time: torch again {again:.3f}, ordinary {ordinary:.3f}, streaming {streaming:.2f}")


if __name__ == "__main__":
    as_the_dataset_grows()
    around_ordinary_datasets()
