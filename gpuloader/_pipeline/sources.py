"""`BatchSource`, which turns indices into batches, and the two batch sources for resident data."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from gpuloader import _runtime
from gpuloader._errors import DataError, add_note
from gpuloader._field import PADDING, given
from gpuloader._gather.buffers import ReusedBuffers
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._gather.samples import SampleGatherer
from gpuloader._gather.view import View
from gpuloader._order.sampled import WorkerDraws
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.prefetch import Prefetcher
from gpuloader._pipeline.read_ahead import ReadAhead, spans_in
from gpuloader._schema.schema import Schema
from gpuloader._storage import pages

StartOrder: TypeAlias = Callable[[], Iterator[Any]]
"""Starts an epoch's order, from the first batch that has not been delivered. torch may start an order twice."""

_ONLY_TENSORS = (
    "a GPUDataset gives a collate_fn tensors on its device, also where the source had numpy arrays, lists or numbers"
)


class BatchSource:
    """Makes a loader's batches from their indices. `fetch` may run ahead of `deliver`, and in other processes."""

    may_run_ahead = True
    """False where fetching runs the user's dataset in this process, which torch does only on demand."""
    view: View | None = None
    """The stored samples of the epoch that began last."""
    buffers: ReusedBuffers | None = None
    """Where batches are written, with `reuse_buffers=True`."""

    def __init__(self, collation: Collation | None) -> None:
        """`collation` is None where the batches are those that torch's loader would give."""
        self.collation, self.prefetcher = collation, Prefetcher()

    def fetch(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[Any]:
        """Start an epoch, as its iterator is made. Unlike a generator, the result must carry on after it has raised."""
        raise NotImplementedError

    def begin(
        self,
        loader: DataLoader[Any],
        fetched: Iterator[Any],
        request: Request,
        first: int,
        foreseeable: int,
        shard: View | None,
    ) -> Iterator[tuple[Any, Any]]:
        """Return, for each batch from position `first`, its indices if they are known and what `deliver` needs.

        The iterator calls this at an epoch's first batch. Positions below `foreseeable` may be taken early.
        With `shard=True`, the batches come from this rank's `shard`.
        """
        return fetched

    def aside(
        self, loader: DataLoader[Any], batches: list[Any], request: Request, shard: View | None
    ) -> tuple["BatchSource", Iterator[tuple[Any, Any]]]:
        """Fetch `batches` outside any epoch. Return the batch source that delivers them, and what `begin` would."""
        return self, self.begin(loader, iter(batches), request, 0, 0, shard)

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo | None]:
        """Return the batch on its devices, before any transform, and what the gather knows of the batch."""
        raise NotImplementedError

    def uses_cuda(self) -> bool:
        return self.prefetch_device() is not None

    def prefetch_device(self) -> torch.device | None:
        """Return the GPU that `deliver` copies to, if delivering early on a side stream would help."""
        return None

    def can_prefetch(self, fetched: Any) -> bool:
        """Tell whether this particular batch may be delivered on a side stream."""
        return True


class _ResidentSource(BatchSource):
    _gatherer_class: type[Gatherer | SampleGatherer]

    def __init__(
        self, collation: Collation | None, view_of: Callable[[Any], View], draws: WorkerDraws | None, unchanged: bool
    ) -> None:
        """`view_of` finds the stored samples behind a dataset, which a `Subset` may change between epochs.

        The samples are `unchanged` if the datasets are alike, and no subclass fetches samples in a way of its own.
        """
        super().__init__(collation)
        self._view_of, self._draws, self._unchanged = view_of, draws, unchanged
        self._gatherer: Any = None
        self._read_ahead = ReadAhead()

    def __getstate__(self) -> dict[str, Any]:
        # The gatherer and the view may be over shards, which a copy takes from its own stores.
        return {**vars(self), "_gatherer": None, "view": None}

    def fetch(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[Any]:
        return start() if self._draws is None else self._draws.start(start, loader.generator)

    def begin(
        self,
        loader: DataLoader[Any],
        fetched: Iterator[Any],
        request: Request,
        first: int,
        foreseeable: int,
        shard: View | None,
    ) -> Iterator[tuple[Any, Any]]:
        view = self.view = shard or self._view_of(loader.dataset)
        if self._gatherer is None or self._gatherer.members != view.members:
            self._gatherer = self._gatherer_class(view.members, view.schema)
        entries = zip(fetched, itertools.repeat((loader, view, self._gatherer)))
        if not (pages.CAN_ASK and any(member.store.mapped for member in self._gatherer.members)):
            return entries
        foreseeable -= 0 if self._draws is None else self._draws.read_ahead
        return self._read_ahead.over(entries, first, foreseeable, functools.partial(_spans, request))


def _spans(request: Request, entry: tuple[Any, Any], position: int) -> list[pages.Spans]:
    indices, (_, view, gatherer) = entry
    return spans_in(view, gatherer if isinstance(gatherer, Gatherer) else None, request, indices, position)


class GatherSource(_ResidentSource):
    """Makes each batch with one gather, and never makes a sample."""

    _gatherer_class = Gatherer

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo | None]:
        _, view, gatherer = fetched
        program, bound = gatherer.ready()
        if view.numbers is not None:
            request = request._replace(sample_indices=view.numbers)
        return program.run(bound, view.locate(indices), request)  # type: ignore[no-any-return]

    def uses_cuda(self) -> bool:
        return bool(self._gatherer.ready()[0].uses_cuda)

    def prefetch_device(self) -> torch.device | None:
        program, bound = self._gatherer.ready()
        return first_gpu(program.fed_from_host(bound))


