"""Timing gpuloader beside the other ways to load, once all are shown to give the same batches."""

import dataclasses
import functools
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits
from gpuloader._errors import DataError
from gpuloader._kernels.executors import executor_for
from gpuloader._tools.bench import measures
from gpuloader._tools.bench.contenders import PEERS, Contender, CopyLimit, Ours, Torch, Unsuited
from gpuloader._tools.bench.workloads import InMemory

ROUNDS = 7
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES = 10
_SHARE_TO_CHOOSE_WORKERS = 0.3
_C = TypeVar("_C", bound=Contender)


class Mismatch(Exception):
    """The loaders disagree, so timing them would mean nothing."""


@dataclasses.dataclass
class Result:
    """One loader's figures. Rates are over whole shuffled epochs."""

    name: str
    batches_per_second: float
    """In the best round."""
    median_batches_per_second: float
    worst_batches_per_second: float
    data_bytes: int
    peak_bytes: int | None
    """The growth of memory over the set-up and the first epoch."""
    setup_seconds: float
    """From the samples in memory to the first batch."""
    waiting_share: float | None
    """Of a small model's training step."""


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
    peers: list[Result]
    limit: Result
    ratio: float
    """gpuloader's best rate over torch's."""
    notes: list[str]

    @property
    def results(self) -> list[Result]:
        return [self.gpuloader, self.torch, *self.peers, self.limit]


class _Entry(Generic[_C]):
    """A contender that is set up and warm, and its figures so far."""

    def __init__(self, make: Callable[[], _C], device: torch.device) -> None:
        with measures.peak_growth(device) as growth:
            began = time.perf_counter()
            self.contender = make()
            batches = iter(self.contender)
            next(batches)
            _runtime.synchronize(device)
            self._setup = time.perf_counter() - began
            measures.rate(batches, device)
            self._peak = growth()
        self.rates: list[float] = []
        self.waiting: float | None = None

    def result(self) -> Result:
        rates = max(self.rates), statistics.median(self.rates), min(self.rates)
        return Result(self.contender.name, *rates, self.contender.nbytes, self._peak, self._setup, self.waiting)


def compare(
    corpus: InMemory, batch_size: int, device: torch.device, *, seconds: float = math.inf, training: bool = False
) -> Report:
    """After `seconds`, only the fewest rounds that show a spread are run. With `training`, a model is trained too."""
    deadline = time.perf_counter() + seconds
    sequence = next(((name, field.axis) for name, field in corpus.fields.items() if isinstance(field.axis, int)), None)
    if training and sequence is None:
        raise DataError("the training step needs a field with one ragged axis; name one with --axis")
    if training and sequence is not None and not all(sample[sequence[0]].numel() for sample in corpus.samples):
        raise DataError(f"the training step cannot take the empty samples of {sequence[0]!r}; leave them out")
    setting = corpus, batch_size, device
    notes: list[str] = []

    ours = _Entry(functools.partial(Ours, *setting), device)
    sizes = _check(ours.contender)
    _check(Torch(*setting))
    if len(sizes) < _FEWEST_BATCHES:
        notes.append("An epoch has so few batches that these rates show little but the cost of starting one.")
    theirs, tried = _best_torch(*setting, seconds * _SHARE_TO_CHOOSE_WORKERS, notes)
    peers = []
    for peer in PEERS:
        try:
            peers.append(_Entry(functools.partial(peer, *setting), device))
        except (Unsuited, RuntimeError) as error:  # A peer's own limits are no reason to give up.
            notes.append(f"Skipped {peer.name}: {_last_line(error)}.")
        else:
            _check(peers[-1].contender)
    limit = _Entry(functools.partial(CopyLimit, *setting, sizes), device)

    loaders: list[_Entry[Any]] = [ours, theirs, *peers]
    for number in range(ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            notes.append(f"There was time for only {number} rounds; --all-rounds runs all {ROUNDS}.")
            break
        for entry in (*loaders, limit):
            entry.rates.append(measures.rate(entry.contender, device))
    if training and sequence is not None:
        for entry in (ours, *loaders):  # All get the same shapes, for which the first pass builds the convolutions.
            entry.contender.generator.manual_seed(0)
            entry.waiting = measures.waiting_share(entry.contender, *sequence, device)

    executor = executor_for(device)
    return Report(
        device=_runtime.device_name(device),
        executor=executor.name,
        executor_reason=executor.reason,
        threads=torch.get_num_threads(),
        rounds=len(ours.rates),
        torch_workers=theirs.contender.workers,
        torch_workers_tried=tried,
        gpuloader=ours.result(),
        torch=theirs.result(),
        peers=[entry.result() for entry in peers],
        limit=limit.result(),
        ratio=max(ours.rates) / max(theirs.rates),
        notes=notes,
    )


def _check(contender: Contender) -> list[int]:
    """Hold an epoch to the hand-written collate, and return each batch's bytes."""
    contender.generator.manual_seed(0)
    order, corpus, sizes = contender.order(), contender.corpus, []
    contender.generator.manual_seed(0)
    for number, (indices, found) in enumerate(zip(order, contender, strict=True)):
        expected = corpus.expected([corpus[index] for index in indices.tolist()], found)
        if found.keys() != expected.keys():
            raise Mismatch(f"batch {number} of {contender.name} holds {list(found)}, not {list(expected)}")
        for name, value in expected.items():
            if not _equal(found[name], value, _runtime.CPU if name.endswith("_lengths") else contender.device):
                raise Mismatch(f"field {name!r} of batch {number} differs between {contender.name} and the collate")
        sizes.append(sum(value.nbytes for value in expected.values() if torch.is_tensor(value)))
    return sizes


def _equal(found: Any, expected: Any, device: torch.device) -> bool:
    if not torch.is_tensor(expected):
        return bool(found == expected)
    if (found.dtype, found.device, found.shape) != (expected.dtype, device, expected.shape):
        return False
    # As bits, since NaN equals nothing.
    return not found.numel() or torch.equal(as_bits(found.cpu().contiguous()), as_bits(expected))


def _best_torch(
    corpus: InMemory, batch_size: int, device: torch.device, seconds: float, notes: list[str]
) -> tuple[_Entry[Torch], dict[int, float]]:
    """torch's loader at its fastest worker count, and the rate at each count tried."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    deadline = time.perf_counter() + seconds
    tried: dict[int, float] = {}
    for workers in (count for count in ((0, 1, 2) if cores < 4 else (0, 2, 4, 8, 16)) if count <= cores):
        if len(tried) > 1 and time.perf_counter() > deadline:
            notes.append(f"There was no time to try torch with {workers} workers or more.")
            break
        try:
            candidate = _Entry(functools.partial(Torch, corpus, batch_size, device, workers), device)
            tried[workers] = measures.rate(candidate.contender, device)
        except RuntimeError as error:  # Most often, too little shared memory in a container.
            if not workers:
                raise
            notes.append(f"torch failed with {workers} workers: {_last_line(error)}")
            break
        if tried[workers] == max(tried.values()):
            best = candidate
    return best, tried


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
