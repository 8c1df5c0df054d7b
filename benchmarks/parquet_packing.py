"""The memory that `gpuloader pack` takes for Parquet files of tokens and of recordings, as the files grow.

Run it as `python -m benchmarks.parquet_packing`, on Linux. Each file is packed in a process of its own.
"""

import argparse
import io
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from gpuloader._saved.packing import pack
from gpuloader._text import size, table
from gpuloader.sources import read


def tokens(random: np.random.Generator) -> pa.Table:
    return pa.table(
        {"tokens": [random.integers(2**31, size=n, dtype=np.int32) for n in random.integers(1000, size=8000)]}
    )


def recordings(random: np.random.Generator) -> pa.Table:
    files = [io.BytesIO() for _ in range(100)]
    for file in files:
        soundfile.write(file, random.uniform(-0.5, 0.5, random.integers(16000, 144000)), 16000, format="WAV")
    return pa.table({"audio": [{"bytes": file.getvalue(), "path": "a.wav"} for file in files]})


def make(path: str, rows: Callable[[np.random.Generator], pa.Table], groups: int) -> None:
    group = rows(np.random.default_rng(0))
    with pq.ParquetWriter(path, group.schema) as writer:
        for _ in range(groups):
            writer.write_table(group)


def peak_of_packing(path: str, audio: bool) -> int:
    """Above what the imports take."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    before = peak()
    pack(read(path, audio=audio), f"{path}.safetensors", {}, overwrite=True, progress=False)
    return peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", type=int, default=[10, 40], help="row groups, of about 16 MB each")
    arguments, lines = parser.parse_args(), []
    for rows in (tokens, recordings):
        for groups in arguments.groups:
            with tempfile.TemporaryDirectory() as folder:
                make(path := os.path.join(folder, "a.parquet"), rows, groups)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    peak = pool.submit(peak_of_packing, path, rows is recordings).result()
                lines.append((rows.__name__, str(groups), size(os.path.getsize(path)), size(peak)))
    print(table(("rows", "row groups", "file", "peak memory"), lines))


if __name__ == "__main__":
    main()
