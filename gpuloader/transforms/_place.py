"""Where a field is in a batch, and the outputs that describe it: its lengths, its mask and so on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Batch, Layout, TupleBatch
from gpuloader._errors import DataError, unknown_name
from gpuloader._pipeline.transforming import running
from gpuloader._schema.spec import Spec
from gpuloader._schema.structure import BARE_NAME
from gpuloader._types import Ints

_DESCRIPTIONS = ("lengths", "mask", "cu_seqlens", "max_length", "positions")


class Place:
    """Where a field is in a batch, with the outputs that describe it.

    Attributes:
        stored, spec: Inside a loader, the dataset's name for the field, and its options.
    """

    def __init__(self, batch: Any, field: str | int, transform: str) -> None:
        self._batch, self._transform, self.context = batch, transform, running.get()
        self._holder, self._key = locate(batch, field, transform)
        self.name = str(self._key if isinstance(field, int) or self._holder is None else field)
        self._info = self.context and self.context.info
        self.stored = self._info and self._info.program.schema.field_of.get(self.name)
        self.spec: Spec | None = self._info.program.schema.specs[self.stored] if self._info and self.stored else None

    def described(self, batch: Any, layout: Layout, tensor: torch.Tensor, lengths: Ints) -> Any:
        """With this field's lengths, mask and so on made again, for the `tensor` that takes its place."""
        self._refuse_rows()
        copies = self._copies()
        for kind in _DESCRIPTIONS:
            names = self._names_of(kind)
            if copies and names:
                names, shared = [f"{self.name}_{kind}"], names[0]
                if any(_find(batch, f"{each}_{kind}") is None for each in (self.name, *copies)):
                    raise DataError(
                        f"{self._transform} changes the lengths of {self.name!r}, but {shared!r} also describes its "
                        f"copy {copies[0]!r}. Give each its own in outputs: {names[0]!r} and '{copies[0]}_{kind}'."
                    )
            for name in names:
                holder, key = locate(batch, name, self._transform)
                batch = with_value(batch, holder, key, _description(kind, holder[key], layout, tensor, lengths))
        return batch

    def _refuse_rows(self) -> None:
        if self.spec and self.spec.in_rows:
            raise DataError(f"{self._transform} changes lengths, which rows cannot follow. Apply it with map instead.")

    def _name_of(self, kind: str) -> Any:
        """The name in the batch of the field's lengths, mask and so on, if that is there."""
        names = self._names_of(kind)
        if len(names) > 1 and (own := f"{self.name}_{kind}") in names and self._copies():
            return own
        return names[0] if names else None

    def _names_of(self, kind: str) -> list[Any]:
        if self._holder is None:
            return []
        names = [*self._delivered(kind), f"{self.name}_{kind}"]
        if kind == "lengths" and isinstance(self._holder, Batch | TupleBatch):
            own = self._holder._traits.layout(self._key).lengths
            names[:0] = [self.name.removesuffix(str(self._key)) + own] if own else []
        return [name for name in dict.fromkeys(names) if _find(self._batch, name) is not None]

    def _delivered(self, kind: str) -> list[str]:
        outputs = self._info.program.schema.delivered if self._info else ()
        return [each.name for each in outputs if each.kind == kind and each.field == self.stored]

    def _copies(self) -> list[str]:
        """The other names under which `outputs` put the field in the batch."""
        names = self._delivered("array")
        if not self._info and isinstance(self._holder, Batch | TupleBatch):
            own = self._holder._traits.layout(self._key).lengths
            names = [key for key, layout in self._holder._traits.layouts if own and layout.lengths == own]
        return [name for name in names if self.name in names and name != self.name and _find(self._batch, name)]


def _description(kind: str, old: Any, layout: Layout, tensor: torch.Tensor, lengths: Ints) -> Any:
    if kind == "max_length":
        return int(lengths.max(initial=0))
    old = old if isinstance(old, torch.Tensor) else torch.as_tensor(old, device="cpu")
    bounds = np.append(0, lengths.cumsum())
    numbers = _runtime.send(bounds if kind == "cu_seqlens" else lengths.copy(), old.device)
    if kind == "positions":
        firsts = (numbers.cumsum(0) - numbers).repeat_interleave(numbers, output_size=int(bounds[-1]))
        numbers = torch.arange(len(firsts), device=old.device) - firsts
    elif kind == "mask":
        steps = torch.arange(tensor.shape[layout.time_axis or 0], device=old.device)
        numbers = (steps.flip(0) if layout.left else steps) < numbers[:, None]
    return numbers.to(old.dtype)


def _find(batch: Any, name: Any) -> tuple[Any, Any] | None:
    """The innermost container of a value, and its key there."""
    if not isinstance(batch, Mapping | TupleBatch):
        return None
    if name in batch.keys():  # noqa: SIM118
        return batch, name
    if isinstance(batch, TupleBatch) and isinstance(name, int):
        return (batch, batch.keys()[name]) if -len(batch) <= name < len(batch) else None
    inside = batch._inside(name) if isinstance(batch, Batch | TupleBatch) else None
    return inside and _find(*inside)


def locate(batch: Any, name: str | int, transform: str) -> tuple[Any, Any]:
    if isinstance(batch, torch.Tensor):
        return None, BARE_NAME
    if not isinstance(batch, Mapping | TupleBatch):
        raise DataError(f"{transform} needs a batch whose fields have names, such as a dict; found {type(batch)}")
    if (found := _find(batch, name)) is None:
        raise _UnknownField(f"{transform}: {unknown_name('field', name, batch.keys())}")
    return found


class _UnknownField(DataError, KeyError):
    __str__ = DataError.__str__


def with_value(batch: Any, holder: Any, key: Any, value: Any) -> Any:
    if holder is None:
        return value
    if not isinstance(batch, Batch | TupleBatch):
        return {**batch, key: value} if batch is holder else batch
    return batch._map(
        lambda name, old: value if batch is holder and name == key else with_value(old, holder, key, value)
    )
