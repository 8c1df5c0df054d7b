"""What a loader refuses when it is built, from what its dataset tells without a sample being read."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuloader._batch import Geometry
from gpuloader._field import leader_of
from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._ops import planning
from gpuloader._order.seeded import drawn_by
from gpuloader._pipeline.by_length import as_array
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.transforming import leading_ops
from gpuloader._schema import twins
from gpuloader._schema.declared import Fields
from gpuloader._schema.outputs import Outputs, by_batch_name
from gpuloader._schema.schema import Schema


def check_early(dataset: Any, info: DatasetInfo, collation: Collation, sampler: Any, *, is_gathered: bool) -> None:
    """Raise now what some batch of `dataset` would raise later. Only samples that `sampler` is known to give count."""
    shaping, ops = collation.shaping, leading_ops(collation.transforms)
    if info.view_of is not None and collation.schema is not None:
        view = functools.cache(functools.partial(info.view_of, dataset))  # Making it takes time for a large Subset.
        if shaping.crop or shaping.rows:
            _check_shaping(view(), shaping)
        _check_sides(collation.schema, view)
        if is_gathered and ops and view().count:
            planning.plan(ops, view(), shaping, drawn_by(sampler, view().count))
    if ops and not is_gathered and isinstance(collation.collator, PaddingCollator):
        fields, outputs = collation.collator.fields, collation.collator.outputs
        planning.plan_stream(ops, _known_of_stream(info, shaping, outputs, sampler), _aligned_in(fields, outputs))


def _check_shaping(view: View, shaping: Shaping) -> None:
    """Refuse fields that rows cannot hold, and two crops that are plainly meant as one, as a mel's and its audio's."""
    crop = shaping.crop
    for store in view.stores:
        store.crops.update(crop.items())
    if not view.count:
        return
    shaping.applied_to(view.schema)
    pairs = [
        (a, b) for a, b in twins.cropped_pairs(view.schema.fields, crop) if a not in twins.of(b, view.schema.twins)
    ]
    for fine, coarse in twins.crops_in_one_ratio(pairs, crop, view.lengths):
        if view.lengths(coarse).max(initial=0) > crop[coarse]:
            if crop[fine] == crop[coarse]:
                raise twins.near_twins_error(fine, coarse, view.lengths)
            raise twins.separate_windows_error(fine, coarse, crop)


def _check_sides(schema: Schema, view_of: Callable[[], View]) -> None:
    """Refuse fields that are padded on opposite sides only because of samples that a subset leaves out."""
    pairs = [pair for pair in twins.opposite_pairs(schema.fields, schema.specs) if schema.gathered.issuperset(pair)]
    if not pairs or (view := view_of()).mapping is None or not view.count:
        return
    for name, left in pairs:
        lengths, spec = view.lengths(name), schema.specs[schema.specs[left].aligned_with or left]
        if np.array_equal(lengths, view.lengths(left)) and (np.ptp(lengths) or spec.pad_to or spec.pad_to_multiple > 1):
            raise twins.sides_in_subset_error(name, left)


def _known_of_stream(info: DatasetInfo, shaping: Shaping, outputs: Outputs | None, sampler: Any) -> dict[str, Any]:
    """Return, by output name, the sample rate that a stream declares and the lengths that its budget goes by."""
    known: dict[str, Any] = {name: (rate, None) for name, rate in info.sample_rates.items()}
    budgeted = () if shaping.budget is None or shaping.crop else shaping.budget[0]
    if len(budgeted) == 1 and not isinstance(info.options.bucket_by, str | int | None):
        lengths = as_array(info.options.bucket_by)
        drawn = drawn_by(sampler, len(lengths))
        lengths = lengths if drawn is None else lengths * np.isin(np.arange(len(lengths)), drawn)
        known[str(budgeted[0])] = info.sample_rates.get(budgeted[0]), lengths
    return _by_output(known, outputs)


def _aligned_in(fields: Fields, outputs: Outputs | None) -> dict[str, Geometry]:
    """Return, by output name, the leader and rate of a stream's aligned fields, which are taken for waveforms."""
    aligned = {}
    for name, field in fields.items():
        if (leader := leader_of(field)) is not None:
            aligned[str(leader)] = own = Geometry(field=str(leader), leader=str(leader), pad_value="0")
            aligned[str(name)] = own._replace(field=str(name), rate=field.rate or 1)
    return _by_output(aligned, outputs)


def _by_output(by_field: dict[str, Any], outputs: Outputs | None) -> dict[str, Any]:
    names = {name: name for name in by_field} if outputs is None else by_batch_name(outputs)
    return {new: by_field[old] for new, old in names.items() if old in by_field}
