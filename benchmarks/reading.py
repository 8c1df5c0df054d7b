"""What building a GPUDataset costs: bytes stored, peak memory, and time as the sample count grows. For Linux.

Run it as `python -m benchmarks.reading`. Each measurement has a process of its own.
"""

import concurrent.futures
import multiprocessing
import time
from typing import Any

import numpy as np

from gpuloader import GPUDataset
from gpuloader._tools.bench.measures import peak_growth


class Made:
    """A lazy source: each sample is made when it is asked for."""

    def __init__(self, count: int, bins: int, shortest: int, longest: int) -> None:
        self.bins, self.lengths = bins, np.random.default_rng(0).integers(shortest, longest + 1, count)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"mel": np.full((self.bins, self.lengths[index]), index, np.float32), "label": index, "name": str(index)}

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) * self.bins * 4 + len(self) * 8


def measure(source: Made, num_workers: int) -> tuple[float, int, int]:
    """Seconds, bytes stored, and the growth of this process's peak memory."""
    multiprocessing.set_start_method("fork", force=True)
    with peak_growth() as growth:
        began = time.perf_counter()
        data = GPUDataset(source, device="cpu", num_workers=num_workers, progress=False)
        return time.perf_counter() - began, data.nbytes, growth()


def apart(source: Made, num_workers: int = 0) -> tuple[float, int, int]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, source, num_workers).result()


def main() -> None:
    mels = Made(6500, 80, 96, 870)
    for num_workers in (0, 2):
        seconds, stored, peak = apart(mels, num_workers)
        print(
            f"{mels.nbytes / 1e9:.2f} GB of mels, {num_workers} workers: {seconds:.1f} s, "
            f"stored {stored / mels.nbytes:.5f}x, peak memory {peak / mels.nbytes:.2f}x"
        )
    for count in (10_000, 100_000, 1_000_000):
        seconds, _, _ = apart(Made(count, 4, 1, 20))
        print(f"{count:>9,} small samples: {seconds:.2f} s, {seconds / count * 1e6:.1f} µs each")


if __name__ == "__main__":
    main()
