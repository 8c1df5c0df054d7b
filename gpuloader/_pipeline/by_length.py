"""From `bucket_by`, `max_tokens`, `num_shapes` and `row_length` to a plan, and to the shaping of its batches."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader._errors import DataError
from gpuloader._field import Field, declares_sequence, leader_of
from gpuloader._gather.shaping import Rows, Shapes, Shaping, sequence_named
from gpuloader._gather.view import View
from gpuloader._kernels.measuring import padded_length
from gpuloader._order.boundaries import best_boundaries, filling
from gpuloader._order.buckets import Buckets, Limits
from gpuloader._order.plan import Planner, Share
from gpuloader._order.rows import PackedRows
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.shards import ShardedPlanner
from gpuloader._order.weighted import Draw, WeightedBuckets, draw_of, weights_of
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options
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


class LengthPlanner:
    """Plans the buckets, and plans them again if the dataset has other samples, as a `Subset` may between epochs."""

    def __init__(
        self,
        options: Options,
        order: SeededOrder,
        collation: Collation,
        dataset: Any,
        view_of: Callable[[Any], View] | None,
    ) -> None:
        """`view_of` is None for a dataset that is not resident."""
        self._arguments, self._dataset, self._view_of = (options, order, collation), dataset, view_of
        self._planned_for: Any = None
        self.buckets()

    def buckets(self) -> Planner:
        view = None if self._view_of is None else self._view_of(self._dataset)
        mapping = None if view is None or view.mapping is None else hashlib.blake2b(view.mapping.data).digest()
        samples = len(self._dataset), view and view.stores, mapping, self._streamed_lengths(), self._weighting()
        if samples != self._planned_for:
            plan = _plan_rows if self._arguments[0].row_length else _plan
            self._buckets, shaping = plan(*self._arguments, view, samples[0])
            self._shaping, self._planned_for = self._arguments[2].resolved(shaping), samples
        return self._buckets

    def shaping(self) -> Shaping:
        """That of the latest buckets."""
        return self._shaping

    def _streamed_lengths(self) -> bytes | None:
        """They are all that a plan knows of streamed samples. Only where those may be swapped are they read again."""
        if self._view_of is not None or not isinstance(self._dataset, Subset | ConcatDataset):
            return None
        return hashlib.blake2b(_as_array(self._arguments[0].bucket_by).tobytes()).digest()

    def _weighting(self) -> tuple[int, bytes] | None:
        """torch's sampler reads its weights afresh in each epoch, and a curriculum may change them."""
        sampler = self._arguments[1].weighted
        return None if sampler is None else (sampler.num_samples, hashlib.blake2b(weights_of(sampler).data).digest())


def _plan(
    options: Options, order: SeededOrder, collation: Collation, view: View | None, count: int
) -> tuple[Planner, Shaping]:
    """The buckets of `count` samples, and `collation.shaping` with any fixed shapes and budget added."""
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
        measure = _of_lengths(options.bucket_by, count, paddings)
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

    def buckets_of(own: Ints | slice, share: Share) -> Planner:
        return Buckets(widths[own], limits, share, drop_last=order.drop_last, exact=exact)

    if order.shares is None:
        return buckets_of(slice(None), source), shaping
    return ShardedPlanner(buckets_of, order.shares(), source, drop_last=order.drop_last, by_length=True), shaping


def _plan_rows(
    options: Options, order: SeededOrder, collation: Collation, view: View | None, count: int
) -> tuple[Planner, Shaping]:
    """The rows of `count` samples, and `collation.shaping` with them added."""
    assert view is not None
    share, length, size = _share(order, options, count), int(options.row_length or 0), order.batch_size
    if size is None:
        raise DataError("row_length needs a batch_size, which is the number of rows in a batch")
    if not count:
        return _NO_BATCHES, collation.shaping
    field = _field_to_pack(options.bucket_by, view)
    lengths = view.lengths(field)
    if lengths.max() > length:
        index = int((lengths > length).argmax())
        raise DataError(
            f"sample {index} has length {lengths[index]} in {field!r}, which exceeds row_length={length}, and no "
            f"sample is cut. Raise row_length to {lengths.max()}, or leave such samples out with a Subset."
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
    return packed, dataclasses.replace(collation.shaping, rows=rows)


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


def _field_to_pack(key: Any, view: View) -> str:
    specs = view.schema.specs
    paddings = dict(sorted(_paddings(view.schema.fields, {}).items(), key=lambda each: specs[each[0]].packed))
    if key is None and any(paddings.keys() <= set(group) for group in view.schema.twins):  # They lie in the same rows.
        key = next(iter(paddings))
    name = _field_named(key, view, paddings)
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


def _field_named(key: Any, view: View, paddings: Mapping[Any, _Padding]) -> str:
    if key is None:
        if not paddings:
            raise DataError(
                "no field is a sequence, so there is no length to batch by. If its arrays just happen to be equally "
                "long, pass fields={name: Field(axis=...)} to GPUDataset, and name it in bucket_by."
            )
        if len(paddings) > 1:
            usable = min(paddings, key=lambda name: len(view.schema.specs[name].axes))
            raise DataError(
                f"say which field's length to batch by, as in bucket_by={usable!r}; "
                f"the fields that are ragged on their own are {list(paddings)}"
            )
        (key,) = paddings
    return sequence_named(key, view.schema, "bucket_by")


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


def _as_array(given: Any) -> np.ndarray[Any, Any]:
    return np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)


def _of_lengths(given: Any, count: int, paddings: Mapping[Any, _Padding]) -> _Measure:
    lengths = _as_array(given)
    if lengths.shape != (count,) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise DataError(
            f"bucket_by must be a field's name, or a whole number from 0 up for each of the {count} samples; "
            f"found {lengths.dtype} values of shape {list(lengths.shape)}"
        )
    lengths = lengths.astype(np.int64, copy=False)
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
