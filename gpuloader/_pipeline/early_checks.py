"""What a loader refuses when it is built, from what its dataset tells without a sample being read."""

import functools
from typing import Any

import numpy as np

from gpuloader._batch import Geometry
from gpuloader._field import leader_of
from gpuloader._gather.shaping import Rows, Shaping
from gpuloader._ops import planning
from gpuloader._order.seeded import drawn_by
from gpuloader._pipeline.by_length import as_array
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.leading_crops import cropped_fields
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.transforming import leading_ops
from gpuloader._pipeline.twin_checks import check_crops, check_sides
from gpuloader._schema.declared import Fields
from gpuloader._schema.outputs import Outputs, by_batch_name


def check_early(dataset: Any, info: DatasetInfo, collation: Collation, sampler: Any, *, is_gathered: bool) -> None:
    """Raise now what some batch of `dataset` would raise later. Only samples that `sampler` is known to give count."""
    shaping, ops = collation.shaping, leading_ops(collation.transforms)
    if info.view_of is not None and collation.schema is not None:
        view = functools.cache(functools.partial(info.view_of, dataset))  # Making it takes time for a large Subset.
        if shaping.crop or shaping.rows:
            for store in view().stores:
                store.crops.update(shaping.crop.items())
            if view().count:
                shaping.applied_to(view().schema)  # This refuses the fields that rows cannot hold.
                check_crops(view(), shaping.crop)
        check_sides(collation.schema, view)
        if is_gathered and ops and view().count:
            planning.plan(ops, view(), shaping, drawn_by(sampler, view().count))
        if collation.later_crops and view().count:
            check_crops(view(), {**cropped_fields(collation.later_crops, view().schema), **shaping.crop})
    if ops and not is_gathered and isinstance(collation.collator, PaddingCollator):
        fields, outputs = collation.collator.fields, collation.collator.outputs
        aligned = _aligned_in(fields, outputs, shaping.rows)
        planning.plan_stream(ops, _known_of_stream(info, shaping, outputs, sampler), aligned)


def _known_of_stream(info: DatasetInfo, shaping: Shaping, outputs: Outputs | None, sampler: Any) -> dict[str, Any]:
    """Return, by output name, the sample rate that a stream declares and the lengths that its budget goes by."""
    known: dict[str, Any] = {name: (rate, None) for name, rate in info.sample_rates.items()}
    budgeted = () if shaping.budget is None or shaping.crop else shaping.budget[0]
    corpus = info.corpus if (is_named := isinstance(info.options.bucket_by, str | int | None)) else None
    if len(budgeted) == 1 and (corpus or not is_named):
        lengths = as_array(info.options.bucket_by) if corpus is None else corpus.nearest_lengths(budgeted[0])
        drawn = drawn_by(sampler, len(lengths))
        lengths = lengths if drawn is None else lengths * np.isin(np.arange(len(lengths)), drawn)
        known[str(budgeted[0])] = info.sample_rates.get(budgeted[0]), lengths
    return _by_output(known, outputs)


def _aligned_in(fields: Fields, outputs: Outputs | None, rows: Rows | None) -> dict[str, Geometry]:
    """Return, by output name, the leader and rate of a stream's aligned fields, which are taken for waveforms."""
    aligned = {}
    for name, field in fields.items():
        if (leader := leader_of(field)) is not None:
            aligned[str(leader)] = own = Geometry(field=str(leader), leader=str(leader))
            aligned[str(name)] = own._replace(field=str(name), rate=field.rate or 1)
    if rows is not None:
        aligned[rows.field] = Geometry(field=rows.field, leader=rows.field, in_rows=True)
    return _by_output(aligned, outputs)


def _by_output(by_field: dict[str, Any], outputs: Outputs | None) -> dict[str, Any]:
    names = {name: name for name in by_field} if outputs is None else by_batch_name(outputs)
    return {new: by_field[old] for new, old in names.items() if old in by_field}
