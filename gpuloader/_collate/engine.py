"""The collate engine: a batch from sample indices, in an amount of Python that does not depend on their number."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._batch import Batch, Traits, TupleBatch, batch_class
from gpuloader._collate import makers
from gpuloader._collate.makers import Draft, Maker
from gpuloader._collate.rulers import ruler_for
from gpuloader._errors import DataError
from gpuloader._kernels import executors
from gpuloader._kernels.description import Windows
from gpuloader._store.outputs import Group, Output, Tree, walk
from gpuloader._store.store import Store
from gpuloader._types import Ints


class Engine:
    """Gathers from stores with one schema, whose samples are numbered one store after another.

    All that can be settled once is settled here. It holds no column's values, so closing a store frees them.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        for store in stores:
            store.upload()
        self._stores = stores
        self._firsts = np.cumsum([0, *(store.count for store in stores[:-1])], dtype=np.int64)
        schema = stores[0].schema
        self._specs = schema.specs
        used = {output.field for output in walk(schema.tree)} & schema.specs.keys()
        used |= {leader for name in used if (leader := schema.specs[name].aligned_with) is not None}
        leaders_first = sorted(used, key=lambda name: (schema.specs[name].aligned_with is not None, name))
        self._rulers = {
            name: ruler_for(schema.specs[name], [store.column(name) for store in stores])
            for name in leaders_first
            if schema.specs[name].axes
        }
        self._make = self._maker(schema.tree)

    def batch(self, indices: Ints) -> Any:
        """The batch of `indices`, which are contiguous, in range and not negative."""
        for store in self._stores:
            store.check_open()
        if len(self._stores) == 1:
            whole = Windows(indices)
        else:
            part = self._firsts.searchsorted(indices, side="right").astype(np.int64) - 1
            whole = Windows(indices - self._firsts.take(part), part)
        windows: dict[str, Windows] = {}
        for name, ruler in self._rulers.items():
            windows[name] = ruler.measure(indices, whole.part, windows)
        draft = Draft(indices, whole, windows, collections.defaultdict(list))
        batch = self._make(draft)
        for device, gathers in draft.gathers.items():
            executors.execute(gathers, device)
        return batch

    def _maker(self, tree: Tree) -> Maker:
        if isinstance(tree, Group):
            return _group_maker(tree, [self._maker(child) for child in tree.children])
        name = tree.field
        if tree.kind == "objects":
            return makers.objects(name, self._stores)
        if tree.kind == "index":
            return makers.sample_index
        device = _common_device(self._stores, tree)
        if tree.kind == "lengths":
            return makers.lengths(name, self._rulers[name], device)
        if tree.kind == "mask":
            return makers.mask(name, device)
        return makers.array(name, self._specs[name], self._stores, self._rulers.get(name), device)


def _common_device(stores: Sequence[Store], output: Output) -> torch.device:
    device, *others = {store.device_of(output.target) for store in stores}
    if others:
        raise DataError(
            f"field {output.field!r} is on {device} in one of the joined datasets and on {others[0]} in another; "
            "give them the same device"
        )
    return device


def _group_maker(group: Group, children: Sequence[Maker]) -> Maker:
    outputs = {key: child for key, child in zip(group.keys, group.children, strict=True) if isinstance(child, Output)}
    held = frozenset(key for key, output in outputs.items() if output.target.held and output.kind != "objects")
    time_major = frozenset(key for key, output in outputs.items() if output.time_major)
    if group.kind == "tuple":
        row = batch_class(TupleBatch, Traits(group.keys, held, time_major))
        return lambda draft: row([make(draft) for make in children])
    mapping = batch_class(Batch, Traits((), held, time_major))
    named = list(zip(group.keys, children, strict=True))
    return lambda draft: mapping({key: make(draft) for key, make in named})
