"""`Planning` keeps a loader's plan in step with its dataset, its weights and a loaded state."""

import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from gpuloader._errors import DataError
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._gather.view import View
from gpuloader._order import stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items, weights_of
from gpuloader._order.plan import Share
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder, samples_of
from gpuloader._order.stages import Planner
from gpuloader._pipeline import sharding
from gpuloader._pipeline.by_length import REVISION, Inputs, as_array, plan_buckets, plan_rows
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options


class Planned(NamedTuple):
    """A rank's planner, and what its batches need."""

    planner: Planner
    shaping: Shaping
    shard: View | None
    """With `shard=True`, a view that has only this rank's samples, under the dataset's own indices."""


class Planning:
    """Plans for a loader that batches by length or has shards, and plans again if a `Subset` or the weights change."""

    def __init__(
        self,
        options: Options,
        order: SeededOrder,
        collation: Collation | None,
        dataset: Any,
        view_of: Callable[[Any], View] | None,
    ) -> None:
        """`view_of` is None for a dataset that is not resident."""
        self._options, self._order, self._collation = options, order, collation
        self._dataset, self._view_of = dataset, view_of
        self._revision = REVISION
        self._planned_for: Any = None
        self._plans: dict[Share, Planned] = {}
        self._seed = order.seed if isinstance(order.seed, DefaultSeed) else None
        sizes = self.planner(order.planned_share).sizes
        if self._seed is not None:
            self._seed.topic = f"{len(dataset)} {zlib.crc32(sizes.astype(np.int64).data)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned_for": None, "_plans": {}}  # A copy takes its shards from its own stores.

    def planned(self, share: Share) -> Planned:
        """Return the plan of a rank's share, for the dataset and the weights as they are now."""
        view = None if self._view_of is None else self._view_of(self._dataset)
        key = len(self._dataset), view and view.key(), self._given_arrays(), self._revision
        if key != self._planned_for:
            self._plans, self._planned_for = {}, key
        if share not in self._plans:
            self._plans[share] = self._plan(share, view)
        self._shaping = self._plans[share].shaping
        return self._plans[share]

    def planner(self, share: Share) -> Planner:
        return self.planned(share).planner

    def shaping(self) -> Shaping:
        """Return the shaping of the latest plan."""
        return self._shaping

    def view_of(self, dataset: Any) -> View:
        """Return this rank's shard of the loader's dataset."""
        shard = self.planned(self._order.planned_share).shard
        assert shard is not None
        return shard

    def adopt(self, saved: Mapping[str, Any], differs: Callable[[], list[str]], *, anyway: bool) -> list[str]:
        """Take on the seed in a state's settings, and the way it was planned. Return the differences that remain.

        If any remain, nothing is taken on; or if `anyway`, the seed alone.
        """
        seed, before = self._seed and dataclasses.replace(self._seed), self._revision
        if self._seed is not None and saved.get("seed") is not None:
            self._seed.value, self._seed.source = int(saved["seed"]), "state"
        found = []
        for self._revision in range(REVISION, -1, -1):
            found.append(differs())
            if not found[-1]:
                return []
        self._revision = before
        if seed is not None and not anyway:
            vars(self._seed).update(vars(seed))
        return found[0]

    def take_over(self, earlier: "Planning") -> None:
        """Go on with the seed and the way of planning of the loader that this one replaces."""
        self._revision = earlier._revision
        if self._seed is not None and earlier._seed is not None and earlier._seed.source != "sampler":
            vars(self._seed).update(vars(earlier._seed))

    def _plan(self, share: Share, view: View | None) -> Planned:
        order, options, collation, count = self._order, self._options, self._collation, len(self._dataset)
        self._check_sampler(count)
        shares = sharding.shares_of(view, share.ranks) if order.is_sharded and view is not None else None
        if collation is not None and options.by_length:
            sizing = order.batch_size, order.drop_last, order.weighted, share, shares, self._revision
            plan = plan_rows if options.row_length else plan_buckets
            planner, shaping = plan(Inputs(self._dataset, view, options, *sizing), collation)
        else:
            taken = count // share.ranks if order.sampler.drop_last and share.in_step else None
            plain, equal = stages.plain(order.batch_size or 1, taken), EqualSteps(share, order.drop_last)
            planner = Planner(plain, Items.unmeasured(count), equal, shares)
            shaping = UNSHAPED if collation is None else collation.shaping
        shard = None if shares is None or view is None else sharding.shard_of(view, shares[share.rank])
        return Planned(planner, shaping if collation is None else collation.resolved(shaping), shard)

    def _check_sampler(self, count: int) -> None:
        order, kind = self._order, type(self._order.weighted or self._order.sampler).__name__
        if order.share is None and self._options.row_length:
            raise DataError(
                f"row_length takes every sample once an epoch, so it cannot follow a {kind}. Use shuffle, or torch's "
                "DistributedSampler; to leave samples out or repeat them, use a Subset."
            )
        if order.share is None and order.weighted is None:
            raise DataError(
                f"batching by length plans the order itself, so it cannot follow a {kind}. Use shuffle, or torch's "
                "DistributedSampler or WeightedRandomSampler; to leave samples out, use a Subset."
            )
        if order.share is not None and count and samples_of(order.sampler) != count:
            raise DataError(
                f"the sampler was made for {samples_of(order.sampler)} samples, but "
                f"{'shard=True shares out' if order.is_sharded else 'batching by length covers'} all {count} of the "
                "dataset. To leave samples out, use a Subset."
            )

    def _given_arrays(self) -> list[Any]:
        """Return digests of what the user may change: the weights, and the lengths of streamed samples.

        torch's sampler reads its weights afresh in each epoch. Lengths are read again only if samples can be swapped.
        """
        found: list[Any] = []
        if (sampler := self._order.weighted) is not None:
            found += sampler.num_samples, _digest(weights_of(sampler))
        if self._view_of is None and isinstance(self._dataset, Subset | ConcatDataset):
            found.append(_digest(as_array(self._options.bucket_by)))
        return found


def _digest(array: np.ndarray[Any, Any]) -> bytes:
    return hashlib.blake2b(np.ascontiguousarray(array).data).digest()
