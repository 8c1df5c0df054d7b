"""Building a GPUDataset from a Hugging Face dataset of token rows, by columns and by rows. For Linux.

Run it as `python -m benchmarks.columns`. Each measurement has a process of its own.
"""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import time
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from gpuloader import GPUDataset
from gpuloader._tools.bench.measures import peak_growth

BATCH_ROWS = 1000
"""As in the files that `Dataset.map` writes."""


class Rows:
    """The first rows of a source, with its columns hidden."""

    def __init__(self, source: Any, count: int) -> None:
        self.source, self.count = source, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.source[index]


def tokens(count: int) -> datasets.Dataset:
    """Rows of 8 to 120 int32 tokens and a label, in memory."""
    rng, batches = np.random.default_rng(0), []
    for _ in range(count // BATCH_ROWS):
        offsets = np.append(0, rng.integers(8, 121, BATCH_ROWS).cumsum()).astype(np.int32)
        ids = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], dtype=np.int32))
        batches.append(pa.record_batch({"input_ids": ids, "label": rng.integers(0, 2, BATCH_ROWS)}))
    return datasets.Dataset(pa.Table.from_batches(batches), fingerprint="tokens")


def measure(count: int, shuffled: bool, by_rows: int | None) -> tuple[float, float]:
    """The median seconds of three builds, and how far the first raised peak memory, over the bytes stored."""
    source = tokens(count).shuffle(seed=0) if shuffled else tokens(count)
    seconds, peaks = [], []
    for _ in range(3):
        with peak_growth() as growth:
            began = time.perf_counter()
            with GPUDataset(source if by_rows is None else Rows(source, by_rows), device="cpu", progress=False) as data:
                seconds.append(time.perf_counter() - began)
                peaks.append(growth() / data.nbytes)
    return statistics.median(seconds), peaks[0]


def apart(count: int, shuffled: bool, by_rows: int | None = None) -> tuple[float, float]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, count, shuffled, by_rows).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--by-rows", type=int, default=50_000, help="how many of them to time one by one")
    options = parser.parse_args()
    for shuffled in (False, True):
        tenth, _ = apart(options.rows // 10, shuffled)
        seconds, peak = apart(options.rows, shuffled)
        each = apart(options.rows, shuffled, options.by_rows)[0] / options.by_rows
        print(
            f"{options.rows:,} rows, {'shuffled' if shuffled else 'in order'}: {seconds:.2f} s, "
            f"{seconds / tenth:.1f}x the {tenth:.3f} s of a tenth, peak memory {peak:.2f}x the result\n"
            f"  {seconds / options.rows * 1e6:.2f} µs a row, against {each * 1e6:.0f} µs by rows "
            f"(the first {options.by_rows:,}): {each * options.rows / seconds:.0f}x as fast"
        )


if __name__ == "__main__":
    main()
