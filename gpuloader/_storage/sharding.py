"""The stores behind `load(shard=True)`: each rank uploads only a shard, which is a store of its own samples."""

import dataclasses
import hashlib
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

from gpuloader._storage.column import Column, Objects
from gpuloader._storage.scattered import TakenObjects, settled
from gpuloader._storage.store import Store
from gpuloader._types import Ints


class Shard(Store):
    """Some samples of another store. No value is read before the upload, and fields on the host stay mapped."""

    def __init__(self, whole: Store, indices: Ints) -> None:
        """`indices` are the samples' numbers in `whole`, in rising order."""
        columns = {name: _taken(column, indices) for name, column in whole.columns().items()}
        super().__init__(columns, len(indices), whole.wishes, whole.memory_limit)
        self.indices, self.mapped = indices, set(columns)


class ShardedStore(Store):
    """An ordinary store until it is `split`. From then on it stays on the host, and serves any sample from there."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.shards: weakref.WeakValueDictionary[bytes, Shard] = weakref.WeakValueDictionary()
        """Keyed by a hash of their indices, so that loaders with the same samples use one shard."""
        self.latest: Shard | None = None
        """The shard that was asked for last. It is kept alive, as frameworks make a new loader for each stage."""
        self._in_file = {name: column.values for name, column in self.arrays.items() if name in self.mapped}

    def split(self, indices: Ints) -> Shard:
        """Return the shard of these samples, and move the whole store back to the host if it was uploaded."""
        self.check_usable()
        if self.latest is None:
            self._return_to_host()
        key = hashlib.blake2b(indices.data).digest()
        self.latest = self.shards[key] = self.shards.get(key) or Shard(self, indices)
        return self.latest

    def note_shared(self, other: Store, names: Collection[str]) -> None:
        super().note_shared(other, names)
        if isinstance(other, ShardedStore):
            other._in_file |= {name: values for name, values in self._in_file.items() if name in names}

    def own(self, name: str) -> None:
        super().own(name)
        self._in_file.pop(name, None)

    def close(self) -> None:
        for shard in list(self.shards.values()):
            shard.close()
        self._in_file.clear()
        super().close()

    def _home(self, name: str, wanted: Collection[str]) -> tuple[str, str]:
        return super()._home(name, wanted) if self.latest is None else ("host", "only a rank's share is uploaded")

    def _return_to_host(self) -> None:
        """Undo any upload: the store, or one that it has fields from, may have given a batch before it was split."""
        self.columns()
        for name, column in self.arrays.items():
            values = self._in_file.get(name, column.values)
            values = values if values.is_cpu else column.tensor.cpu()
            self.arrays[name] = dataclasses.replace(column, values=values, uploaded_offsets={})
        self.mapped |= self._in_file.keys()
        self._forget_uploads()


def _taken(column: Column | Objects, indices: Ints) -> Column | Objects:
    if not isinstance(column, Column):
        return TakenObjects(column, indices)
    if not column.values.is_cpu:  # Shared with a dataset that has uploaded it.
        column = dataclasses.replace(column, values=column.tensor.cpu())
    offsets = None if column.offsets is None else np.append(0, np.diff(column.offsets)[indices].cumsum())
    sizes = None if column.sizes is None else column.sizes[indices]
    return Column(settled(column.scattered(indices)), column.dtype, column.shape, offsets, sizes)
