"""The second half of `benchmarks.corpora`: opening, holding and streaming 10,000 tar shards with millions of samples.

The shards are links to one tar of tiny recordings. Its rows are repeated to make the index, since listing ten million
members takes a quarter of an hour. Each corpus is then opened by `read` and streamed in a new process.
"""

import concurrent.futures
import dataclasses
import io
import itertools
import multiprocessing
import os
import resource
import tarfile
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from gpuloader import DataLoader
from gpuloader._text import table
from gpuloader.sources import _index, read
from gpuloader.sources._archives import Archive
from gpuloader.sources._checking import Findings, Lengths
from gpuloader.sources._options import Options
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._values import Values, compact, joined

SHARDS, MOST_FILES, BATCHES = 10_000, 256, 12
RUNS = (2, 1), (2, 3), (6, 3)
"""The numbers of workers, and the epochs, in which memory is measured."""


class Measured(NamedTuple):
    opening_seconds: float
    building_seconds: float
    """From the source to the first batch."""
    held: list[int]
    """For each of `RUNS`, the bytes that the rank and its workers hold, other than mapped files."""
    open_files: int


def make(folder: Path, shards: int, each: int) -> int:
    """Write the shards and their index. Return the bytes of the index that are not the text of ids and names."""
    paths = [str(folder / f"{at:05}.tar") for at in range(shards)]
    with tarfile.open(paths[0], "w") as tar:
        for n, steps in enumerate(np.random.default_rng(0).integers(100, 600, each)):
            soundfile.write(file := io.BytesIO(), np.zeros(steps), 16000, format="WAV")
            info = tarfile.TarInfo(f"{n}.wav")
            info.size = len(file.getvalue())
            tar.addfile(info, io.BytesIO(file.getvalue()))
    for path in paths[1:]:
        os.link(paths[0], path)
    one = read(paths[0], audio=True)
    ids, files = one._rows.columns["id"], one._rows.files()["audio"]
    assert not isinstance(ids, Files)

    def repeated(cells: Sequence[Any]) -> Values:
        return joined([compact(cells)] * shards)

    places: dict[str, Any] = {part: repeated(getattr(files, part)) for part in ("names", "offset", "size")}
    numbers: Any = np.repeat(np.arange(shards, dtype=np.int32), each)
    audio = dataclasses.replace(files, archives=list(map(Archive.tar_at, paths)), archive=numbers, **places)
    rows = Rows({"id": (ids := repeated(ids)), "audio": audio})
    findings = Findings(lengths={"audio": Lengths(np.tile(one._lengths("audio").values, shards))})
    key = _index.key_of(paths, Options.checked(audio=True, index=(path := str(folder / "index"))))
    _index.write(path, _index.Index(rows, findings, key, _index.named_in(rows)), shards * each)
    return os.path.getsize(path) - ids.values.nbytes - places["names"].values.nbytes  # type: ignore[no-any-return]


def measure(folder: Path) -> Measured:
    resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES, MOST_FILES))
    written, began = (folder / "index").stat().st_mtime_ns, time.perf_counter()
    source = read(folder / "*.tar", audio=True, index=folder / "index")
    opened, firsts, held, open_files = time.perf_counter(), [], [], 0
    assert (folder / "index").stat().st_mtime_ns == written
    for workers in dict(RUNS):
        loader = DataLoader(source, shuffle=True, max_tokens=100_000, num_workers=workers, device="cpu")
        for epoch in range(1, dict(RUNS)[workers] + 1):
            batches = iter(loader)
            for _ in itertools.islice(batches, BATCHES):
                firsts.append(time.perf_counter())
                processes = [os.getpid(), *(each.pid for each in multiprocessing.active_children())]
                open_files = max(open_files, *(len(os.listdir(f"/proc/{pid}/fd")) for pid in processes))
            assert len(processes) == 1 + workers
            if (workers, epoch) in RUNS:
                held.append(sum(map(own_bytes, processes)))
            del batches
        del loader
    return Measured(opened - began, firsts[0] - opened, held, open_files)


def own_bytes(pid: int | None) -> int:
    """Return a process's anonymous memory, with each page divided among the processes that have it in common."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))


def made_and_measured(shards: int, each: int) -> tuple[int, Measured]:
    with tempfile.TemporaryDirectory() as folder:
        in_index = make(Path(folder), shards, each)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fork_workers) as pool:
            return in_index, pool.submit(measure, Path(folder)).result()


def fork_workers() -> None:
    multiprocessing.set_start_method("fork", force=True)
    DataLoader.check_worker_number_rationality = lambda self: None  # type: ignore[method-assign]


def report(counts: Sequence[int]) -> str:
    """Return a table with a row for each number of samples. Memory is counted above that of a corpus of 10,000."""
    rows, (_, small) = [], made_and_measured(10, 1000)
    for count in counts:
        in_index, found = made_and_measured(SHARDS, count // SHARDS)
        held = (f"{(in_index + each - floor) / count:.0f}" for each, floor in zip(found.held, small.held, strict=True))
        seconds = f"{found.opening_seconds:.2f} s", f"{found.building_seconds:.2f} s"
        rows.append((f"{count:,}", *seconds, f"{in_index / count:.0f}", *held, str(found.open_files)))
    runs = (f"{workers} workers, epoch {epoch}" for workers, epoch in RUNS)
    header = "samples", "opening", "then to a batch", "bytes a sample: index", *runs, "open files"
    return table(header, rows)
