"""The torch executor: a gather as a fixed number of tensor operations, on any device and with any cast."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits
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

# Other backends may expand an overlapping view in full before they index it.
_INDEXES_VIEWS_IN_PLACE = ("cpu", "cuda")


def prepare(jobs: Sequence[Job], sequences: Sequence[Ragged], device: torch.device) -> Run:
    """Only sizes travel to the device, unless a field lives on the host, and nothing travels back."""
    on_host = [host.prepare([job], sequences, CPU) if host.BUILT and job.op else None for job in jobs]
    used, is_cuda = {job.sequence for job in jobs}, _runtime.is_cuda(device)

    def run(inputs: Inputs, measures: Measures, outs: list[torch.Tensor], staging: Any) -> None:
        windows = {sequence: windows_of(measures, sequence) for sequence in used}
        for job, native, out in zip(jobs, on_host, outs, strict=True):
            columns, w, sequence = inputs.columns[job.column], windows[job.sequence], sequences[job.sequence]
            if not (out.numel() and len(w.start)):
                continue
            if job.kind in ("lengths", "cu_seqlens"):
                out.copy_(_runtime.send(_numbers(job, sequence, w), device))
                continue
            width = measures[0][size_at(job.sequence, WIDTH)]
            if job.kind == "mask":
                torch.logical_not(_padding(sequence, w, width, device), out=out)
                continue
            height = measures[0][size_at(job.sequence, TALLEST)] * sequence.between
            if len(columns) > 1:
                _joined(job, sequence, w, [column.values for column in columns], height, width, out)
            elif not columns[0].values.is_cpu or out.is_cpu:
                _write(job, sequence, w, columns[0].values, height, width, out)
            else:
                made = torch.empty(out.shape, dtype=out.dtype, device=CPU)
                if native is None:
                    _write(job, sequence, w, columns[0].values, height, width, made)
                else:
                    native(inputs, measures, [made], None)
                out.copy_(_runtime.move(made, device))
            if is_cuda:
                _runtime.keep_for_current_stream([columns[part].values for part in np.unique(w.part)], device)

    return run


def _numbers(job: Job, sequence: Ragged, w: Windows) -> Any:
    if job.kind == "cu_seqlens":
        return np.concatenate([[0], w.position + w.length])
    return w.length.copy() if job.inner == 1 else np.stack([w.rows // sequence.between, w.length], axis=1)


def _joined(
    job: Job, sequence: Ragged, w: Windows, sources: list[torch.Tensor], height: int, width: int, out: torch.Tensor
) -> None:
    """Each store's samples are gathered where it lives, and then put in their places."""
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
    """It moves raw bits, which every operation supports and none rounds."""
    device, count, planes, steps = out.device, len(w.start), job.planes, _steps(source, job)
    if job.layout == "packed":
        return _packed(job, w, steps, out)
    target = as_bits(out)
    if job.layout == "time_major":
        target = target.view(width, count, planes, 1, -1).permute(1, 2, 3, 0, 4)
    else:
        target = target.view(count, planes, height, width, -1)
    origin = w.start * job.unit + w.skip  # The source step that would land on the first output step.
    if sequence.left:
        origin -= w.top * w.extent + w.lead
    if len(steps):  # Padding reads whatever lies beside the sample, and is overwritten below.
        if planes * height == 1:
            lines, last = _runtime.send(origin, device), origin
        else:
            first, rows, extent = _runtime.send(np.stack([origin, w.rows, w.extent]), device).view(3, -1, 1, 1)
            plane, row = torch.arange(planes, device=device)[:, None], torch.arange(height, device=device)
            lines = (first + (plane * rows + row) * extent).view(-1)
            last = origin + ((planes - 1) * w.rows + height - 1) * w.extent
        fits = (not sequence.left or origin.min() >= 0) and last.item(last.argmax()) + width <= len(steps)
        words = steps.shape[1]
        if fits and device.type in _INDEXES_VIEWS_IN_PLACE:
            pieces = steps.as_strided((len(steps) - width + 1, width * words), (words, 1))
        else:
            pieces = steps
            lines = (lines[:, None] + torch.arange(width, device=device)).clamp_(0, len(steps) - 1).view(-1)
        if job.dtype == job.source_dtype and job.layout == "batch_first":
            torch.index_select(pieces, 0, lines, out=target.view(len(lines), -1))
        else:
            target.copy_(_widened(pieces.index_select(0, lines), job).view(target.shape))
    if job.sequence:
        padding = _padding(sequence, w, width, device).view(count, 1, 1, width, 1)
        if height > 1 or not w.rows.all():
            top, rows = _runtime.send(np.stack([w.top, w.rows]), device).view(2, -1, 1, 1, 1, 1)
            row = torch.arange(height, device=device).view(-1, 1, 1)
            padding = padding | (row < top) | (row >= top + rows)
        halves = _pad_words(job.pad)
        for at, bits in enumerate(halves):
            (target if len(halves) == 1 else target[..., at::2]).masked_fill_(padding, bits)


def _padding(sequence: Ragged, w: Windows, width: int, device: torch.device) -> torch.Tensor:
    """`[B, width]`: true outside the real steps."""
    if sequence.left or device.type not in _INDEXES_VIEWS_IN_PLACE:
        first, end = _runtime.send(np.stack([w.lead, w.lead + w.length]), device).view(2, -1, 1)
        step = torch.arange(width, device=device)
        return torch.logical_or(step < first, step >= end)
    # Each row is a window on one step from false to true, and copying costs less than comparing.
    edge = torch.arange(2 * width, device=device) >= width
    return edge.as_strided((width + 1, width), (1, 1)).index_select(0, _runtime.send(width - w.length, device))


def _packed(job: Job, w: Windows, steps: torch.Tensor, out: torch.Tensor) -> None:
    device, total = out.device, int(w.length.sum())
    table = np.stack([w.start * job.unit + w.skip - w.position, w.extent, w.length])
    origin, extent, length = _runtime.send(table, device)
    owner = torch.repeat_interleave(length, output_size=total)
    plane = torch.arange(job.planes, device=device).view(-1, 1)
    index = origin[owner] + torch.arange(total, device=device) + plane * extent[owner]
    as_bits(out).view(-1).copy_(_widened(steps.index_select(0, index.view(-1)), job).view(-1))


def _steps(values: torch.Tensor, job: Job) -> torch.Tensor:
    """Flat values as a row of raw bits for each step."""
    return as_bits(values).view(-1, job.inner * max(1, values.dtype.itemsize // 8))


def _widened(bits: torch.Tensor, job: Job) -> torch.Tensor:
    return bits if job.source_dtype == job.dtype else as_bits(bits.view(-1).view(job.source_dtype).to(job.dtype))


@functools.lru_cache(maxsize=64)
def _pad_words(pad: bytes) -> list[int]:
    return [int.from_bytes(pad[at : at + 8], sys.byteorder, signed=True) for at in range(0, len(pad), 8)]
