"""Padding samples that are not in a store: streamed ones, and any list given to a dataset's `collate`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from gpuloader import _runtime
from gpuloader._collate.engine import Engine
from gpuloader._collate.parcel import Parcel, Refusal, columns_of
from gpuloader._collate.recycling import Recycler
from gpuloader._collate.shaping import UNSHAPED, Shaping
from gpuloader._collate.turn import Turn
from gpuloader._dtypes import wider
from gpuloader._errors import BadSample, DataError, naming_samples
from gpuloader._field import Field, given
from gpuloader._kernels import executors
from gpuloader._store import declared, spec, structure
from gpuloader._store.chunk import label_in
from gpuloader._store.column import RAGGED, Column, Kind, ragged_axes
from gpuloader._store.schema import Schema
from gpuloader._store.store import Store


class Padder:
    """`pack` may run in a worker, and `finish` runs where the batch is used.

    A stream's first batch sets the structure, dtypes and shapes that all later ones must have.
    """

    def __init__(
        self,
        fields: declared.Fields,
        names: Sequence[str] | None,
        outputs: Sequence[Any] | None,
        device: torch.device | None,
    ) -> None:
        self.fields, self.device = fields, device
        self._names, self._outputs = names, outputs
        self._like: Schema | None = None
        self._structure: structure.Node | None = None
        self._kinds: dict[str, Kind | None] = {}
        self._named: tuple[structure.Node | None, int, dict[str, Field]] = (None, 0, {})
        self._schemas: dict[Any, Schema] = {}
        self._recyclers: dict[str, Recycler] = {}

    @classmethod
    def like(cls, schema: Schema) -> "Padder":
        """For a dataset's own samples, to which a subclass or a collate may have made changes."""
        fields = {name: dataclasses.replace(each, storage_dtype=None) for name, each in schema.fields.items()}
        padder = cls(fields, None, schema.outputs, schema.device)
        padder._like, padder._structure = schema, schema.structure.without_classes()
        specs = schema.specs
        padder._kinds = {name: Kind(specs[name].dtype, specs[name].shape) if name in specs else None for name in fields}
        return padder

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recyclers": {}}

    def pack(self, samples: Sequence[Any]) -> Parcel:
        if not len(samples):
            raise DataError("there are no samples to collate; a batch must have at least one")
        found = self._structure_of(samples[0])
        fields = self._fields_of(found)
        try:
            columns = columns_of(samples, found, fields, self._kinds)
        except BadSample as bad:
            return Parcel(found, len(samples), {}, refusal=Refusal(bad, label_in(samples[bad.index])))
        if self._like is None:
            for name, column in columns.items():
                self._kinds.setdefault(name, _kind(column))
        staying = frozenset(name for name, field in fields.items() if _is_cpu(field.device))
        parcel = Parcel(found, len(samples), columns, staying)
        return parcel if parcel.on_host and get_worker_info() is None else parcel.join()

    def finish(self, parcel: Parcel, turn: Turn, shaping: Shaping) -> Any:
        with naming_samples(lambda row: _whereabouts(parcel, turn, row)):
            if parcel.refusal is not None:
                raise parcel.refusal.bad
            schema = self._schema_of(parcel)
            spec.check_lengths(schema.specs, {name: _array(parcel, name) for name in schema.specs})
        if turn.sample_indices is None and any(output.kind == "index" for output in schema.delivered):
            raise DataError(
                "the output 'sample_index' is unknown for these samples: it needs a map-style dataset and "
                "gpuloader.DataLoader, with in_order=True. Otherwise, make the index a field of the sample."
            )
        to_host = get_worker_info() is not None  # Whoever runs the workers moves the batch later.
        store = Store(schema, parcel.join(keeping=_read_in_place(schema, to_host)).columns, parcel.count)
        store.send(to_host=to_host)
        shaping = shaping if shaping is UNSHAPED else shaping.resolved(schema)
        return Engine([store], self._recyclers).batch(np.arange(parcel.count, dtype=np.int64), turn, shaping)

    def _structure_of(self, sample: Any) -> structure.Node:
        if self._structure is None:
            self._structure = structure.infer(sample, self._names).without_classes()
        if self._like is None or self._structure.fits(sample):
            return self._structure
        # A tuple that gained or lost items at its end keeps the names of the others.
        keys = self._structure.keys if self._structure.kind == "tuple" and isinstance(sample, tuple | list) else None
        names = None if keys is None else [keys[at] if at < len(keys) else str(at) for at in range(len(sample))]
        return structure.infer(sample, names).without_classes()

    def _fields_of(self, found: structure.Node) -> dict[str, Field]:
        """Worked out again only for another structure, or once more kinds are known."""
        earlier, known, named = self._named
        if earlier is found and known == len(self._kinds):
            return named
        fields, kinds = self.fields, self._kinds.copy()
        if self._like is not None:
            present = set(found.leaf_names())
            fields = {name: field for name, field in fields.items() if name in present or given(field)}
        named = declared.by_name(fields, found)
        for name, kind in kinds.items():  # An axis that an earlier batch revealed holds for the later ones.
            if kind is not None and RAGGED in kind.shape and name in named and named[name].axis is None:
                named[name] = dataclasses.replace(named[name], axis=ragged_axes(kind.shape)[0])
        self._named = found, len(kinds), named
        return named

    def _schema_of(self, parcel: Parcel) -> Schema:
        found = parcel.structure
        if self._like is None:
            found = self._structure = self._structure or found
            if set(parcel.columns) != set(found.leaf_names()):
                raise BadSample(
                    "",
                    0,
                    f"found the fields {list(parcel.columns)}, but earlier samples have {list(found.leaf_names())}. "
                    "Give all samples one structure.",
                )
        kinds = {name: _kind(parcel.columns[name]) for name in found.leaf_names()}
        key = (found, *kinds.values())
        if (schema := self._schemas.get(key)) is None:
            for name, kind in kinds.items():
                self._check_kind(name, kind)
            schema = Schema.of(found, self._fields_of(found), parcel.columns, self._outputs, self.device, self._like)
            if self._like is None:
                schema.warn_of_labels_padded_with_a_class(stacklevel=2)
            self._schemas = {key: schema}
        return schema

    def _check_kind(self, name: str, kind: Kind | None) -> None:
        known = self._kinds.setdefault(name, kind) if self._like is None else self._kinds.get(name, kind)
        if kind == known or (known is None and self._like is not None):  # A subclass may turn text into numbers.
            return
        if kind is None or known is None:
            fix = "Give every sample numbers there, or none."
        elif self._like is not None and (RAGGED not in known.shape or kind.shape == known.shape):
            return  # Changed on purpose, and in a way that leaves the dataset's options meaningful.
        elif kind.shape == known.shape:
            fix = f"Convert them all with Field(dtype={wider(known.dtype, kind.dtype)})."
        elif len(kind.shape) == len(known.shape) and RAGGED not in known.shape:
            axis = next(axis for axis, size in enumerate(kind.shape) if size != known.shape[axis])
            fix = f"If it is a sequence, pass fields={{{name!r}: Field(axis={axis})}}."
        else:
            fix = "Give every sample the same shape but for its ragged axis."
        raise BadSample(name, 0, f"found {kind or 'objects'}, but expected {known or 'objects'} as before. {fix}")


