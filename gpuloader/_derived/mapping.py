"""`GPUDataset.map`: a new dataset, from what a function makes of each batch of an old one."""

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
from gpuloader._derived.reformatting import derived, unconverted
from gpuloader._derived.results import Results
from gpuloader._errors import DataError, add_note, naming, naming_samples, unknown_name
from gpuloader._field import Field, declares_sequence, leader_of
from gpuloader._gather.program import BatchInfo, GatherProgram
from gpuloader._gather.request import Request
from gpuloader._ingest import randomness
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.converting import fitted
from gpuloader._ingest.rates import cells, rates_in_cells
from gpuloader._ingest.table import labeller
from gpuloader._kernels.staging import Staging
from gpuloader._ops.context import Context, context_of
from gpuloader._order.sampled import draw_seed
from gpuloader._pipeline.transforming import transformed
from gpuloader._schema import declared, leaves
from gpuloader._schema.format import Format
from gpuloader._schema.outputs import VALUES, Output, Outputs, pruned, walk
from gpuloader._schema.schema import Schema
from gpuloader._schema.structure import Node, join
from gpuloader._storage.column import Column, Columns, unattached, value_of, verify
from gpuloader._storage.stored import Stored
from gpuloader._types import Ints


def mapped(
    old: Stored,
    steps: Sequence[Callable[[Any], Any]],
    fields: Mapping[Any, Field],
    *,
    batch_size: int,
    inputs: Sequence[Any] | None,
    drop: Sequence[Any],
    progress: bool | None,
) -> Stored:
    """Run `map`. The old dataset is not uploaded for this, so a dropped field never takes room on a device."""
    old.store.check_usable()
    schema, count = old.schema, old.count
    if not count:
        return Stored.of(schema, {}, 0, old.store.memory_limit)
    if schema.structure.kind == "leaf" or (schema.structure.kind == "tuple" and "0" in schema.structure.keys):
        raise DataError("map needs fields with names. Make each sample a dict, or pass names= for tuples.")
    dropped = {declared.leaf_named(key, schema.structure) for key in drop}
    given = {declared.name_of(key, schema.structure): field for key, field in fields.items()}
    mapper = _Mapper(old, schema if inputs is None else _with_only(schema, inputs), steps, given, dropped)
    hidden = None if progress is None else not progress
    with tqdm(total=count, desc="Mapping", unit=" samples", disable=hidden, leave=False) as bar:
        for start in range(0, count, batch_size):
            bar.update(mapper.add(start, min(start + batch_size, count)))
            if not start:  # A wrong name should not cost the whole run.
                mapper.declared()
    mapper.check_padding()
    return mapper.finish()


def _with_only(schema: Schema, inputs: Sequence[Any]) -> Schema:
    """Return the schema whose batches hold only `inputs`: fields with their lengths and masks, or single outputs."""
    if not inputs:
        raise DataError("map: inputs is empty. Name the fields that fn reads, or leave inputs out to give it all.")
    fields, singles = set[str](), set[str]()
    for name in (declared.name_of(key, schema.structure) for key in inputs):
        inside = set(declared.names_under(name, schema.fields))
        outputs = [output for output in schema.delivered if output.name == name]
        if not inside and not outputs:
            choices = dict.fromkeys([*schema.fields, *(output.name for output in schema.delivered)])
            raise DataError(f"map: inputs has an {unknown_name('field', name, choices)}")
        fields |= inside or {output.field for output in outputs if output.kind in VALUES}
        singles |= set() if inside else {name}
    if left_out := fields - {output.field for output in schema.delivered if output.kind in VALUES}:
        added = {each.name: each.name for each in schema.with_outputs(None).delivered if each.field in left_out}
        schema = schema.with_outputs({**(schema.named_outputs or {}), **added})
    tree = pruned(schema.tree, lambda output: output.field in fields or output.name in singles)
    return dataclasses.replace(schema, tree=tree)


