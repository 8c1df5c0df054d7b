"""`Contents`: a batch as values with dotted names, and which of them belong together."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gpuloader._batch import PLAIN, Batch, Geometry, Named, Traits, TupleBatch, batch_class
from gpuloader._errors import DataError, unknown_name
from gpuloader._schema import declared
from gpuloader._schema.structure import BARE_NAME

DESCRIPTIONS = ("lengths", "mask", "cu_seqlens", "max_length", "positions", "segments")
"""The kinds of value that describe a sequence."""
_CONTAINERS = (Named, dict)


class _UnknownField(DataError, KeyError):
    __str__ = DataError.__str__


class Contents:
    """A flat, changeable copy of a batch. The batch itself stays as it was.

    Attributes:
        values: Every value, by its dotted name.
        geometries: The geometry of each sequence, and of each value that describes a sequence.
        new_geometries: The geometries that `set` has added or changed.
    """

    def __init__(self, batch: Any, geometries: Mapping[str, Geometry]) -> None:
        """Read a batch. `geometries` serve for values whose container, such as a plain dict, has none."""
        self._batch, self._is_bare = batch, not isinstance(batch, (Named, Mapping))
        self.values: dict[str, Any] = {}
        self.geometries: dict[str, Geometry] = {}
        self.new_geometries: dict[str, Geometry] = {}
        self._changed: set[str] = set()
        self._added: list[str] = []
        if not self._is_bare:
            self._read(batch, "", geometries)
        elif hasattr(batch, "device"):
            self.values[BARE_NAME], self.geometries[BARE_NAME] = batch, geometries.get(BARE_NAME, PLAIN)
        else:
            raise DataError(f"it needs a batch whose fields have names, such as a dict; found {type(batch)}")

    def _read(self, holder: Any, prefix: str, fallback: Mapping[str, Geometry]) -> None:
        own = dict(holder._traits.geometries) if isinstance(holder, Named) else {}
        for key, value in _items(holder):
            name = f"{prefix}{key}"
            if isinstance(value, _CONTAINERS):
                self._read(value, f"{name}.", fallback)
                continue
            self.values[name] = value
            if (geometry := own.get(key) or fallback.get(name)) is not None and geometry.field is not None:
                # Two batches in one, such as two views of it, have the same fields but their own lengths.
                if name != geometry.name and name.endswith(f".{geometry.name}"):
                    scope = name.removesuffix(geometry.name)
                    field, leader, *twins = (
                        scope + each for each in (geometry.field, geometry.leader, *geometry.twins)
                    )
                    geometry = geometry._replace(field=field, leader=leader, name=name, twins=tuple(twins))
                self.geometries[name] = geometry

    def name_of(self, key: str | int) -> str:
        """Return the dotted name of the field that a transform was given by name or position."""
        batch = self._batch
        if type(key) is str and key in self.values:
            return key
        if self._is_bare and not self._added:
            return BARE_NAME
        names = (*batch.keys(), *self._added) if isinstance(batch, TupleBatch) else ()
        if (name := declared.name_at(key, names)) in self.values:
            return name
        inside = declared.names_under(name, self.values)
        if arrays := [each for each in inside if getattr(self.values[each], "ndim", 0) > 1] or inside:
            raise DataError(f"{name!r} holds several fields. Name the one that is meant, as in field={arrays[0]!r}.")
        raise _UnknownField(unknown_name("field", key, self.values))

    # ---- What belongs together ----

    def descriptions(self, name: str) -> list[tuple[str, str]]:
        """Return the name and kind of each value that describes a sequence, by its geometry or else by its name."""
        field = self.geometries.get(name, PLAIN).field
        found = [
            (other, each.kind)
            for other, each in self.geometries.items()
            if each.field == field and each.kind != "array"
        ]
        named = ((f"{name}_{kind}", kind) for kind in DESCRIPTIONS)
        if copies := self.copies(name):
            taken = {f"{copy}_{kind}" for copy in copies for kind in DESCRIPTIONS if f"{name}_{kind}" in self.values}
            found = sorted(
                (each for each in found if each[0] not in taken), key=lambda each: each[0] != f"{name}_{each[1]}"
            )
        return found + [each for each in named if each[0] in self.values and each[0] not in self.geometries]

    def copies(self, name: str) -> list[str]:
        """Return the other names under which `outputs` put a sequence in the batch."""
        field = self.geometries.get(name, PLAIN).field
        return [
            other
            for other, each in self.geometries.items()
            if each.field == field and each.kind == "array" and other != name
        ]

    def aligned(self, name: str) -> dict[str, Geometry]:
        """Return the sequences that are aligned with the named one, and the values that describe them."""
        own = self.geometries.get(name, PLAIN)
        return {
            other: each
            for other, each in self.geometries.items()
            if each.leader == own.leader and each.field != own.field
        }

    # ---- Changes ----

    def set(self, name: str, value: Any, geometry: Geometry | None = None) -> None:
        """Replace a value, or add one at the top level of the batch."""
        if name not in self.values:
            self._added.append(name)
        if name not in self.values or value is not self.values[name]:
            self.values[name] = value
            self._changed.add(name)
        if geometry is not None and geometry != self.geometries.get(name):
            self.geometries[name] = self.new_geometries[name] = geometry
            self._changed.add(name)

    def batch(self) -> Any:
        """Return a batch like the original, with the changes. Lengths that were added are held."""
        if self._is_bare and not self._added:
            return self.values[BARE_NAME]
        if not self._changed:
            return self._batch
        batch = {BARE_NAME: None} if self._is_bare else self._batch
        return self._rebuilt(batch, "", self._added)

    def _rebuilt(self, holder: Any, prefix: str, added: list[str]) -> Any:
        items = {}
        for key, value in [*_items(holder), *((name, None) for name in added)]:
            name = f"{prefix}{key}"
            if not isinstance(value, _CONTAINERS):
                value = self.values[name] if name in self._changed or self._is_bare else value
            elif any(each.startswith(f"{name}.") for each in self._changed):
                value = self._rebuilt(value, f"{name}.", [])
            items[key] = value
        is_ours = isinstance(holder, Named)
        geometries = {
            key: self.new_geometries[name] for key in items if (name := f"{prefix}{key}") in self.new_geometries
        }
        if not (added or (is_ours and geometries)):
            return type(holder)(items.values() if isinstance(holder, TupleBatch) else items) if is_ours else items
        traits = holder._traits if is_ours else Traits()
        if not is_ours:
            geometries = {key: self.geometries[key] for key in items if key in self.geometries}
        held = traits.held - {
            key for key, each in geometries.items() if each.kind == "array" and _is_off_the_cpu(items[key])
        }
        held |= {key for key, each in geometries.items() if each.kind == "lengths" and key in added}
        geometries = dict(traits.geometries) | geometries
        if isinstance(holder, TupleBatch):
            namedtuple = None if added else traits.namedtuple
            return batch_class(TupleBatch, Traits(tuple(items), held, tuple(geometries.items()), namedtuple))(
                items.values()
            )
        return batch_class(Batch, Traits((), held, tuple(geometries.items())))(items)


def _items(holder: Any) -> Iterable[tuple[Any, Any]]:
    return holder._items() if isinstance(holder, Named) else holder.items()


def _is_off_the_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu
