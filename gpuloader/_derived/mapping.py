"""`GPUDataset.map`: a new store, from what a function makes of each batch of an old one."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from gpuloader._batch import TupleBatch
from gpuloader._derived.overwriting import flattened
from gpuloader._derived.padding_check import PaddingCheck
from gpuloader._derived.results import Results, shape_of
from gpuloader._dtypes import from_storage
from gpuloader._errors import BadSample, DataError, naming, naming_samples
from gpuloader._field import Field, declares_sequence, leader_of
from gpuloader._gather.program import BatchInfo, GatherProgram
from gpuloader._gather.request import Request
from gpuloader._ingest import randomness
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.chunk import FieldChunk, label_in
from gpuloader._ingest.rates import rates_in_cells
from gpuloader._ingest.reader import add_note
from gpuloader._kernels.staging import Staging
from gpuloader._ops.context import Context, context_of
from gpuloader._pipeline.transforming import transformed
from gpuloader._schema import declared, leaves
from gpuloader._schema.outputs import VALUES, Output, Outputs, by_batch_name, walk
from gpuloader._schema.schema import Schema
from gpuloader._schema.structure import Node, join
from gpuloader._storage.column import Column, Columns, unattached, verify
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
    old = {name: unattached(column) for name, column in store.columns().items()}
    mapper = _Mapper(store, old, given, dropped)
    hidden = None if progress is None else not progress
    with tqdm(total=store.count, desc="Mapping", unit=" samples", disable=hidden, leave=False) as bar:
        for start in range(0, store.count, batch_size):
            bar.update(mapper.add(steps, start, min(start + batch_size, store.count)))
            if not start:  # A wrong name should not cost the whole run.
                mapper.declared()

    mapper.check_padding(steps)
    structure, options = mapper.declared()
    with naming_samples(mapper.label):
        sequences = declared.sequences(options)
        columns: Columns = {
            name: mapper.finish(name, name in sequences) if name in mapper.fields else old[name] for name in options
        }
        new = schema_of(structure, options, columns, None, schema.device, schema)
        if schema.outputs is not None:
            new = schema_of(structure, options, columns, _outputs(schema, new), schema.device, schema)
        rates = {name: rate for name, rate in schema.sample_rates.items() if name not in mapper.fields}
        rates |= {name: rate for name, rate in mapper.sample_rates.items() if rate is not None}
        new = new.at_rates(rates | rates_in_cells(columns))
    result = type(store)(new, columns, store.count, store.memory_limit)
    store.share_with(result, options.keys() - mapper.fields.keys())
    return result


class _Mapper:
    """Runs the function on each batch, and keeps a builder for each field that it has added or changed."""

    def __init__(self, store: Store, old: Columns, given: Mapping[str, Field], dropped: set[str]) -> None:
        self._schema, self._old, self._given, self._dropped = store.schema, old, given, dropped
        self._program, self._count = GatherProgram(store.schema, store.devices()), store.count
        self._bound, self._staging = self._program.bind([old], [store.count]), Staging()
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        self._builders: dict[str, ColumnBuilder] = {}
        self._padding = PaddingCheck(store.schema, old)
        self.fields: dict[str, Field] = {}
        self.sample_rates: dict[str, int | None] = {}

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
                values = flattened(result)
                whole = {
                    name: values[name]
                    for name, (field, _) in new.items()
                    if name in values and not declares_sequence(field)
                }
                self._padding.note(whole, info, indices)
        restyled = self._given.keys() & self._old.keys() - self._dropped
        for name in {**dict.fromkeys([*self._builders, *sorted(restyled)]), **new}:
            field, samples = new.get(name) or (results.field_of(name), self._stored(name, start, stop))
            if name not in self._builders:
                self.fields[name], self._builders[name] = field, ColumnBuilder(name, field)
                for first in range(0, start, stop - start):  # fn left it as it was until now.
                    self._append(name, first, self._stored(name, first, min(first + stop - start, start)))
            self._append(name, start, samples)
            if self.sample_rates.get(name, True):
                rate = self._rate_of(samples, context, start, stop)
                self.sample_rates[name] = rate if rate == self.sample_rates.get(name, rate) else None
        return stop - start

    def check_padding(self, steps: Sequence[Callable[[Any], Any]]) -> None:
        def run(schema: Schema, indices: Ints) -> tuple[dict[Any, Any], BatchInfo]:
            program = GatherProgram(schema, self._program.devices)
            request = Request(key=(self._seed, 0), staging=self._staging)
            with torch.inference_mode(False), torch.no_grad(), randomness.preserved():
                batch, info = program.run(program.bind([self._old], [self._count]), indices, request)
                return flattened(transformed(steps, batch, context_of(info, request, indices))), info

        with naming("map"):
            self._padding.finish(run)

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
        return unattached(self._builders.pop(name).finish(is_sequence=is_sequence, infer=True))

    def _rate_of(self, samples: Sequence[Any], context: Context, start: int, stop: int) -> int | None:
        """New samples have the rate of a waveform that is just as long: a stored one, or a built-in transform's."""
        known = [(steps.lengths, steps.sample_rate) for _, steps in context.results if steps.sample_rate]
        for name, rate in self._schema.sample_rates.items():
            if isinstance(column := self._old[name], Column):
                sizes = column.elements_at(np.arange(start, stop))
                known.append(
                    (sizes // abs(math.prod(column.shape) or 1) if column.offsets is not None else sizes, rate)
                )
        shapes = list(map(shape_of, samples)) if known else []
        return next((rate for lengths, rate in known if all(map(operator.contains, shapes, lengths.tolist()))), None)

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


def _add_to_message(error: Exception, where: str) -> None:
    """The error keeps its class, so that the caller can still catch it, as one that runs out of memory."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{where}: {error.args[0]}",)
    else:  # Its arguments have a meaning, and its message may not show them, as an `OSError`'s does not.
        add_note(error, where)


def _without_leader(name: str, schema: Schema, dropped: set[str]) -> Field:
    field = schema.fields[name]
    if leader_of(field) not in dropped:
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
