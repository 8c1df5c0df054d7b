"""The collate engine: a batch from sample indices, in an amount of Python that does not depend on their number."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._collate import makers
from gpuloader._collate.makers import Draft, Maker
from gpuloader._collate.recycling import Recycler
from gpuloader._collate.rulers import UNCUT, Cut, ruler_for
from gpuloader._collate.shaping import UNSHAPED, Shaping
from gpuloader._collate.staging import Staging
from gpuloader._collate.turn import Turn
from gpuloader._errors import DataError
from gpuloader._kernels import executors
from gpuloader._kernels.description import Windows
from gpuloader._store.outputs import Group, Output, Tree
from gpuloader._store.store import Store
from gpuloader._types import Ints


class Engine:
    """Gathers from uploaded stores with one schema, whose samples are numbered one store after another.

    All that can be settled once is settled here. It holds no column's values, so closing a store frees them.
    """

    def __init__(self, stores: Sequence[Store], recyclers: dict[str, Recycler] | None = None) -> None:
        """`recyclers` lets engines that follow one another share their host memory."""
        self._stores = stores
        self._recyclers = {} if recyclers is None else recyclers
        self._firsts = np.array([0, *itertools.accumulate(store.count for store in stores[:-1])], np.int64)
        self._schema = schema = stores[0].schema
        self._rulers = {
            name: ruler_for(spec, [store.column(name) for store in stores])
            for name, spec in schema.specs.items()
            if spec.axes
        }
        self._measured = [(name, self._rulers[name]) for name in schema.measured]
        self.fed_from_host: list[torch.device] = []
        """The devices that get a field which lives on the host."""
        self._make = self._maker(schema.tree)
        self.uses_cuda = any(_runtime.is_cuda(stores[0].device_of(each.target)) for each in schema.delivered)

    def batch(self, indices: Ints, turn: Turn, shaping: Shaping = UNSHAPED) -> Any:
        """The batch of `indices`, which are contiguous, in range and not negative."""
        for store in self._stores:
            store.check_usable()
        if self.uses_cuda:
            _runtime.refuse_capture()
        cuts: Mapping[str, Cut] = {}
        if shaping is not UNSHAPED:
            indices, cuts = self._sorted(indices, turn, shaping), self._cuts(indices, turn, shaping)
        if len(self._stores) == 1:
            whole = Windows(indices)
        else:
            part = self._firsts.searchsorted(indices, side="right").astype(np.int64) - 1
            whole = Windows(indices - self._firsts.take(part), part)
        windows: dict[str, Windows] = {}
        for name, ruler in self._measured:
            windows[name] = ruler.measure(indices, whole.part, windows, cuts.get(name, UNCUT))
        if shaping.budget is not None:
            _check_budget(*shaping.budget, len(indices), windows)
        turn.specs, turn.windows = self._schema.specs, windows

        draft = Draft(indices, turn.sample_indices, whole, windows, collections.defaultdict(list))
        batch = self._make(draft)
        for device, gathers in draft.gathers.items():
            if device in self.fed_from_host:
                gathers = (turn.staging or Staging()).reachable(gathers, device)
            executors.execute(gathers, device)
        return batch

    def _lengths(self, name: str, indices: Ints) -> Ints:
        """A field's lengths before any crop."""
        windows: dict[str, Windows] = {}
        for each in filter(None, (self._schema.specs[name].aligned_with, name)):
            windows[each] = self._rulers[each].measure(indices, None, windows)
        return self._rulers[name].lengths(windows[name], indices)

    def _sorted(self, indices: Ints, turn: Turn, shaping: Shaping) -> Ints:
        if shaping.sort_by is None:
            return indices
        turn.order = np.argsort(-self._lengths(shaping.sort_by, indices), kind="stable")
        return indices.take(turn.order)

    def _cuts(self, indices: Ints, turn: Turn, shaping: Shaping) -> dict[str, Cut]:
        sizes = {}
        if shaping.shapes is not None:
            name = shaping.shapes.field
            longest = int(self._lengths(name, indices).max(initial=0))
            sizes = shaping.shapes.sizes_for(min(longest, shaping.crop.get(name, longest)))
        generator = turn.next_generator() if shaping.crop else None
        return {name: Cut(sizes.get(name), shaping.crop.get(name), generator) for name in {*sizes, *shaping.crop}}

    def _maker(self, tree: Tree) -> Maker:
        if isinstance(tree, Group):
            return makers.group(tree, [self._maker(child) for child in tree.children])
        name = tree.field
        if tree.kind == "objects":
            return makers.objects(name, self._stores)
        if tree.kind == "index":
            return makers.sample_index
        if tree.kind == "max_length":
            return makers.max_length(name)
        device = _common_device(self._stores, tree)
        if tree.kind == "lengths":
            return makers.lengths(name, self._rulers[name], device)
        if tree.kind == "cu_seqlens":
            return makers.cu_seqlens(name, device)
        if tree.kind == "mask":
            return makers.mask(name, device)
        spec, recycler = self._schema.specs[name], None
        if device.type == "cpu":
            recycler = self._recyclers.setdefault(name, Recycler())
        elif any(store.values(name).is_cpu for store in self._stores):
            self.fed_from_host.append(device)
        return makers.array(name, spec, self._stores, device, recycler)


def _common_device(stores: Sequence[Store], output: Output) -> torch.device:
    device, *others = {store.device_of(output.target) for store in stores}
    if others:
        raise DataError(
            f"field {output.field!r} is on {device} in one of the joined datasets and on {others[0]} in another; "
            "give them the same device"
        )
    return device


def _check_budget(names: Sequence[str], max_tokens: int, count: int, windows: Mapping[str, Windows]) -> None:
    if all(name in windows and count * windows[name].width > max_tokens for name in names):
        padded = " and ".join(f"{name!r} is padded to {windows[name].width}" for name in names)
        raise DataError(
            f"in a batch of {count}, {padded}, which exceeds max_tokens={max_tokens}; "
            "give bucket_by every sample's true length"
        )
