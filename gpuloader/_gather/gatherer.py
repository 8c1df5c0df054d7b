"""`Gatherer`: a gather program bound to stores."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo, Bound, GatherProgram
from gpuloader._gather.request import PLAIN_REQUEST, Request
from gpuloader._schema import labels, twins
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import builds
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints


class Gatherer:
    """Makes batches from resident datasets. It uploads them at its first batch, and lets go when one is closed."""

    def __init__(self, members: Sequence[Stored], schema: Schema | None = None, *, rereads: bool = False) -> None:
        """Describe the batches. Nothing is uploaded yet.

        Args:
            members: The datasets, whose samples are numbered one dataset after another.
            schema: What the batches hold; by default, what the datasets' own hold.
            rereads: Whether `schema` is an internal way to read the columns. Then the datasets' own schemas decide
                what is uploaded, and their padding need not be valid.
        """
        self.members, self.stores = tuple(members), tuple(member.store for member in members)
        self.schema, self._rereads = schema or Schema.joined([member.schema for member in members]), rereads
        self._program: GatherProgram | None = None
        self._bound: Bound | None = None
        self._ready: tuple[GatherProgram, Bound] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members, "schema": self.schema, "rereads": self._rereads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Gatherer.__init__(self, **state)

    def batch(self, indices: Ints, request: Request = PLAIN_REQUEST) -> tuple[Any, BatchInfo]:
        """Gather the samples at `indices`, which must already be checked."""
        program, bound = self.ready()
        if program.uses_cuda:
            _runtime.refuse_capture()
        return program.run(bound, indices, request)

    def ready(self) -> tuple[GatherProgram, Bound]:
        """Return the program and the columns that it reads, after any upload or pending write."""
        if builds:
            for store in self.stores:
                store.verify()
        ready = self._ready  # Read once: another thread may close a store at any moment.
        if ready is None:
            for member in self.members:
                member.store.upload(member.schema if self._rereads else self.schema)
                member.store.readers.add(self)
            if self._program is None:
                self._check()
                self._program = GatherProgram(self.schema, self.stores[0].devices(self.schema.devices))
            parts = [store.columns(for_gather=True) for store in self.stores]
            bound = self._bound = self._bound or self._program.bind(parts, [store.count for store in self.stores])
            ready = self._program, bound
            self._ready = None if any(store.pending for store in self.stores) else ready
            if any(store.closed for store in self.stores):
                self.release()
        return ready

    def refresh(self) -> None:
        """Look at the stores again before the next batch, after a write or a fork."""
        self._ready = None

    def release(self) -> None:
        """Let go of the columns, which have moved or been closed."""
        self._ready = self._bound = None

    def _check(self) -> None:
        if not self._rereads:  # A pickle opens whatever its options, so that `GPUDataset(old, fields=...)` mends it.
            labels.check(self.schema.tree, self.schema.fields, self.schema.specs)
            twins.check_sides(self.schema.twins, self.schema.fields)
        first, *others = map(self._devices_of_outputs, self.members)
        for other in others:
            for name in (name for name in first if first[name] != other[name]):
                raise DataError(
                    f"field {name!r} is on {first[name]} in one of the joined datasets and on {other[name]} in "
                    "another; give them the same device"
                )

    def _devices_of_outputs(self, member: Stored) -> dict[str, torch.device]:
        """Return where each output would go if only `member` were gathered. It may name a device in its own way."""
        own = {name: spec.target for name, spec in member.schema.specs.items()}
        named = {
            output.name: (own[output.field] if output.kind == "array" else output.target).device
            for output in self.schema.delivered
        }
        devices = member.store.devices(named.values())
        return {name: devices[device] for name, device in named.items()}
