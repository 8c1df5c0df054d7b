"""The gather program: a batch from sample indices, in an amount of Python that does not depend on their number."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.measuring import Offsets, follow, measure
from gpuloader._gather.recycling import WORTH_RECYCLING, Recycler
from gpuloader._gather.request import BatchInfo, Request
from gpuloader._gather.shaping import UNSHAPED
from gpuloader._gather.staging import Staging
from gpuloader._kernels import executors
from gpuloader._kernels.description import Form, Gather, Windows
from gpuloader._schema.outputs import Output, assemble
from gpuloader._schema.schema import Devices, Schema
from gpuloader._schema.spec import Spec
from gpuloader._storage.column import Column, Columns, Scattered
from gpuloader._types import Ints

_FILLS = {
    "mask": Form(torch.bool, None, b"\0"),
    "cu_seqlens": Form(torch.int32, None, bytes(4)),
    "lengths": Form(torch.int64, None, bytes(8)),
}


class Inputs:
    """What a program reads: the columns of one or more stores, whose samples are numbered one store after another."""

    def __init__(self, parts: Sequence[Columns], counts: Sequence[int]) -> None:
        self.firsts = np.array([0, *itertools.accumulate(counts[:-1])], np.int64) if len(parts) > 1 else None
        self.columns: dict[str, list[Any]] = {name: [part[name] for part in parts] for name in parts[0]}
        arrays = {name: each for name, each in self.columns.items() if isinstance(each[0], Column)}
        self.values = {name: tuple(column.values for column in each) for name, each in arrays.items()}
        self.offsets = {name: Offsets.of(each) for name, each in arrays.items() if each[0].offsets is not None}
        self.on_host = {name for name, values in self.values.items() if any(each.is_cpu for each in values)}


class _Row(NamedTuple):
    """One output in the program's table."""

    kind: str
    field: str
    device: torch.device
    form: Any
    spec: Any = None
    before: tuple[int, ...] = ()
    """A sample's fixed axes before its ragged ones, then those between two, then those after."""
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    recycler: Recycler | None = None
    like: Any = None
    """A tensor whose `new_empty` allocates the output, at less cost than `torch.empty` with options."""


class GatherProgram:
    """All that is fixed for a schema on given devices, as a table with a row for each output. It holds no data."""

    def __init__(self, schema: Schema, devices: Devices) -> None:
        self.schema, self.devices = schema, devices
        self._rows = [
            _row(each, schema.specs.get(each.field), devices[each.target.device]) for each in schema.delivered
        ]
        self.uses_cuda = any(_runtime.is_cuda(row.device) for row in self._rows)

    def fed_from_host(self, inputs: Inputs) -> list[torch.device]:
        """The devices that get a field which lives on the host."""
        arrays = (row for row in self._rows if row.kind == "array" and row.device != _runtime.CPU)
        return [row.device for row in arrays if row.field in inputs.on_host]

    def run(self, inputs: Inputs, indices: Ints, request: Request) -> tuple[Any, BatchInfo]:
        """The batch of `indices`, which are contiguous, in range and not negative."""
        if self.uses_cuda:
            _runtime.refuse_capture()
        order = None
        if (sort_by := request.shaping.sort_by) is not None:
            order = np.argsort(-self._lengths(sort_by, inputs, indices), kind="stable")
            indices = indices.take(order)
        if inputs.firsts is None:
            whole = Windows(indices)
        else:
            part = inputs.firsts.searchsorted(indices, side="right").astype(np.int64) - 1
            whole = Windows(indices - inputs.firsts.take(part), part)
        windows = self._measure(inputs, indices, whole.part, request)

        values: list[Any] = []
        gathers: dict[torch.device, list[Gather]] = collections.defaultdict(list)
        for row in self._rows:
            value = _output(row, inputs, indices, windows.get(row.field, whole), request)
            if type(value) is Gather:
                if value.out.numel():
                    gathers[row.device].append(value)
                value = value.out
            values.append(value)
        for device, each in gathers.items():
            if inputs.on_host and device != _runtime.CPU:
                each = (request.staging or Staging()).reachable(each, device)
            executors.execute(each, device)
        return assemble(self.schema.tree, iter(values)), BatchInfo(self.schema.specs, windows, order)

    def _measure(self, inputs: Inputs, indices: Ints, part: Ints | None, request: Request) -> dict[str, Windows]:
        shaping = request.shaping
        fixed: Mapping[str, Sequence[int]] = {}
        crops = {}
        if shaping is not UNSHAPED:
            if shaping.shapes is not None:
                name = shaping.shapes.field
                longest = int(self._lengths(name, inputs, indices).max(initial=0))
                fixed = shaping.shapes.sizes_for(min(longest, shaping.crop.get(name, longest)))
            if shaping.crop:
                generator = request.generator(1)
                crops = {name: (window, generator) for name, window in shaping.crop.items()}
        windows: dict[str, Windows] = {}
        for name in self.schema.measured:
            spec, offsets = self.schema.specs[name], inputs.offsets[name]
            if spec.aligned_with is None:
                windows[name] = measure(spec, offsets, indices, part, fixed.get(name), crops.get(name))
            else:
                windows[name] = follow(windows[spec.aligned_with], spec.rate, offsets, indices)
        if shaping.budget is not None:
            shaping.check_budget(len(indices), {name: each.width for name, each in windows.items()})
        return windows

    def _lengths(self, name: str, inputs: Inputs, indices: Ints) -> Ints:
        """A field's lengths before any crop."""
        spec = self.schema.specs[name]
        leader = spec.aligned_with or name
        windows = measure(self.schema.specs[leader], inputs.offsets[leader], indices)
        length = follow(windows, spec.rate, inputs.offsets[name], indices).length
        assert length is not None
        return length


