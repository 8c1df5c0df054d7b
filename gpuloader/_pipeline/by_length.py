"""From `bucket_by`, `max_tokens`, `num_shapes` and `row_length` to a plan, and to the shaping of its batches."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._field import Field, declares_sequence, leader_of
from gpuloader._gather.shaping import Rows, Shapes, Shaping, sequence_named
from gpuloader._gather.view import View
from gpuloader._ingest import randomness
from gpuloader._kernels.measuring import padded_length
from gpuloader._order.boundaries import best_boundaries, filling
from gpuloader._order.buckets import Buckets, Limits
from gpuloader._order.plan import Planner, Share
from gpuloader._order.rows import PackedRows
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.shards import ShardedPlanner
from gpuloader._order.weighted import Draw, WeightedBuckets, draw_of
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options
from gpuloader._schema import declared, structure
from gpuloader._types import Ints

_NO_BATCHES = Buckets(np.empty(0, np.int64), Limits(None, 1), Share(shuffle=False), drop_last=False, exact=False)


class _Padding(NamedTuple):
    """How one field that is ragged on its own is padded."""

    window: int | None = None
    pad_to: int | None = None
    multiple: int = 1

    def widths(self, lengths: Ints) -> Ints:
        return padded_length(lengths, *self)


class _Measure(NamedTuple):
    """What the buckets go by."""

    fields: tuple[Any, ...]
    """The field that is measured, or all that the user's lengths could be of."""
    lengths: Ints
    widths: Ints
    rate: int = 1
    """Tokens to each step of `widths`."""


