"""How near a GPU's gathers come to the speed of its memory and of its bus, on large batches.

Run it as `python -m benchmarks.bandwidth [SAMPLES [BATCH_SIZE]]`. It prints JSON, from the best of interleaved rounds.
The copy on the device reads and writes a batch's padded size, whereas a gather reads no padding, so the time is also
given for each byte moved. The bus carries real bytes only.
"""

import itertools
import json
import sys
from typing import Any

import torch

from gpuloader import DataLoader, Field, GPUDataset, _runtime
from gpuloader._bench import compare, measures
from gpuloader._bench.contenders import CopyLimit
from gpuloader._bench.workloads import WORKLOADS, Corpus
from gpuloader._kernels.executors import executor_for

HOMES = ("device", "pinned", "host")
EPOCHS_ON_DEVICE = 50
"""In each round. One would be so short that the GPU's idling as it starts would count."""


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


def measure(name: str, samples: int, batch_size: int, device: torch.device) -> dict[str, float]:
    corpus = Corpus(WORKLOADS[name], WORKLOADS[name].spread.lengths(samples))
    ways: dict[str, Any] = {home: checked_loader(corpus, home, batch_size, device) for home in HOMES}
    sizes = [batch["x"].nbytes for batch in ways["device"]]
    ways |= {"copy": CopyLimit(corpus, batch_size, device, sizes), "bus": Bus(corpus.nbytes, len(sizes), device)}
    best = dict.fromkeys(ways, 0.0)
    for _ in range(compare.ROUNDS):
        for way, epoch in ways.items():
            epochs = itertools.repeat(epoch, EPOCHS_ON_DEVICE if way in ("device", "copy") else 1)
            best[way] = max(best[way], measures.rate(itertools.chain.from_iterable(epochs), device))
    over_a_copy = best["copy"] / best["device"]
    return {
        "device_time_over_a_copy": over_a_copy,
        "device_time_over_a_copy_per_byte_moved": over_a_copy * 2 * sum(sizes) / (sum(sizes) + corpus.nbytes),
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
