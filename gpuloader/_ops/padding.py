"""Turning a `Seq` of any layout into `[B, T, ...]`, padded on the right with zeros, and turning the result back."""

from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Geometry
from gpuloader._ops.seq import Seq
from gpuloader._types import Ints


def batch_first(tensor: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Return a view of a field as `[samples or rows, T, ...]`. A packed field is `[1, total, ...]`."""
    if geometry.is_packed:
        return tensor.movedim(geometry.time_axis or 0, 0)[None]
    return tensor.movedim((geometry.batch_axis or 0, geometry.time_axis or 0), (0, 1))


def laid_out(tensor: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Undo `batch_first`, and return a contiguous tensor."""
    if geometry.is_packed:
        return tensor[0].movedim(0, geometry.time_axis or 0).contiguous()
    return tensor.movedim((0, 1), (geometry.batch_axis or 0, geometry.time_axis or 0)).contiguous()


def real_steps(lengths: Ints, padded: torch.Tensor) -> torch.Tensor:
    """Return a mask of the real steps that broadcasts against `padded`, which is `[B, T, ...]`."""
    # Copying windows on one step from true to false costs a quarter of comparing each position.
    width = padded.shape[1]
    windows = (torch.arange(2 * width, device=padded.device) < width).unfold(0, width, 1)
    real = windows.index_select(0, _runtime.send(width - lengths, padded.device))
    return real[(..., *[None] * (padded.ndim - 2))]


def padded(seq: Seq, *, with_zeros: bool = True) -> Seq:
    """Return the sequence as `[B, T, ...]`, padded on the right. It is a copy if it is to be padded `with_zeros`."""
    values, lengths = batch_first(seq.tensor, seq.geometry), seq.host_lengths
    geometry = seq.geometry._replace(batch_axis=0, time_axis=1, left=False, in_rows=False)
    plain = seq._replace(geometry=geometry, starts=None, is_owned=False)
    if seq.host_starts() is None:
        if with_zeros:
            values = torch.where(real_steps(lengths, values), values, values.new_zeros(()))
        return plain._replace(values=values)
    width = int(lengths.max(initial=0)) if seq.geometry.batch_axis is None else seq.width
    plain = plain._replace(values=values.new_zeros((len(lengths), width, *values.shape[2:])))
    return plain._replace(values=with_steps_of(plain, seq))


def restored(result: Seq, seq: Seq, new_width: int | None = None, new_starts: Ints | None = None) -> Seq:
    """Return a padded `result` in the layout and dtype of `seq`, from which it was made.

    The padding is that of `seq`. If the lengths have changed, `new_width` is the size of the time axis, and
    `new_starts` has the result's `starts`.
    """
    values, step_shape = batch_first(seq.tensor, seq.geometry), seq.geometry.step_shape or ()
    result = result._replace(values=result.tensor.reshape(*result.values.shape[:2], *step_shape).to(values.dtype))
    if new_width is not None:
        values = values.new_empty((len(values), new_width, *step_shape)).fill_(padding_value(seq))
        seq = seq._replace(values=laid_out(values, seq.geometry), lengths=result.lengths, starts=new_starts)
    if seq.host_starts() is None and result.width == seq.width:
        values = torch.where(real_steps(seq.host_lengths, values), result.tensor, values)
    else:
        values = with_steps_of(seq, result)
    return seq._replace(values=laid_out(values, seq.geometry), is_owned=False)


def padding_value(seq: Seq) -> Any:
    """Return what a field is padded with: a number, or, if its geometry does not say, an element of its padding."""
    if (text := seq.geometry.pad_value) is not None:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    values, starts = batch_first(seq.tensor, seq.geometry), seq.flat_starts()
    ends = np.append(0, starts + seq.host_lengths)
    gaps = ends[np.append(starts, len(values) * seq.width) > ends]
    if not len(gaps) or not values.numel():
        return 0
    return values[(*divmod(int(gaps[0]), seq.width), *[0] * (values.ndim - 2))].detach()


def with_steps_of(target: Seq, source: Seq) -> torch.Tensor:
    """Return a batch-first copy of `target` whose real steps are those of `source`. The two have equal lengths."""
    into, values = (batch_first(each.tensor, each.geometry) for each in (target, source))
    lengths, device = source.host_lengths, values.device
    total, before = int(lengths.sum()), lengths.cumsum() - lengths
    numbers = _runtime.send(np.stack([target.flat_starts() - before, source.flat_starts() - before, lengths]), device)
    written, read = numbers[:2].repeat_interleave(numbers[2], 1, output_size=total) + torch.arange(total, device=device)
    return into.flatten(0, 1).index_copy(0, written, values.flatten(0, 1).index_select(0, read)).view(into.shape)
