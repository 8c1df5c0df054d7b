"""The benchmark's procedure: set each loader up, check its batches, and then time all of them in turns."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._kernels.executors import executor_for
from gpuloader._text import size
from gpuloader._tools.bench import contenders, dali, measures
from gpuloader._tools.bench.checks import Checker, Maker, WrongBatch
from gpuloader._tools.bench.contenders import Contender
from gpuloader._tools.bench.report import Report, Result
from gpuloader._tools.bench.workloads import InMemory

ROUNDS = 7
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES = 10
_FEWEST_FRAMES = 3
"""A shorter clip cannot be reflected by `torch.stft`, and gives DALI no frame."""
_FRACTION_TO_CHOOSE_WORKERS = 0.3
_PADDING_PEERS: dict[str, Maker] = {
    "pad_sequence": contenders.device_tensors,
    "pre-padded": contenders.pre_padded,
    "plain torch on flat values": contenders.flat_values,
}


def compare(
    corpus: InMemory, batch_size: int, device: torch.device, *, seconds: float = math.inf, training: bool = False
) -> Report:
    """Time every loader that can serve `corpus`, and with `training`, train a small model from each.

    Once `seconds` have passed, only the fewest rounds that show a spread are run.
    """
    deadline, setting, chain = time.perf_counter() + seconds, (corpus, batch_size, device), corpus.chain
    if chain and min(map(len, corpus.column("audio"))) < chain.steps_in(_FEWEST_FRAMES):
        raise DataError(f"the peers need clips of {_FEWEST_FRAMES} frames or more; leave out the shorter lengths")
    sequence, checker = _sequence_to_train_on(corpus) if training else None, Checker(*setting)

    with _blamed_on("gpuloader"):
        ours = _set_up("gpuloader", device, contenders.ours, *setting)
        sizes = checker.check(ours[0], contenders.ours)
    with _blamed_on("torch, 0 workers"):
        torch_sizes = checker.check(contenders.torch_loader(*setting), contenders.torch_loader)
    notes = []
    if len(sizes) < _FEWEST_BATCHES:
        notes.append("An epoch has so few batches that these rates show little but the cost of starting one.")
    best_torch, tried = _best_torch(*setting, torch_sizes, seconds * _FRACTION_TO_CHOOSE_WORKERS, notes)
    loaders = [ours, best_torch]
    for name, make in (({} if chain else _PADDING_PEERS) | {"DALI": dali.peer}).items():
        with _blamed_on(name):
            try:
                loaders.append(_set_up(name, device, make, *setting))
            except RuntimeError as error:
                if not _is_a_limit(error):
                    raise
                notes.append(f"Skipped {name}: {_last_line(error)}.")
            else:
                checker.check(loaders[-1][0], make)
    notes[:0] = [loader.note for loader, _ in loaders if loader.note]
    loaders.append(_set_up("plain copy", device, contenders.plain_copy, corpus.nbytes, sizes, device))

    for number in range(ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            notes.append(f"There was time for only {number} rounds; --all-rounds runs all {ROUNDS}.")
            break
        for loader, result in loaders:
            with _blamed_on(result.name):
                result.rates.append(measures.rate(loader, device))
    if sequence is not None:
        # Every loader gives the same shapes, and an extra first pass builds the convolutions for those.
        for loader, result in (ours, *loaders[:-1]):
            loader.generator.manual_seed(0)
            with _blamed_on(result.name):
                result.waiting_share = measures.waiting_fraction(loader, *sequence, device)

    executor, results = executor_for(device), [result for _, result in loaders]
    machine = _runtime.device_name(device), executor.name, executor.reason, torch.get_num_threads()
    return Report(*machine, tried, results, notes, checker.claim)


def _sequence_to_train_on(corpus: InMemory) -> tuple[str, int]:
    """Return the name of a delivered sequence, and its time axis."""
    if corpus.chain:
        return "mel", corpus.chain.time_axis
    if not corpus.axes:
        raise DataError("the training step needs a field with one ragged axis; name one with --axis")
    name, axis = next(iter(corpus.axes.items()))
    if not all(each.numel() for each in corpus.column(name)):
        raise DataError(f"the training step cannot take the empty samples of {name!r}; leave them out")
    return name, axis


def _set_up(name: str, device: torch.device, make: Callable[..., Contender], *args: Any) -> tuple[Contender, Result]:
    """Make a contender and warm it with one epoch. Its result has the time and the memory that this took."""
    with measures.peak_growth(device) as growth:
        began = time.perf_counter()
        contender = make(*args)
        batches = iter(contender)
        next(batches)
        _runtime.synchronize(device)
        seconds = time.perf_counter() - began
        measures.rate(batches, device)
        return contender, Result(name, contender.nbytes, growth(), seconds)


def _best_torch(
    corpus: InMemory, batch_size: int, device: torch.device, sizes: list[int], seconds: float, notes: list[str]
) -> tuple[tuple[Contender, Result], dict[int, float]]:
    """Return torch's loader at its fastest worker count, and the rate at each count that was tried."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    deadline = time.perf_counter() + seconds
    tried: dict[int, float] = {}
    # On few cores, a worker for each core comes second, so that it has been tried if time runs out.
    counts = [count for count in ((0, 2, 1) if cores < 4 else (0, 2, 4, 8, 16)) if count <= cores]
    for number, workers in enumerate(counts):
        if len(tried) > 1 and time.perf_counter() > deadline:
            notes.append(f"There was no time to try torch with these numbers of workers: {counts[number:]}.")
            break
        if shortage := shared_memory_shortage(workers, sizes):
            notes.append(f"torch was not tried with {workers} workers: {shortage}.")
            continue
        with _blamed_on(name := f"torch, {workers} workers"):
            candidate = _set_up(name, device, contenders.torch_loader, corpus, batch_size, device, workers)
            tried[workers] = measures.rate(candidate[0], device)
        if workers == max(tried, key=tried.__getitem__):
            best = candidate
    return best, dict(sorted(tried.items()))


def shared_memory_shortage(workers: int, sizes: Sequence[int]) -> str | None:
    """Say why these workers cannot hand over batches of these sizes, if they cannot.

    A worker that runs out is killed, or hangs. Each makes two batches ahead, and the loop holds up to two more.
    """
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:  # Only Linux has this limit.
        return None
    needed = sum(sorted(sizes)[-2 * workers - 2 :]) if workers else 0
    return f"they need {size(needed)} of shared memory, and /dev/shm has {size(free)}" if needed > free else None


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    """Turn a wrong batch or a crash into an error that names the loader. A dead worker may only end its connection."""
    try:
        yield
    except WrongBatch as wrong:
        raise DataError(f"the benchmark has no result, as the loader {name!r} is wrong: {wrong}") from None
    except (RuntimeError, EOFError, ConnectionError, FileNotFoundError) as error:
        reasons = ": ".join(_last_line(each) for each in (error, error.__cause__) if each is not None)
        raise DataError(f"the benchmark has no result, as the loader {name!r} crashed: {reasons}") from error


def _is_a_limit(error: RuntimeError) -> bool:
    """Tell whether a peer refused the corpus, torch lacks an operation for its dtype, or the GPU lacks room."""
    return isinstance(error, NotImplementedError | torch.cuda.OutOfMemoryError) or "not implemented for '" in str(error)


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
