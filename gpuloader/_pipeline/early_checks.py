"""What a loader refuses when it is built, from what its dataset tells without a sample being read."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._ops import planning
from gpuloader._order.seeded import drawn_by
from gpuloader._pipeline.by_length import as_array
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.transforming import leading_ops
from gpuloader._schema import twins
from gpuloader._schema.outputs import by_batch_name
from gpuloader._schema.schema import Schema


def check_shaping(view: View, shaping: Shaping) -> None:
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


def check_sides(schema: Schema, view_of: Callable[[], View | None]) -> None:
    """Refuse fields that are padded on opposite sides only because of samples that a subset leaves out."""
    pairs = [pair for pair in twins.opposite_pairs(schema.fields, schema.specs) if schema.gathered.issuperset(pair)]
    if not pairs or (view := view_of()) is None or view.mapping is None or not view.count:
        return
    for name, left in pairs:
        lengths, spec = view.lengths(name), schema.specs[schema.specs[left].aligned_with or left]
        if np.array_equal(lengths, view.lengths(left)) and (np.ptp(lengths) or spec.pad_to or spec.pad_to_multiple > 1):
            raise twins.sides_in_subset_error(name, left)


def check_transforms(view: View, collation: Collation, sampler: Any) -> None:
    """Ask the built-in transforms that come first about every sample that the sampler is known to give."""
    if (ops := leading_ops(collation.transforms)) and view.count:
        planning.plan(ops, view, collation.request(()).shaping, drawn_by(sampler, view.count))


def check_stream(sample_rates: Mapping[str, int], lengths: Any, collation: Collation, sampler: Any) -> None:
    """Ask them about the rates that a stream's source declares, and about any `lengths` that its budget goes by."""
    if not isinstance(collation.collator, PaddingCollator):
        return
    shaping, outputs = collation.request(()).shaping, collation.collator.outputs
    known: dict[str, Any] = {name: (rate, None) for name, rate in sample_rates.items()}
    if (
        lengths is not None
        and shaping.budget is not None
        and len(fields := shaping.budget[0]) == 1
        and not shaping.crop
    ):
        lengths = as_array(lengths)
        drawn = drawn_by(sampler, len(lengths))
        lengths = lengths if drawn is None else lengths * np.isin(np.arange(len(lengths)), drawn)
        known[str(fields[0])] = sample_rates.get(fields[0]), lengths
    names = {name: name for name in known} if outputs is None else by_batch_name(outputs)
    planning.plan_stream(
        leading_ops(collation.transforms), {new: known[old] for new, old in names.items() if old in known}
    )
