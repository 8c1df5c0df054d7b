"""The loader's resident path: recognising resident datasets, and iterating over one."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, cast

from torch.utils.data import ConcatDataset, Subset

from gpuloader._collate.collate import Collate
from gpuloader._collate.view import View
from gpuloader._dataset import GPUDataset


def members(dataset: Any) -> list[GPUDataset] | None:
    """The `GPUDataset`s under any subsets and concatenations, or None if there is anything else."""
    if isinstance(dataset, GPUDataset):
        return [dataset]
    if not isinstance(dataset, Subset | ConcatDataset):
        return None
    found = [members(part) for part in _parts(dataset)]
    if any(each is None for each in found):
        return None
    every = [member for each in found for member in each or ()]
    return [member for member in every if len(member)] or every[:1]  # An empty one has no schema to speak of.


def difference(datasets: list[GPUDataset]) -> str | None:
    """Why these cannot share a batch, if they cannot."""
    first, *others = (dataset._store.schema for dataset in datasets)
    return next(filter(None, map(first.difference, others)), None)


def view_of(dataset: Any) -> View | None:
    """The view of a resident dataset, or None if a subclass has its own way to fetch samples."""
    base = next(kind for kind in (GPUDataset, Subset, ConcatDataset) if isinstance(dataset, kind))
    for hook in ("__getitem__", "__getitems__"):
        if getattr(type(dataset), hook, None) is not getattr(base, hook, None):
            return None
    if isinstance(dataset, GPUDataset):
        return dataset._view
    parts = _parts(dataset)
    views = [view_of(part) for part in [part for part in parts if len(part)] or parts[:1]]
    if any(view is None for view in views):
        return None
    found = cast(list[View], views)
    return found[0].subset(dataset.indices) if isinstance(dataset, Subset) else View.join(found)


def _parts(dataset: Subset[Any] | ConcatDataset[Any]) -> list[Any]:
    return [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets


def fetcher(dataset: Any, collate_fn: Callable[[Any], Any], *, batched: bool) -> Callable[[Any], Any]:
    """The function from what the sampler gives to what the loader gives."""
    if batched and isinstance(collate_fn, Collate):
        view = view_of(dataset)
        if view is not None and collate_fn.serves(view):
            return lambda indices: collate_fn.gather(view, view.locate(indices))
    datasets = members(dataset) or []

    def fetch(indices: Any) -> Any:
        for member in datasets:
            member.upload()
        if not batched:
            return collate_fn(dataset[indices])
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        fetch_all = getattr(dataset, "__getitems__", None)
        samples = fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
        return collate_fn(list(samples) if isinstance(samples, list) else samples)

    return fetch


class ResidentIterator:
    """One epoch. Like torch's iterator, and unlike a generator, it has a length and survives a failed batch."""

    def __init__(self, fetch: Callable[[Any], Any], sampler: Iterable[Any], batches: Iterator[Any], ahead: int) -> None:
        """`ahead` is how many batches torch's workers would ask the sampler for early."""
        self._fetch, self._sampler, self._batches = fetch, sampler, batches
        self._queue = collections.deque(itertools.islice(batches, ahead))

    def __iter__(self) -> "ResidentIterator":
        return self

    def __next__(self) -> Any:
        if not self._queue:
            return self._fetch(next(self._batches))
        self._queue.extend(itertools.islice(self._batches, 1))
        return self._fetch(self._queue.popleft())

    def __len__(self) -> int:
        return len(cast(Sized, self._sampler))
