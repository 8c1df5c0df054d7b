"""Finding the `GPUDataset`s under subsets and concatenations."""

import dataclasses
from typing import Any, cast

from torch.utils.data import ConcatDataset, Subset

from gpuloader._dataset import GPUDataset, store_of
from gpuloader._gather.view import View
from gpuloader._ingest.rates import declared_rates
from gpuloader._pipeline.options import Options
from gpuloader._schema import structure
from gpuloader._schema.format import Format, renamed
from gpuloader._schema.schema import Schema


def members(dataset: Any) -> list[GPUDataset]:
    """Return the `GPUDataset`s that make up `dataset`, or none if there is anything else in it."""
    if isinstance(dataset, GPUDataset):
        return [dataset]
    found = [members(part) for part in _parts(dataset)]
    every = [member for each in found for member in each] if all(found) else []
    return [member for member in every if len(member)] or every[:1]  # An empty one has no schema to speak of.


def schemas(dataset: Any) -> list[Schema]:
    return [member._stored.schema for member in members(dataset)]


def difference(dataset: Any, ignoring: str = "") -> str | None:
    """Why its members cannot be gathered from together, if they cannot."""
    found = schemas(dataset)
    return next(filter(None, (found[0].difference(schema, ignoring) for schema in found[1:])), None)


def is_gatherable(dataset: Any) -> bool:
    """Tell whether one gather gives a resident dataset's batch. If not, its samples are made and then padded."""
    return is_unchanged(dataset) and difference(dataset) is None


def sample_rates(dataset: Any) -> dict[str, int]:
    """Those that any dataset declares. Joined recordings at two rates are refused."""
    return declared_rates(dataset, store_of)


def with_their_options(dataset: Any, options: Options) -> Options:
    """A loader's options over those of joined datasets that are unlike, and whose samples it therefore pads itself."""
    if (
        difference(dataset) is None
        or not is_unchanged(dataset)
        or not options.given(("device", "fields", "names", "outputs"))
    ):
        return options
    found = schemas(dataset)
    tree = found[0].structure if options.names is None else structure.infer(dataset[0], options.names)
    _, fields, outputs, _ = Format.common(
        [renamed(each, tree) for each in found], options.fields or {}, options.outputs
    )
    return dataclasses.replace(
        options,
        device=found[0].device if options.device is None else options.device,
        fields={name: dataclasses.replace(field, storage_dtype=None) for name, field in fields.items()},
        names=tree.keys if tree.kind == "tuple" and "0" not in tree.keys else options.names,
        outputs=outputs,
    )


def are_shardable(dataset: Any) -> list[bool]:
    """Tell, for each member, whether it was loaded with `shard=True`."""
    return [member._stored.is_shardable for member in members(dataset) if len(member)]


def view_of(dataset: Any) -> View:
    """Return the stored samples behind each index of a resident dataset."""
    if isinstance(dataset, GPUDataset):
        view = View([dataset._stored])
        return view if len(dataset) == view.count else view.subset([at % view.count for at in range(len(dataset))])
    parts = _parts(dataset)
    views = [view_of(part) for part in [part for part in parts if len(part)] or parts[:1]]
    return views[0].subset(dataset.indices) if isinstance(dataset, Subset) else View.join(views)


def is_unchanged(dataset: Any) -> bool:
    """Tell whether a resident dataset gives its stored samples, with no subclass fetching them in its own way."""
    base = next(kind for kind in (GPUDataset, Subset, ConcatDataset) if isinstance(dataset, kind))
    hooks = ("__getitem__", "__getitems__")
    stock = all(getattr(type(dataset), hook, None) is getattr(base, hook, None) for hook in hooks)
    return stock and all(map(is_unchanged, _parts(dataset)))


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return cast(list[Any], dataset.datasets) if isinstance(dataset, ConcatDataset) else []