class _Mapper:
    """Runs the function on each batch, and keeps a builder for each field that the function adds or changes."""

    def __init__(
        self,
        old: Stored,
        schema: Schema,
        steps: Sequence[Callable[[Any], Any]],
        given: Mapping[str, Field],
        dropped: set[str],
    ) -> None:
        """`schema` describes the batches that the `steps` get. Values outside those batches are not read."""
        self._stored, self._schema, self._steps, self._given, self._dropped = old, schema, steps, given, dropped
        self._old = {name: unattached(column) for name, column in old.store.columns().items()}
        verify(*(self._old[output.field] for output in schema.delivered if output.kind in VALUES))
        self._label = labeller(self._old)
        self._program = GatherProgram(schema, old.store.devices(schema.devices))
        self._bound, self._staging = self._program.bind([self._old], [old.count]), Staging()
        self._seed = draw_seed(None)
        self._builders: dict[str, ColumnBuilder] = {}
        self._padding = PaddingCheck(schema, self._old)
        self._fields: dict[str, Field] = {}
        self._sample_rates: dict[str, int | None] = {}

    def add(self, start: int, stop: int) -> int:
        """Map the samples from `start` to `stop`, and return their number."""
        indices = np.arange(start, stop, dtype=np.int64)
        request = Request(key=(self._seed, start), staging=self._staging)
        with torch.inference_mode(False), torch.no_grad():
            batch, info = self._program.run(self._bound, indices, request)
            context = context_of(info, request, indices)
            try:
                result = transformed(self._steps, batch, context)
            except Exception as error:
                _add_to_message(error, f"map failed on {self._describe(start, stop)}")
                raise
            try:
                results, new = self._changes(result, context, indices)
            except DataError as error:
                raise DataError(f"map, {self._describe(start, stop)}: {error}") from None
        for name in {**self._builders, **new}:
            field, samples = new.get(name) or (results.field_of(name), self._old_samples(name, start, stop))
            if name not in self._builders:
                self._fields[name], self._builders[name] = field, ColumnBuilder(name, field)
                for first in range(0, start, stop - start):  # fn left the field as it was until now.
                    self._append(name, self._old_samples(name, first, min(first + stop - start, start)))
            self._append(name, samples)
            if self._sample_rates.get(name, True):
                rate = self._rate_of(samples, context, start, stop)
                self._sample_rates[name] = rate if rate == self._sample_rates.get(name, rate) else None
        return stop - start

    def check_padding(self) -> None:
        def run(schema: Schema, indices: Ints) -> tuple[dict[Any, Any], BatchInfo]:
            program = GatherProgram(schema, self._program.devices)
            request = Request(key=(self._seed, 0), staging=self._staging)
            with torch.inference_mode(False), torch.no_grad(), randomness.preserved():
                batch, info = program.run(program.bind([self._old], [self._stored.count]), indices, request)
                return flattened(transformed(self._steps, batch, context_of(info, request, indices))), info

        with naming("map"):
            self._padding.finish(run)

    def declared(self) -> tuple[Node, dict[str, Field]]:
        """Return the new dataset's structure and fields."""
        schema, dropped = self._schema, self._dropped
        kept = {name: _without_leader(name, schema, dropped) for name in schema.fields if name not in dropped}
        if not (kept or self._fields):
            raise DataError("map would leave no field. Drop fewer, or have fn add one.")
        structure = _structure(schema.structure, list(kept | self._fields))
        unchanged = {name: field for name, field in self._given.items() if name not in self._fields}
        new = Format(structure, kept | self._fields, None).overridden(unchanged, None, schema.types)
        return structure, declared.by_name(new.fields, structure)

    def finish(self) -> Stored:
        """Return the new dataset. Fields that the function left alone are not copied, whatever their options."""
        old, (structure, fields) = self._stored.schema, self.declared()
        with naming_samples(self._label):
            kept = fitted({name: self._old[name] for name in fields.keys() - self._fields}, fields, self._stored.count)
            sequences = declared.sequences(fields)
            made = {
                name: unattached(self._builders.pop(name).finish(is_sequence=name in sequences, infer=True))
                for name in self._fields
            }
            columns: Columns = {name: made[name] if name in made else kept[name] for name in fields}
            new = schema_of(structure, fields, columns, None, old.device, old)
            if old.outputs is not None:
                new = schema_of(structure, fields, columns, _outputs(old, new), old.device, old)
            rates = {name: rate for name, rate in old.sample_rates.items() if name not in made}
            rates |= {name: rate for name, rate in self._sample_rates.items() if rate is not None}
            for cell in (cell for cell in cells(columns).items() if made.keys() & set(cell)):
                rates |= rates_in_cells({name: columns[name] for name in cell})
        shared = unconverted(kept, self._old)
        return derived(self._stored, new.at_rates(rates), columns, shared, self._stored.store.memory_limit)

    def _changes(self, result: Any, context: Context, indices: Ints) -> tuple[Results, dict[str, Any]]:
        """Check what the function returned for one batch, and return it with the fields that it adds or changes."""
        if not isinstance(result, Mapping | TupleBatch):
            raise DataError(f"fn must return a mapping, as in {{'name': values}}; found {leaves.describe(result)}")
        values = flattened(result)
        results = Results(values, context, self._given, lambda: self._gathered(indices), self._builders)
        new = dict(results.changed(skipping=self._dropped))
        if missing := [name for name in self._builders if name not in new and name not in self._old]:
            raise DataError(f"fn gave {missing[0]!r} for earlier batches but not this one; give it for all")
        if indices[0] and (late := [name for name in new if name not in self._builders and name not in self._old]):
            raise DataError(f"fn gave {late[0]!r} for this batch but not for earlier ones; give it for all")
        whole = [name for name, (field, _) in new.items() if name in values and not declares_sequence(field)]
        assert context.info is not None
        self._padding.note({name: values[name] for name in whole}, context.info, indices)
        return results, new

    def _describe(self, start: int, stop: int) -> str:
        label = self._label(start)
        return f"samples {start} to {stop - 1}" + ("" if label is None else f" (from {label})")

    def _rate_of(self, samples: Sequence[Any], context: Context, start: int, stop: int) -> int | None:
        """Return the sample rate of a stored or transformed waveform that is just as long as these new samples."""
        known = [(steps.lengths, steps.sample_rate) for _, steps in context.results if steps.sample_rate]
        for name, rate in self._schema.sample_rates.items():
            if isinstance(column := self._old[name], Column):
                unit = 1 if column.offsets is None else abs(math.prod(column.shape) or 1)
                known.append((column.elements_at(np.arange(start, stop)) // unit, rate))
        shapes = list(map(leaves.shape_of, samples)) if known else []
        return next((rate for lengths, rate in known if all(map(operator.contains, shapes, lengths.tolist()))), None)

    def _gathered(self, indices: Ints) -> dict[Any, Any]:
        return flattened(self._program.run(self._bound, indices, Request(staging=self._staging))[0])

    def _old_samples(self, name: str, start: int, stop: int) -> list[Any]:
        verify(column := self._old[name])
        return [value_of(column, index) for index in range(start, stop)]

    def _append(self, name: str, samples: Sequence[Any]) -> None:
        with naming_samples(self._label):
            self._builders[name].append_values(samples)


def _add_to_message(error: Exception, where: str) -> None:
    """Say `where` in the error itself, so that a caller can still catch its class, such as `OutOfMemoryError`."""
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
    """Return `node` with just the leaves `names`. A container whose keys change becomes a plain dict or tuple."""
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
    """Return the old outputs whose fields remain, followed by those of the new fields."""
    names = old.named_outputs or {}
    trees = dict(zip(names, old.tree.children, strict=True))  # type: ignore[union-attr]
    sequences = {name for name, spec in new.specs.items() if spec.axes}

    def remains(output: Output) -> bool:
        return output.kind == "index" or output.field in (new.fields if output.kind in VALUES else sequences)

    kept = {key: name for key, name in names.items() if any(map(remains, walk(trees[key])))}
    return kept | {each.name: each.name for each in new.delivered if each.field not in old.fields}
