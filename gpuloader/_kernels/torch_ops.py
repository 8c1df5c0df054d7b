"""The torch executor: a gather as a fixed number of tensor operations, on any device and with any cast."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits, from_storage
from gpuloader._kernels import host
from gpuloader._kernels.description import (
    TALLEST,
    WIDTH,
    Inputs,
    Job,
    Measures,
    Ragged,
    Run,
    Windows,
    size_at,
    windows_of,
)
from gpuloader._runtime import CPU
from gpuloader._storage.scattered import Scattered, as_tensors


def for_jobs(jobs: Sequence[Job], sequences: Sequence[Ragged], device: torch.device) -> Run:
    """Return a function that writes the jobs' outputs. It sends the device only sizes and the host's fields."""
    on_host = [host.for_jobs([job], sequences, CPU) if host.BUILT and job.op else None for job in jobs]
    used, is_cuda = {job.sequence for job in jobs}, _runtime.is_cuda(device)

    def run(inputs: Inputs, measures: Measures, outs: list[torch.Tensor], staging: Any) -> None:
        windows = {sequence: windows_of(measures, sequence) for sequence in used}
        for job, native, out in zip(jobs, on_host, outs, strict=True):
            columns, w, sequence = inputs.columns[job.column], windows[job.sequence], sequences[job.sequence]
            if not (out.numel() and len(w.start)):
                continue
            if job.kind in ("lengths", "cu_seqlens"):
                out.copy_(_runtime.send(_numbers(job, sequence, w, len(out)), device))
                continue
            width = measures[0][size_at(job.sequence, WIDTH)]
            if job.kind != "array" and job.layout != "batch_first":
                out.view(-1).copy_(_of_each_step(job, w, out.numel(), device))
                continue
            if job.kind == "mask":
                torch.logical_not(_padding(w, width, device), out=out)
                continue
            height = measures[0][size_at(job.sequence, TALLEST)] * sequence.between
            sources: Any = [column.values for column in columns]
            if any(isinstance(each, Scattered) for each in sources):
                sources, part, start = as_tensors(sources, *windows_of(measures, 0)[:2], w.start, job.unit * job.inner)
                w = w._replace(part=part, start=start)
            if is_cuda:
                _runtime.keep_for_current_stream([sources[part] for part in np.unique(w.part)], device)
            if job.layout == "rows":
                _rows(job, sequence, w, sources, width, out)
            elif len(sources) > 1:
                _joined(job, sequence, w, sources, height, width, out)
            elif not sources[0].is_cpu or out.is_cpu:
                _write(job, sequence, w, sources[0], height, width, out)
            else:
                made = torch.empty(out.shape, dtype=out.dtype, device=CPU)
                if native is None:
                    _write(job, sequence, w, sources[0], height, width, made)
                else:
                    native(inputs, measures, [made], None)
                out.copy_(_runtime.move(made, device))

    return run


def _of_each_step(job: Job, w: Windows, total: int, device: torch.device) -> Any:
    """Return the positions, segments or mask of a field that is packed or in rows."""
    places, spans = (w.place, w.span) if job.layout == "rows" else (w.position, w.length)
    place, span, length, segment = _runtime.send(np.stack([places, spans, w.length, w.segment]), device)
    owner = torch.repeat_interleave(span, output_size=total)
    step, length = torch.arange(total, device=device) - place[owner], length[owner]
    if job.kind == "positions":
        return torch.where(step < length, step, step - length)
    return step < length if job.kind == "mask" else segment[owner] * (step < length)


def _rows(job: Job, sequence: Ragged, w: Windows, sources: list[torch.Tensor], width: int, out: torch.Tensor) -> None:
    """Write a field in rows, by gathering it packed and then putting each step in its place."""
    device, total, target = out.device, int(w.length.sum()), _steps(out.view(-1), job)
    _fill(job, target, target.new_ones((), dtype=torch.bool))
    if not total:
        return
    packed = out.new_empty(job.planes * total * job.inner)
    _joined(job._replace(layout="packed"), sequence, w, sources, 1, width, packed)
    before = w.place + w.place // width * (job.planes - 1) * width
    shift, length = _runtime.send(np.stack([before - w.position, w.length]), device)
    steps = shift.repeat_interleave(length, output_size=total) + torch.arange(total, device=device)
    target.index_copy_(
        0, (steps + torch.arange(job.planes, device=device)[:, None] * width).view(-1), _steps(packed, job)
    )


def _numbers(job: Job, sequence: Ragged, w: Windows, size: int) -> Any:
    if job.layout == "rows":
        bounds = np.full(size, w.place[-1] + w.span[-1])
        bounds[w.slot - 1], bounds[w.slot] = w.place, w.place + w.length
        return bounds
    if job.kind == "cu_seqlens":
        return np.concatenate([[0], w.position + w.length])
    return w.length.copy() if job.inner == 1 else np.stack([w.rows // sequence.between, w.length], axis=1)


def _joined(
    job: Job, sequence: Ragged, w: Windows, sources: list[torch.Tensor], height: int, width: int, out: torch.Tensor
) -> None:
    """Write a field of joined stores, by gathering each store's samples where they live and then placing them."""
    bits, packed = _steps(out.view(-1), job), job.layout == "packed"
    places = {"packed": (job.planes, -1), "time_major": (width, len(w.start)), "batch_first": (1, len(w.start))}
    target = bits.view(*places[job.layout], bits.shape[1] if packed else -1)
    for part in np.unique(w.part):
        chosen = np.flatnonzero(w.part == part)
        own = Windows._make(each[chosen] for each in w)
        if packed:
            own = own._replace(position=own.length.cumsum() - own.length)
            chosen = np.repeat(w.position[chosen] - own.position, own.length) + np.arange(own.length.sum())
        if len(chosen):
            size = (target.shape[0], len(chosen), target.shape[2])
            piece = torch.empty(size, dtype=bits.dtype, device=sources[part].device)
            _write(job, sequence, own, sources[part], height, width, piece.view(-1).view(job.dtype))
            target.index_copy_(1, _runtime.send(chosen, out.device), _runtime.move(piece, out.device))


