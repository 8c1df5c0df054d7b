"""Finding the `GPUDataset`s under subsets and concatenations."""

from typing import Any, cast

from torch.utils.data import ConcatDataset, Subset

from gpuloader._dataset import GPUDataset
from gpuloader._gather.view import View
from gpuloader._storage.sharding import ShardedStore


def members(dataset: Any) -> list[GPUDataset]:
    """The `GPUDataset`s that make up `dataset`, or none if there is anything else in it."""
    if isinstance(dataset, GPUDataset):
        return [dataset]
    found = [members(part) for part in _parts(dataset)]
    every = [member for each in found for member in each] if all(found) else []
    return [member for member in every if len(member)] or every[:1]  # An empty one has no schema to speak of.


def difference(datasets: list[GPUDataset]) -> str | None:
    """Why these cannot share a batch, if they cannot."""
    schemas = [dataset._store.schema for dataset in datasets]
    return next(filter(None, (schemas[0].difference(schema) for schema in schemas[1:])), None)


def are_shardable(dataset: Any) -> list[bool]:
    """For each member, whether it was loaded with `shard=True`."""
    return [isinstance(member._store, ShardedStore) for member in members(dataset) if len(member)]


def view_of(dataset: Any) -> View:
    """The stored samples behind each index of a resident dataset."""
    if isinstance(dataset, GPUDataset):
        view = View([dataset._store])
        return view if len(dataset) == view.count else view.subset([at % view.count for at in range(len(dataset))])
    parts = _parts(dataset)
    views = [view_of(part) for part in [part for part in parts if len(part)] or parts[:1]]
    return views[0].subset(dataset.indices) if isinstance(dataset, Subset) else View.join(views)


def is_unchanged(dataset: Any) -> bool:
    """Whether a resident dataset gives its stored samples, with no subclass fetching them in a way of its own."""
    base = next(kind for kind in (GPUDataset, Subset, ConcatDataset) if isinstance(dataset, kind))
    hooks = ("__getitem__", "__getitems__")
    stock = all(getattr(type(dataset), hook, None) is getattr(base, hook, None) for hook in hooks)
    return stock and all(map(is_unchanged, _parts(dataset)))


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return cast(list[Any], dataset.datasets) if isinstance(dataset, ConcatDataset) else []
