"""The gather program: a batch from sample indices, in an amount of Python that does not depend on their number.

Each batch takes three steps: measure it, allocate its outputs, and have one executor on each device write them.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.buffers import Allocation, allocate
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._gather.windows import ColumnWindows, are_within_reach, is_waveform
from gpuloader._kernels import executors, host
from gpuloader._kernels.description import (
    BOUNDS,
    CROP,
    LONGEST,
    PIECES,
    ROWS,
    TALLEST,
    TOTAL,
    WIDTH,
    Inputs,
    Job,
    Measures,
    Ragged,
    encode_jobs,
    size_at,
    windows_of,
)
from gpuloader._kernels.measuring import GIVEN_PIECES, LIMITS, measurer
from gpuloader._schema.outputs import Output, assembler, output_at
from gpuloader._schema.schema import Devices, Schema
from gpuloader._storage.column import Columns
from gpuloader._types import Ints

Bound: TypeAlias = tuple[Inputs, Callable[..., Measures], dict[str, list[Any]]]
"""What a program reads: the array columns, a function that measures a batch of them, and the objects."""

_DTYPES = {
    "mask": torch.bool,
    "lengths": torch.int64,
    "cu_seqlens": torch.int32,
    "positions": torch.int64,
    "segments": torch.int32,
}
"""The dtypes of the outputs that executors write, besides arrays. `_other` makes the remaining outputs."""
_BOUNDARIES = ("cu_seqlens", "positions", "segments")


@dataclasses.dataclass(slots=True)
class BatchInfo:
    """What a gather knows of the batch that it made."""

    program: "GatherProgram"
    measures: Measures
    sorted_from: Ints | None
    """If the samples were sorted, the place that each had before."""
    pending: host.Pending | None
    """The gather, if the outputs are still to be written. The first transform then runs it with its own work."""


class GatherProgram:
    """The sequences and the jobs that are fixed for a schema on given devices. A program holds no data."""

    def __init__(self, schema: Schema, devices: Devices, unwritten: tuple[Output, ...] = ()) -> None:
        """List the sequences and jobs. The `unwritten` outputs are not gathered, but delivered as `ColumnWindows`."""
        self.schema, self.devices = schema, devices
        self.unequal: set[tuple[str, str]] = set()
        """The pairs of fields that a transform has seen to differ in length, in any batch."""
        self._columns = {name: number for number, name in enumerate(schema.specs)}
        self.sequence_of, self._sequences = _sequences(schema, self._columns)
        self._measured = self._sequences[: 1 + max((self.sequence_of[name] for name in schema.measured), default=0)]

        # Outputs that one executor writes lie together. Those that are made in Python come last.
        by_executor: dict[tuple[Any, torch.device], list[tuple[Output, Job]]] = {}
        self._others = [each for each in schema.delivered if each.kind not in ("array", *_DTYPES)]
        for output in (each for each in schema.delivered if each.kind in ("array", *_DTYPES) and each not in unwritten):
            job, device = self._job(output), devices[output.target.device]
            by_executor.setdefault((executors.executor_of(job, device).for_jobs, device), []).append((output, job))
        self._constants: tuple[int, ...] = ()
        self._allocations: list[Allocation] = []
        self._executors, made = [], list[Output]()
        for (for_jobs, device), jobs in by_executor.items():
            run = for_jobs([job for _, job in jobs], self._sequences, device)
            self._executors.append((run, slice(len(made), len(made) + len(jobs))))
            self._allocations += [self._allocation(output, job, device) for output, job in jobs]
            made += [output for output, _ in jobs]
        self._unwritten = [(each, self._allocation(each, self._job(each), _runtime.CPU).shape) for each in unwritten]
        self._shapes_key = operator.itemgetter(TOTAL, *sorted({at for each in self._allocations for at in each.places}))
        self._cu_seqlens = [(at, each.field) for at, each in enumerate(made) if each.kind == "cu_seqlens"]
        self._in_rows = [number for number, each in enumerate(self._measured) if each.in_rows]
        self._limits = UNSHAPED, self._limits_of(UNSHAPED)
        self._variants: dict[Any, GatherProgram] = {}
        self._assemble = assembler(schema.tree, [*made, *self._others, *unwritten])
        on_host = by_executor.get((host.for_jobs, _runtime.CPU)) if len(by_executor) == 1 else None
        self._host_jobs = None if on_host is None else encode_jobs([job for _, job in on_host])
        self.uses_cuda = any(_runtime.is_cuda(device) for _, device in by_executor)

    def bind(self, parts: Sequence[Columns], counts: Sequence[int]) -> Bound:
        """Prepare to read some stores. `parts` has the columns of each, and `counts` its number of samples."""
        inputs = Inputs([[part[name] for part in parts] for name in self._columns], counts)  # type: ignore[misc]
        objects = {each.field: [part[each.field] for part in parts] for each in self._others if each.kind == "objects"}
        return inputs, measurer(self._measured, inputs), objects

    def read_by_kernels(self) -> set[str]:
        """Return the fields that no torch operation reads. Their samples may lie anywhere in the host's memory."""
        arrays = [(each, self.devices[each.target.device]) for each in self.schema.delivered if each.kind == "array"]
        by_torch = {each.field for each, at in arrays if executors.executor_of(self._job(each), at).name == "torch"}
        return self._columns.keys() - by_torch

    def fed_from_host(self, bound: Bound) -> list[torch.device]:
        """Return the devices that get a field which lives on the host."""
        arrays = (each for each in self.schema.delivered if each.kind == "array")
        on_host = (each for each in arrays if any(c.values.is_cpu for c in bound[0].columns[self._columns[each.field]]))
        return [self.devices[each.target.device] for each in on_host]

    def run(self, bound: Bound, indices: Ints, request: Request) -> tuple[Any, BatchInfo]:
        """Gather a batch. `indices` must be contiguous, in range and not negative, and no graph may be in capture."""
        if request.shaping is not UNSHAPED or request.left_in_columns:
            self, bound = self.for_request(bound, request)
        inputs, measure, objects = bound
        if request.shaping is UNSHAPED:
            measures, sorted_from = measure(indices), None
        else:
            indices, measures, sorted_from = self.shaped(bound, indices, request)

        sizes = measures[0] + self._constants
        for number in self._in_rows:
            if (total := sizes[size_at(number, ROWS)] * sizes[size_at(number, WIDTH)]) >= 2**31:
                raise DataError(f"a batch's rows have {total} steps, too many for int32; use smaller batches")
        if request.buffers is None:
            values = allocate(self._allocations, sizes)
        else:
            values = request.buffers.outputs(self._allocations, sizes, self._shapes_key(sizes))
        for at, name in self._cu_seqlens:
            values[at] = self._checked_cu_seqlens(values[at], name, sizes)

        pending = None
        if request.defers_writing and self._host_jobs is not None:
            pending = host.Pending(measures, self._host_jobs, values[:], inputs)
        else:
            for run, outputs in self._executors:
                run(inputs, measures, values[outputs], request.staging)
        for output in self._others:
            if output.kind == "objects" and len(columns := objects[output.field]) == 1:
                values.append(columns[0].take(indices).tolist())
            else:
                values.append(self._other(output, objects, indices, measures, request))
        for output, shape_of in self._unwritten:
            where = inputs, self._columns[output.field], measures, self.sequence_of[output.field]
            values.append(ColumnWindows(shape_of(sizes), self.devices[output.target.device], *where))
        return self._assemble(values), BatchInfo(self, measures, sorted_from, pending)

    # ---- The jobs ----

    def _job(self, output: Output) -> Job:
        spec, column = self.schema.specs[output.field], self._columns[output.field]
        sequence = self.sequence_of.get(output.field, 0)
        layout = "batch_first" if spec.batch_first or not sequence or output.kind != "array" else "time_major"
        if output.kind != "lengths" and (spec.packed or spec.in_rows or output.kind in _BOUNDARIES):
            layout = "packed" if spec.packed else "rows"
        if output.kind != "array":
            dtype = _DTYPES[output.kind]
            return Job(output.kind, dtype, dtype, bytes(dtype.itemsize), layout, column, sequence, inner=len(spec.axes))
        (before, between, after), pad = map(math.prod, spec.fixed_axes), output.pad_value or spec.pad_value
        types, planes = (spec.dtype, spec.storage_dtype), before if between else 0
        return Job("array", *types, pad, layout, column, sequence, planes, after, before * between)

    def _allocation(self, output: Output, job: Job, device: torch.device) -> Allocation:
        count = size_at(job.sequence, ROWS) if job.layout == "rows" else size_at(0, TOTAL)
        tallest, width, total = (size_at(job.sequence, size) for size in (TALLEST, WIDTH, TOTAL))
        before, between, after = map(self._constant_sizes, self.schema.specs[output.field].fixed_axes)
        two_axes = len(self.schema.specs[output.field].axes) == 2
        if job.kind in ("lengths", "cu_seqlens"):
            shape = [
                count if job.kind == "lengths" else size_at(job.sequence if job.layout == "rows" else 0, BOUNDS),
                *self._constant_sizes([2] * two_axes),
            ]
        elif job.kind != "array":
            shape = [total] if job.layout == "packed" else [count, width]
        elif job.layout == "packed":
            shape = [*before, total, *after]
        elif job.layout == "time_major":
            shape = [width, count, *before, *after]
        else:
            shape = [
                count,
                *before,
                *([tallest, *between] if two_axes else []),
                *([width] if job.sequence else []),
                *after,
            ]
        return Allocation.of(shape, job.dtype, device)

    def _constant_sizes(self, sizes: Sequence[int]) -> list[int]:
        """Add fixed sizes to those that follow a batch's own, and return their places there."""
        first = size_at(len(self._measured), 0) + len(self._constants)
        self._constants += tuple(sizes)
        return list(range(first, first + len(sizes)))

    # ---- A batch ----

    def for_request(self, bound: Bound, request: Request) -> tuple["GatherProgram", Bound]:
        """Return the program and binding for a request whose shaping or `ColumnWindows` change the outputs."""
        (inputs, _, objects), look = bound, request.shaping.look
        if (found := inputs.prepared.get(key := (self, look, request.left_in_columns))) is None:
            if look not in self._variants:
                self._variants[look] = GatherProgram(request.shaping.applied_to(self.schema), self.devices)
            program = self._variants[look]._leaving(request.left_in_columns, inputs)
            found = inputs.prepared[key] = program, measurer(program._measured, inputs)
        return found[0], (inputs, found[1], objects)

    def _leaving(self, names: Sequence[str | int], inputs: Inputs) -> "GatherProgram":
        """Return the program that leaves the outputs `names` in their columns, if audio kernels can read them."""
        outputs = dict.fromkeys(each for name in names if (each := output_at(self.schema.tree, name)) is not None)
        unwritten = tuple(
            each
            for each in outputs
            if each.kind == "array"
            and is_waveform(self.schema.specs[each.field])
            and are_within_reach(inputs, self._columns[each.field], self.devices[each.target.device])
        )
        if unwritten and unwritten not in self._variants:
            self._variants[unwritten] = GatherProgram(self.schema, self.devices, unwritten)
        return self._variants.get(unwritten, self)

    def shaped(self, bound: Bound, indices: Ints, request: Request) -> tuple[Ints, Measures, Ints | None]:
        """Sort and measure a batch. Return its indices, its measures, and each sample's place before the sort."""
        (inputs, measure, _), shaping, sequence_of = bound, request.shaping, self.sequence_of
        (known, limits), sorted_from = self._limits, None
        if known is not shaping:
            self._limits = shaping, (limits := self._limits_of(shaping))
        if shaping.sort_by is not None or shaping.shapes is not None:
            measure_all = measure if self._measured == self._sequences else measurer(self._sequences, inputs)
            whole = measure_all(indices)
            if shaping.sort_by is not None:
                sorted_from = np.argsort(-windows_of(whole, sequence_of[shaping.sort_by]).length, kind="stable")
                indices = indices.take(sorted_from)
            if shaping.shapes is not None:
                name, limits = shaping.shapes.field, limits.copy()
                longest = int(windows_of(whole, sequence_of[name]).length.max(initial=0))
                for each, sizes in shaping.shapes.sizes_for(min(longest, shaping.crop.get(name, longest))).items():
                    limits[sequence_of[each], WIDTH + 1 - len(sizes) : WIDTH + 1] = sizes
        draws, rows = request.random_words(1, len(shaping.crop) * len(indices)), shaping.rows
        if shaping.shared_windows or shaping.places:
            cropped, twin_of = sorted(shaping.crop, key=sequence_of.__getitem__), dict(shaping.shared_windows)
            own = np.frombuffer(draws, np.uint64).reshape(len(cropped), -1)
            own = own[[cropped.index(twin_of.get(name, name)) for name in cropped]]
            for name, place in shaping.places.items():
                own[cropped.index(name)] = int(place * 2**64)
            draws = own.tobytes()
        if sorted_from is not None and shaping.crop and self.schema.specs[shaping.sort_by].rate > 1:
            # Cropping keeps other lengths in order, but an aligned field may stop short of its leader's window.
            lengths = windows_of(measure_all(indices, limits, draws), sequence_of[shaping.sort_by]).length
            again = np.argsort(-lengths, kind="stable")
            indices, sorted_from = indices.take(again), sorted_from.take(again)
            draws = np.frombuffer(draws, np.uint64).reshape(len(shaping.crop), -1).take(again, axis=1).tobytes()
        if rows is None or (pieces := request.pieces) is None:
            measures = measure(indices, limits, draws)
        else:
            limits = limits.copy()
            limits[sequence_of[rows.field], CROP] = GIVEN_PIECES
            # The reshaping fails unless there is a piece for each index, which the kernels take on trust.
            windows = np.concatenate([pieces.starts, pieces.lengths], dtype=np.int64).reshape(2, len(indices))
            measures = measure(indices, limits, draws, windows)
        if rows is not None and len(indices) and rows.field in self.schema.measured:
            first = size_at(sequence_of[rows.field], 0)
            rows.check(measures[0][first + WIDTH], measures[0][first + ROWS], measures[0][first + PIECES])
        if shaping.budget is not None:
            widths = {name: measures[0][size_at(sequence_of[name], WIDTH)] for name in self.schema.measured}
            shaping.check_budget(len(indices), widths)
        return indices, measures, sorted_from

    def _limits_of(self, shaping: Shaping) -> Ints:
        """Return the limits on each sequence's windows and padding that are the same for every batch."""
        limits = np.zeros((len(self._sequences), LIMITS), np.int64)
        for name, window in shaping.crop.items():
            limits[self.sequence_of[name], CROP] = window
        if (rows := shaping.rows) is not None:
            limits[self.sequence_of[rows.field], WIDTH:] = rows.length, rows.count or 0, rows.most_sequences + 1
        return limits

    def _checked_cu_seqlens(self, out: torch.Tensor, name: str, sizes: tuple[int, ...]) -> torch.Tensor:
        if (total := sizes[size_at(self.sequence_of[name], TOTAL)]) >= 2**31:
            raise DataError(f"field {name!r} has {total} steps when packed, too many for int32; use smaller batches")
        return out if sizes[TOTAL] else out.zero_()  # Executors write sample by sample.

    def _other(
        self, output: Output, objects: dict[str, list[Any]], indices: Ints, measures: Measures, request: Request
    ) -> Any:
        if output.kind == "objects":
            columns, whole = objects[output.field], windows_of(measures, 0)
            return [columns[part][index] for part, index in zip(whole.part.tolist(), whole.start.tolist(), strict=True)]
        if output.kind == "max_length":
            sequence = self.sequence_of[output.field]
            if self.schema.specs[output.field].packed:
                return int(windows_of(measures, sequence).length.max(initial=0))
            # Batches of one shape are for one compilation, and a compiled function is specialised on an int.
            rows = request.shaping.rows
            is_fixed = rows is not None and rows.count and self.schema.specs[output.field].in_rows
            return measures[0][size_at(sequence, WIDTH if is_fixed else LONGEST)]
        assert output.kind == "index"
        known = request.sample_indices
        index = torch.from_numpy(indices.copy() if known is None else known.take(indices))
        return index if request.buffers is None else request.buffers.holding(index)


