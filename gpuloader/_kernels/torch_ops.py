"""The torch executor: a gather as a fixed number of tensor operations, on any device and with any cast."""

import sys
from collections.abc import Iterator, Sequence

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
    for gather in gathers:
        (_padded if gather.windows.position is None else _packed)(gather)


def _padded(gather: Gather) -> None:
    form, _, windows, out, strides = gather
    words = max(1, form.dtype.itemsize // 8) * form.inner
    sample, line, step = (stride * words for stride in strides)
    target = as_bits(out.view(-1)).as_strided(
        (len(windows.start), form.planes, windows.height, windows.width, words),
        (sample, line * windows.height, line, step, 1),
    )
    table = _table(form, windows)
    for source, chosen in _by_source(gather):
        if chosen is None:
            _write(target, form, source, table)
        else:
            piece = target.new_empty((len(chosen), *target.shape[1:]))
            _write(piece, form, source, table[:, chosen])
            target.index_copy_(0, _runtime.send(chosen, out.device), piece)


def _packed(gather: Gather) -> None:
    form, _, windows, out, strides = gather
    assert windows.position is not None
    device = out.device
    target = as_bits(out.view(-1)).view(form.planes, strides[1], -1)
    origins, extents, _, _, _, lengths = _table(form, windows)
    table = np.stack([origins, extents, lengths, windows.position])
    for source, chosen in _by_source(gather):
        own = table if chosen is None else table[:, chosen]
        if source is None or not (total := int(own[2].sum())):
            continue
        origin, extent, length, position = _runtime.send(own, device)
        owner = torch.repeat_interleave(length, output_size=total)
        step = torch.arange(total, device=device) - (length.cumsum(0) - length)[owner]
        index = origin[owner] + step + torch.arange(form.planes, device=device).view(-1, 1) * extent[owner]
        picked = _widened(_steps(source, form).index_select(0, index.view(-1)), form)
        target.index_copy_(1, position[owner] + step, picked.view(form.planes, total, -1))


def _by_source(gather: Gather) -> Iterator[tuple[torch.Tensor | None, Ints | None]]:
    """Each source in use, with the samples that come from it, or None for all of them."""
    sources, part = gather.sources, gather.windows.part
    if part is None or not sources:
        yield (sources[0] if sources else None), None
    else:
        for number in np.unique(part):
            yield sources[number], np.flatnonzero(part == number)


def _steps(source: torch.Tensor, form: Form) -> torch.Tensor:
    return as_bits(source).view(len(source) // form.inner, -1)


def _widened(bits: torch.Tensor, form: Form) -> torch.Tensor:
    if form.source_dtype is None or form.source_dtype == form.dtype:
        return bits
    return as_bits(bits.view(-1).view(form.source_dtype).to(form.dtype))


def _table(form: Form, w: Windows) -> Ints:
    """Six rows of per-sample numbers. `origin` is the source step that would land on the first output step."""
    length = w.width if w.length is None else w.length
    extent = length if w.extent is None else w.extent
    lead = 0 if w.lead is None else w.lead
    rows = w.height if w.rows is None else w.rows
    top = 0 if w.top is None else w.top
    skip = 0 if w.skip is None else w.skip
    origin = w.start if form.source_dtype is None else w.start * form.unit + skip - top * extent - lead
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
        steps = _steps(source, form)
        # Padding reads whatever lies beside the sample, and is overwritten below.
        if device.type in _INDEXES_VIEWS_IN_PLACE and _lines_fit(table, target.shape, len(steps)):
            whole_lines = steps.view(-1).unfold(0, width * steps.shape[1], steps.shape[1])
            picked = whole_lines.index_select(0, lines.view(-1))
        else:
            picked = steps.index_select(0, (lines + step).clamp_(0, len(steps) - 1).view(-1))
        target.copy_(_widened(picked, form).view(target.shape))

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
