"""From `bucket_by`, `max_tokens` and `num_shapes` to a planner, and to the shaping of its batches."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import WeightedRandomSampler

from gpuloader._errors import DataError
from gpuloader._field import Field, declares_sequence, leader_of
from gpuloader._gather.shaping import Shapes, Shaping, sequence_named
from gpuloader._gather.view import View
from gpuloader._ingest import randomness
from gpuloader._kernels.measuring import padded_length
from gpuloader._order import stages
from gpuloader._order.boundaries import best_boundaries, filling
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items, Weighted, narrowed, share_out
from gpuloader._order.group import Limits
from gpuloader._order.plan import Share
from gpuloader._order.stages import Planner, Stages
from gpuloader._pipeline import sharding
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.corpus import Corpus
from gpuloader._pipeline.options import Options
from gpuloader._schema import declared, structure
from gpuloader._schema.leaves import shape_of
from gpuloader._types import Ints

REVISION = 2
"""The present way of planning. The earlier ways are kept for stored data only, so that its states resume exactly.

Revision 1 lets copies of a weighted sample meet in a step, searches each share's rows at full length, and takes the
user's lengths for those of a field without `pad_to`. Revision 0 also counts a crop only if every field has one, and
lets `drop_last` drop samples from batches that vary in size.
"""


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """Everything that a plan is made from."""

    dataset: Any
    view: View | None
    """The dataset's stored samples, if it is resident."""
    options: Options
    batch_size: int | None
    drop_last: bool
    weighted: WeightedRandomSampler | None
    share: Share
    is_sharded: bool
    revision: int
    """`REVISION`, unless a stored state needs an earlier way of planning."""
    left: Items | None = None
    """What a resumed epoch has left, if the plan is not for a whole epoch."""

    @functools.cached_property
    def corpus(self) -> Corpus | None:
        """What the dataset declares, if it is made of sources from `read`."""
        return None if self.view is not None else Corpus.of(self.dataset, self.options)

    def lengths(self, field: str, limit: int | None = None) -> Ints:
        """Return each sample's length, of resident data or a corpus. `limit` is as in `Corpus.lengths`."""
        if self.corpus is not None:
            return self.corpus.lengths(field, limit)
        assert self.view is not None
        return self.view.lengths(field)

    def weights(self) -> Weighted | None:
        return None if self.weighted is None else Weighted(self.weighted, len(self.dataset))

    def shares(self, items: Items) -> list[Items]:
        """Return the items that each rank keeps to, or without `shard=True` all of them together."""
        if self.view is None or not self.is_sharded:
            return [items]
        return share_out(items, sharding.sizes_to_share(self.view, self.share.ranks), self.share.ranks)

    def planner(self, whole: Stages, items: Items, equal: EqualSteps) -> Planner:
        """Return the planner of the dataset's `items`, or of those that are `left`."""
        wholes = items.lengths
        if (left := self.left) is not None and left.indices is not None:
            # Pieces keep their lengths. A sample may have another padded length under these settings.
            items = left if left.starts is not None else Items(items.lengths[left.indices], left.indices)
        chosen = whole if left is None else whole.for_rest()
        return Planner(chosen, items, equal, self.shares if self.is_sharded else None, wholes)


class _Padding(NamedTuple):
    """How a field that is ragged on its own is padded."""

    window: int | None = None
    pad_to: int | None = None
    multiple: int = 1

    def widths(self, lengths: Ints) -> Ints:
        return padded_length(lengths, *self)

    def longest_within(self, width: int | None) -> int | None:
        """Return the greatest length that needs no more than `width`, or None if any length will do."""
        return None if self.window else self.pad_to or (width and width - width % self.multiple)


class _Measure(NamedTuple):
    """Every sample's length in the field that the buckets go by, and its width, which is the length once padded."""

    fields: tuple[Any, ...]
    """The field that is measured, or all the fields that the user's lengths could belong to."""
    lengths: Ints
    widths: Ints
    rate: int = 1
    """Tokens to each step of `widths`."""
    name: str | None = None
    """The field that the user named, which may be aligned with the field that is measured."""
    budget: int | None = None

    @property
    def tokens(self) -> Ints:
        """What each sample counts for in a budget."""
        return self.widths if self.rate == 1 else self.widths * self.rate


