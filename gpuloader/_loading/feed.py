"""What an iterator asks of the place that its batches come from."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader

from gpuloader import _runtime
from gpuloader._collate.collate import Collate
from gpuloader._collate.turn import Turn

Start = Callable[[], Iterator[Any]]
"""Starts the sampler."""


class Flow(NamedTuple):
    """One epoch of a feed."""

    items: Iterator[tuple[Any, Any]]
    """For each batch, its indices if they are known, and what was fetched for it."""
    make: Callable[[Any, Any, Turn], Any]
    """The batch of such an item."""
    side_device: Callable[[], torch.device | None] = lambda: None
    """The GPU that `make` copies to, if running it early on a side stream would help."""
    collate: Collate | None = None
    """Whose transform is still to be applied."""
    may_run_ahead: bool = True
    """False where taking an item runs the user's dataset in this process, which torch does only on demand."""


class Feed(Protocol):
    def open(self, loader: DataLoader[Any], start: Start, size: Sized) -> Flow: ...


def as_list(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices


def first_gpu(devices: list[torch.device]) -> torch.device | None:
    return next(filter(_runtime.is_cuda, devices), None)
