"""A loader's side of `load(shard=True)`: whose samples are whose, and where this rank finds its own."""

import numpy as np

from gpuloader._errors import DataError
from gpuloader._gather.view import View
from gpuloader._order.draw import even_shares, narrowed
from gpuloader._order.ranks import process_group
from gpuloader._storage.sharding import Shard, ShardedStore
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints


def sizes_to_share(view: View, ranks: int) -> Ints:
    """Return each sample's size, which is the sum of its sequences' lengths. There must be one for every rank."""
    if view.count < ranks:
        raise DataError(f"{view.count} samples cannot be shared among {ranks} ranks. Load them without shard=True.")
    lengths = np.zeros(view.count, np.int64)
    for name in (name for name, spec in view.schema.specs.items() if spec.axes):
        lengths += view.lengths(name).reshape(view.count, -1).prod(axis=1)
    return narrowed(lengths)


def uploaded_part(stored: Stored, *, for_good: bool) -> Stored:
    """Return what this rank uploads of a dataset. Until a loader has chosen the share, the process group does."""
    if not isinstance(store := stored.store, ShardedStore):
        return stored
    if store.latest is not None:
        return Stored(store.latest, stored.schema)
    rank, ranks = process_group()
    if not 1 < ranks <= store.count:
        return stored
    own = even_shares(sizes_to_share(View([stored]), ranks), ranks)[rank].astype(np.int64)
    return Stored(store.split(own) if for_good else Shard(store, own), stored.schema)


def shard_of(view: View, own: Ints) -> View:
    """Return a view that stores only the samples `own`, under their indices in `view`."""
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