def _sequences(schema: Schema, columns: dict[str, int]) -> tuple[dict[str, int], tuple[Ragged, ...]]:
    """Return each sequence field's number, and the sequences in order. Measured ones come first, leaders foremost."""
    numbers: dict[str, int] = {}
    sequences, specs, measured = [Ragged()], schema.specs, set(schema.measured)
    others = (name for name, spec in specs.items() if spec.axes and name not in measured)
    told_apart = {each.field for each in schema.delivered if each.kind in (*_BOUNDARIES, "max_length")}
    in_rows = {name for name in specs if specs[name].in_rows or (name in told_apart and not specs[name].packed)}
    in_rows |= {specs[name].aligned_with or name for name in in_rows}
    for name in (*schema.measured, *sorted(others, key=lambda name: specs[name].aligned_with is not None)):
        spec = specs[name]
        leader = len(sequences) if spec.aligned_with is None else numbers[spec.aligned_with]
        if spec.aligned_with is not None and spec.rate == 1:  # The lengths are equal, and so the offsets are too.
            numbers[name] = leader
            continue
        numbers[name], between = len(sequences), math.prod(spec.fixed_axes[1]) or 1
        padding = spec.pad_side == "left", spec.pad_to or 0, spec.pad_to_multiple, name in in_rows
        sequences.append(Ragged(columns[name], leader, spec.rate, between, *padding))
    return numbers, tuple(sequences)
