"""Asking the ops about a whole dataset, so that what would fail on some batch is refused when the loader is built."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._batch import Geometry
from gpuloader._errors import DataError, sample_named
from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._ingest.table import labeller
from gpuloader._ops.alignment import followers_of
from gpuloader._ops.contents import Contents
from gpuloader._ops.op import BatchOp, Op
from gpuloader._ops.run import Run, blamed, planned
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._ops.waves import WAVEFORMS
from gpuloader._schema.outputs import Output, assembler, description_geometry
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import RAGGED
from gpuloader._storage.stored import owners_of
from gpuloader._types import Ints


def plan(ops: Sequence[Op], view: View, shaping: Shaping, drawn: Ints | None) -> None:
    """Check a loader's first transforms against its resident samples: those `drawn`, or all if that is None."""
    rehearsal = _Rehearsal(view, shaping, drawn)
    for op in ops:
        try:
            rehearsal.apply(op, None)
        except DataError as error:
            raise blamed(op, error) from None


def plan_stream(
    ops: Sequence[Op], known: Mapping[str, tuple[int | None, Ints | None]], aligned: Mapping[str, Geometry]
) -> None:
    """Check a loader's first transforms against what a stream declares, by output name.

    `known` has some fields' sample rates and lengths, and `aligned` the leaders and rates that `fields=` gives.
    """
    specs, contents = {}, Contents(dict.fromkeys(aligned, torch.empty(0, dtype=torch.float32, device="meta")), aligned)
    for name, (rate, lengths) in known.items():
        longest = 0 if lengths is None else int(lengths.max(initial=0))
        words = f"sample {lengths.argmax()}" if lengths is not None and longest else ""
        specs[name] = SeqSpec(name, WAVEFORMS, rate, longest, functools.partial(str, words))
    for op in (op for op in ops if op._takes_waveforms or op._changes_lengths):
        try:
            if (name := str(op.field)) in aligned and op._changes_lengths:
                followers_of(contents, name, aligned[name], any_field=op._only_moves_steps)
            if name in specs:
                specs[op._out or name] = op._plan(specs[name])
        except DataError as error:
            raise blamed(op, error) from None


class _Rehearsal(Run):
    """A run on a batch without data, whose one sample is as long as the dataset's longest. Ops are only planned."""

    def __init__(self, view: View, shaping: Shaping, drawn: Ints | None) -> None:
        schema = shaping.applied_to(view.schema)
        batch = assembler(schema.tree, schema.delivered)([_stand_in(output, schema) for output in schema.delivered])
        super().__init__(Contents(batch, schema.geometries), None, is_untouched=False)
        self._view, self._crop, self._drawn = view, dict(shaping.crop), drawn
        if shaping.rows is not None:  # No piece is longer than a row.
            self._crop.setdefault(shaping.rows.field, shaping.rows.length)
        self._longest_samples: dict[str, Callable[[], str]] = {}

    def _read(self, name: str, geometry: Geometry) -> Seq:
        view, drawn, longest = self._view, self._drawn, 0
        if geometry.field in view.schema.specs:
            lengths = (view if drawn is None else view.subset(drawn)).lengths(geometry.field)
            if longest := int(lengths.max(initial=0)):
                index = int(lengths.argmax() if drawn is None else drawn[lengths.argmax()])
                self._longest_samples[name] = functools.partial(_sample_named, view, index)
            longest = min(longest, self._crop.get(geometry.leader, longest) * geometry.rate)
        rate = view.schema.sample_rates.get(geometry.field)
        return Seq(self._contents.values[name], np.array([longest]), geometry, rate)

    def _result(self, op: Op, name: str, seq: Seq, draws: Any) -> Seq:
        words = self._longest_samples.get(name, str)
        spec = planned(op, SeqSpec(name, seq.geometry, seq.sample_rate, int(seq.lengths[0]), words))
        self._longest_samples[op._out or name], values = spec.longest_sample, seq.values
        if op._out is not None:
            shape = [1, *(spec.geometry.step_shape or ())]
            shape.insert(spec.geometry.time_axis or 0, 1)
            values = torch.empty(shape, dtype=torch.float32, device="meta")
        return Seq(values, np.array([spec.longest]), spec.geometry, spec.sample_rate)

    def _replace_batch(self, op: BatchOp) -> None:
        op._inputs(self._contents, lambda name, geometry: self._seqs.get(name) or self._read(name, geometry))
        self._contents = Contents({}, {})

    def _put(self, name: str, seq: Seq, descriptions: list[tuple[str, str]]) -> None:
        self._seqs[name] = seq
        self._contents.set(name, seq.values, seq.geometry)
        for key, kind in descriptions:
            self._contents.set(key, None, description_geometry(kind, key, seq.geometry))


def _stand_in(output: Output, schema: Schema) -> Any:
    """Return a value with the output's dtype and axes, and no data."""
    if output.kind != "array":
        return None
    spec = schema.specs[output.field]
    shape = [1 if size == RAGGED else size for size in spec.shape]
    if not spec.batch_first:
        shape = [1, 1, *(size for size in spec.shape if size != RAGGED)]
    elif not spec.packed:
        shape = [1, *shape]
    return torch.empty(shape, dtype=spec.dtype, device="meta")


def _sample_named(view: View, index: int) -> str:
    ((member, at),) = owners_of(view.members, view.locate([index]))
    return sample_named(index, labeller(member.store.objects)(at))