def _write(
    job: Job, sequence: Ragged, w: Windows, source: torch.Tensor, height: int, width: int, out: torch.Tensor
) -> None:
    """Write a field of one store, as raw bits, which every operation supports and none rounds."""
    device, count, planes = out.device, len(w.start), job.planes
    if job.layout == "packed":
        return _packed(job, w, _steps(source, job), out)
    bits, words = as_bits(out), job.inner * max(1, job.dtype.itemsize // 8)
    if job.layout == "time_major":
        target = bits.view(width, count, planes, 1, words).permute(1, 2, 3, 0, 4)
    else:
        target = bits.view(count, planes, height, width, words)
    if steps := source.numel() // job.inner:  # Padding reads whatever lies beside the sample, and is overwritten below.
        lines, fits = _lines(job, sequence, w, height, steps - width, device)
        fits = fits and (out.is_cpu or out.is_cuda)  # Other backends may expand an overlapping view to index it.
        span = width if fits else 1
        pieces = as_bits(source).as_strided((steps - span + 1, span * words), (words, 1))
        if not fits:
            lines = (lines[:, None] + torch.arange(width, device=device)).clamp_(0, steps - 1).view(-1)
        if job.dtype == job.source_dtype and job.layout == "batch_first":
            torch.index_select(pieces, 0, lines, out=bits.view(-1, span * words))
        else:
            target.copy_(_widened(pieces.index_select(0, lines), job).view(target.shape))
    if job.sequence:
        _pad(job, sequence, w, target)


def _lines(job: Job, sequence: Ragged, w: Windows, height: int, last: int, device: torch.device) -> tuple[Any, bool]:
    """Return the source step that lands on each line's first output step, and whether all are from 0 to `last`."""
    first = final = w.start * job.unit + w.skip - (w.top * w.extent + w.lead if sequence.left else 0)
    if job.planes * height == 1:
        lines = _runtime.send(first, device)
    else:
        origin, rows, extent = _runtime.send(np.stack([first, w.rows, w.extent]), device).view(3, -1, 1, 1)
        plane, row = torch.arange(job.planes, device=device)[:, None], torch.arange(height, device=device)
        lines = (origin + (plane * rows + row) * extent).view(-1)
        final = first + ((job.planes - 1) * w.rows + height - 1) * w.extent
    return lines, (not sequence.left or first.min() >= 0) and final.item(final.argmax()) <= last


def _pad(job: Job, sequence: Ragged, w: Windows, target: torch.Tensor) -> None:
    count, _, height, width, _ = target.shape
    one_row = height == 1 and np.count_nonzero(w.rows) == count
    if one_row and target.is_cpu and not (sequence.left or any(job.pad)):
        # On a CPU, copying each sample's window on a step from all ones to zeros costs half of a masked fill.
        room = 1 << width.bit_length()
        keep = _falling_edge(room, target.dtype).as_strided((room + 1, 1, 1, width, 1), (1, 1, 1, 1, 1))
        target.bitwise_and_(keep.index_select(0, torch.from_numpy(room - w.length)))
        return
    padding = _padding(w, width, target.device).view(count, 1, 1, width, 1)
    if not one_row:
        top, rows = _runtime.send(np.stack([w.top, w.rows]), target.device).view(2, -1, 1, 1, 1, 1)
        row = torch.arange(height, device=target.device).view(-1, 1, 1)
        padding = padding | (row < top) | (row >= top + rows)
    _fill(job, target, padding)


def _fill(job: Job, target: torch.Tensor, where: torch.Tensor) -> None:
    halves = [job.pad[at : at + 8] for at in range(0, len(job.pad), 8)]
    for at, half in enumerate(halves):
        target[..., at :: len(halves)].masked_fill_(where, int.from_bytes(half, sys.byteorder, signed=True))


@functools.lru_cache(maxsize=8)
def _falling_edge(half: int, dtype: torch.dtype) -> torch.Tensor:
    return -(torch.arange(2 * half, device=CPU) < half).to(dtype)


def _padding(w: Windows, width: int, device: torch.device) -> torch.Tensor:
    """Return a `[B, width]` mask that is true outside the real steps."""
    first, end = _runtime.send(np.stack([w.lead, w.lead + w.length]), device).view(2, -1, 1)
    step = torch.arange(width, device=device)
    return torch.logical_or(step < first, step >= end)


def _packed(job: Job, w: Windows, steps: torch.Tensor, out: torch.Tensor) -> None:
    device, total = out.device, int(w.length.sum())
    table = np.stack([w.start * job.unit + w.skip - w.position, w.extent, w.length])
    origin, extent, length = _runtime.send(table, device)
    owner = torch.repeat_interleave(length, output_size=total)
    plane = torch.arange(job.planes, device=device).view(-1, 1)
    index = origin[owner] + torch.arange(total, device=device) + plane * extent[owner]
    as_bits(out).view(-1).copy_(_widened(steps.index_select(0, index.view(-1)), job).view(-1))


def _steps(values: torch.Tensor, job: Job) -> torch.Tensor:
    """Return flat values as raw bits, `[steps, words]`."""
    return as_bits(values).view(-1, job.inner * max(1, values.dtype.itemsize // 8))


def _widened(bits: torch.Tensor, job: Job) -> torch.Tensor:
    if job.source_dtype == job.dtype:
        return bits
    return as_bits(from_storage(bits.view(-1).view(job.source_dtype), job.dtype))
