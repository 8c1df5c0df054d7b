"""Batch sources turn each entry of an epoch into a batch. Here are the two for resident data."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader

from gpuloader import _runtime
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import NO_INFO, BatchInfo, Request
from gpuloader._order.sampled import WorkerDraws
from gpuloader._pipeline.collation import Collation
from gpuloader._storage.view import View

StartOrder: TypeAlias = Callable[[], Iterator[Any]]
"""Starts the epoch's order from where it is to resume. torch may do so twice."""


class BatchSource:
    """A loader chooses one when it is built. `fetch` may run ahead of `deliver`, and in other processes."""

    collation: Collation | None = None
    """None where the batches are those of torch's loader."""
    may_run_ahead = True
    """False where fetching runs the user's dataset in this process, which torch does only on demand."""

    def fetch(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[tuple[Any, Any]]:
        """For each batch of one epoch, its indices if they are known, and what `deliver` needs.

        Unlike a generator, the iterator must carry on after it has raised.
        """
        raise NotImplementedError

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo]:
        """The batch on its devices, before any transform."""
        raise NotImplementedError

    def uses_cuda(self) -> bool:
        return self.prefetch_device() is not None

    def prefetch_device(self) -> torch.device | None:
        """The GPU that `deliver` copies to, if running it early on a side stream would help."""
        return None

    def can_prefetch(self, fetched: Any) -> bool:
        return True


class _ResidentSource(BatchSource):
    def __init__(self, collation: Collation | None, view_of: Callable[[Any], View], draws: WorkerDraws | None) -> None:
        """`view_of` finds the stored samples behind a dataset, which a `Subset` may change between epochs."""
        self.collation, self._view_of, self._draws = collation, view_of, draws

    def _start(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[Any]:
        return start() if self._draws is None else self._draws.start(start, loader.generator)


class GatherSource(_ResidentSource):
    """One gather for each batch. No sample is ever made."""

    _gatherer = Gatherer(())

    def fetch(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[tuple[Any, Any]]:
        batches, view = self._start(loader, start), self._view_of(loader.dataset)
        if self._gatherer.stores != view.stores:
            self._gatherer = Gatherer(view.stores)
        return zip(batches, itertools.repeat((view, self._gatherer)))

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo]:
        view, gatherer = fetched
        return gatherer.batch(view.locate(indices), request)  # type: ignore[no-any-return]

    def uses_cuda(self) -> bool:
        return self._gatherer.bound()[0].uses_cuda

    def prefetch_device(self) -> torch.device | None:
        program, inputs = self._gatherer.bound()
        return first_gpu(program.fed_from_host(inputs))


class SampleSource(_ResidentSource):
    """Makes the samples in this process, for a subclass that changes them or a `collate_fn` of the user's."""

    def fetch(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[tuple[Any, Any]]:
        return zip(self._start(loader, start), itertools.repeat((loader, self._view_of(loader.dataset))))

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo]:
        loader, view = fetched
        for store in view.stores:
            store.upload()
        batched = loader.batch_sampler is not None
        samples = _samples(loader.dataset, as_list(indices)) if batched else loader.dataset[indices]
        if self.collation is None:
            return loader.collate_fn(samples), NO_INFO
        prepared = self.collation.collator.prepare(samples)
        request = request._replace(sample_indices=view.locate(indices) if batched else None)
        return self.collation.collator.finish(prepared, request)


def _samples(dataset: Any, indices: Any) -> Any:
    """What torch would hand to `collate_fn`, but always with the samples made."""
    fetch_all = getattr(dataset, "__getitems__", None)
    samples = fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
    return list(samples) if isinstance(samples, list) else samples


def as_list(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices


def first_gpu(devices: list[torch.device]) -> torch.device | None:
    return next(filter(_runtime.is_cuda, devices), None)
