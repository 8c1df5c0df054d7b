"""Reading a folder of recordings into a GPUDataset, beside a bare `soundfile.read` loop that keeps its arrays.

Run it as `python -m benchmarks.audio_reading`. It makes its own files, so they are read from the page cache.
Each measurement has a process of its own, in which all memory is fresh, and the best of the rounds is shown.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from gpuloader import GPUDataset
from gpuloader._text import table
from gpuloader.sources import read

DISTINCT = 20


class Case(NamedTuple):
    suffix: str
    count: int
    seconds: tuple[float, float]
    sample_rate: int | None = None
    recorded_at: int = 22050


CASES = {
    "wav": Case("wav", 1000, (1, 10)),
    "short-wav": Case("wav", 4000, (0.5, 1)),
    "resampled-wav": Case("wav", 1000, (1, 10), 16000),
    "flac": Case("flac", 400, (1, 10)),
    "mp3": Case("mp3", 400, (1, 10)),
    "resampled-mp3": Case("mp3", 600, (1, 10), 16000, 48000),
}


def make(folder: Path, case: Case) -> None:
    """Tones with noise. A few are encoded, and the rest are copies."""
    random = np.random.default_rng(0)
    for n, seconds in enumerate(np.linspace(*case.seconds, DISTINCT)):
        steps = np.arange(int(seconds * case.recorded_at))
        samples = 0.2 * np.sin(steps * random.uniform(0.03, 0.1)) + random.normal(0, 0.02, len(steps))
        soundfile.write(folder / f"{n}.{case.suffix}", samples, case.recorded_at)
    for n in range(DISTINCT, case.count):
        (folder / f"{n}.{case.suffix}").write_bytes((folder / f"{n % DISTINCT}.{case.suffix}").read_bytes())


def bare_loop(folder: Path, sample_rate: int | None) -> list[Any]:
    clips = (soundfile.read(os.path.join(folder, name), dtype="float32") for name in sorted(os.listdir(folder)))
    return [clip if sample_rate is None else soxr.resample(clip, rate, sample_rate) for clip, rate in clips]


def dataset(folder: Path, sample_rate: int | None, num_workers: int) -> GPUDataset:
    source = read(folder, audio=True, sample_rate=sample_rate)
    return GPUDataset(source, device="cpu", num_workers=num_workers, progress=False)


def seconds_apart(action: Callable[[], Any], count: int) -> float:
    def measure() -> None:
        began = time.perf_counter()
        result = action()
        seconds.value = time.perf_counter() - began
        assert len(result) == count

    context = multiprocessing.get_context("fork")
    seconds, process = context.Value("d"), context.Process(target=measure)
    process.start()
    process.join()
    assert process.exitcode == 0
    return float(seconds.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for name in arguments.cases:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as temporary:
            make(folder := Path(temporary), case)
            actions = [functools.partial(bare_loop, folder, case.sample_rate)]
            actions += [functools.partial(dataset, folder, case.sample_rate, count) for count in arguments.workers]
            rounds = [[seconds_apart(action, case.count) for action in actions] for _ in range(arguments.rounds)]
        bare, *ours = np.min(rounds, axis=0)
        times = [f"{each:.2f} s ({each / bare:.2f}x)" for each in ours]
        rows.append(
            (name, f"{case.count:,}", f"{case.count * np.mean(case.seconds) / 3600:.2f}", f"{bare:.2f} s", *times)
        )
    print(table(("case", "files", "hours", "bare loop", *(f"{count} workers" for count in arguments.workers)), rows))


if __name__ == "__main__":
    main()
