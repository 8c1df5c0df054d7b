"""From `row_length` and `split_long` to a planner of rows, and to the shaping of its batches."""

import dataclasses
import math
from typing import Any

import numpy as np

from gpuloader._errors import DataError
from gpuloader._field import Field, leader_of
from gpuloader._gather.shaping import Rows, Shaping
from gpuloader._ingest import randomness
from gpuloader._order import stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items
from gpuloader._order.fit import RowBatches
from gpuloader._order.stages import Planner
from gpuloader._pipeline.by_length import Inputs, checked_lengths, field_named, no_batches, paddings_of
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._schema import twins
from gpuloader._schema.schema import Schema
from gpuloader._types import Ints

_MOST_READINGS = 32
"""A stream reads a whole sample for each of its pieces. An epoch may read the data at most this many times over."""


def plan_rows(inputs: Inputs, collation: Collation) -> tuple[Planner, Shaping]:
    """Return the planner of the dataset's rows, and `collation.shaping` with the rows added."""
    length, size, split_long = int(inputs.options.row_length or 0), inputs.batch_size, inputs.options.split_long
    if size is None:
        raise DataError("row_length needs a batch_size, which is the number of rows in a batch")
    if not len(inputs.dataset):
        return no_batches(), collation.shaping
    schema, field, lengths = _streamed(inputs, collation, length) if inputs.view is None else _resident(inputs, length)
    specs = schema.in_rows(field, length).specs  # This refuses the fields that cannot lie in rows.
    # A twin in the rows has no window of its own, so its crop is that of the rows.
    shaping = collation.shaping.resolved(schema)
    crop = {specs[name].aligned_with or name: steps for name, steps in shaping.crop.items()}
    places = {specs[name].aligned_with or name: place for name, place in shaping.places.items()}
    family = [name for name, spec in specs.items() if field in (name, spec.aligned_with)]
    if split_long:
        _check_can_split(schema, field, family, is_cropped=field in crop)

    items, weighted = Items.of(np.minimum(lengths, crop[field]) if field in crop else lengths), inputs.weights()
    drawn = items if weighted is None else weighted(items)
    if (longest := int(drawn.lengths.max())) > length and not split_long:
        (index,) = drawn.samples(np.flatnonzero(drawn.lengths > length)[:1])
        multiple = math.lcm(*(specs[name].pad_to_multiple for name in family))
        enough = specs[field].pad_to or -(-longest // multiple) * multiple
        fix = (
            f"Crop it to at most {length}"
            if field in crop
            else "Pass split_long=True to get such samples in pieces that do not see each other, or put "
            f"Crop({field!r}, {length}, where='start') first in transform to keep only their starts"
        )
        raise DataError(
            f"sample {index} has length {items.lengths[index]} in {field!r}, which exceeds row_length={length}. "
            f"{fix}. Raise row_length to {enough} to keep them whole, or leave them out with a Subset."
        )
    if field in crop:
        crop[field] = min(crop[field], length)
    shares = inputs.share.ranks if inputs.is_sharded and inputs.revision > 1 else 1
    chosen = stages.rows(length, size, weighted, split_long=split_long, shares=shares)
    planner = inputs.planner(chosen, items, EqualSteps(inputs.share, inputs.drop_last))
    most_sequences = max(fit.most_sequences for fit in planner.fits if isinstance(fit, RowBatches))
    rows = Rows(field, length, most_sequences, size if inputs.drop_last else None, size)
    return planner, dataclasses.replace(collation.shaping, crop=crop, places=places, rows=rows)


def _resident(inputs: Inputs, row_length: int) -> tuple[Schema, str, Ints]:
    """Return a resident dataset's schema, the field that fills the rows, and every sample's length in that field."""
    view, key = inputs.view, inputs.options.bucket_by
    assert view is not None
    if not _is_name(key):
        raise DataError("with row_length, bucket_by must name the rows' field; a GPUDataset knows the lengths")
    specs = view.schema.specs
    paddings = dict(sorted(paddings_of(view.schema.fields, {}).items(), key=lambda each: specs[each[0]].packed))
    if key is None and any(paddings.keys() <= set(each) for each in view.schema.twins):  # They lie in the same rows.
        key = next(iter(paddings))
    name = field_named(key, view, paddings, row_length)
    field = _leader(name, view.schema.fields[name])
    return view.schema, field, view.lengths(field)


def _streamed(inputs: Inputs, collation: Collation, row_length: int) -> tuple[Schema, str, Ints]:
    """Return what `_resident` does, for a stream. Its longest sample is read, and stands for all the others."""
    options, corpus, collator, field = inputs.options, inputs.corpus, collation.collator, None
    assert isinstance(collator, PaddingCollator)
    if not _is_name(options.bucket_by):
        lengths = checked_lengths(options.bucket_by, len(inputs.dataset))
    elif corpus is not None:
        name = corpus.sequence_named(options.bucket_by, "bucket_by")
        lengths = corpus.lengths(field := _leader(name, corpus.fields[name]), row_length)
    else:
        raise DataError(
            "row_length plans from lengths, and a streamed dataset's are not known in advance, so pass them: "
            "bucket_by=[length of each sample]. Or wrap the dataset in GPUDataset."
        )
    index = int(lengths.argmax())
    if options.split_long:
        _check_readings(lengths, row_length)
    with randomness.preserved():
        schema, own = collator.rehearse(inputs.dataset[index], index)
    wanted = lengths[index] if field is None else own[field]
    alike = [name for name in own if own[name] == wanted and schema.specs[name].aligned_with is None]
    if not alike:
        raise DataError(
            f"bucket_by gives sample {index} the length {wanted}, but its sequences have the lengths {own}. "
            "Declare the rows' field, as in fields={name: Field(axis=0)}, and give bucket_by that field's lengths."
        )
    dependent = [name for name in alike if schema.fields[name].aligned_with is None]
    field = field or (dependent or alike)[0]
    if field in dependent:
        for other in (name for name in dependent if name not in (field, *twins.of(field, schema.twins))):
            raise twins.separate_rows_error(other, field, schema.fields)
    elif not (dependent or _is_name(options.bucket_by)) and len(alike) > 1:
        raise DataError(
            f"the lengths in bucket_by could be those of any of {alike}. Leave aligned_with=False off the rows' field."
        )
    return schema, field, lengths


def _leader(name: str, options: Field) -> str:
    """Return the field that fills the rows, if `bucket_by` names the field `name`, which has these options."""
    leader = str(leader_of(options) or name)
    if (options.rate or 1) != 1:
        raise DataError(
            f"bucket_by names {name!r}, which has {options.rate} steps to each of {leader!r}. Put that field in "
            f"rows instead, with bucket_by={leader!r} and row_length in its steps; {name!r} will follow."
        )
    return leader


def _is_name(bucket_by: Any) -> bool:
    return bucket_by is None or type(bucket_by) in (str, int)


def _check_readings(lengths: Ints, row_length: int) -> None:
    readings = float(np.ceil(lengths / row_length) @ lengths) / max(int(lengths.sum()), 1)
    if readings > _MOST_READINGS:
        raise DataError(
            f"with split_long=True, a stream reads a whole sample for each of its pieces. Sample {lengths.argmax()} "
            f"has {lengths.max():,} steps, and an epoch would read the data {readings:,.0f} times over. Wrap the "
            "dataset in GPUDataset, or save it with `gpuloader pack` and load that file: pieces are then read in place."
        )


def _check_can_split(schema: Schema, field: str, family: list[str], *, is_cropped: bool) -> None:
    """Refuse a crop of the field that is split, and a field that goes with a split field but would repeat whole."""
    if is_cropped:
        raise DataError(
            f"crop keeps one window of {field!r}, and split_long=True keeps every step of it. Drop one of the two."
        )
    for name in family:
        for twin in (each for each in twins.of(name, schema.twins) if each not in family):
            raise twins.separate_rows_error(twin, name, schema.fields)
