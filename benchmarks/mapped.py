"""Saved datasets that stay on the host: parts against one file, and a cold shuffled epoch. Linux only.

Run it as `python -m benchmarks.mapped FOLDER [SAMPLES]`, with a folder on a disk. The files are kept there, for a
second run under a memory limit. Each of the mels takes about 180 kB.
"""

import argparse
import os
import resource
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from gpuloader import DataLoader, GPUDataset
from gpuloader._saved import packing
from gpuloader._storage import pages

PARTS = 8


def epoch(loader: DataLoader[Any]) -> tuple[float, int]:
    """Its seconds, and the steps that it delivered."""
    start = time.perf_counter()
    steps = sum(int(batch["data_lengths"].sum()) for batch in loader)
    return time.perf_counter() - start, steps


def warm(folder: Path, name: str, samples: list[torch.Tensor]) -> None:
    GPUDataset(samples).save(folder / name)
    for part in range(PARTS):
        GPUDataset(samples[part::PARTS]).save(folder / f"{name}-{part}")
    one, parts = (DataLoader(GPUDataset.load(folder / each), 32, shuffle=True) for each in (name, f"{name}-*"))
    best: dict[str, float] = {}
    for _ in range(15):
        for label, loader, asks in (
            ("one file, never asking", one, False),
            ("one file", one, True),
            ("parts", parts, True),
        ):
            with mock.patch.object(pages, "CAN_ASK", asks):
                start = time.perf_counter()
                for _ in loader:
                    pass
                best[label] = min(best.get(label, np.inf), (time.perf_counter() - start) / len(loader))
    print(f"warm {name}:", "; ".join(f"{label} {seconds * 1e6:.1f} us" for label, seconds in best.items()))


def cold(path: Path, step_bytes: int, **options: Any) -> None:
    for asks in (False, True):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with GPUDataset.load(path, outputs=["data", "data_lengths"]) as data, mock.patch.object(pages, "CAN_ASK", asks):
            blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            seconds, steps = epoch(DataLoader(data, 32, **options))
            read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks)
        how = "asking ahead" if asks else "never asking"
        ratio = read / (steps * step_bytes)
        print(f"cold {path.name}, {options}, {how}: {seconds:.2f} s, read {ratio:.2f} times the bytes delivered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("samples", type=int, nargs="?", default=5000)
    parser.add_argument("--only", choices=["warm", "cold"])
    arguments = parser.parse_args()
    frames = np.random.default_rng(0).integers(100, 1000, arguments.samples).tolist()
    if arguments.only != "cold":
        warm(arguments.folder, "tokens", [torch.arange(length // 8) for length in frames * 10])
        warm(arguments.folder, "mels", [torch.rand(80, length) for length in frames[:1000]])
    if arguments.only != "warm":
        if not (path := arguments.folder / f"mels{len(frames)}").exists():
            packing.pack((torch.rand(length, 80) for length in frames), str(path), {}, overwrite=False)
        for options in ({"shuffle": True}, {"shuffle": True, "crop": {"data": 64}}, {"shuffle": False}):
            cold(path, 80 * 4, **options)


if __name__ == "__main__":
    main()