def _read_in_place(schema: Schema, to_host: bool) -> set[str]:
    """The fields that the C kernel will gather, and so can take straight from the samples' own memory."""
    if executors.executor_for(_runtime.CPU).name != "host":
        return set()
    devices = {each.target.device for each in schema.specs.values()}
    hosts = {device for device in devices if to_host or _runtime.concrete(device) == _runtime.CPU}
    return {name for name, each in schema.specs.items() if each.target.device in hosts}


def _kind(column: Any) -> Kind | None:
    return Kind(column.dtype, column.shape) if isinstance(column, Column) else None


def _array(parcel: Parcel, name: str) -> Column:
    column = parcel.columns[name]
    assert isinstance(column, Column)
    return column


def _is_cpu(device: Any) -> bool:
    return device is not None and _runtime.parse_device(device) == _runtime.CPU


def _whereabouts(parcel: Parcel, turn: Turn, row: int) -> str:
    """What follows "sample 3" in an error."""
    riders = {name: each[row] for name, each in parcel.columns.items() if not isinstance(each, Column)}
    label = label_in(riders) if parcel.refusal is None else parcel.refusal.label
    index = None if turn.sample_indices is None else f"index {turn.sample_indices[row]} of the dataset"
    return ", ".join(str(part) for part in ("counted in this batch", index, label) if part is not None)
