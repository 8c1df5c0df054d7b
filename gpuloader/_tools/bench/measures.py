"""Clocks and memory gauges that wait for the device."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from gpuloader import _runtime

_STEPS = 16


def rate(batches: Iterable[Any], device: torch.device) -> float:
    """Consume `batches`, and return how many came each second."""
    _runtime.synchronize(device)
    began, count = time.perf_counter(), 0
    for _ in batches:
        count += 1
    _runtime.synchronize(device)
    return count / (time.perf_counter() - began)


@contextlib.contextmanager
def peak_growth(device: torch.device = _runtime.CPU) -> Iterator[Callable[[], int | None]]:
    """Yield a function that tells how far memory has peaked above where it was, if that can be known.

    On a GPU that is torch's allocations. On Linux's CPU it is this process's resident pages, so it leaves out
    workers, and memory that was freed earlier and is used again.
    """
    if _runtime.is_cuda(device):
        yield _runtime.watch_peak(device)
        return
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _status("VmRSS")
    except OSError:
        yield lambda: None
    else:
        yield lambda: max(0, _status("VmHWM") - before)


def _status(key: str) -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return int(line.split()[1]) * 1024


def waiting_fraction(loader: Iterable[Mapping[str, Any]], name: str, axis: int, device: torch.device) -> float:
    """Train two small convolutions on field `name`, and return the fraction of a step spent waiting for its batch."""
    layers = torch.nn.LazyConv1d(64, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv1d(64, 64, 3, padding=1)
    model, optimizer = torch.nn.Sequential(*layers).to(device), None
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    waits, steps = [], []
    for _ in range(_STEPS):
        began = time.perf_counter()
        sequence = next(epochs)[name]
        _runtime.synchronize(device)
        waits.append(time.perf_counter() - began)
        inputs = sequence.movedim(1 + axis % (sequence.ndim - 1), -1)
        loss = model(inputs.reshape(len(inputs), -1, inputs.shape[-1]).float()).tanh().mean()
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-6)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        _runtime.synchronize(device)
        steps.append(time.perf_counter() - began)
    return sum(waits[1:]) / sum(steps[1:])  # The first step builds the model.
