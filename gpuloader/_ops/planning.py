"""Asking the ops about a whole dataset, so that what would fail on some batch is refused when the loader is built."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuloader._batch import Geometry
from gpuloader._errors import DataError
from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._ingest.table import label_in
from gpuloader._ops.alignment import followers_of, in_the_way, refuse_to_replace
from gpuloader._ops.contents import Contents
from gpuloader._ops.op import Op
from gpuloader._ops.run import blamed
from gpuloader._ops.seq import SeqSpec
from gpuloader._ops.taking import geometry_in
from gpuloader._schema.outputs import Output, assembler, description_geometry
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import RAGGED
from gpuloader._types import Ints

_WAVEFORM = Geometry(time_axis=1, step_shape=())


def plan(ops: Sequence[Op], view: View, shaping: Shaping, drawn: Ints | None) -> None:
    """`ops` are a loader's first transforms. `drawn` has the samples that its batches may hold, or is None for all."""
    schema = shaping.applied_to(view.schema)
    stand_ins = [_stand_in(output, schema) for output in schema.delivered]
    contents = Contents(assembler(schema.tree, schema.delivered)(stand_ins), schema.geometries)
    specs: dict[str, SeqSpec] = {}

    def spec_of(name: str) -> SeqSpec:
        if name not in specs:
            specs[name] = _stored(name, contents, view, shaping, drawn)
        return specs[name]

    for op in ops:
        try:
            name = contents.name_of(op._field)
            geometry = geometry_in(contents, name, op._axis, is_waveform=op._takes_waveforms)
            result = op._plan(spec_of(name)._replace(geometry=geometry))
            for other in followers_of(contents, name, geometry) if op._changes_lengths else ():
                specs[other] = op._plan(spec_of(other))
            if op._out is None:
                specs[name] = result
                continue
            aligned = in_the_way(contents, op._out, name) if op._out in contents.values else []
            if aligned and result.longest != spec_of(op._out).longest:
                refuse_to_replace(op._out, aligned)
            _add(contents, op._out, result)
            specs[op._out] = result._replace(name=op._out)
        except DataError as error:
            raise blamed(op, error) from None


def plan_stream(ops: Sequence[Op], known: Mapping[str, tuple[int | None, Ints | None]]) -> None:
    """A stream tells nothing but, for some names, the sample rate that its source declares and each sample's length."""
    specs = {}
    for name, (rate, lengths) in known.items():
        longest = 0 if lengths is None else int(lengths.max(initial=0))
        words = f"sample {lengths.argmax()}" if lengths is not None and longest else ""
        specs[name] = SeqSpec(name, _WAVEFORM, rate, longest, functools.partial(str, words))
    for op in (op for op in ops if op._takes_waveforms):
        try:
            if (name := str(op._field)) in specs:
                specs[name if op._out is None else op._out] = op._plan(specs[name])
        except DataError as error:
            raise blamed(op, error) from None


def _stand_in(output: Output, schema: Schema) -> Any:
    """A value with the output's dtype and axes, and no data."""
    if output.kind != "array":
        return None
    spec = schema.specs[output.field]
    shape = [1 if size == RAGGED else size for size in spec.shape]
    if not spec.batch_first:
        shape = [1, 1, *(size for size in spec.shape if size != RAGGED)]
    elif not spec.packed:
        shape = [1, *shape]
    return torch.empty(shape, dtype=spec.dtype, device="meta")


def _stored(name: str, contents: Contents, view: View, shaping: Shaping, drawn: Ints | None) -> SeqSpec:
    geometry = contents.geometries.get(name)
    if geometry is None or geometry.field is None:
        return SeqSpec(name, geometry_in(contents, name, 0, is_waveform=False), None, 0, str)
    lengths = view.lengths(geometry.field) if drawn is None else view.subset(drawn).lengths(geometry.field)
    rate, longest = view.schema.sample_rates.get(geometry.field), int(lengths.max(initial=0))
    if not longest:
        return SeqSpec(name, geometry, rate, 0, str)
    index = int(lengths.argmax() if drawn is None else drawn[lengths.argmax()])
    longest = min(longest, shaping.crop.get(geometry.leader, longest) * geometry.rate)
    return SeqSpec(name, geometry, rate, longest, functools.partial(_named, view, index))


def _named(view: View, index: int) -> str:
    number = int(view.locate([index])[0])
    for store in view.stores:
        if number < store.count:
            break
        number -= store.count
    label = label_in({name: objects[number] for name, objects in store.objects.items()})
    return f"sample {index}" + ("" if label is None else f" ({label})")


def _add(contents: Contents, name: str, spec: SeqSpec) -> None:
    old = contents.geometries.get(name)
    field = f"{name} planned" if old is None else old.field
    geometry = spec.geometry._replace(field=field, leader=field, name=name)
    shape = [1, *(geometry.step_shape or ())]
    shape.insert(geometry.time_axis or 0, 1)
    contents.set(name, torch.empty(shape, dtype=torch.float32, device="meta"), geometry)
    contents.set(f"{name}_lengths", None, description_geometry("lengths", f"{name}_lengths", geometry))
