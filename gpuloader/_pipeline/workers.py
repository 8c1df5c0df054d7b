"""The batch source of any dataset that is not resident: torch's own loader and workers."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._gather.view import View
from gpuloader._order.plan import Pieces
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.corpus import Corpus, CorpusReader, locate
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.sources import BatchSource, StartOrder, as_list, first_gpu, is_list
from gpuloader._types import Ints


class WorkerSource(BatchSource):
    """Has an inner loader of torch's fetch the samples, in the order and from the position that it is given."""

    def __init__(self, collation: Collation | None, inner_class: Any, corpus: Corpus | None) -> None:
        """With a `collation`, workers prepare and this process finishes. Without, the batches are torch's own."""
        super().__init__(collation)
        self._inner_class, self._corpus = inner_class, None if collation is None else corpus
        self._persistent: tuple[Any, _RelaySampler] | None = None
        self._gpu: torch.device | None = None
        self._dataset: Any = None
        self._firsts: dict[int, int] = {}
        self._pins_batches = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_persistent": None}

    def fetch(self, loader: DataLoader[Any], start: StartOrder) -> Iterator[tuple[Any, Any]]:
        gpu = self._gpu = None if self.collation is None else first_gpu(_devices_of(self.collation))
        self._dataset, self.may_run_ahead = loader.dataset, loader.num_workers > 0
        self._firsts = _firsts(loader.dataset) if self.collation is not None else {}
        self._pins_batches = loader.pin_memory and gpu is None and _runtime.is_cuda(_runtime.concrete(None))
        inner, relay = self._persistent or self._inner(loader)
        if loader.persistent_workers:
            self._persistent = inner, relay
        relay.start = start
        if gpu is not None and not loader.num_workers:
            torch.empty(1, device=gpu)  # torch pins in a context that exists, or else makes one on GPU 0.
        # A pinning thread takes the current device, and would otherwise make a context on GPU 0.
        with _runtime.on_device(gpu) if gpu is not None and loader.num_workers else contextlib.nullcontext():
            fetched = inner.iterator_for(loader)
        return _WithIndices(fetched, relay.sent, getattr(loader, "in_order", True))

    def aside(
        self, loader: DataLoader[Any], batches: list[Any], request: Request, shard: View | None
    ) -> tuple[BatchSource, Iterator[tuple[Any, Any]]]:
        twin = object.__new__(type(loader))  # Its workers are its own, and draw their seeds from torch's state.
        vars(twin).update(vars(loader), generator=None, persistent_workers=False, in_order=True)
        source = copy.copy(self)
        return source, source.fetch(twin, lambda: iter(batches))

    def deliver(self, indices: Any, fetched: Any, request: Request) -> tuple[Any, BatchInfo | None]:
        if self.collation is None:
            return fetched, None
        request = request._replace(sample_indices=_underlying(self._dataset, indices, self._firsts))
        if self._pins_batches:  # Pinning copies the outputs, so they must be written.
            request = request._replace(defers_writing=False, left_in_columns=())
        try:
            batch, info = self.collation.collator.finish(fetched, request)
        except DataError:
            if self._corpus is not None and is_list(indices):  # The cause may be a line of a manifest.
                self._corpus.check_durations(indices)
            raise
        return batch.pin_memory() if self._pins_batches and hasattr(batch, "pin_memory") else batch, info

    def prefetch_device(self) -> torch.device | None:
        return self._gpu

    def can_prefetch(self, fetched: Any) -> bool:
        """Tell whether the batch is all on the host. A dataset's own GPU work belongs to the consumer's stream."""
        return bool(fetched.on_host)

    def _inner(self, loader: DataLoader[Any]) -> tuple[Any, "_RelaySampler"]:
        relay = _RelaySampler()
        names = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "generator")
        options = {name: getattr(loader, name) for name in (*names, "prefetch_factor", "persistent_workers")}
        if isinstance(loader.dataset, IterableDataset):
            options.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
        elif loader.batch_sampler is None:
            options.update(batch_size=None, sampler=relay)
        else:
            options.update(batch_sampler=relay)
        if not getattr(loader, "in_order", True):
            options["in_order"] = False
        if self.collation is None:
            options.update(collate_fn=loader.collate_fn, pin_memory=loader.pin_memory)
            options.update(pin_memory_device=loader.pin_memory_device)
        else:
            options.update(collate_fn=self.collation.collator.prepare, pin_memory=self._gpu is not None)
        dataset = loader.dataset
        if self._corpus is not None and self.collation is not None and loader.batch_sampler is not None:
            dataset = CorpusReader(self._corpus, pads=isinstance(self.collation.collator, PaddingCollator))
        return self._inner_class(dataset, **options), relay


class _RelaySampler:
    """Gives the inner loader the epoch's order, and notes the indices that the inner loader has taken."""

    start: StartOrder

    def __init__(self) -> None:
        self.sent: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        self.sent = collections.deque()
        return _noting(self.start(), self.sent)


def _noting(batches: Iterator[Any], sent: collections.deque[Any]) -> Iterator[Any]:
    for indices in map(as_list, batches):
        sent.append(indices)
        yield indices.indices.tolist() if type(indices) is Pieces else indices


@dataclasses.dataclass
class _WithIndices(Iterator[tuple[Any, Any]]):
    """Pairs each batch that torch has fetched with the batch's indices."""

    torch_iterator: Iterator[Any]
    sent: collections.deque[Any]
    in_order: bool

    def __next__(self) -> tuple[Any, Any]:
        try:
            fetched = next(self.torch_iterator)
        finally:
            indices = self.sent.popleft() if self.sent else None
        return indices if self.in_order else None, fetched


def _leaves(dataset: Any) -> list[Any]:
    """Return the datasets under any subsets and concatenations."""
    if isinstance(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets if len(part) for leaf in _leaves(part)]  # type: ignore[arg-type]
    return _leaves(dataset.dataset) if isinstance(dataset, Subset) else [dataset]


def _firsts(dataset: Any) -> dict[int, int]:
    """Return, by `id`, the number of each underlying dataset's first sample. A dataset that recurs counts once."""
    leaves = {id(leaf): leaf for leaf in _leaves(dataset)}
    counts = (len(leaf) if isinstance(leaf, Sized) else 0 for leaf in list(leaves.values())[:-1])
    return dict(zip(leaves, itertools.accumulate(counts, initial=0), strict=False))


def _underlying(dataset: Any, indices: Any, firsts: dict[int, int]) -> Ints | None:
    """Return a batch's `sample_index`: its indices under any subsets and concatenations, if they are integers."""
    if not is_list(indices):
        return None
    try:
        if isinstance(dataset, Subset | ConcatDataset):
            indices = [firsts[id(leaf)] + at for leaf, at in (locate(dataset, index) for index in indices)]
        return np.fromiter(map(operator.index, indices), np.int64)
    except (TypeError, LookupError):  # A subclass may number its samples in a way of its own.
        return None


def _devices_of(collation: Collation) -> list[torch.device]:
    named = [field.device for field in collation.collator.fields.values() if field.device is not None]
    devices = [collation.collator.device, *(_runtime.existing_device(device, "a field") for device in named)]
    return [_runtime.concrete(device) for device in devices]
