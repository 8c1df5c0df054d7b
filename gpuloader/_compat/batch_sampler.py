"""A loader's seeded order as a batch sampler, which is all of an order that Lightning and Accelerate see.

Tested by tests/frameworks/.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from gpuloader._compat import accelerate, callers, hugging_face
from gpuloader._compat import lightning_wrappers as wrappers
from gpuloader._compat.collate_fn import BatchIndices, DealtIndices
from gpuloader._errors import DataError
from gpuloader._order.deal import halved
from gpuloader._order.progress import Progress
from gpuloader._order.ranks import process_group
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options
from gpuloader._pipeline.ordering import Ordering
from gpuloader._pipeline.sources import as_list


class Origin(NamedTuple):
    """The parts of the loader that a `SeededBatchSampler` comes from."""

    loader_id: str
    options: Options
    collation: Collation
    ordering: Ordering
    progress: Progress


class SeededBatchSampler:
    """A `SeededOrder` with the attributes by which frameworks rebuild, deal out and drive a batch sampler."""

    _multiple: int | None = None
    """Once Accelerate deals the batches out: their number is brought up to a multiple of this."""

    def __init__(self, sampler: Any, drop_last: bool, origin: Origin, listener: Any = None) -> None:
        """`listener` is told each epoch. It is None when Lightning rebuilds the batch sampler for a new `sampler`."""
        order = origin.ordering.order
        assert isinstance(order, SeededOrder)
        self.origin, self.is_rebuilt, self.drop_last = origin, listener is None, drop_last
        if self.is_rebuilt:
            self.order = dataclasses.replace(_seeded(sampler, order.batch_size, drop_last), seed=order.seed)
            self._progress = listener = Progress(sampler, drives_sampler=True)
        else:
            self.order = dataclasses.replace(order, splits_draw=False)  # Accelerate deals the batches out itself.
            self._progress = origin.progress
        self.sampler = listener
        """Where frameworks look for `set_epoch`."""
        self.batch_size = order.batch_size if order.planner is None else None
        """Accelerate needs None unless only the last batch can be short."""
        # Lightning rebuilds any batch sampler that has these, with another value for "sampler" or "drop_last".
        vars(self).update(
            {
                "__pl_saved_args": (sampler, drop_last, origin),
                "__pl_saved_arg_names": ("sampler", "drop_last", "origin"),
                "__pl_saved_kwargs": {},
                "__pl_saved_default_kwargs": {},
            }
        )

    @property
    def drop_last(self) -> bool:
        """Reading this attribute is the only sign that Accelerate gives as it deals a batch sampler out."""
        if (dealing := callers.DEAL_BATCHES.running()) is not None:
            self._multiple = accelerate.multiple_to_deal(self.order, dealing)
            self._progress.is_handed_over = True
        return bool(vars(self)["drop_last"])

    @drop_last.setter
    def drop_last(self, value: bool) -> None:
        vars(self)["drop_last"] = value  # Lightning's wrapper for prediction copies it from there.

    def set_epoch(self, epoch: int) -> None:
        """Serve scripts that set the epoch of a bucketing batch sampler, which this one has replaced."""
        self._progress.set_epoch(epoch)

    def follow_trainer(self) -> None:
        """Take the seed and the epoch of Hugging Face's `Trainer`, if one is training on these batches."""
        ranks = max(self._multiple or 1, rank_of(self.order)[1])
        if self.origin.options.by_length and ranks > 1:
            hugging_face.refuse_gathering(self, self.origin.options, ranks * (self.order.batch_size or 1))
        epoch = hugging_face.follow(self, self.order, self.origin.options, is_dealt=self._multiple is not None)
        if epoch is not None:
            self._progress.set_epoch(epoch)

    def __len__(self) -> int:
        count = len(self.order)
        return count + -count % (self._multiple or 1)

    def __iter__(self) -> Iterator[list[int]]:
        loader_id, options, collation, ordering, _ = self.origin
        if self.is_rebuilt and options.by_length:
            raise DataError(
                "Lightning rebuilt this batch sampler outside gpuloader's DataLoader, so it would not batch by length. "
                "Give Lightning the gpuloader.DataLoader itself."
            )
        self.follow_trainer()
        position = self._progress.begin_untracked()
        if position.batch and rank_of(self.order) != rank_of(ordering.order):
            raise DataError(
                "the state is from mid-epoch, and counts one rank's share of a weighted draw, but Accelerate deals the "
                "whole draw out in its own way. Leave the loader out of prepare(): it splits the draw itself."
            )
        order, _, shaping, _ = ordering._replace(order=self.order).fixed(position)
        assert isinstance(order, SeededOrder)
        epoch, first = position.epoch, position.batch
        if self._multiple in (None, 1):
            batches: Iterator[Any] = itertools.islice(order.batches(epoch, {}), first, None)
        else:
            left = order.plan(epoch).take(slice(first, None))
            batches = halved(left, len(left.sizes) + -len(left.sizes) % self._multiple).batches()
        request = collation.request((int(order.seed), epoch, process_group()[0]), shaping)
        is_random, is_batched = collation.is_random, order.is_batched
        kind = BatchIndices if self._multiple is None else DealtIndices
        for number, batch in enumerate(batches, first):
            indices, own = (request.at(number) if is_random else request).for_batch(batch)
            yield kind(as_list(indices) if is_batched else [indices], loader_id, own)
        position.over = True


def seeded_batch_sampler(batch_sampler: Any) -> SeededBatchSampler | None:
    """Return the `SeededBatchSampler` that `batch_sampler` is, or that Lightning has wrapped in it."""
    inner = wrappers.unwrapped(batch_sampler)
    return inner if isinstance(inner, SeededBatchSampler) else None


def seeded_order(loader: DataLoader[Any]) -> SeededOrder | None:
    """Return an order that can replace the loader's samplers, or None if someone else forms its batches."""
    batch_sampler = wrappers.unwrapped(loader.batch_sampler)
    if isinstance(batch_sampler, SeededBatchSampler):
        return _seeded(batch_sampler.order.sampler, batch_sampler.order.batch_size, batch_sampler.drop_last)
    if isinstance(loader.dataset, IterableDataset):
        return None
    if type(batch_sampler) is BatchSampler:
        return _seeded(batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last)
    return _seeded(loader.sampler, None, False) if batch_sampler is None else None


def _seeded(sampler: Any, batch_size: int | None, drop_last: bool) -> SeededOrder:
    share, weighted = wrappers.share_of(sampler), wrappers.weighted_in(sampler)
    return SeededOrder(sampler, batch_size, drop_last, share, wrappers.reseeded, weighted=weighted)
