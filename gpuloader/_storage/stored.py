"""`Stored`: a resident dataset, as the pair of its columns and its options."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuloader._schema.schema import Devices, Schema
from gpuloader._storage.column import Columns
from gpuloader._storage.sharding import ShardedStore
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT, Store, Wish
from gpuloader._types import Ints


@dataclasses.dataclass(frozen=True)
class Stored:
    """All that a `GPUDataset` holds. A loader may gather from the same store by a schema of its own."""

    store: Store
    schema: Schema

    @classmethod
    def of(
        cls,
        schema: Schema,
        columns: Columns,
        count: int,
        memory_limit: int | float = DEFAULT_MEMORY_LIMIT,
        file: tuple[Any, ...] | None = None,
        *,
        shard: bool = False,
    ) -> "Stored":
        """Put `columns` in a new store, which sends each to the home and the device that `schema` names."""
        wishes = {
            name: Wish(schema.fields[name].home or "auto", spec.target.device) for name, spec in schema.specs.items()
        }
        return cls((ShardedStore if shard else Store)(columns, count, wishes, memory_limit, file), schema)

    @property
    def count(self) -> int:
        return self.store.count

    @property
    def is_shardable(self) -> bool:
        """Whether the dataset was loaded with `shard=True`, or made from one that was."""
        return isinstance(self.store, ShardedStore)

    def devices(self) -> Devices:
        return self.store.devices(self.schema.devices)

    def upload(self) -> None:
        """Move the fields that the dataset's own batches hold to their homes."""
        self.store.upload(self.schema)

    def sample(self, index: int) -> Any:
        """Return a copy of one sample, in the source's containers."""
        return self.schema.structure.rebuild_all(self.store.sample(index), 1)[0]


def owners_of(members: Sequence[Stored], numbers: Ints) -> Iterator[tuple[Stored, int]]:
    """Yield each sample's dataset and its index there. `numbers` count the samples one dataset after another."""
    firsts = np.cumsum([0, *(member.count for member in members)])
    parts = firsts.searchsorted(numbers, side="right") - 1
    return zip(map(members.__getitem__, parts), (numbers - firsts[parts]).tolist(), strict=True)
