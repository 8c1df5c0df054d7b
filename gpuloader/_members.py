"""Finding the `GPUDataset`s under subsets and concatenations."""

import dataclasses
from typing import Any, cast

from torch.utils.data import ConcatDataset, Subset

from gpuloader._dataset import GPUDataset, store_of
from gpuloader._errors import DataError
from gpuloader._gather.view import View
from gpuloader._ingest.rates import declared_rates
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.options import Options
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._schema import structure
from gpuloader._schema.format import Format, advice_to_match, renamed
from gpuloader._schema.schema import Schema


def describe(dataset: Any, options: Options, *, pads: bool, keeps_rates: bool) -> DatasetInfo:
    """Return all that a loader needs to know about the `GPUDataset`s in `dataset`.

    Args:
        pads: Whether the user left collating to the loader.
        keeps_rates: Whether batches have the sample rates that the dataset declares.
    """
    rates = sample_rates(dataset) if keeps_rates and (options.given() or members(dataset)) else {}
    collation = _own_collation(dataset, options, pads=pads)
    return DatasetInfo(
        with_their_options(dataset, options) if pads else options,
        rates,
        collation,
        view_of=None if collation is None else view_of,
        shardable=are_shardable(dataset),
        are_alike=difference(dataset) is None,
        is_unchanged=collation is not None and is_unchanged(dataset),
    )


def _own_collation(dataset: Any, options: Options, *, pads: bool) -> Collation | None:
    """Return how a resident dataset collates its samples, or None for a dataset that has to be streamed."""
    if not (found := members(dataset)):
        return None
    each = schemas(dataset)
    if (problem := difference(dataset, ignoring="storage_dtype")) is None:
        schema = Schema.joined(each)
        return found[0]._collate_fn.collation if schema is each[0] else Collation(PaddingCollator.like(schema), schema)
    by_field = options.by_length and isinstance(options.bucket_by, str | int | None)
    if by_field or (pads and options.fields is None):
        raise DataError(f"these GPUDatasets cannot share a batch: {problem}. {advice_to_match(each)}")
    return None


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
