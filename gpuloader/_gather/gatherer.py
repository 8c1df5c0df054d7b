"""`Gatherer`: a gather program bound to stores."""

import os
from collections.abc import Sequence
from typing import Any

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo, Bound, GatherProgram
from gpuloader._gather.request import PLAIN_REQUEST, Request
from gpuloader._schema import labels, twins
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import builds
from gpuloader._storage.store import Store, joined_schema
from gpuloader._types import Ints

_forks = 0
"""How many forks lie behind this process. To ask for its id would be a system call in each batch."""


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Gatherer:
    """Uploads its stores at the first batch, and lets go of their columns when one is closed."""

    def __init__(self, stores: Sequence[Store], schema: Schema | None = None) -> None:
        """`schema` is another way to read the same columns, if not the stores' own."""
        self.stores, self._schema = tuple(stores), schema or joined_schema(stores)
        self._is_reread = schema is not None
        self._program: GatherProgram | None = None
        self._bound: Bound | None = None
        self._ready: tuple[GatherProgram, Bound] | None = None
        self._forks = _forks

    def __reduce__(self) -> tuple[Any, ...]:
        return Gatherer, (self.stores, self._schema if self._is_reread else None)

    def batch(self, indices: Ints, request: Request = PLAIN_REQUEST) -> tuple[Any, BatchInfo]:
        """`indices` number the samples one store after another."""
        program, bound = self.ready()
        if program.uses_cuda:
            _runtime.refuse_capture()
        return program.run(bound, indices, request)

    def ready(self) -> tuple[GatherProgram, Bound]:
        if builds:
            for store in self.stores:
                store.verify()
        ready = self._ready  # Read once: another thread may close a store at any moment.
        if ready is None or self._forks != _forks:
            for store in self.stores:
                store.upload()
                store.readers.add(self)
            if self._program is None:
                self._check_padding()
                self._check_devices()
                self._program = GatherProgram(self._schema, self.stores[0].devices())
            parts = [store.columns(for_gather=True) for store in self.stores]
            bound = self._bound = self._bound or self._program.bind(parts, [store.count for store in self.stores])
            ready = self._program, bound
            self._ready, self._forks = None if any(store.pending for store in self.stores) else ready, _forks
            if any(store.closed for store in self.stores):
                self.release()
        return ready

    def refresh(self) -> None:
        """Look at the stores again before the next batch."""
        self._ready = None

    def release(self) -> None:
        self._ready = self._bound = None

    def _check_padding(self) -> None:
        """A pickle opens whatever its options are, so that `GPUDataset(old, fields=...)` can mend them."""
        if not self._is_reread:
            labels.check(self._schema.tree, self._schema.fields, self._schema.specs)
            twins.check_sides(self._schema.twins, self._schema.fields)

    def _check_devices(self) -> None:
        first, *others = (
            {output.name: store.devices()[output.target.device] for output in store.schema.delivered}
            for store in self.stores
        )
        for other in others:
            for name in (name for name in first if first[name] != other.get(name, first[name])):
                raise DataError(
                    f"field {name!r} is on {first[name]} in one of the joined datasets and on {other[name]} in "
                    "another; give them the same device"
                )
