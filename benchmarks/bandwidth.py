"""How near a GPU's gathers come to the speed of its memory and of its bus, on large batches.

Run it as `python -m benchmarks.bandwidth [SAMPLES [BATCH_SIZE]]`. It prints JSON, from the best of interleaved rounds.
Each epoch is queued behind a long kernel and timed with CUDA events, so the times are the GPU's and not Python's. The
host home is the exception: the host packs its batches, so that time is the wall clock's. The copy on the device reads
and writes a batch's padded size, whereas a gather reads no padding, so the time is also given for each byte moved. The
bus carries real bytes only.
"""

import json
import sys
from collections.abc import Iterable
from typing import Any

import torch

from gpuloader import DataLoader, Field, GPUDataset, _runtime
from gpuloader._kernels.executors import executor_for
from gpuloader._tools.bench import augmentation, measures
from gpuloader._tools.bench.contenders import plain_copy
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus

HOMES = ("device", "pinned", "host")
ROUNDS = 7
HEAD_START_CYCLES = 40_000_000
"""About 20 ms, in which the host queues a whole epoch."""


class Bus:
    """An epoch's real bytes, copied from pinned memory in as many pieces as it has batches."""

    def __init__(self, nbytes: int, pieces: int, device: torch.device) -> None:
        self._source, self._pieces = _runtime.staging_bytes(nbytes // pieces, device), pieces
        self._out = torch.empty(len(self._source), dtype=torch.uint8, device=device)

    def __iter__(self) -> Any:
        return (self._out.copy_(self._source, non_blocking=True) for _ in range(self._pieces))


def checked_loader(corpus: Corpus, home: str, batch_size: int, device: torch.device) -> DataLoader[Any]:
    data = GPUDataset(corpus, {"x": Field(axis=corpus.fields["x"].axis, home=home)}, device=device, progress=False)
    if not torch.equal(data.batch(range(batch_size))["x"].cpu(), corpus.collate(corpus.samples[:batch_size])["x"]):
        sys.exit(f"A batch from the home {home!r} differs from the hand-written collate's.")
    return DataLoader(data, batch_size, shuffle=True)


def queued_rate(epoch: Iterable[Any]) -> float:
    """Batches a second, by the GPU's clock, of work that was all queued before any of it began."""
    cycles = HEAD_START_CYCLES
    for _ in range(4):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles)
        began.record()
        count = sum(1 for _ in epoch)
        ended.record()
        was_queued = not began.query()
        ended.synchronize()
        if was_queued:
            return count / began.elapsed_time(ended) * 1000
        cycles *= 4
    sys.exit("The host could not queue an epoch before the GPU began it, so the time would be the host's.")


class Gathers:
    """A loader's batches on the current stream, without the side stream that would start them early."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._data, self._batches = loader.dataset, list(loader.batch_sampler)

    def __iter__(self) -> Any:
        return map(self._data.batch, self._batches)


def measure(name: str, samples: int, batch_size: int, device: torch.device) -> dict[str, float]:
    corpus = Corpus(WORKLOADS[name], WORKLOADS[name].spread.lengths(samples))
    loaders = {home: checked_loader(corpus, home, batch_size, device) for home in HOMES}
    ways: dict[str, Any] = {home: Gathers(loaders[home]) for home in ("device", "pinned")}
    time_major = {"x": Field(axis=corpus.fields["x"].axis, batch_first=False)}
    ways["time-major"] = Gathers(DataLoader(GPUDataset(corpus, time_major, progress=False), batch_size, shuffle=True))
    ways["transforms"] = DataLoader(loaders["device"].dataset, batch_size, True, transform=augmentation.transform())
    sizes = [batch["x"].nbytes for batch in ways["device"]]
    ways |= {"copy": plain_copy(corpus.nbytes, sizes, device), "bus": Bus(corpus.nbytes, len(sizes), device)}
    best = dict.fromkeys([*ways, "host"], 0.0)
    for _ in range(ROUNDS):
        for way, epoch in ways.items():
            best[way] = max(best[way], queued_rate(epoch))
        best["host"] = max(best["host"], measures.rate(loaders["host"], device))
    over_a_copy = best["copy"] / best["device"]
    return {
        "device_time_over_a_copy": over_a_copy,
        "device_time_over_a_copy_per_byte_moved": over_a_copy * 2 * sum(sizes) / (sum(sizes) + corpus.nbytes),
        "time_major_over_batch_first": best["device"] / best["time-major"],
        "both_transforms_over_the_bare_gather": best["device"] / best["transforms"],
        "pinned_share_of_the_bus": best["pinned"] / best["bus"],
        "host_share_of_the_bus": best["host"] / best["bus"],
        "copy_bytes_per_second": best["copy"] * sum(sizes) / len(sizes),
        "bus_bytes_per_second": best["bus"] * corpus.nbytes / len(sizes),
    }


def main(samples: int = 4096, batch_size: int = 512) -> None:
    device = _runtime.concrete(None)
    if not _runtime.is_cuda(device):
        sys.exit("This benchmark needs a CUDA GPU.")
    report = {"device": _runtime.device_name(device), "executor": executor_for(device).name, "batch_size": batch_size}
    print(json.dumps(report | {name: measure(name, samples, batch_size, device) for name in ("tts", "asr")}, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