def plan_buckets(
    options: Options, order: SeededOrder, collation: Collation, view: View | None, dataset: Any, *, as_before: bool
) -> tuple[Planner, Shaping]:
    """The buckets of the dataset's samples, and `collation.shaping` with any fixed shapes and budget added."""
    count = len(dataset)
    source = _share(order, options, count) if order.weighted is None else draw_of(order.weighted, count)
    max_tokens, size = options.max_tokens, order.batch_size
    limits = Limits(max_tokens and int(max_tokens), None if max_tokens and size == 1 else size)
    if limits == (None, None):
        raise DataError("batching by length needs a batch_size, or max_tokens")
    shaping = collation.shaping
    if not count:
        return _NO_BATCHES, shaping

    fields = collation.collator.fields if view is None else view.schema.fields
    paddings = _paddings(fields, shaping.crop if view is None else shaping.resolved(view.schema).crop)
    if options.bucket_by is None or type(options.bucket_by) in (str, int):
        measure = _of_field(options.bucket_by, view, paddings)
    else:
        lengths = _checked_lengths(options.bucket_by, count)
        if shaping.crop and not as_before:
            at = int(lengths.argmax())
            paddings, owners = _owners_of_length(int(lengths[at]), at, dataset, view, options, fields, paddings)
        else:
            owners = paddings
        measure = _of_lengths(lengths, owners)
    if isinstance(source, Draw) and len(source.indices) < count:  # Samples that are never drawn have no say.
        measure = measure._replace(lengths=measure.lengths[source.indices], widths=measure.widths[source.indices])
        view = view and view.subset(source.indices)
    indices, shares = (source.indices, source.shares) if isinstance(source, Draw) else (range(count), None)
    widths = measure.widths
    if options.num_shapes is not None:
        boundaries = best_boundaries(widths, int(options.num_shapes), shares)
        if order.drop_last:
            # Each share must fill every shape on its own.
            for own in [widths] if order.shares is None else map(widths.take, order.shares()):
                boundaries = filling(boundaries, own, lambda width: limits.batch_size(width * measure.rate))
        widths, shapes = _fixed_shapes(measure, boundaries, fields, paddings, view)
        shaping = dataclasses.replace(shaping, shapes=shapes)
    if max_tokens is not None:
        _check_each_fits(measure, max_tokens, indices)
        if measure.fields:
            shaping = dataclasses.replace(shaping, budget=(measure.fields, max_tokens // measure.rate))
    widths = widths if measure.rate == 1 else widths * measure.rate
    exact = shaping.shapes is not None
    if isinstance(source, Draw):
        return WeightedBuckets(widths, limits, source, drop_last=order.drop_last, exact=exact), shaping

    # A budget's batches vary in size anyway, so none is short. Fixed shapes, or one size for all, are to be kept.
    varies = not exact and limits.batch_size(int(widths.min())) != limits.batch_size(int(widths.max()))
    drop_last = order.drop_last and (as_before or not varies)
    ends = {"drop_last": drop_last, "may_repeat": drop_last == order.drop_last}

    def buckets_of(own: Ints | slice, share: Share) -> Planner:
        return Buckets(widths[own], limits, share, exact=exact, **ends)

    if order.shares is None:
        return buckets_of(slice(None), source), shaping
    return ShardedPlanner(buckets_of, order.shares(), source, by_length=True, **ends), shaping


def plan_rows(
    options: Options, order: SeededOrder, collation: Collation, view: View | None, count: int
) -> tuple[Planner, Shaping]:
    """The rows of `count` samples, and `collation.shaping` with them added."""
    assert view is not None
    share, length, size = _share(order, options, count), int(options.row_length or 0), order.batch_size
    if size is None:
        raise DataError("row_length needs a batch_size, which is the number of rows in a batch")
    if not count:
        return _NO_BATCHES, collation.shaping
    field = _field_to_pack(options.bucket_by, view, length)
    lengths = view.lengths(field)
    if lengths.max() > length:
        index = int((lengths > length).argmax())
        specs = [spec for name, spec in view.schema.specs.items() if field in (name, spec.aligned_with)]
        multiple = math.lcm(*(spec.pad_to_multiple for spec in specs))
        enough = view.schema.specs[field].pad_to or -(-lengths.max() // multiple) * multiple
        raise DataError(
            f"sample {index} has length {lengths[index]} in {field!r}, which exceeds row_length={length}, and no "
            f"sample is cut. Raise row_length to {enough}, or leave such samples out with a Subset."
        )
    most_sequences = []

    def rows_of(own: Ints | slice, share: Share) -> Planner:
        packed = PackedRows(lengths[own], length, size, share, drop_last=order.drop_last)
        most_sequences.append(packed.most_sequences)
        return packed

    if order.shares is None:
        packed = rows_of(slice(None), share)
    else:
        packed = ShardedPlanner(rows_of, order.shares(), share, drop_last=order.drop_last)
    rows = Rows(field, length, max(most_sequences), size if order.drop_last else None)
    shaping = dataclasses.replace(collation.shaping, rows=rows)
    shaping.applied_to(view.schema)  # It refuses the fields that cannot lie in rows.
    return packed, shaping


def _share(order: SeededOrder, options: Options, count: int) -> Share:
    """This rank's, for a sampler that gives every sample once."""
    sampler = order.sampler
    if order.share is None:
        kind = type(order.weighted or sampler).__name__
        if options.row_length:
            raise DataError(
                f"row_length packs every sample once an epoch, so it cannot follow a {kind}. Use shuffle, or torch's "
                "DistributedSampler; to leave samples out or repeat them, use a Subset."
            )
        raise DataError(
            f"batching by length plans the order itself, so it cannot follow a {kind}. Use shuffle, or torch's "
            "DistributedSampler or WeightedRandomSampler; to leave samples out, use a Subset."
        )
    covered = len(getattr(sampler, "data_source", None) or sampler.dataset) if count else 0
    if covered != count:
        raise DataError(
            f"the sampler was made for {covered} samples, but batching by length covers all {count} of the dataset. "
            "To leave samples out, use a Subset."
        )
    return order.share


def _field_to_pack(key: Any, view: View, row_length: int) -> str:
    specs = view.schema.specs
    paddings = dict(sorted(_paddings(view.schema.fields, {}).items(), key=lambda each: specs[each[0]].packed))
    if key is None and any(paddings.keys() <= set(group) for group in view.schema.twins):  # They lie in the same rows.
        key = next(iter(paddings))
    name = _field_named(key, view, paddings, row_length)
    spec = view.schema.specs[name]
    if spec.rate != 1:
        raise DataError(
            f"bucket_by names {name!r}, which has {spec.rate} steps to each of {spec.aligned_with!r}. Pack that field "
            f"instead, with bucket_by={spec.aligned_with!r} and row_length in its steps; {name!r} will follow."
        )
    return spec.aligned_with or name


def _paddings(fields: Mapping[Any, Field], crop: Mapping[Any, int]) -> dict[Any, _Padding]:
    leaders = [field.aligned_with for field in fields.values() if leader_of(field) is not None]
    own = {key: field for key, field in fields.items() if declares_sequence(field) and leader_of(field) is None}
    own |= {key: fields.get(key, Field()) for key in leaders}
    return {key: _Padding(crop.get(key), field.pad_to, field.pad_to_multiple or 1) for key, field in own.items()}


def _field_named(key: Any, view: View, paddings: Mapping[Any, _Padding], row_length: int | None = None) -> str:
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


def _of_field(key: Any, view: View | None, paddings: Mapping[Any, _Padding]) -> _Measure:
    if view is None:
        raise DataError(
            "a streamed dataset's lengths are not known in advance, so pass them: bucket_by=[length of each sample]. "
            "Or wrap the dataset in GPUDataset, and name the field."
        )
    name = _field_named(key, view, paddings)
    spec = view.schema.specs[name]
    leader = spec.aligned_with or name
    lengths = view.lengths(leader)
    widths = paddings[leader].widths(lengths)
    return _Measure((leader,), lengths if leader == name else view.lengths(name), widths, spec.rate)


def as_array(given: Any) -> np.ndarray[Any, Any]:
    return np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)


def _checked_lengths(given: Any, count: int) -> Ints:
    lengths = as_array(given)
    if lengths.shape != (count,) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise DataError(
            f"bucket_by must be a field's name, or a whole number from 0 up for each of the {count} samples; "
            f"found {lengths.dtype} values of shape {list(lengths.shape)}"
        )
    return lengths.astype(np.int64, copy=False)


def _owners_of_length(
    length: int,
    index: int,
    dataset: Any,
    view: View | None,
    options: Options,
    fields: Mapping[Any, Field],
    paddings: dict[Any, _Padding],
) -> tuple[dict[Any, _Padding], dict[Any, _Padding]]:
    """The paddings with their crops, and those of the fields that have this length in this sample, or else all.

    A streamed sample is read only if that can make a difference. It also tells which names stand for which positions.
    """
    if view is not None:
        owners = [key for key in paddings if length in view.lengths(key)[index : index + 1]]
    elif len(paddings) < 2 and options.windows.keys() <= paddings.keys():
        owners = []
    else:
        with randomness.preserved():
            sample = dataset[index]
        found = structure.infer(sample, options.names)
        windows = {declared.name_of(key, found): window for key, window in options.windows.items()}
        names = {key: declared.name_of(key, found) for key in paddings}
        paddings = {key: padding._replace(window=windows.get(names[key])) for key, padding in paddings.items()}
        shapes = dict(zip(found.leaf_names(), map(_shape_of, found.flatten(sample, index, [])), strict=True))
        owners = [key for key in paddings if length in _sizes(shapes.get(names[key], ()), fields.get(key))]
    return paddings, {key: paddings[key] for key in owners} or paddings


def _shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return len(value), *(_shape_of(value[0]) if value else ())
    return tuple(getattr(value, "shape", ()))


def _sizes(shape: tuple[int, ...], field: Field | None) -> tuple[int, ...]:
    """Those that may be a sequence's length."""
    axis = None if field is None else field.axis
    return (shape[axis],) if isinstance(axis, int) and -len(shape) <= axis < len(shape) else shape


def _of_lengths(lengths: Ints, paddings: Mapping[Any, _Padding]) -> _Measure:
    candidates = {key: padding for key, padding in paddings.items() if padding.pad_to is None} or paddings
    # If they could be several fields' lengths, the cap must hold for whichever is padded the most.
    each = [padding.widths(lengths) for padding in set(candidates.values())] or [lengths]
    widths = each[0] if len(each) == 1 else np.maximum.reduce(each)
    return _Measure(tuple(candidates), lengths, widths)


def _check_each_fits(measure: _Measure, max_tokens: int, indices: Ints | range) -> None:
    if (needed := int(measure.widths.max()) * measure.rate) > max_tokens:
        at = int((measure.widths > max_tokens // measure.rate).argmax())
        raise DataError(
            f"sample {indices[at]} has length {measure.lengths[at]}, which is padded to "
            f"{measure.widths[at] * measure.rate} and alone exceeds max_tokens={max_tokens}. "
            f"Raise max_tokens to {needed}, crop the field, or leave such samples out with a Subset."
        )


def _fixed_shapes(
    measure: _Measure,
    boundaries: Ints,
    fields: Mapping[Any, Field],
    paddings: Mapping[Any, _Padding],
    view: View | None,
) -> tuple[Ints, Shapes]:
    """Each sample's width once it is rounded up to a shape, and the shapes."""
    if packed := [key for key, field in fields.items() if field.layout == "packed"]:
        raise DataError(f"num_shapes cannot fix the shape of the packed field {packed[0]!r}; drop one of the two")
    free = [key for key, each in paddings.items() if key not in measure.fields and not (each.pad_to or each.window)]
    if len(measure.fields) != 1 or (free and view is None):
        raise DataError(
            "with lengths given in bucket_by, num_shapes needs exactly one declared sequence without pad_to or "
            f"aligned_with, to which the lengths belong; found {[k for k, p in paddings.items() if not p.pad_to]}"
        )
    bucket = boundaries.searchsorted(measure.widths)
    (field,) = measure.fields
    sizes = {field: boundaries.reshape(-1, 1)}
    for key in free:
        assert view is not None
        lengths = view.lengths(key).reshape(len(bucket), -1)
        longest = np.zeros((len(boundaries), lengths.shape[1]), np.int64)
        np.maximum.at(longest, bucket, lengths)
        # Never falling, so that a sample also fits the shapes above its own.
        sizes[key] = paddings[key].widths(np.maximum.accumulate(longest))
    return boundaries[bucket], Shapes(field, sizes)