class SampleSource(_ResidentSource):
    """Makes the samples in this process, for a subclass that changes them or a `collate_fn` of the user's."""

    _gatherer_class = SampleGatherer
    _has_collated = False

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo | None]:
        loader, view, gatherer = fetched
        batched, padded_before = loader.batch_sampler is not None, PaddingCollator.batches_made
        if batched and self._unchanged:
            samples = gatherer.samples(view.locate(indices))
        elif self._unchanged and is_list(indices):  # To torch, a dataset that is given a list makes the batch.
            samples = gatherer.padded.batch(view.locate(indices))[0]
        else:
            for member in view.members:
                member.upload()
            samples = _samples(loader.dataset, as_list(indices)) if batched else loader.dataset[indices]
        try:
            collated = (
                loader.collate_fn(samples) if self.collation is None else self.collation.collator.prepare(samples)
            )
        except (AttributeError, KeyError, TypeError) as error:
            if self._unchanged:
                add_note(error, _ONLY_TENSORS)
            raise
        delivered: tuple[Any, BatchInfo | None] = collated, None
        if self.collation is not None:
            numbers = view.locate(indices) if batched else None
            request = request._replace(sample_indices=numbers if view.numbers is None else view.numbers[numbers])
            delivered = self.collation.collator.finish(collated, request)
        if batched and not self._has_collated and PaddingCollator.batches_made == padded_before:
            _refuse_unused_options(view.schema, samples, delivered[0])
        self._has_collated = True
        return delivered


def _refuse_unused_options(schema: Schema, samples: Any, batch: Any) -> None:
    """Raise if a `collate_fn` of the user's has padded `samples` itself, though the dataset has padding options."""
    unused = [
        f"{option} of {name!r}" for name, field in schema.fields.items() for option in given(field) if option in PADDING
    ]
    unused += ["outputs"] * (schema.outputs is not None)
    # Samples that are handed on whole, as by `collate_fn=list`, may yet be given to `collate`.
    leaves = pytree.tree_leaves(batch) if unused else []
    if any(map(_may_be_padded, leaves)) and not set(map(id, pytree.tree_leaves(samples))) <= set(map(id, leaves)):
        raise DataError(
            f"the loader's collate_fn does its own padding, so the dataset's {', '.join(unused)} would have no effect. "
            "Drop the collate_fn, or have it call dataset.collate(samples). To keep it as it is, build the dataset "
            "without those options, or give it to torch's own DataLoader."
        )


def _may_be_padded(value: Any) -> bool:
    """Tell whether a value of a batch may hold padded arrays. An object of the user's may hold anything."""
    return not isinstance(value, str | bytes | int | float | os.PathLike | None) and getattr(value, "ndim", 2) > 1


def _samples(dataset: Any, indices: Any) -> Any:
    """Return what torch would hand to `collate_fn`, but always with the samples made."""
    fetch_all = dataset.__getitems__ if hasattr(type(dataset), "__getitems__") else None  # A proxy's is not its own.
    samples = fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
    return list(samples) if isinstance(samples, list) else samples


def is_list(indices: Any) -> bool:
    """Tell whether what a sampler gave is several indices, and not one."""
    return isinstance(indices, list | tuple | range) or getattr(indices, "ndim", 0) == 1


def as_list(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices


def first_gpu(devices: list[torch.device]) -> torch.device | None:
    return next(filter(_runtime.is_cuda, devices), None)
