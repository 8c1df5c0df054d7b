"""The torch executor: a gather as a fixed number of tensor operations, on any device and with any cast."""

import sys
from collections.abc import Sequence

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits
from gpuloader._kernels.description import Form, Gather, Windows
from gpuloader._types import Ints

# Other backends may expand an overlapping view in full before they index it.
_INDEXES_VIEWS_IN_PLACE = ("cpu", "cuda")


def run(gathers: Sequence[Gather], device: torch.device) -> None:
    """Write the gathers' outputs. Only sizes travel to the device, and nothing travels back."""
    for form, sources, windows, out, strides in gathers:
        words = max(1, form.dtype.itemsize // 8) * form.inner
        sample, line, step = (stride * words for stride in strides)
        target = as_bits(out.view(-1)).as_strided(
            (len(windows.start), form.planes, windows.height, windows.width, words),
            (sample, line * windows.height, line, step, 1),
        )
        table = _table(form, windows)
        if windows.part is None or not sources:
            _write(target, form, sources[0] if sources else None, table)
            continue
        for part in np.unique(windows.part):
            chosen = np.flatnonzero(windows.part == part)
            piece = target.new_empty((len(chosen), *target.shape[1:]))
            _write(piece, form, sources[part], table[:, chosen])
            target.index_copy_(0, _runtime.send(chosen, device), piece)


def _table(form: Form, w: Windows) -> Ints:
    """Six rows of per-sample numbers. `origin` is the source step that would land on the first output step."""
    length = w.width if w.length is None else w.length
    extent = length if w.extent is None else w.extent
    lead = 0 if w.lead is None else w.lead
    rows = w.height if w.rows is None else w.rows
    top = 0 if w.top is None else w.top
    origin = w.start if form.source_dtype is None else w.start * form.unit - top * extent - lead
    return np.stack(np.broadcast_arrays(origin, extent, rows, top, lead, length))


def _write(target: torch.Tensor, form: Form, source: torch.Tensor | None, table: Ints) -> None:
    """Fill `target`, which is raw bits shaped `[B, planes, height, width, words]`."""
    device = target.device
    _, planes, height, width, _ = target.shape
    origin, extent, rows, top, lead, length = _runtime.send(table, device).view(6, -1, 1, 1, 1)
    plane = torch.arange(planes, device=device).view(-1, 1, 1)
    row = torch.arange(height, device=device).view(-1, 1)
    step = torch.arange(width, device=device)

    if source is None:
        target.copy_(origin.unsqueeze(-1))
    elif source.numel():
        lines = origin + (plane * rows + row) * extent
        steps = as_bits(source).view(len(source) // form.inner, -1)
        # Padding reads whatever lies beside the sample, and is overwritten below.
        if device.type in _INDEXES_VIEWS_IN_PLACE and _lines_fit(table, target.shape, len(steps)):
            whole_lines = steps.view(-1).unfold(0, width * steps.shape[1], steps.shape[1])
            picked = whole_lines.index_select(0, lines.view(-1))
        else:
            picked = steps.index_select(0, (lines + step).clamp_(0, len(steps) - 1).view(-1))
        if source.dtype != form.dtype:
            picked = as_bits(picked.view(-1).view(source.dtype).to(form.dtype))
        target.copy_(picked.view(target.shape))

    padding = (step < lead) | (step >= lead + length) | (row < top) | (row >= top + rows)
    words = [form.pad[at : at + 8] for at in range(0, len(form.pad), 8)]
    for at, word in enumerate(words):
        bits = int.from_bytes(word, sys.byteorder, signed=True)
        target[..., at :: len(words)].masked_fill_(padding.unsqueeze(-1), bits)


def _lines_fit(table: Ints, shape: torch.Size, steps: int) -> bool:
    """Whether every line can be read at its padded width without leaving the source."""
    origin, extent, rows = table[:3]
    _, planes, height, width, _ = shape
    last_line = origin + ((planes - 1) * rows + height - 1) * extent
    return bool(origin.min() >= 0 and last_line.max() + width <= steps)
