"""Refusing fields that plainly belong together, but would be padded or cropped apart.

Resident data is checked when the loader is built. A stream can only be checked batch by batch.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.view import View
from gpuloader._schema import twins
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import ALIGNMENT_SLACK
from gpuloader._storage.column import Column
from gpuloader._types import Ints


def check_crops(view: View, crop: Mapping[str, int]) -> None:
    """Refuse two crops that are meant as one, such as those of a mel and of its audio."""
    schema = view.schema
    pairs = [(a, b) for a, b in _cropped_pairs(schema.fields, crop) if a not in twins.of(b, schema.twins)]
    _crops_in_step(pairs, crop, view.lengths, is_stream=False)


def check_sides(schema: Schema, view_of: Callable[[], View]) -> None:
    """Refuse fields that are padded on opposite sides only because of samples that a subset leaves out."""
    pairs = [pair for pair in twins.opposite_pairs(schema.fields, schema.specs) if schema.gathered.issuperset(pair)]
    if not pairs or (view := view_of()).mapping is None or not view.count:
        return
    for name, left in pairs:
        if np.array_equal(lengths := view.lengths(name), view.lengths(left)) and _is_padded(schema, left, lengths):
            raise DataError(
                f"field {name!r} is as long as {left!r} in this subset, but not in the dataset under it, so it would "
                "be padded on the right while that is padded on the left. If they belong together, give the dataset "
                f"fields={{{name!r}: Field(pad_side='left')}}. {twins.if_independent(name)}"
            )


class TwinWatch:
    """Watches the pairs of fields that have been in step in all of a stream's samples. Few outlive the first batch."""

    def __init__(self, schema: Schema, crop: Mapping[str, int]) -> None:
        self.crop = crop
        self._opposite = twins.opposite_pairs(schema.fields, schema.specs)
        self._cropped = _cropped_pairs(schema.fields, crop)

    def check(self, schema: Schema, arrays: Mapping[str, Column], *, is_widened: bool) -> None:
        """Refuse the first batch in which such a pair would go apart. `is_widened`: `num_shapes` may add padding."""
        if not (self._opposite or self._cropped):
            return
        lengths = {name: arrays[name].lengths() for pair in self._opposite + self._cropped for name in pair}
        self._opposite = [(a, b) for a, b in self._opposite if np.array_equal(lengths[a], lengths[b])]
        for name, left in self._opposite:
            if is_widened or _is_padded(schema, left, lengths[name]):
                raise DataError(
                    f"field {name!r} is as long as {left!r} in every sample so far, but would be padded on the right "
                    f"while that is padded on the left. {twins.advice(name, left, schema.fields)}"
                )
        self._cropped = _crops_in_step(self._cropped, self.crop, lengths.__getitem__, is_stream=True)


def _is_padded(schema: Schema, name: str, lengths: Ints) -> bool:
    """Tell whether samples of these lengths may get any padding in field `name`."""
    spec = schema.specs[schema.specs[name].aligned_with or name]
    return bool(np.ptp(lengths) or spec.pad_to or spec.pad_to_multiple > 1)


def _cropped_pairs(fields: Mapping[str, Field], crop: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return the pairs of cropped fields that might belong together, with the longer window first."""
    names = sorted((name for name in crop if fields[name].aligned_with is not False), key=crop.__getitem__)
    return [(fine, coarse) for coarse, fine in itertools.combinations(names, 2)]


def _crops_in_step(
    pairs: list[tuple[str, str]], crop: Mapping[str, int], lengths_of: Callable[[str], Ints], *, is_stream: bool
) -> list[tuple[str, str]]:
    """Return the pairs whose lengths and windows are in one ratio. Raise if a sample of such a pair would be cut."""
    in_step = []
    for fine, coarse in pairs:
        own, others = lengths_of(fine), lengths_of(coarse)
        if (np.abs(own * crop[coarse] / crop[fine] - others) <= ALIGNMENT_SLACK).all():
            if others.max(initial=0) > crop[coarse]:
                problem, fix = _why_apart(fine, coarse, crop, own, others, is_stream=is_stream)
                raise DataError(
                    f"fields {fine!r} and {coarse!r} are {problem} each would get a window of its own. "
                    f"If they belong together, {fix}. {twins.if_independent(fine)}"
                )
            in_step.append((fine, coarse))
    return in_step


def _why_apart(
    fine: str, coarse: str, crop: Mapping[str, int], own: Ints, others: Ints, *, is_stream: bool
) -> tuple[str, str]:
    """Return the words for how alike two cropped fields are, whose lengths are `own` and `others`, and for the fix."""
    (rate, rest), is_equal = divmod(crop[fine], crop[coarse]), crop[fine] == crop[coarse]
    if is_equal and (odd := own != others).any():
        problem = f"nearly equally long (one sample has {own[odd][0]} and {others[odd][0]} steps), so"
        return problem, "cut them to one length in every sample"
    if is_equal and not is_stream:
        problem = "equally long in this subset, but not in the dataset under it, so"
        return problem, "store the subset with GPUDataset(subset)"
    problem = f"{'equally long' if is_equal else f'in the ratio {crop[fine]}:{crop[coarse]}'}, as their crops are, but"
    if rest:
        return problem, "resample one to a multiple of the other's rate, and give it aligned_with"
    field = f"Field(aligned_with={coarse!r}{f', rate={rate}' * (rate > 1)})"
    return problem, f"pass fields={{{fine!r}: {field}}}, and leave {fine!r} out of crop"
