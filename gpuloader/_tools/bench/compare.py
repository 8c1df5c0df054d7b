"""Timing gpuloader beside the other ways to load, once each is shown to do the job."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._kernels.executors import executor_for
from gpuloader._tools.bench import contenders, failures, measures
from gpuloader._tools.bench.audio import contest as audio
from gpuloader._tools.bench.contenders import Contender
from gpuloader._tools.bench.contest import Entrant, collating
from gpuloader._tools.bench.report import Report, Result
from gpuloader._tools.bench.workloads import InMemory

ROUNDS = 7
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES = 10
_SHARE_TO_CHOOSE_WORKERS = 0.3


def compare(
    corpus: InMemory, batch_size: int, device: torch.device, *, seconds: float = math.inf, training: bool = False
) -> Report:
    """After `seconds`, only the fewest rounds that show a spread are run. With `training`, a model is trained too."""
    deadline = time.perf_counter() + seconds
    setting = corpus, batch_size, device
    contest = collating(*setting) if corpus.chain is None else audio.contest(corpus.chain, *setting)
    sequence = contest.sequence
    if training and sequence is None:
        raise DataError("the training step needs a field with one ragged axis; name one with --axis")
    if training and sequence and any(sequence[0] in each and not each[sequence[0]].numel() for each in corpus.samples):
        raise DataError(f"the training step cannot take the empty samples of {sequence[0]!r}; leave them out")
    notes = [each.note for each in (contest.ours, contest.torch) if each.note]

    loader, ours = _set_up("gpuloader", device, contest.ours.make)
    sizes = contest.ours.check(ours.name, loader)
    torch_sizes = contest.torch.check("torch, 0 workers", contest.torch.make(0))
    if len(sizes) < _FEWEST_BATCHES:
        notes.append("An epoch has so few batches that these rates show little but the cost of starting one.")
    best_torch, tried = _best_torch(contest.torch, device, torch_sizes, seconds * _SHARE_TO_CHOOSE_WORKERS, notes)
    loaders = [(loader, ours), best_torch]
    for name, peer in contest.peers.items():
        with failures.blamed_on(name):
            try:
                loader, result = _set_up(name, device, peer.make)
            except RuntimeError as error:
                if not failures.is_a_limit(error):
                    raise
                notes.append(f"Skipped {name}: {failures.last_line(error)}.")
            else:
                peer.check(name, loader)
                notes += [peer.note] if peer.note else []
                loaders.append((loader, result))
    copy, limit = _set_up("plain copy", device, contenders.plain_copy, corpus.nbytes, sizes, device)

    for number in range(ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            notes.append(f"There was time for only {number} rounds; --all-rounds runs all {ROUNDS}.")
            break
        for loader, result in (*loaders, (copy, limit)):
            with failures.blamed_on(result.name):
                result.rates.append(measures.rate(loader, device))
    if training and sequence is not None:
        # All get the same shapes, for which the first pass builds the convolutions.
        for loader, result in (loaders[0], *loaders):
            loader.generator.manual_seed(0)
            with failures.blamed_on(result.name):
                result.waiting_share = measures.waiting_share(loader, *sequence, device)

    executor = executor_for(device)
    return Report(
        device=_runtime.device_name(device),
        executor=executor.name,
        executor_reason=executor.reason,
        threads=torch.get_num_threads(),
        torch_workers_tried=tried,
        gpuloader=ours,
        torch=best_torch[1],
        peers=[result for _, result in loaders[2:]],
        limit=limit,
        notes=notes,
        checked=contest.claim,
    )


def _set_up(name: str, device: torch.device, make: Callable[..., Contender], *args: Any) -> tuple[Contender, Result]:
    """A contender that one epoch has warmed, and what that took."""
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
    entrant: Entrant, device: torch.device, sizes: list[int], seconds: float, notes: list[str]
) -> tuple[tuple[Contender, Result], dict[int, float]]:
    """torch's loader at its fastest worker count, and the rate at each count tried."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    deadline = time.perf_counter() + seconds
    tried: dict[int, float] = {}
    # If time runs out, a worker for each of few cores has been tried.
    counts = [count for count in ((0, 2, 1) if cores < 4 else (0, 2, 4, 8, 16)) if count <= cores]
    for number, workers in enumerate(counts):
        if len(tried) > 1 and time.perf_counter() > deadline:
            notes.append(f"There was no time to try torch with these numbers of workers: {counts[number:]}.")
            break
        if shortage := failures.shared_memory_shortage(workers, sizes):
            notes.append(f"torch was not tried with {workers} workers: {shortage}.")
            continue
        with failures.blamed_on(name := f"torch, {workers} workers"):
            candidate = _set_up(name, device, entrant.make, workers)
            tried[workers] = measures.rate(candidate[0], device)
        if workers == max(tried, key=tried.__getitem__):
            best = candidate
    return best, dict(sorted(tried.items()))
