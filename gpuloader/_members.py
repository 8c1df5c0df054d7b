"""Finding the `GPUDataset`s under subsets and concatenations."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpuloader._dataset import GPUDataset
from gpuloader._derived.reformatting import LoaderFormat
from gpuloader._errors import DataError
from gpuloader._field import PADDING, Field, given, overridden
from gpuloader._gather.view import View
from gpuloader._ingest.columns import inside
from gpuloader._ingest.joining import Join, Member
from gpuloader._ingest.rates import declared_rates
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.corpus import Corpus
from gpuloader._pipeline.options import DATASET_OPTIONS, Options
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._schema import declared, structure
from gpuloader._schema.format import Format, advice_to_match, renamed
from gpuloader._schema.schema import Schema


def describe(dataset: Any, options: Options, *, pads: bool, reformats: bool, keeps_rates: bool) -> DatasetInfo:
    """Return all that a loader needs to know about the `GPUDataset`s in `dataset`.

    Args:
        pads: Whether the user left collating to the loader.
        reformats: Whether the loader's `fields` and `outputs` are for batches that the datasets' own code collates.
        keeps_rates: Whether batches have the sample rates that the dataset declares.
    """
    found = members(dataset)
    rates = declared_rates(dataset) if keeps_rates and (options.given() or found) else {}
    unchanged = bool(found) and is_unchanged(dataset)
    # A subclass's samples need not fit its stored fields, so `fields` for them cannot be resolved against those.
    is_stored = reformats if unchanged else bool(found) and pads and options.fields is None
    own_format = _format_of_loader(dataset, options) if is_stored else None
    schemas = _schemas(dataset, own_format)
    are_alike, collation = _difference(schemas) is None, None
    if found and (problem := _difference(schemas, ignoring="storage_dtype")) is None:
        schema = Schema.joined(schemas)
        collation = Collation(PaddingCollator.like(schema), schema, gatherer_for=own_format and own_format.gatherer_for)
        collation = found[0]._collate_fn.collation if schema is found[0]._stored.schema else collation
    elif found:
        by_field = options.by_length and isinstance(options.bucket_by, str | int | None)
        if by_field or (pads and options.fields is None):
            problem = _conflict(found) or problem
            raise DataError(f"these GPUDatasets cannot be in one batch: {problem}. {advice_to_match(schemas)}")
    if own_format is not None:
        options = dataclasses.replace(options, fields=None, outputs=None)
    elif pads and not are_alike and options.given(DATASET_OPTIONS) and unchanged:
        options = _with_their_options(dataset, schemas, options)
    elif pads and found and are_alike and options.fields and not unchanged:
        options = dataclasses.replace(options, fields=_with_its_padding(schemas[0], options.fields))
    return DatasetInfo(
        options,
        rates,
        collation,
        view_of=None if collation is None else functools.partial(view_of, own_format=own_format),
        shardable=[member._stored.is_shardable for member in found if len(member)],
        are_alike=are_alike,
        is_unchanged=collation is not None and unchanged,
        corpus=Corpus.of(dataset, options),
    )


def members(dataset: Any) -> list[GPUDataset]:
    """Return the `GPUDataset`s that make up `dataset`, or none if there is anything else in it."""
    if isinstance(dataset, GPUDataset):
        return [dataset]
    found = [members(part) for part in inside(dataset)]
    every = [member for each in found for member in each] if all(found) else []
    return [member for member in every if len(member)] or every[:1]  # An empty one has no schema to speak of.


def view_of(dataset: Any, own_format: LoaderFormat | None = None) -> View:
    """Return the stored samples behind each index of a resident dataset, with any format of the loader's own."""
    if isinstance(dataset, GPUDataset):
        view = View([dataset._stored], schema=own_format and own_format.schema_of(dataset._stored))
        return view if len(dataset) == view.count else view.subset([at % view.count for at in range(len(dataset))])
    parts = inside(dataset)
    views = [view_of(part, own_format) for part in [part for part in parts if len(part)] or parts[:1]]
    return views[0].subset(dataset.indices) if isinstance(dataset, Subset) else View.join(views)


def is_unchanged(dataset: Any) -> bool:
    """Tell whether a resident dataset gives its stored samples, with no subclass fetching them in its own way."""
    base = next(kind for kind in (GPUDataset, Subset, ConcatDataset) if isinstance(dataset, kind))
    hooks = ("__getitem__", "__getitems__")
    stock = all(getattr(type(dataset), hook, None) is getattr(base, hook, None) for hook in hooks)
    return stock and all(map(is_unchanged, inside(dataset)))


def _schemas(dataset: Any, own_format: LoaderFormat | None = None) -> list[Schema]:
    stored = [member._stored for member in members(dataset)]
    return [each.schema if own_format is None else own_format.schema_of(each) for each in stored]


def _difference(schemas: Sequence[Schema], ignoring: str = "") -> str | None:
    """Return why datasets with these schemas cannot be gathered from together, or None if they can."""
    return next(filter(None, (schemas[0].difference(schema, ignoring) for schema in schemas[1:])), None)


def _conflict(found: Sequence[GPUDataset]) -> str | None:
    """Return the error, if any, that reading these datasets' samples together would give."""
    stored = [member._stored for member in found]
    try:
        Join([Member(x.schema.structure, x.schema.fields, x.store.columns(), x.count) for x in stored]).check()
    except DataError as error:
        return str(error).removesuffix(".")
    return None


def _format_of_loader(dataset: Any, options: Options) -> LoaderFormat | None:
    """Return the format that the loader's `fields` and `outputs` ask for, if batches can be gathered by it."""
    if not options.given(("fields", "outputs")) or options.given(("device", "names")):
        return None
    own_format = LoaderFormat(options.fields or {}, options.outputs)
    try:
        return None if _difference(_schemas(dataset, own_format), ignoring="storage_dtype") else own_format
    except DataError:
        if _difference(_schemas(dataset)) is None and is_unchanged(dataset):
            raise
        return None  # The samples are streamed instead, which can convert them, and finds what a subclass adds.


def _with_its_padding(schema: Schema, fields: declared.Fields) -> dict[Any, Field]:
    """Return the loader's `fields` for a subclass's samples, each laid over the padding that the dataset gives it."""
    merged = {}
    for key, field in fields.items():
        own = given(schema.fields.get(declared.name_of(key, schema.structure), Field()))
        merged[key] = overridden(Field(**{option: own[option] for option in PADDING if option in own}), field)
    return merged


def _with_their_options(dataset: Any, schemas: Sequence[Schema], options: Options) -> Options:
    """Return a loader's options laid over those of unlike joined datasets, whose samples the loader pads itself."""
    tree = schemas[0].structure if options.names is None else structure.infer(dataset[0], options.names)
    common = Format.common([renamed(each, tree) for each in schemas], options.fields or {}, options.outputs)
    return dataclasses.replace(
        options,
        device=schemas[0].device if options.device is None else options.device,
        fields={name: dataclasses.replace(field, storage_dtype=None) for name, field in common.fields.items()},
        names=tree.keys if tree.kind == "tuple" and "0" not in tree.keys else options.names,
        outputs=common.outputs,
    )
