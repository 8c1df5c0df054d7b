"""`GPUDataset.map`: a new store, from what a function makes of each batch of an old one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from gpuloader._batch import TupleBatch
from gpuloader._derived.overwriting import flattened
from gpuloader._derived.results import Results
from gpuloader._dtypes import from_storage
from gpuloader._errors import BadSample, DataError, naming, naming_samples
from gpuloader._field import Field, declares_sequence
from gpuloader._gather.program import GatherProgram
from gpuloader._gather.request import Request
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.chunk import FieldChunk, label_in
from gpuloader._ingest.reader import add_note
from gpuloader._kernels.staging import Staging
from gpuloader._ops.context import context_of
from gpuloader._pipeline.transforming import transformed
from gpuloader._schema import casts, declared, leaves
from gpuloader._schema.outputs import VALUES, Output, Outputs, by_batch_name, walk
from gpuloader._schema.schema import Schema
from gpuloader._schema.structure import Node, join
from gpuloader._storage.column import Column, Columns, verify
from gpuloader._storage.store import Store
from gpuloader._types import Ints


def mapped(
    store: Store,
    steps: Sequence[Callable[[Any], Any]],
    fields: Mapping[Any, Field],
    batch_size: int,
    drop: Sequence[Any],
    progress: bool | None,
) -> Store:
    """The old store is not uploaded for this, so a field that is dropped never takes room on a device."""
    store.check_usable()
    schema = store.schema
    if not store.count:
        return Store(schema, {}, 0, store.memory_limit)
    if schema.structure.kind == "leaf" or (schema.structure.kind == "tuple" and "0" in schema.structure.keys):
        raise DataError("map needs fields with names. Make each sample a dict, or pass names= for tuples.")
    dropped = {declared.leaf_named(key, schema.structure) for key in drop}
    given = {declared.name_of(key, schema.structure): field for key, field in fields.items()}
    verify(*store.columns().values())
    # Copies of the records, so that an upload on another thread frees nothing that is being read.
    old = {name: _unattached(column) for name, column in store.columns().items()}
    mapper = _Mapper(store, old, given, dropped)
    hidden = None if progress is None else not progress
    with tqdm(total=store.count, desc="Mapping", unit=" samples", disable=hidden, leave=False) as bar:
        for start in range(0, store.count, batch_size):
            bar.update(mapper.add(steps, start, min(start + batch_size, store.count)))
            if not start:  # A wrong name should not cost the whole run.
                mapper.declared()

    structure, options = mapper.declared()
    with naming_samples(mapper.label):
        sequences = declared.sequences(options)
        columns: Columns = {
            name: mapper.finish(name, name in sequences) if name in mapper.fields else old[name] for name in options
        }
        new = schema_of(structure, options, columns, None, schema.device, schema)
        if schema.outputs is not None:
            new = schema_of(structure, options, columns, _outputs(schema, new), schema.device, schema)
    if any(name.rpartition(".")[2] == "labels" for name in mapper.fields.keys() - schema.specs.keys()):
        new.warn_of_labels_padded_with_a_class()
    new = new.at_rates({name: rate for name, rate in schema.sample_rates.items() if name not in mapper.fields})
    result = type(store)(new, columns, store.count, store.memory_limit)
    store.share_with(result, options.keys() - mapper.fields.keys())
    return result


class _Mapper:
    """Runs the function on each batch, and keeps a builder for each field that it has added or changed."""

    def __init__(self, store: Store, old: Columns, given: Mapping[str, Field], dropped: set[str]) -> None:
        self._schema, self._old, self._given, self._dropped = store.schema, old, given, dropped
        self._program = GatherProgram(store.schema, store.devices())
        self._bound, self._staging = self._program.bind([old], [store.count]), Staging()
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        self._builders: dict[str, ColumnBuilder] = {}
        self._shapes: dict[str, list[int]] = {}
        self.fields: dict[str, Field] = {}

    def label(self, index: int) -> object:
        return label_in({name: each[index] for name, each in self._old.items() if not isinstance(each, Column)})

    def add(self, steps: Sequence[Callable[[Any], Any]], start: int, stop: int) -> int:
        indices, label = np.arange(start, stop, dtype=np.int64), self.label(start)
        which = f"samples {start} to {stop - 1}" + ("" if label is None else f" (from {label})")
        request = Request(key=(self._seed, start), staging=self._staging)
        with torch.inference_mode(False), torch.no_grad():
            batch, info = self._program.run(self._bound, indices, request)
            context = context_of(info, request, indices)
            try:
                result = transformed(steps, batch, context)
            except Exception as error:
                _add_to_message(error, f"map failed on {which}")
                raise
            with naming(f"map, {which}"):
                if not isinstance(result, Mapping | TupleBatch):
                    raise DataError(
                        f"fn must return a mapping, as in {{'name': values}}; found {leaves.describe(result)}"
                    )
                results = Results(
                    flattened(result), context, self._given, lambda: self._gathered(indices), self._builders
                )
                new = dict(results.changed(skipping=self._dropped))
                if missing := [name for name in self._builders if name not in new and name not in self._old]:
                    raise DataError(f"fn gave {missing[0]!r} for earlier batches but not this one; give it for all")
                if start and (late := [name for name in new if name not in self._builders and name not in self._old]):
                    raise DataError(f"fn gave {late[0]!r} for this batch but not for earlier ones; give it for all")
                self._check_shapes(new, flattened(result))
        restyled = self._given.keys() & self._old.keys() - self._dropped
        for name in {**dict.fromkeys([*self._builders, *sorted(restyled)]), **new}:
            field, samples = new.get(name) or (results.field_of(name), self._stored(name, start, stop))
            if name not in self._builders:
                self.fields[name], self._builders[name] = field, ColumnBuilder(name, field)
                for first in range(0, start, stop - start):  # fn left it as it was until now.
                    self._append(name, first, self._stored(name, first, min(first + stop - start, start)))
            self._append(name, start, samples)
        return stop - start

    def declared(self) -> tuple[Node, dict[str, Field]]:
        """The new dataset's structure and fields."""
        schema, dropped = self._schema, self._dropped
        options = {name: _without_leader(name, schema, dropped) for name in schema.fields if name not in dropped}
        options |= self.fields
        if not options:
            raise DataError("map would leave no field. Drop fewer, or have fn add one.")
        structure = _structure(schema.structure, list(options))
        return structure, declared.by_name({**self._given, **options}, structure)

    def finish(self, name: str, is_sequence: bool) -> Any:
        builder = self._builders.pop(name)
        casts.warn_of_clipping(name, builder.clipped)
        return _unattached(builder.finish(is_sequence=is_sequence, infer=True))

    def _check_shapes(self, new: Mapping[str, tuple[Field, list[Any]]], values: Mapping[Any, Any]) -> None:
        """A tensor with no lengths is stored whole. If its shape follows the batch, that would store padding."""
        for name, (field, samples) in new.items():
            if hasattr(values.get(name), "shape") and not declares_sequence(field):
                shape = list(samples[0].shape)
                if shape != self._shapes.setdefault(name, shape):
                    raise DataError(
                        f"field {name!r} has samples of shape {shape} here and {self._shapes[name]} before. "
                        f"If it is padded, fn must give '{name}_lengths' beside it."
                    )

    def _gathered(self, indices: Ints) -> dict[Any, Any]:
        return flattened(self._program.run(self._bound, indices, Request(staging=self._staging))[0])

    def _stored(self, name: str, start: int, stop: int) -> list[Any]:
        column = self._old[name]
        if not isinstance(column, Column):
            return [column[index] for index in range(start, stop)]
        return [from_storage(column.sample(index), column.dtype).cpu() for index in range(start, stop)]

    def _append(self, name: str, start: int, samples: Sequence[Any]) -> None:
        chunk = FieldChunk()
        with naming_samples(self.label):
            for index, sample in enumerate(samples, start):
                try:
                    chunk.add(index, sample)
                except leaves.BadValue as bad:
                    raise BadSample(name, index, str(bad)) from None
            self._builders[name].append(chunk, len(samples))


