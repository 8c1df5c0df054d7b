"""A loader's side of `load(shard=True)`: whose samples are whose, and where this rank finds its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuloader._errors import DataError
from gpuloader._gather.view import View
from gpuloader._order.plan import Planner, Share
from gpuloader._order.ranks import process_group
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.shards import FixedBatches, ShardedPlanner, deal
from gpuloader._storage.sharding import Shard, ShardedStore
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints


def shares_of(view: View, ranks: int) -> list[Ints]:
    """A sample's length is the sum over its sequences."""
    lengths = np.zeros(view.count, np.int64)
    for name in (name for name, spec in view.schema.specs.items() if spec.axes):
        lengths += view.lengths(name).reshape(view.count, -1).prod(axis=1)
    return deal(lengths, ranks)


def uploaded_part(stored: Stored, *, for_good: bool) -> Stored:
    """What this rank uploads of a dataset. Until a loader has said, the process group does."""
    if not isinstance(store := stored.store, ShardedStore):
        return stored
    if store.latest is not None:
        return Stored(store.latest, stored.schema)
    rank, ranks = process_group()
    if not 1 < ranks <= store.count:
        return stored
    own = shares_of(View([stored]), ranks)[rank]
    return Stored(store.split(own) if for_good else Shard(store, own), stored.schema)


class Sharding:
    """Deals the shares, and deals them again if the dataset has other samples, as a `Subset` may between epochs."""

    def __init__(self, dataset: Any, view_of: Callable[[Any], View], order: SeededOrder) -> None:
        assert order.share is not None
        self._dataset, self._view_of, self._order, self._share = dataset, view_of, order, order.share
        self._dealt_for: Any = None
        self.shares()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dealt_for": None, "_view": None}  # A copy takes its shards from its own stores.

    def shares(self) -> list[Ints]:
        """Each rank's indices into the dataset."""
        view, (_, rank, ranks, _) = self._view_of(self._dataset), self._share
        samples = view.key()
        if samples != self._dealt_for:
            if view.count < ranks:
                raise DataError(
                    f"{view.count} samples cannot be shared among {ranks} ranks. Load them without shard=True."
                )
            self._shares = shares_of(view, ranks)
            self._view, self._dealt_for = _of_shards(view, self._shares[rank]), samples
        return self._shares

    def view_of(self, dataset: Any) -> View:
        """It has only this rank's samples, under the dataset's own indices."""
        self.shares()
        return self._view

    def batches(self) -> Planner:
        """For a loader that does not batch by length."""
        shares, sampler = self.shares(), self._order.sampler
        size, drop_last = self._order.batch_size, self._order.drop_last
        if (count := sum(map(len, shares))) != len(sampler.dataset):
            raise DataError(
                f"the sampler was made for {len(sampler.dataset)} samples, but shard=True shares out all {count} of "
                "the dataset. To leave samples out, use a Subset."
            )
        most = min(map(len, shares)) if sampler.drop_last and self._share.in_step else count

        def planner_of(own: Ints, share: Share) -> Planner:
            return FixedBatches(len(own), min(len(own), most), size or 1, share.shuffle, drop_last)

        return ShardedPlanner(planner_of, shares, self._share, drop_last=drop_last)


def _of_shards(view: View, own: Ints) -> View:
    numbers, places = np.unique(view.locate(own), return_inverse=True)
    shards, first = [], 0
    for member in view.members:
        store = member.store
        assert isinstance(store, ShardedStore)
        if len(inside := numbers[(first <= numbers) & (numbers < first + store.count)]):
            shards.append(Stored(store.split(inside - first), member.schema))
        first += store.count
    mapping = np.zeros(view.count, np.int64)
    mapping[own] = places
    return View(shards, mapping, numbers, view.schema)
