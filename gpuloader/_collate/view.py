"""`View`: the samples of a resident dataset, however subsets and concatenations number them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuloader._collate.engine import Engine
from gpuloader._collate.indices import checked_indices
from gpuloader._store.store import Store
from gpuloader._types import Ints


class View:
    """Stores with one schema, and which of their samples each index stands for."""

    def __init__(self, stores: Sequence[Store], mapping: Ints | None = None, *, like: "View | None" = None) -> None:
        """`like` is a view of the same stores, whose engine this one shares."""
        self.stores, self.schema = tuple(stores), stores[0].schema
        self.mapping = mapping
        self.count = sum(store.count for store in stores) if mapping is None else len(mapping)
        self._engines: list[Engine] = [] if like is None else like._engines

    def subset(self, indices: Any) -> "View":
        return View(self.stores, self.locate(indices).copy(), like=self)

    @staticmethod
    def join(views: Sequence["View"]) -> "View":
        """The views end to end. They have one schema, and a store that recurs is counted once."""
        firsts: dict[Store, int] = {}
        total = 0
        for store in (store for view in views for store in view.stores if store not in firsts):
            firsts[store], total = total, total + store.count
        mappings = []
        for view in views:
            own = [np.arange(firsts[store], firsts[store] + store.count, dtype=np.int64) for store in view.stores]
            mappings.append(np.concatenate(own)[slice(None) if view.mapping is None else view.mapping])
        return View(list(firsts), np.concatenate(mappings))

    def locate(self, indices: Any) -> Ints:
        """The stores' own numbers for these samples."""
        checked = checked_indices(indices, self.count)
        return checked if self.mapping is None else self.mapping.take(checked)

    def lengths(self, name: str) -> Ints:
        """Every sample's stored length in a sequence field. Nothing is uploaded."""
        each = [store.column(name).lengths() for store in self.stores]
        lengths = each[0] if len(each) == 1 else np.concatenate(each)
        return lengths if self.mapping is None else lengths.take(self.mapping, axis=0)

    def engine(self) -> Engine:
        """The engine over the stores. The first call uploads them."""
        if not self._engines:
            for store in self.stores:
                store.upload()
            self._engines.append(Engine(self.stores))
        return self._engines[0]

    def forget_engine(self) -> None:
        self._engines.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.stores, self.mapping)
