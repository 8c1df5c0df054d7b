"""`Planning` keeps a loader's plan in step with its dataset, its weights and a loaded state."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, DistributedSampler, Subset

from gpuloader._errors import DataError
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._gather.view import View
from gpuloader._order import checksums, stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items, weights_of
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Share
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder, reseeded, samples_of
from gpuloader._order.stages import Planner
from gpuloader._order.state import Run
from gpuloader._pipeline import sharding
from gpuloader._pipeline.by_length import REVISION, Inputs, as_array, no_batches, plan_buckets
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.corpus import Corpus
from gpuloader._pipeline.options import Options
from gpuloader._pipeline.rows import plan_rows


class Planned(NamedTuple):
    """A rank's planner, and what its batches need."""

    planner: Planner
    shaping: Shaping
    shard: View | None = None
    """With `shard=True`, a view that has only this rank's samples, under the dataset's own indices."""


def revisions_of(saved: int | None) -> Sequence[int]:
    """Return the ways of planning that a state may have come from. A state of version 1 does not name one."""
    return (1, 0) if saved is None else [revision for revision in range(REVISION + 1) if revision == saved]


class Planning:
    """Makes a seeded order's planners: for whole epochs, and for the rest of an epoch that other settings began.

    It plans again if a `Subset` or the weights change. Whole epochs of plain batches need none of this.

    Args:
        view_of: Gives a resident dataset's stored samples. None for any other dataset.
    """

    def __init__(
        self,
        options: Options,
        order: SeededOrder,
        collation: Collation | None,
        dataset: Any,
        view_of: Callable[[Any], View] | None,
    ) -> None:
        self._options, self._order, self._collation = options, order, collation
        self._dataset, self._view_of = dataset, view_of
        self.revision = REVISION
        self.seed = order.seed if isinstance(order.seed, DefaultSeed) else None
        """The order's seed, if a state may replace it."""
        self._planned_for: Any = None
        self._whole: dict[Share, Planned] = {}
        self._rest: tuple[Any, Planned] | None = None
        """The latest result of `rest`, and what that was asked for."""
        if order.by_length or order.is_sharded:
            sizes = self.planner(order.planned_share).sizes
            if self.seed is not None:
                self.seed.topic = f"{len(dataset)} {zlib.crc32(sizes.astype(np.int64).data)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned_for": None, "_whole": {}, "_rest": None}  # A copy has stores of its own.

    def planned(self, share: Share) -> Planned:
        """Return the plan of a rank's share of a whole epoch, for the dataset and the weights as they are now."""
        inputs = self._inputs(share)
        if share not in self._whole:
            self._check_sampler()
            self._whole[share] = self._with_shard(self._plan(inputs, self._drops_tail()), inputs)
        return self._whole[share]

    def planner(self, share: Share) -> Planner:
        return self.planned(share).planner

    def rest(self, order: SeededOrder, epoch: int, runs: list[Run]) -> Planned:
        """Return the plan of what `runs` left of an epoch. With `drop_last`, it may have no batch.

        Each run's plan is made again, and what it delivered is taken away. The plan ends where a whole epoch would.
        """
        inputs, key = self._inputs(order.planned_share), (order.planned_share, int(order.seed), epoch, list(runs))
        if self._rest is None or self._rest[0] != key:
            self._rest = None
            inputs = dataclasses.replace(inputs, left=self._left_after(runs, inputs, epoch))
            self._rest = key, self._plan_rest(inputs, order)
        return self._rest[1]

    def forget_rest(self) -> None:
        """Free the plan of a resumed epoch's rest, and have its shard give way to this rank's usual one."""
        if self._rest is not None:
            self._rest, self._whole = None, {} if self._order.is_sharded else self._whole

    def take_over(self, earlier: "Planning") -> None:
        """Go on with the seed and the way of planning of the loader that this one replaces."""
        self.revision = earlier.revision
        if self.seed is not None and earlier.seed is not None and earlier.seed.source != "sampler":
            vars(self.seed).update(vars(earlier.seed))

    def _inputs(self, share: Share) -> Inputs:
        """Return what a plan is made from now, and forget the plans that were made from anything else."""
        order, view = self._order, None if self._view_of is None else self._view_of(self._dataset)
        key: list[Any] = [len(self._dataset), view and view.key(), self.revision]
        if order.weighted is not None:  # torch's sampler reads its weights afresh in each epoch.
            key += order.weighted.num_samples, zlib.crc32(weights_of(order.weighted).data)
        if view is None and order.by_length and isinstance(self._dataset, Subset | ConcatDataset):
            if (corpus := Corpus.of(self._dataset, self._options)) is not None:
                key.append(corpus.selection())
            if not isinstance(self._options.bucket_by, str | None):  # Lengths are all that we know of other samples.
                key.append(zlib.crc32(as_array(self._options.bucket_by).tobytes()))
        if key != self._planned_for:
            self._whole, self._rest, self._planned_for = {}, None, key
        sizing = order.batch_size, order.drop_last, order.weighted, share, order.is_sharded
        return Inputs(self._dataset, view, self._options, *sizing, self.revision)

    def _plan(self, inputs: Inputs, drops_tail: bool, items: Items | None = None) -> Planned:
        """Plan, where a distributed sampler that `drops_tail` leaves out a few samples and repeats none."""
        collation, share = self._collation, inputs.share
        if inputs.left is not None and inputs.drop_last and len(inputs.left) < share.ranks:
            planner, shaping = no_batches(), UNSHAPED if collation is None else collation.shaping
        elif collation is not None and inputs.options.by_length:
            planner, shaping = (plan_rows if inputs.options.row_length else plan_buckets)(inputs, collation)
        else:
            weighted = inputs.weights() if inputs.is_sharded else None
            items, taken = items or Items.unmeasured(len(self._dataset)), None
            if inputs.left is None and share.in_step and not inputs.is_sharded:
                taken = EqualSteps(share, drops_tail).total(len(items))
            elif inputs.left is None and share.in_step and drops_tail and weighted is None:
                taken = len(items) // share.ranks
            plain = stages.plain(inputs.batch_size or 1, taken, weighted)
            planner = inputs.planner(plain, items, EqualSteps(share, inputs.drop_last, may_repeat=not drops_tail))
            shaping = UNSHAPED if collation is None else collation.shaping
        return Planned(planner, shaping if collation is None else collation.resolved(shaping))

    def _plan_rest(self, inputs: Inputs, order: SeededOrder) -> Planned:
        planned, batches = self._plan(inputs, self._drops_tail()), len(order)
        usual, is_empty = self._whole.get(inputs.share, planned), not len(planned.planner)
        planned.planner.first = _first_position(planned.planner, batches)
        if is_empty:
            return usual._replace(planner=planned.planner)
        rows, usual_rows = planned.shaping.rows, usual.shaping.rows
        if rows and usual_rows and rows.most_sequences <= usual_rows.most_sequences:
            planned = planned._replace(shaping=usual.shaping)  # Batches keep their usual shape, since that has room.
        return self._with_shard(planned, inputs)

    def _left_after(self, runs: list[Run], inputs: Inputs, epoch: int) -> Items:
        left = None
        for run in runs:
            max_tokens = run.max_tokens
            if isinstance(budgets := self._options.budgets, dict):  # A state has the fields' positions as text.
                max_tokens = {key: max_tokens[str(key)] for key in budgets}
            earlier = dataclasses.replace(
                inputs,
                options=dataclasses.replace(self._options, max_tokens=max_tokens, row_length=run.row_length),
                batch_size=run.batch_size,
                share=Share(inputs.share.shuffle, 0, run.ranks),
                is_sharded=run.is_sharded,
                left=left,
            )
            planner = self._planner_of(run, earlier, epoch)
            if run.position > planner.first:
                left = planner.left_at(run.position, self._order.generator(epoch))
            del planner
        assert left is not None
        return left

    def _planner_of(self, run: Run, inputs: Inputs, epoch: int) -> Planner:
        """Return the planner that an earlier run had. That of an epoch's first run is checked against the state."""
        items = None
        if inputs.weighted is not None and inputs.left is None and not (run.is_sharded or self._order.by_length):
            items = self._followed_draws(run, epoch)
            inputs = dataclasses.replace(inputs, share=inputs.share._replace(shuffle=False))
        for revision in revisions_of(run.revision):
            drops_tail = bool(run.sampler and run.sampler[2])
            planner = self._plan(dataclasses.replace(inputs, revision=revision), drops_tail, items).planner
            if inputs.left is not None:
                planner.first = _first_position(planner, run.batches)
                return planner
            if len(planner) == run.batches and run.checksum in (None, checksums.of_arrays(planner.sizes)):
                return planner
        raise DataError(
            "the state's epoch was planned for other samples, lengths or padding than this loader has, so what is left "
            f"of that epoch is not known. Build the dataset as it was. {NEXT_EPOCH_ADVICE}"
        )

    def _followed_draws(self, run: Run, epoch: int) -> Items:
        """Return what torch's weighted sampler drew for plain batches, in the order in which the ranks took turns."""
        drawn = np.fromiter(reseeded(self._order.weighted, self._order.generator(epoch)), np.int64)
        if run.sampler is not None:  # Lightning had wrapped it in a distributed sampler.
            positions: Any = range(len(drawn))
            wrapper: DistributedSampler[int] = DistributedSampler(positions, 1, 0, run.sampler[0], run.sampler[1])
            wrapper.set_epoch(epoch)
            drawn = drawn[list(wrapper)]
        return dataclasses.replace(Items.unmeasured(len(drawn)), indices=drawn)

    def _with_shard(self, planned: Planned, inputs: Inputs) -> Planned:
        if planned.planner.kept is None or inputs.view is None:
            return planned
        return planned._replace(shard=sharding.shard_of(inputs.view, planned.planner.kept))

    def _drops_tail(self) -> bool:
        return isinstance(self._order.sampler, DistributedSampler) and self._order.sampler.drop_last

    def _check_sampler(self) -> None:
        order, count = self._order, len(self._dataset)
        if order.share is None and order.weighted is None:
            raise DataError(
                f"batching by length plans the order itself, so it cannot follow a {type(order.sampler).__name__}. Use "
                "shuffle, or torch's DistributedSampler or WeightedRandomSampler; to leave samples out, use a Subset."
            )
        if order.share is not None and count and samples_of(order.sampler) != count:
            raise DataError(
                f"the sampler was made for {samples_of(order.sampler)} samples, but "
                f"{'shard=True shares out' if order.is_sharded else 'batching by length covers'} all {count} of the "
                "dataset. To leave samples out, use a Subset."
            )


def _first_position(rest: Planner, batches: int) -> int:
    """Return the position of the first batch that a resumed epoch has left.

    It is chosen so that the epoch ends at `batches`, as a whole epoch does. It is never 0, which marks a new epoch.
    """
    return max(batches - len(rest), 1)