def _row(output: Output, spec: Spec | None, device: torch.device) -> _Row:
    if output.kind != "array" or spec is None:
        return _Row(output.kind, output.field, device, _FILLS.get(output.kind))
    axes, shape = spec.axes, spec.shape
    before, after = (shape[: axes[0]], shape[axes[-1] + 1 :]) if axes else ((), shape)
    between = shape[axes[0] + 1 : axes[-1]] if axes else ()
    planes = math.prod(before)
    form = Form(spec.dtype, spec.storage_dtype, spec.pad_value, planes, math.prod(after), planes * math.prod(between))
    recycler = Recycler() if device == _runtime.CPU else None
    like = torch.empty(0, dtype=spec.dtype, device=device)
    return _Row("array", output.field, device, form, spec, before, between, after, recycler, like)


def _output(row: _Row, inputs: Inputs, indices: Ints, windows: Windows, request: Request) -> Any:
    """An output's value, or the gather that will write it."""
    if row.kind == "array":
        return _array(row, inputs, indices, windows)
    if row.kind == "objects":
        columns, local, part = inputs.columns[row.field], windows.start, windows.part
        if part is None:
            return columns[0].take(local).tolist()
        return [columns[each][index] for each, index in zip(part.tolist(), local.tolist(), strict=True)]
    if row.kind == "index":
        known = request.sample_indices
        return torch.from_numpy(indices.copy() if known is None else known.take(indices))
    length, width = windows.length, windows.width
    assert length is not None
    if row.kind == "max_length":
        return int(length.max(initial=0))
    if row.kind == "mask":
        out = torch.empty((len(indices), width), dtype=torch.bool, device=row.device)
        real = Windows(np.ones(len(indices), np.int64), None, width, length, None, windows.lead)
        return Gather(row.form, (), real, out, (width, width, 1))
    if row.kind == "lengths":
        sizes = inputs.offsets[row.field].sizes
        return _numbers(row, length.copy() if sizes is None else sizes.take(indices, axis=0))
    ends = np.zeros(len(indices) + 1, np.int64)
    np.cumsum(length, out=ends[1:])
    if ends[-1] >= 2**31:
        raise DataError(f"field {row.field!r} packs to {ends[-1]} steps, too many for int32; use smaller batches")
    return _numbers(row, ends)


def _numbers(row: _Row, values: Ints) -> torch.Tensor | Gather:
    """On a device, they travel with the batch's other sizes, and so cost no copy of their own."""
    if row.device == _runtime.CPU:
        return torch.from_numpy(values if row.kind == "lengths" else values.astype(np.int32))
    out = torch.empty(values.shape, dtype=row.form.dtype, device=row.device)
    return Gather(row.form, (), Windows(values.reshape(-1)), out, (1, 1, 1))


def _array(row: _Row, inputs: Inputs, indices: Ints, windows: Windows) -> Gather:
    _, name, _, form, spec, before, between, after, recycler, like = row
    count, width, planes = len(indices), windows.width, form.planes
    if windows.length is None:
        size, strides = (count, *after), (1, 1, 1)
    elif windows.rows is not None:
        size = (count, *before, windows.height // (math.prod(between) or 1), *between, width, *after)
        strides = (planes * windows.height * width, width, 1)
    elif spec.packed:
        windows, total = windows.packed()
        size, strides = (*before, total, *after), (0, total, 1)
    elif spec.batch_first:
        size, strides = (count, *before, width, *after), (planes * width, width, 1)
    else:
        size, strides = (width, count, *before, *after), (planes, 1, count * planes)
    large = recycler is not None and math.prod(size) * form.dtype.itemsize >= WORTH_RECYCLING
    out = recycler.empty(size, form.dtype) if recycler and large else like.new_empty(*size)
    if isinstance(column := inputs.columns[name][0], Scattered):  # Each sample is a source of its own.
        windows = dataclasses.replace(windows, start=np.zeros(count, np.int64), part=indices)
        return Gather(form, column.samples, windows, out, strides)
    return Gather(form, inputs.values[name], windows, out, strides)