def plan_buckets(inputs: Inputs, collation: Collation) -> tuple[Planner, Shaping]:
    """Return the planner of the dataset's buckets, and `collation.shaping` with any fixed shapes and budget added."""
    options, weighted = inputs.options, inputs.weights()
    max_count = None if options.max_tokens and inputs.batch_size == 1 else inputs.batch_size
    if not (options.max_tokens or max_count):
        raise DataError("batching by length needs a batch_size, or max_tokens")
    if not len(inputs.dataset):
        return no_batches(), collation.shaping
    columns, limits, shaping = _tokens_and_limits(inputs, collation, weighted, max_count)

    # A budget's batches vary in size anyway, so none is short. Fixed shapes, or one size for all, are to be kept.
    largest, smallest = (
        min(each.batch_size(int(end(tokens))) for each, tokens in zip(limits, columns, strict=True))
        for end in (np.min, np.max)
    )
    weighted, exact = weighted if inputs.left is None else None, shaping.shapes is not None
    keeps_all = inputs.drop_last and largest != smallest and not (exact or weighted) and inputs.revision > 0
    equal = EqualSteps(inputs.share, inputs.drop_last and not keeps_all, may_repeat=not keeps_all)
    items = Items(columns[0] if len(columns) == 1 else np.stack(columns, axis=1))
    chosen = stages.buckets(limits, weighted, exact=exact, apart=inputs.revision > 1)
    return inputs.planner(chosen, items, equal), shaping


