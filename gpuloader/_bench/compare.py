"""Timing gpuloader beside torch's DataLoader, once both are shown to give the same batches."""

import dataclasses
import os
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._bench.workloads import InMemory
from gpuloader._dataset import GPUDataset
from gpuloader._dtypes import as_bits
from gpuloader._kernels.executors import executor_for
from gpuloader._loader import DataLoader

ROUNDS = 7
_SECONDS_TO_CHOOSE_WORKERS = 8
_SECONDS_FOR_ROUNDS = 8


class Mismatch(Exception):
    """The loaders disagree, so timing them would mean nothing."""


@dataclasses.dataclass
class Result:
    """One loader's figures. Rates are over whole shuffled epochs."""

    batches_per_second: float
    """In the best round."""
    median_batches_per_second: float
    data_bytes: int
    setup_seconds: float
    """From the samples in memory to the first batch."""


@dataclasses.dataclass
class Report:
    device: str
    executor: str
    executor_reason: str
    threads: int
    rounds: int
    torch_workers: int
    torch_workers_tried: dict[int, float]
    """Batches a second at each worker count, in one epoch."""
    gpuloader: Result
    torch: Result
    ratio: float
    notes: list[str]


class _Torch:
    """torch's loader, followed by the copy to the device that a training loop would make."""

    def __init__(self, corpus: InMemory, batch_size: int, workers: int, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator()
        self.loader = torch.utils.data.DataLoader(
            corpus,
            batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=corpus.collate,
            pin_memory=device.type == "cuda",
            generator=self.generator,
            persistent_workers=workers > 0,
        )

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for batch in self.loader:
            if self.device.type != "cpu":
                for name, value in batch.items():
                    if torch.is_tensor(value) and not name.endswith("_lengths"):
                        batch[name] = value.to(self.device, non_blocking=True)
            yield batch


def compare(corpus: InMemory, batch_size: int, device: torch.device) -> Report:
    began = time.perf_counter()
    data = GPUDataset(corpus.samples, corpus.fields, device=device, progress=False)
    generator = torch.Generator()
    ours = DataLoader(data, batch_size, shuffle=True, generator=generator)
    our_setup = _first_batch(ours, device, began)

    plain = _Torch(corpus, batch_size, 0, device)
    generator.manual_seed(0)
    plain.generator.manual_seed(0)
    check_equal(ours, plain)

    notes: list[str] = []
    theirs, their_setup, tried = _best_torch(corpus, batch_size, device, notes)
    our_rates: list[float] = []
    their_rates: list[float] = []
    deadline = time.perf_counter() + _SECONDS_FOR_ROUNDS
    while len(our_rates) < ROUNDS and (not our_rates or time.perf_counter() < deadline):
        our_rates.append(_rate(ours, device))
        their_rates.append(_rate(theirs, device))

    executor = executor_for(device)
    return Report(
        device=_runtime.device_name(device),
        executor=executor.name,
        executor_reason=executor.reason,
        threads=torch.get_num_threads(),
        rounds=len(our_rates),
        torch_workers=theirs.loader.num_workers,
        torch_workers_tried=tried,
        gpuloader=Result(max(our_rates), statistics.median(our_rates), data.nbytes, our_setup),
        torch=Result(max(their_rates), statistics.median(their_rates), corpus.nbytes, their_setup),
        ratio=max(our_rates) / max(their_rates),
        notes=notes,
    )


def check_equal(ours: Iterable[Mapping[str, Any]], theirs: Iterable[Mapping[str, Any]]) -> None:
    for number, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        if list(found) != list(expected):
            raise Mismatch(f"batch {number} holds {list(found)}, but torch's holds {list(expected)}")
        for name, value in expected.items():
            if not _equal(found[name], value):
                raise Mismatch(f"field {name!r} of batch {number} differs from torch's")


def _equal(found: Any, expected: Any) -> bool:
    if not torch.is_tensor(expected):
        return bool(found == expected)
    if (found.dtype, found.device, found.shape) != (expected.dtype, expected.device, expected.shape):
        return False
    return not found.numel() or torch.equal(as_bits(found), as_bits(expected))  # As bits, since NaN equals nothing.


def _best_torch(
    corpus: InMemory, batch_size: int, device: torch.device, notes: list[str]
) -> tuple[_Torch, float, dict[int, float]]:
    """torch's loader at its fastest worker count, its set-up time, and the rate at each count tried."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    deadline = time.perf_counter() + _SECONDS_TO_CHOOSE_WORKERS
    tried: dict[int, float] = {}
    for workers in (count for count in (0, 2, 4, 8, 16) if count <= cores):
        began = time.perf_counter()
        if began > deadline:
            notes.append(f"There was no time to try torch with {workers} workers or more.")
            break
        candidate = _Torch(corpus, batch_size, workers, device)
        try:
            setup = _first_batch(candidate, device, began)
            tried[workers] = _rate(candidate, device)
        except RuntimeError as error:  # Most often, too little shared memory in a container.
            if not workers:
                raise
            notes.append(f"torch failed with {workers} workers: {str(error).strip().splitlines()[-1]}")
            break
        if tried[workers] == max(tried.values()):
            best = candidate, setup
    return *best, tried


def _first_batch(loader: Iterable[Any], device: torch.device, began: float) -> float:
    """Seconds from `began` to the first batch. The rest of the epoch runs too, as a warm-up."""
    batches = iter(loader)
    next(batches)
    _runtime.synchronize(device)
    seconds = time.perf_counter() - began
    _rate(batches, device)
    return seconds


def _rate(loader: Iterable[Any], device: torch.device) -> float:
    _runtime.synchronize(device)
    began, count = time.perf_counter(), 0
    for _ in loader:
        count += 1
    _runtime.synchronize(device)
    return count / (time.perf_counter() - began)