def _unattached(column: Any) -> Any:
    """A record of its own for the same values. Where they came from has had its say, in the old schema."""
    if not isinstance(column, Column):  # One array in two datasets would still be one after they are pickled together.
        return column.view() if isinstance(column, np.ndarray) else column
    return dataclasses.replace(column, origin=None, uploaded_offsets=dict(column.uploaded_offsets))


def _add_to_message(error: Exception, where: str) -> None:
    """The error keeps its class, so that the caller can still catch it, as one that runs out of memory."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{where}: {error.args[0]}",)
    else:  # Its arguments have a meaning, and its message may not show them, as an `OSError`'s does not.
        add_note(error, where)


def _without_leader(name: str, schema: Schema, dropped: set[str]) -> Field:
    field = schema.fields[name]
    if field.aligned_with not in dropped:
        return field
    side = None if field.layout == "packed" else schema.specs[name].pad_side
    return dataclasses.replace(field, aligned_with=None, rate=None, pad_side=side)  # type: ignore[arg-type]


def _structure(node: Node, names: Sequence[str]) -> Node:
    """`node` with just the leaves of these dotted names. A container whose keys change is a plain dict or tuple."""
    if list(names) == [node.name]:
        return Node(node.name)
    children, under = dict(zip(node.keys, node.children, strict=True)), dict[Any, list[str]]()
    for name in names:
        inside = (
            key
            for key, each in children.items()
            if name == each.name or (each.children and name.startswith(f"{each.name}."))
        )
        key = next(inside, name.removeprefix(f"{node.name}.").partition(".")[0])
        if (
            children.setdefault(key, Node(join(node.name, key), "mapping")).kind == "leaf"
            and children[key].name != name
        ):
            raise DataError(f"map: fn gave {name!r}, but {children[key].name!r} is a field. Choose another name.")
        under.setdefault(key, []).append(name)
    keys = tuple(key for key in children if key in under)
    container = node.container if keys == node.keys else dict if node.kind == "mapping" else tuple
    return Node(node.name, node.kind, keys, tuple(_structure(children[key], under[key]) for key in keys), container)


def _outputs(old: Schema, new: Schema) -> Outputs:
    """The old ones whose fields remain, then what the new fields add."""
    assert old.outputs is not None
    names = by_batch_name(old.outputs, lambda key: declared.name_of(key, old.structure))
    trees = dict(zip(names, old.tree.children, strict=True))  # type: ignore[union-attr]
    sequences = {name for name, spec in new.specs.items() if spec.axes}

    def remains(output: Output) -> bool:
        return output.kind == "index" or output.field in (new.fields if output.kind in VALUES else sequences)

    kept = {key: name for key, name in names.items() if any(map(remains, walk(trees[key])))}
    return kept | {each.name: each.name for each in new.delivered if each.field not in old.fields}