def _tokens_and_limits(
    inputs: Inputs, collation: Collation, weighted: Weighted | None, max_count: int | None
) -> tuple[list[Ints], list[Limits], Shaping]:
    """Return each sample's tokens and the limits, for each field that the buckets go by, and the batches' shaping."""
    options, view, shaping = inputs.options, inputs.view, collation.shaping
    streamed = collation.collator.fields if inputs.corpus is None else inputs.corpus.fields
    fields = streamed if view is None else view.schema.fields
    paddings = paddings_of(fields, shaping.crop if view is None else shaping.resolved(view.schema).crop)
    paddings, measures = _measures(inputs, fields, paddings, is_cropped=bool(shaping.crop))
    first = measures[0]
    drawn = Items(first.widths) if weighted is None else weighted(Items(first.widths))  # The others have no say.
    for measure in measures:
        _check_each_fits(measure, drawn, is_named=isinstance(options.max_tokens, Mapping))
    if first.budget and first.fields:
        shaping = dataclasses.replace(shaping, budget=(first.fields, first.budget // first.rate))
    if options.num_shapes is None:
        limits = [Limits(measure.budget, max_count) for measure in measures]
        return [narrowed(measure.tokens) for measure in measures], limits, shaping

    # The first field picks a batch's shape, which fixes the other fields' lengths too.
    limit = Limits(first.budget, max_count, _counts_allowed(measures, drawn))
    boundaries = best_boundaries(drawn.lengths, int(options.num_shapes), drawn.chances)
    if inputs.drop_last:  # Each share must fill every shape on its own.
        for own in [drawn] if weighted else inputs.shares(drawn):
            boundaries = filling(boundaries, own.lengths, lambda width: limit.batch_size(width * first.rate))
    shapes = _fixed_shapes(first.fields, drawn, boundaries, fields, paddings, inputs)
    tokens = narrowed(boundaries * first.rate).take(boundaries.searchsorted(first.widths), mode="clip")
    return [tokens], [limit], dataclasses.replace(shaping, shapes=shapes)


def no_batches() -> Planner:
    return Planner(stages.buckets([Limits(None, 1)]), Items.unmeasured(0), EqualSteps(Share(shuffle=False)))


def paddings_of(fields: Mapping[Any, Field], crop: Mapping[Any, int]) -> dict[Any, _Padding]:
    leaders = [field.aligned_with for field in fields.values() if leader_of(field) is not None]
    own = {key: field for key, field in fields.items() if declares_sequence(field) and leader_of(field) is None}
    own |= {key: fields.get(key, Field()) for key in leaders}
    return {key: _Padding(crop.get(key), field.pad_to, field.pad_to_multiple or 1) for key, field in own.items()}


def field_named(key: Any, view: View, paddings: Mapping[Any, _Padding], row_length: int | None = None) -> str:
    if key is None:
        if not paddings:
            raise DataError(
                "no field is a sequence, so there is no length to batch by. If its arrays just happen to be equally "
                "long, pass fields={name: Field(axis=...)} to GPUDataset, and name it in bucket_by."
            )
        usable = [name for name in paddings if _can_batch_by(name, view, row_length)]
        if len(paddings) > 1 and usable:
            raise DataError(
                f"say which field's length to batch by, as in bucket_by={usable[0]!r}; "
                f"the fields that are ragged on their own are {list(paddings)}"
            )
        key = next(iter(paddings))
    return sequence_named(key, view.schema, "bucket_by")


def _can_batch_by(name: str, view: View, row_length: int | None) -> bool:
    try:
        sequence_named(name, view.schema, "bucket_by")
        if row_length is not None:
            view.schema.in_rows(name, row_length)
    except DataError:
        return False
    return True


def _measures(
    inputs: Inputs, fields: Mapping[Any, Field], paddings: dict[Any, _Padding], *, is_cropped: bool
) -> tuple[dict[Any, _Padding], list[_Measure]]:
    """Return the paddings with their crops, and a measure for each budget. The longest field comes first."""
    bucket_by, max_tokens = inputs.options.bucket_by, inputs.options.budgets
    is_named = bucket_by is None or type(bucket_by) in (str, int)
    if not isinstance(max_tokens, dict):
        if is_named:
            return paddings, [_of_field(bucket_by, inputs, fields, paddings, max_tokens)]
        lengths, owners = checked_lengths(bucket_by, len(inputs.dataset)), dict[Any, _Padding]()
        some_are_fixed = len({padding.pad_to is None for padding in paddings.values()}) > 1
        if (is_cropped and inputs.revision > 0) or (some_are_fixed and inputs.revision > 1):
            paddings, owners = _owners_of(lengths, inputs, fields, paddings)
        measure = _of_lengths(
            lengths, owners or paddings, with_fixed=bool(owners and max_tokens) and inputs.revision > 1
        )
        return paddings, [measure._replace(budget=max_tokens)]
    if inputs.view is None and inputs.corpus is None:
        raise DataError(
            "max_tokens names fields, but a streamed dataset's lengths are not known in advance. Wrap the dataset in "
            "GPUDataset, or give one number as max_tokens and that field's lengths as bucket_by."
        )
    budgets = {_sequence_named(key, inputs, "max_tokens"): budget for key, budget in max_tokens.items()}
    if len(budgets) < len(max_tokens):
        raise DataError(f"max_tokens names one field twice, in {list(max_tokens)}; give each field one budget")
    if bucket_by is not None and not (is_named and _sequence_named(bucket_by, inputs, "bucket_by") in budgets):
        raise DataError(f"samples are grouped by the fields that max_tokens names, {list(budgets)}; drop bucket_by")
    measures = [_of_field(name, inputs, fields, paddings, budgets[name]) for name in sorted(budgets)]
    return paddings, sorted(measures, key=lambda each: -int(each.widths.sum()) * each.rate)


def _counts_allowed(measures: list[_Measure], drawn: Items) -> dict[int, int] | None:
    """Return, for each length that a shape may have, how many samples the budgets after the first allow in a batch."""
    if len(measures) == 1:
        return None
    widths, places = np.unique(drawn.lengths, return_inverse=True)
    counts = []
    for measure in measures[1:]:
        longest = np.ones(len(widths), np.int64)
        np.maximum.at(longest, places, measure.tokens[slice(None) if drawn.indices is None else drawn.indices])
        counts.append((measure.budget or 0) // np.maximum.accumulate(longest))
    return dict(zip((widths * measures[0].rate).tolist(), np.min(counts, axis=0).tolist(), strict=True))


def _sequence_named(key: Any, inputs: Inputs, option: str) -> str:
    """Return the name of the sequence that `option` refers to by `key`, in resident data or a corpus."""
    if inputs.view is not None:
        return sequence_named(key, inputs.view.schema, option)
    assert inputs.corpus is not None
    return inputs.corpus.sequence_named(key, option)


def _of_field(
    key: Any, inputs: Inputs, fields: Mapping[Any, Field], paddings: Mapping[Any, _Padding], budget: int | None
) -> _Measure:
    if inputs.view is not None:
        name = field_named(key, inputs.view, paddings)
    elif inputs.corpus is not None:
        name = inputs.corpus.sequence_named(key, "bucket_by")
    else:
        raise DataError(
            "a streamed dataset's lengths are not known in advance, so pass them: bucket_by=[length of each sample]. "
            "Or wrap the dataset in GPUDataset, and name the field."
        )
    leader, rate = leader_of(fields[name]) or name, fields[name].rate or 1
    lengths = inputs.lengths(leader, paddings[leader].longest_within(budget and budget // rate))
    widths = paddings[leader].widths(lengths)
    return _Measure((leader,), lengths if leader == name else inputs.lengths(name), widths, rate, name, budget)


def as_array(given: Any) -> np.ndarray[Any, Any]:
    return np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)


def checked_lengths(given: Any, count: int) -> Ints:
    lengths = as_array(given)
    if lengths.shape != (count,) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise DataError(
            f"bucket_by must be a field's name, or a whole number from 0 up for each of the {count} samples; "
            f"found {lengths.dtype} values of shape {list(lengths.shape)}"
        )
    return lengths.astype(np.int64, copy=False)


def _owners_of(
    lengths: Ints, inputs: Inputs, fields: Mapping[Any, Field], paddings: dict[Any, _Padding]
) -> tuple[dict[Any, _Padding], dict[Any, _Padding]]:
    """Return all paddings with their crops, and the paddings of any fields that are found to have the user's `lengths`.

    The longest sample tells which those are, and which names stand for which positions. A streamed sample is read only
    if that can make a difference.
    """
    view, options, index, length = inputs.view, inputs.options, int(lengths.argmax()), int(lengths.max())
    if view is not None:
        owners = [key for key in paddings if length in view.lengths(key)[index : index + 1]]
    elif len(paddings) < 2 and options.windows.keys() <= paddings.keys():
        owners = []
    else:
        with randomness.preserved():
            sample = inputs.dataset[index]
        found = structure.infer(sample, options.names)
        windows = {declared.name_of(key, found): window for key, window in options.windows.items()}
        names = {key: declared.name_of(key, found) for key in paddings}
        paddings = {key: padding._replace(window=windows.get(names[key])) for key, padding in paddings.items()}
        shapes = dict(zip(found.leaf_names(), map(shape_of, found.flatten(sample, index, [])), strict=True))
        owners = [key for key in paddings if length in _sizes(shapes.get(names[key], ()), fields.get(key))]
    return paddings, {key: paddings[key] for key in owners}


def _sizes(shape: tuple[int, ...], field: Field | None) -> tuple[int, ...]:
    """Return the sizes in `shape` that may be the length of a sequence."""
    axis = None if field is None else field.axis
    return (shape[axis],) if isinstance(axis, int) and -len(shape) <= axis < len(shape) else shape


def _of_lengths(lengths: Ints, paddings: Mapping[Any, _Padding], *, with_fixed: bool) -> _Measure:
    """Measure by the user's lengths. Fields with `pad_to` count only `with_fixed`, or if there are no others."""
    candidates = {key: padding for key, padding in paddings.items() if padding.pad_to is None} or paddings
    # If these could be several fields' lengths, the cap must hold for whichever is padded the most.
    each = [padding.widths(lengths) for padding in set((paddings if with_fixed else candidates).values())] or [lengths]
    widths = each[0] if len(each) == 1 else np.maximum.reduce(each)
    if candidates and all(padding.pad_to for padding in candidates.values()):  # Then the widest stands for them all.
        return _Measure((max(candidates, key=lambda key: candidates[key].widths(lengths[:1])[0]),), lengths, widths)
    return _Measure(tuple(candidates), lengths, widths)


def _check_each_fits(measure: _Measure, drawn: Items, *, is_named: bool) -> None:
    tokens = measure.tokens[slice(None) if drawn.indices is None else drawn.indices]
    if measure.budget is not None and (needed := int(tokens.max())) > measure.budget:
        (index,) = drawn.samples(np.flatnonzero(tokens > measure.budget)[:1])
        option = f"max_tokens[{measure.name!r}]" if is_named else "max_tokens"
        raise DataError(
            f"sample {index} has length {measure.lengths[index]}, which is padded to {measure.tokens[index]} and alone "
            f"exceeds {option}={measure.budget}. Raise {option} to {needed}, crop the field, or leave such samples "
            "out with a Subset."
        )


def _fixed_shapes(
    measured: tuple[Any, ...],
    drawn: Items,
    boundaries: Ints,
    fields: Mapping[Any, Field],
    paddings: Mapping[Any, _Padding],
    inputs: Inputs,
) -> Shapes:
    """Return a shape for each of the `measured` field's `boundaries`, with room for the other fields' samples."""
    if packed := [key for key, field in fields.items() if field.layout == "packed"]:
        raise DataError(f"num_shapes cannot fix the shape of the packed field {packed[0]!r}; drop one of the two")
    free = [key for key, each in paddings.items() if key not in measured and not (each.pad_to or each.window)]
    if len(measured) != 1 or (free and inputs.view is None and inputs.corpus is None):
        raise DataError(
            "with lengths given in bucket_by, num_shapes needs exactly one declared sequence without pad_to or "
            f"aligned_with, to which the lengths belong; found {[k for k, p in paddings.items() if not p.pad_to]}"
        )
    sizes = {measured[0]: boundaries.reshape(-1, 1)}
    for key in free:
        lengths = inputs.lengths(key)[slice(None) if drawn.indices is None else drawn.indices].reshape(len(drawn), -1)
        longest = np.zeros((len(boundaries), lengths.shape[1]), np.int64)
        np.maximum.at(longest, boundaries.searchsorted(drawn.lengths), lengths)
        # Never falling, so that a sample also fits the shapes above its own.
        sizes[key] = paddings[key].widths(np.maximum.accumulate(longest))
    return Shapes(measured[0], sizes)
