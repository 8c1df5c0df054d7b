"""Where an epoch's batches come from: gathers from a resident dataset, or torch's own loader and workers."""

import collections
import itertools
import operator
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from gpuloader import _runtime
from gpuloader._collate.collate import Collate
from gpuloader._collate.shaping import Turn
from gpuloader._loading import exits, members
from gpuloader._sampling.torch_order import draw_seed
from gpuloader._types import Ints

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


class Resident:
    """Starts no workers, but moves the random state as they would have."""

    def __init__(self, loader: DataLoader[Any], *, seeded: bool) -> None:
        self._draws = not seeded
        self._read_ahead = 0 if seeded else loader.num_workers * (loader.prefetch_factor or 0)
        self._draws_once = loader.persistent_workers

    def open(self, loader: DataLoader[Any], start: Start, size: Sized) -> Flow:
        batches = start()
        if self._draws:
            draw_seed(loader.generator)  # torch's seed for its workers, drawn even when it has none.
            self._draws = not self._draws_once
            if self._read_ahead:  # As it starts workers, torch starts the sampler over.
                batches = start()
        if self._read_ahead:
            batches = _running_ahead(batches, collections.deque(itertools.islice(batches, self._read_ahead)))

        dataset, collate_fn, batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None
        view = members.view_of(dataset)
        items = zip(batches, itertools.repeat(None))
        if not isinstance(collate_fn, Collate):
            return Flow(items, lambda indices, _, turn: collate_fn(_fetch(dataset, indices, batched)))
        collate = collate_fn

        def gather(indices: Any, _: None, turn: Turn) -> Any:
            return view.engine().batch(view.locate(indices), turn, collate.shaping)

        def fetch_and_collate(indices: Any, _: None, turn: Turn) -> Any:
            fetched = collate.steps.pack(_fetch(dataset, indices, batched))
            turn.sample_indices = view.locate(indices) if batched else None
            return collate.steps.finish(fetched, turn, collate.shaping)

        if batched and collate.serves(view) and members.is_unchanged(dataset):
            return Flow(items, gather, lambda: _first_gpu(view.engine().fed_from_host), collate)
        return Flow(items, fetch_and_collate, collate=collate)


def _running_ahead(batches: Iterator[Any], queue: collections.deque[Any]) -> Iterator[Any]:
    while queue:
        queue.extend(itertools.islice(batches, 1))
        yield queue.popleft()


def _fetch(dataset: Any, indices: Any, batched: bool) -> Any:
    """What torch would hand to `collate_fn`, but always with the samples made."""
    for member in members.members(dataset):
        member.upload()
    if not batched:
        return dataset[indices]
    fetch_all = getattr(dataset, "__getitems__", None)
    samples = fetch_all(_plain(indices)) if fetch_all else [dataset[index] for index in _plain(indices)]
    return list(samples) if isinstance(samples, list) else samples


def _plain(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices


def _first_gpu(devices: list[torch.device]) -> torch.device | None:
    return next(filter(_runtime.is_cuda, devices), None)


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
        gpu = None if collate is None else _first_gpu(_devices_of(collate))
        inner, relay = self._persistent or self._inner(loader, gpu)
        if loader.persistent_workers:
            self._persistent = inner, relay
        relay.start, relay.size = start, size
        fetched = iter(inner)
        if gpu is not None and loader.num_workers:
            exits.stop_at_exit(fetched)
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
        return (sent.append(indices) or indices for indices in map(_plain, self.start()))  # type: ignore[func-returns-value]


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
