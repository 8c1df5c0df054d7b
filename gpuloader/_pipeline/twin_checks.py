"""Refusing fields that plainly belong together, but would be padded or cropped apart.

Resident data is checked when the loader is built. A stream can only be checked batch by batch.
"""

from collections.abc import Callable, Mapping

import numpy as np

from gpuloader._gather.view import View
from gpuloader._schema import twins
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column
from gpuloader._types import Ints


def check_crops(view: View, crop: Mapping[str, int]) -> None:
    """Refuse two crops that are meant as one, such as those of a mel and of its audio."""
    schema = view.schema
    pairs = [(a, b) for a, b in twins.cropped_pairs(schema.fields, crop) if a not in twins.of(b, schema.twins)]
    _crops_in_step(pairs, crop, view.lengths, is_stream=False)


def check_sides(schema: Schema, view_of: Callable[[], View]) -> None:
    """Refuse fields that are padded on opposite sides only because of samples that a subset leaves out."""
    pairs = [pair for pair in twins.opposite_pairs(schema.fields, schema.specs) if schema.gathered.issuperset(pair)]
    if not pairs or (view := view_of()).mapping is None or not view.count:
        return
    for name, left in pairs:
        if np.array_equal(lengths := view.lengths(name), view.lengths(left)) and _is_padded(schema, left, lengths):
            raise twins.sides_in_subset_error(name, left)


class TwinWatch:
    """Watches the pairs of fields that have been in step in all of a stream's samples. Few outlive the first batch."""

    def __init__(self, schema: Schema, crop: Mapping[str, int]) -> None:
        self.crop = crop
        self._opposite = twins.opposite_pairs(schema.fields, schema.specs)
        self._cropped = twins.cropped_pairs(schema.fields, crop)

    def check(self, schema: Schema, arrays: Mapping[str, Column], *, is_widened: bool) -> None:
        """Refuse the first batch in which such a pair would go apart. `is_widened`: `num_shapes` may add padding."""
        if not (self._opposite or self._cropped):
            return
        lengths = {name: arrays[name].lengths() for pair in self._opposite + self._cropped for name in pair}
        self._opposite = [(a, b) for a, b in self._opposite if np.array_equal(lengths[a], lengths[b])]
        for name, left in self._opposite:
            if is_widened or _is_padded(schema, left, lengths[name]):
                raise twins.opposite_sides_error(name, left, schema.fields)
        self._cropped = _crops_in_step(self._cropped, self.crop, lengths.__getitem__, is_stream=True)


def _is_padded(schema: Schema, name: str, lengths: Ints) -> bool:
    """Tell whether samples of these lengths may get any padding in field `name`."""
    spec = schema.specs[schema.specs[name].aligned_with or name]
    return bool(np.ptp(lengths) or spec.pad_to or spec.pad_to_multiple > 1)


def _crops_in_step(
    pairs: list[tuple[str, str]], crop: Mapping[str, int], lengths_of: Callable[[str], Ints], *, is_stream: bool
) -> list[tuple[str, str]]:
    """Return the pairs whose lengths and windows are in one ratio. Raise if a sample of such a pair would be cut."""
    pairs = twins.crops_in_one_ratio(pairs, crop, lengths_of)
    for fine, coarse in pairs:
        if lengths_of(coarse).max(initial=0) > crop[coarse]:
            can_be_aligned = is_stream and np.array_equal(lengths_of(fine), lengths_of(coarse))
            if crop[fine] == crop[coarse] and not can_be_aligned:
                raise twins.near_twins_error(fine, coarse, lengths_of)
            raise twins.separate_windows_error(fine, coarse, crop)
    return pairs
