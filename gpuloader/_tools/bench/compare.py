"""Timing gpuloader beside the other ways to load, once all are shown to give the same batches."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits
from gpuloader._errors import DataError
from gpuloader._kernels.executors import executor_for
from gpuloader._tools.bench import augmentation, contenders, failures, measures
from gpuloader._tools.bench.contenders import Contender
from gpuloader._tools.bench.report import Report, Result
from gpuloader._tools.bench.workloads import InMemory

ROUNDS = 7
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES = 10
_SHARE_TO_CHOOSE_WORKERS = 0.3
_DISAGREE = "the loaders disagree"


def compare(
    corpus: InMemory, batch_size: int, device: torch.device, *, seconds: float = math.inf, training: bool = False
) -> Report:
    """After `seconds`, only the fewest rounds that show a spread are run. With `training`, a model is trained too."""
    deadline = time.perf_counter() + seconds
    sequence = next(iter(corpus.axes.items()), None)
    if training and sequence is None:
        raise DataError("the training step needs a field with one ragged axis; name one with --axis")
    if training and sequence is not None and not all(sample[sequence[0]].numel() for sample in corpus.samples):
        raise DataError(f"the training step cannot take the empty samples of {sequence[0]!r}; leave them out")
    setting = corpus, batch_size, device
    notes: list[str] = []

    loader, ours = _set_up("gpuloader", device, contenders.ours, *setting)
    sizes = _check(ours.name, loader, *setting)
    _check("torch, 0 workers", contenders.torch_loader(*setting), *setting)
    if corpus.augmented:
        notes.append(f"Masks are random, so batches were compared outside them, to within {augmentation.TOLERANCE}.")
    if len(sizes) < _FEWEST_BATCHES:
        notes.append("An epoch has so few batches that these rates show little but the cost of starting one.")
    best_torch, tried = _best_torch(*setting, sizes, seconds * _SHARE_TO_CHOOSE_WORKERS, notes)
    loaders = [(loader, ours), best_torch]
    for name, make in contenders.PEERS.items():
        with failures.blamed_on(name):
            try:
                loader, result = _set_up(name, device, make, *setting)
            except RuntimeError as error:
                if not failures.is_a_limit(error):
                    raise
                notes.append(f"Skipped {name}: {failures.last_line(error)}.")
            else:
                _check(name, loader, *setting)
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


def _check(name: str, contender: Contender, corpus: InMemory, batch_size: int, device: torch.device) -> list[int]:
    """Hold an epoch to the hand-written collate, and return each batch's bytes."""
    order, sizes = contenders.shuffled(len(corpus), batch_size, torch.Generator().manual_seed(0)), []
    contender.generator.manual_seed(0)
    for number, (indices, found) in enumerate(zip(order, contender, strict=True)):
        expected = corpus.expected([corpus[index] for index in indices.tolist()], found)
        if found.keys() != expected.keys():
            raise DataError(f"{_DISAGREE}: batch {number} of {name} holds {list(found)}, not {list(expected)}")
        for field, value in expected.items():
            if not _equal(
                found[field], value, _runtime.CPU if field.endswith("_lengths") else device, corpus.augmented
            ):
                raise DataError(
                    f"{_DISAGREE}: field {field!r} of batch {number} differs between {name} and the collate"
                )
        sizes.append(sum(value.nbytes for value in expected.values() if torch.is_tensor(value)))
    return sizes


def _equal(found: Any, expected: Any, device: torch.device, rounded: bool) -> bool:
    if not torch.is_tensor(expected):
        return bool(found == expected)
    if (found.dtype, found.device, found.shape) != (expected.dtype, device, expected.shape):
        return False
    if rounded and expected.is_floating_point():
        return torch.allclose(found.cpu(), expected, rtol=0, atol=augmentation.TOLERANCE)
    # As bits, since NaN equals nothing.
    return not found.numel() or torch.equal(as_bits(found.cpu().contiguous()), as_bits(expected))


def _best_torch(
    corpus: InMemory, batch_size: int, device: torch.device, sizes: list[int], seconds: float, notes: list[str]
) -> tuple[tuple[Contender, Result], dict[int, float]]:
    """torch's loader at its fastest worker count, and the rate at each count tried."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    deadline = time.perf_counter() + seconds
    tried: dict[int, float] = {}
    for workers in (count for count in ((0, 1, 2) if cores < 4 else (0, 2, 4, 8, 16)) if count <= cores):
        if len(tried) > 1 and time.perf_counter() > deadline:
            notes.append(f"There was no time to try torch with {workers} workers or more.")
            break
        if shortage := failures.shared_memory_shortage(workers, sizes):
            notes.append(f"torch was not tried with {workers} workers or more: {shortage}.")
            break
        with failures.blamed_on(name := f"torch, {workers} workers"):
            candidate = _set_up(name, device, contenders.torch_loader, corpus, batch_size, device, workers)
            tried[workers] = measures.rate(candidate[0], device)
        if workers == max(tried, key=tried.__getitem__):
            best = candidate
    return best, tried
