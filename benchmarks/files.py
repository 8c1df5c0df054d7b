"""What packing and loading cost: time as the file count grows, peak memory, and the time to load. For Linux.

Run it as `python -m benchmarks.files`. It needs about 20 GB of disk in `--folder`; `--scale 0.01` is a quick trial.
Each measurement has a process of its own, and finds its files in the page cache as far as they fit.
"""

import argparse
import concurrent.futures
import contextlib
import io
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuloader import GPUDataset
from gpuloader._saved import packing
from gpuloader._tools.bench.measures import peak_growth
from gpuloader._tools.cli import main as command

LOADS = 5


def mels(nbytes: float) -> Iterator[np.ndarray]:
    """`[80, T]` float32, with lengths in LJSpeech's range."""
    generator = np.random.default_rng(0)
    while nbytes > 0:
        mel = np.ones((80, generator.integers(96, 871)), np.float32)
        nbytes -= mel.nbytes
        yield mel


def write_folder(folder: Path, arrays: Iterator[np.ndarray]) -> Path:
    for number, array in enumerate(arrays):
        path = folder / "arrays" / str(number // 1000) / f"{number}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array)
    return folder / "arrays"


def pack(source: Path, workers: int) -> tuple[float, int, int]:
    """Seconds, the file's bytes, and the growth of this process's peak memory."""
    multiprocessing.set_start_method("fork", force=True)
    out = source.with_name("packed.safetensors")
    began = time.perf_counter()
    with peak_growth() as growth, contextlib.redirect_stdout(io.StringIO()):
        if command(["pack", str(source), str(out), "--workers", str(workers), "--no-progress"]):
            raise RuntimeError("packing failed")
    result = time.perf_counter() - began, out.stat().st_size, growth()
    out.unlink()
    return result


def load(path: Path) -> list[float]:
    seconds = []
    for _ in range(LOADS):
        began = time.perf_counter()
        with GPUDataset.load(path, device="cpu"):
            seconds.append(time.perf_counter() - began)
    return seconds


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report_small_files(folder: Path, count: int) -> None:
    source = write_folder(folder, (np.ones((1 + n % 20, 4), np.float32) for n in range(count)))
    seconds, _, peak = apart(pack, source, 0)
    print(f"pack {count:,} small files: {seconds:.2f} s, {seconds / count * 1e6:.0f} µs each, peak {peak / 1e6:.0f} MB")


def report_large_folder(folder: Path, nbytes: float) -> None:
    source = write_folder(folder, mels(nbytes))
    for workers in (0, 2):
        seconds, size, peak = apart(pack, source, workers)
        print(f"pack {size / 1e9:.2f} GB, {workers} workers: {seconds:.1f} s, main process's peak {peak / 1e6:.0f} MB")


def report_load(folder: Path, arrays: Iterator[np.ndarray]) -> None:
    path = folder / "packed.safetensors"
    samples = ({"data": array, "path": f"arrays/{number}.npy"} for number, array in enumerate(arrays))
    packing.pack(samples, str(path), {}, overwrite=False, progress=False)
    seconds = apart(load, path)
    print(
        f"load {path.stat().st_size / 1e9:.2f} GB, {len(GPUDataset.load(path)):,} arrays and paths: "
        f"{seconds[0] * 1e3:.1f} ms at first, median {statistics.median(seconds) * 1e3:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where the temporary files go; default: the system's place for them")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count and size")
    arguments = parser.parse_args()
    scale = arguments.scale
    print("Peaks are of memory above the import.")
    for report, size in (
        (report_small_files, round(10_000 * scale)),
        (report_small_files, round(100_000 * scale)),
        (report_large_folder, 5e9 * scale),
        (report_load, mels(10e9 * scale)),
        (report_load, (np.ones(1 + n % 20, np.int16) for n in range(round(1_000_000 * scale)))),
    ):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            report(Path(folder), size)


if __name__ == "__main__":
    main()
