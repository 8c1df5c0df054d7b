"""The feed of any dataset that is not resident: torch's own loader and workers."""

import collections
import operator
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from gpuloader import _runtime
from gpuloader._collate.collate import Collate
from gpuloader._collate.turn import Turn
from gpuloader._loading import exits
from gpuloader._loading.feed import Flow, Start, as_list, first_gpu
from gpuloader._types import Ints


class Fetched:
    """Leaves fetching to a loader of torch's, which is told where to start and whose indices we keep track of."""

    def __init__(self, collate: Collate | None) -> None:
        """With `collate`, workers pack and this process pads. Without, the batches are torch's own."""
        self._collate = collate
        self._persistent: tuple[DataLoader[Any], _Relay] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_persistent": None}

    def open(self, loader: DataLoader[Any], start: Start, size: Sized) -> Flow:
        collate = self._collate
        gpu = None if collate is None else first_gpu(_devices_of(collate))
        inner, relay = self._persistent or self._inner(loader, gpu)
        if loader.persistent_workers:
            self._persistent = inner, relay
        relay.start, relay.size = start, size
        if gpu is not None and loader.num_workers:
            with _runtime.on_device(gpu):  # Else the pinning thread would make a context on GPU 0.
                fetched = iter(inner)
            exits.stop_at_exit(fetched)
        else:
            if gpu is not None:
                torch.empty(1, device=gpu)  # torch pins in a context that exists, or else makes one on GPU 0.
            fetched = iter(inner)
        items = _Paired(fetched, relay.sent, getattr(loader, "in_order", True))
        if collate is None:
            return Flow(items, lambda indices, batch, turn: batch)
        dataset = loader.dataset
        pins_outputs = loader.pin_memory and gpu is None and _runtime.is_cuda(_runtime.concrete(None))

        def finish(indices: Any, packed: Any, turn: Turn) -> Any:
            turn.sample_indices = _underlying(dataset, indices)
            batch = collate.steps.finish(packed, turn, collate.shaping)
            return batch.pin_memory() if pins_outputs and hasattr(batch, "pin_memory") else batch

        return Flow(items, finish, lambda: gpu, collate, may_run_ahead=loader.num_workers > 0)

    def _inner(self, loader: DataLoader[Any], gpu: torch.device | None) -> tuple[DataLoader[Any], "_Relay"]:
        relay = _Relay()
        names = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "generator")
        options = {name: getattr(loader, name) for name in (*names, "prefetch_factor", "persistent_workers")}
        if isinstance(loader.dataset, IterableDataset):
            options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
        else:
            options.update(
                {"batch_size": None, "sampler": relay} if loader.batch_sampler is None else {"batch_sampler": relay}
            )
        if not getattr(loader, "in_order", True):
            options["in_order"] = False
        if self._collate is None:
            options.update(collate_fn=loader.collate_fn, pin_memory=loader.pin_memory)
            options.update(pin_memory_device=loader.pin_memory_device)
        else:
            options.update(collate_fn=self._collate.steps.pack, pin_memory=gpu is not None)
        return _Inner(loader.dataset, **options), relay


class _Inner(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """The user's loader has already given this advice."""


def _underlying(dataset: Any, indices: Any) -> Ints | None:
    """A batch's indices in the dataset under any subsets, as a resident one reports them, if they are integers."""
    if not isinstance(indices, list | tuple | range | torch.Tensor) or getattr(indices, "ndim", 1) != 1:
        return None
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    try:
        return np.fromiter(map(operator.index, indices), np.int64)
    except TypeError:
        return None


def _devices_of(collate: Collate) -> list[torch.device]:
    named = [field.device for field in collate.steps.fields.values() if field.device is not None]
    devices = [collate.steps.device, *(_runtime.existing_device(device, "a field") for device in named)]
    return [_runtime.concrete(device) for device in devices]


class _Relay:
    """The inner loader's sampler."""

    start: Start
    size: Sized

    def __init__(self) -> None:
        self.sent: collections.deque[Any] = collections.deque()

    def __len__(self) -> int:
        return len(self.size)

    def __iter__(self) -> Iterator[Any]:
        sent: collections.deque[Any] = collections.deque()
        self.sent = sent
        return (sent.append(indices) or indices for indices in map(as_list, self.start()))  # type: ignore[func-returns-value]


class _Paired:
    """What torch fetched, with the indices that it was fetched for. It carries on after a batch fails."""

    def __init__(self, fetched: Iterator[Any], sent: collections.deque[Any], in_order: bool) -> None:
        self._fetched, self._sent, self._in_order = fetched, sent, in_order

    def __iter__(self) -> "_Paired":
        return self

    def __next__(self) -> tuple[Any, Any]:
        try:
            fetched = next(self._fetched)
        finally:
            indices = self._sent.popleft() if self._sent else None
        return indices if self._in_order else None, fetched
