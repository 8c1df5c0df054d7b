"""The host's time for a batch of six tiny fields on a GPU, over a floor of six `torch.empty` and one CuPy launch.

Run it as `python -m benchmarks.host_time`. With no GPU, put `MOCKCUDA_IDLE=1 scripts/mock-cuda` before that: torch and
CuPy are then real, and the driver does nothing. Each time is the best of interleaved epochs.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import cupy
import torch

from benchmarks.pipeline import best_microseconds
from gpuloader import DataLoader, GPUDataset, _runtime
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus
from gpuloader.transforms import Normalize, SpecAugment


class Floor:
    """The least that a batch can cost a loader which allocates its outputs and launches from Python."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernel = cupy.RawKernel('extern "C" __global__ void nothing(float* out) {}', "nothing")

    def __iter__(self) -> Iterator[Any]:
        for _ in range(256):
            outs = [torch.empty(32, 8, device=self._device) for _ in range(6)]
            self._kernel((1,), (1,), (outs[0].data_ptr(),))
            yield outs


def main() -> None:
    device, workload = _runtime.concrete(None), WORKLOADS["tiny"]
    corpus = Corpus(workload, workload.spread.lengths(workload.samples))

    def resident(home: Any = "device", **options: Any) -> DataLoader[Any]:
        fields = {**corpus.fields, "mel": dataclasses.replace(corpus.fields["mel"], home=home)}
        return DataLoader(GPUDataset(corpus, fields, progress=False), workload.batch_size, shuffle=True, **options)

    ways = {
        "on the device": resident(),
        "with reuse_buffers": resident(reuse_buffers=True),
        "one field pinned": resident("pinned"),
        "one on the host": resident("host"),
        "streamed": DataLoader(corpus, workload.batch_size, shuffle=True, fields=corpus.fields),
        "with both transforms": resident(transform=[Normalize("mel"), SpecAugment("mel")]),
    }
    floor, *times = best_microseconds(Floor(device), *ways.values())
    print(f"{_runtime.device_name(device)}; the floor is {floor:.1f} µs")
    for way, each in zip(ways, times, strict=True):
        print(f"{way}: {each / floor:.2f} ({each:.1f} µs)")


if __name__ == "__main__":
    main()
