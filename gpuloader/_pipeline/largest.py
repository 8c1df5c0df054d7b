"""Finding the few batches that would cost a model most, of all that a loader could give in any epoch."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from gpuloader._errors import DataError
from gpuloader._gather.request import PLAIN_REQUEST
from gpuloader._gather.shaping import UNSHAPED, Shapes
from gpuloader._ingest import randomness
from gpuloader._ops.context import context_of
from gpuloader._order import stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items
from gpuloader._order.plan import EpochPlan, Order, Share, known_length
from gpuloader._order.seeded import SeededOrder, drawn_by
from gpuloader._pipeline.collation import Collation, DatasetInfo
from gpuloader._pipeline.ordering import Ordering
from gpuloader._pipeline.planner import Planned
from gpuloader._pipeline.sources import BatchSource
from gpuloader._pipeline.transforming import transformed
from gpuloader._types import Ints


def largest_batches(
    loader: DataLoader[Any], ordering: Ordering, plain: Order | None, source: BatchSource, info: DatasetInfo
) -> list[Any]:
    """Return the costliest batches, made and transformed.

    Args:
        plain: The loader's sampler and batch size, or None if someone else forms its batches.
    """
    order, collation, by_length = ordering.order, source.collation, info.options.by_length
    sequences = _lengths_of_sequences(loader.dataset, info)
    if isinstance(order, SeededOrder) and order.planner is not None and ordering.planner is not None:
        planner, shaping, shard = ordering.planner.planned(order.planned_share)
    else:
        planner, shaping, shard = _as_planned(plain, sequences, loader.dataset)
    if known_length(order) == 0:
        return []
    others = _other_widths(shaping.shapes, loader.dataset, info)
    chosen = list(_costliest(planner, sequences or [], others, by_length=by_length, is_packed=_has_packed(collation)))
    if shard is None:  # Ranks that have shards choose other batches, and must still take the same number.
        chosen = list({tuple(np.sort(numbers)): (numbers, batch) for numbers, batch in chosen}.values())
    request = PLAIN_REQUEST if collation is None else collation.request((0,), shaping)._replace(is_largest=True)
    batches = []
    with randomness.preserved():
        source, entries = source.aside(loader, [batch for _, batch in chosen], request, shard)
        for indices, fetched in entries:
            indices, own = request.for_batch(indices)
            batch, gathered = source.deliver(indices, fetched, own)
            steps = () if collation is None else collation.transforms
            batches.append(transformed(steps, batch, context_of(gathered, own, indices)) if steps else batch)
    return batches


def _lengths_of_sequences(dataset: Any, info: DatasetInfo) -> list[Ints] | None:
    """Return every sample's length on each ragged axis that batches have, or None if the lengths are not at hand."""
    if info.view_of is not None:
        view = info.view_of(dataset)
        leaders = (name for name in view.schema.measured if view.schema.specs[name].aligned_with is None)
        return [axis for name in leaders for axis in view.lengths(name).reshape(view.count, -1).T] if view.count else []
    if info.corpus is None or info.options.by_length:  # A field that the plan does not go by may take long to measure.
        return None
    return [info.corpus.lengths(name) for name in info.corpus.leaders()] or None


def _other_widths(shapes: Shapes | None, dataset: Any, info: DatasetInfo) -> list[Ints]:
    """With fixed shapes and several budgets, return each sample's padded length in each field that picks no shape."""
    known = info.corpus if info.view_of is None else info.view_of(dataset)
    if shapes is None or known is None or not isinstance(info.options.budgets, dict):
        return []
    choices = shapes.sizes[shapes.field][:-1, 0].searchsorted(known.lengths(shapes.field))
    return [sizes.prod(axis=1)[choices] for name, sizes in shapes.sizes.items() if name != shapes.field]


def _has_packed(collation: Collation | None) -> bool:
    return collation is not None and any(field.layout == "packed" for field in collation.collator.fields.values())


def _as_planned(order: Order | None, sequences: list[Ints] | None, dataset: Any) -> Planned:
    """Return a plan in which any samples that the sampler may give can meet in a batch."""
    if sequences is None:
        raise DataError(
            "largest_batches() needs every sample's length, and a streamed dataset's are not known in advance. Batch "
            "by length, with bucket_by=[length of each sample], or wrap the dataset in GPUDataset."
        )
    if order is None or order.batch_size is None:
        raise DataError(
            "largest_batches() cannot tell which samples will meet in a batch, since this loader does not form its "
            "batches. Give it a batch_size or max_tokens, and no batch_sampler; or try dataset.batch(indices)."
        )
    drawn = drawn_by(order.sampler, len(dataset))
    items = Items.unmeasured(len(dataset))
    items = items if drawn is None or not len(drawn) else items.take(drawn)
    plain = stages.plain(order.batch_size, len(order.sampler) if isinstance(order.sampler, Sized) else None)
    return Planned(stages.Planner(plain, items, EqualSteps(Share(shuffle=False))), UNSHAPED)


def _costliest(
    planner: stages.Planner, sequences: list[Ints], others: list[Ints], *, by_length: bool, is_packed: bool
) -> Iterator[tuple[Ints, Any]]:
    """Yield the items' numbers and the indices of three batches for each field that the plan goes by.

    They have the most padded steps, the longest sample and the most samples. A plan that goes by no length has one
    batch for each sequence. `others` are the widths of further fields, which the plan's items lack.
    """
    items, (pools, sizes) = planner.pools()
    own = slice(None) if items.indices is None else items.indices
    stored = [each[own] for each in sequences]
    planned = [*items.lengths.reshape(len(items), -1).T, *(each[own] for each in others)]
    for lengths in planned if by_length or not stored else stored:
        longest = np.maximum.reduceat(lengths[pools.joined()], pools.sizes.cumsum() - pools.sizes).astype(np.int64)
        rankings = (longest, sizes * longest), (sizes, longest), (longest, sizes)  # The last key counts first.
        for keys in rankings if by_length else rankings[:1]:
            pool = np.lexsort(keys)[-1:]
            numbers, size = pools.take(pool).joined(), int(sizes[pool[0]])
            if size != len(numbers):
                numbers = _longest(numbers, size, lengths, [] if is_packed else [*stored, *planned])
            yield numbers, next(planner.plan_of(items, EpochPlan(numbers, np.array([0]), np.array([size]))).batches())


def _longest(numbers: Ints, size: int, lengths: Ints, padded: list[Ints]) -> Ints:
    """Return `size` of `numbers`, with the greatest `lengths`. Room is made for the longest in each padded field."""
    ranked = numbers[np.argsort(lengths[numbers], kind="stable")[::-1][:size]]
    widest = [numbers[each[numbers].argmax()] for each in padded]
    return np.resize(list(dict.fromkeys([ranked[0], *widest, *ranked])), size)
