"""A `Seq` of waveforms as the audio kernels read and write it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._gather.windows import ColumnWindows
from gpuloader._kernels import audio, stages
from gpuloader._kernels.audio import Waves
from gpuloader._kernels.stages import Queue
from gpuloader._ops.seq import Seq
from gpuloader._types import Ints

Empty = Callable[[Sequence[int], torch.device], torch.Tensor]
"""Makes a float32 tensor of a shape, on a device."""


def suits_kernels(seq: Seq) -> bool:
    """If not, the work is for the torch forms."""
    values = seq.values
    is_plain = isinstance(values, ColumnWindows) or seq.is_owned or stages.is_ordinary(values)
    return is_plain and len(seq.lengths) > 0 and seq.width < audio.LONGEST and stages.has_kernels(values.device)


def flat_starts(seq: Seq) -> Ints:
    """Where each waveform begins, in the field laid out batch-first and flattened."""
    starts = seq.host_starts()
    if seq.geometry.batch_axis is None:
        assert starts is not None
        return starts
    rows = np.arange(len(seq.lengths)) * seq.width
    return rows if starts is None else rows + starts


def flattened(tensor: torch.Tensor, seq: Seq) -> torch.Tensor:
    """The field's `tensor` batch-first, flat and in float32."""
    return tensor.movedim(seq.geometry.batch_axis or 0, 0).reshape(-1).float()


def laid_out(flat: torch.Tensor, like: Seq, width: int) -> torch.Tensor:
    """The reverse of `flattened`, for a time axis of this size."""
    rows = flat.view(len(like.lengths), width).T if like.geometry.batch_axis == 1 else flat
    return rows.contiguous().view(shape_of(like, width)).to(like.values.dtype)


def shape_of(like: Seq, width: int) -> list[int]:
    shape = list(like.values.shape)
    shape[like.geometry.time_axis or 0] = width
    return shape


def is_flat(seq: Seq) -> bool:
    """Whether the field is already what `flattened` would make of it, but for its shape."""
    values = seq.values
    is_in_order = isinstance(values, ColumnWindows) or (values.is_contiguous() and not values.is_neg())
    return is_in_order and values.dtype == torch.float32 and seq.geometry.batch_axis != 1


def waves_of(seq: Seq, queue: Queue) -> Waves:
    values = seq.values
    if isinstance(values, ColumnWindows):
        return values.waves()
    if not is_flat(seq):
        queue.flush()
        values = flattened(values, seq).resolve_neg().contiguous()
    return Waves(values.data_ptr() + 4 * flat_starts(seq), seq.host_lengths, False, values)


def pad_of(seq: Seq, flat: torch.Tensor) -> Any:
    """What the field is padded with. If the geometry does not say, that is an element of its padding in `flat`."""
    if seq.geometry.pad_value is not None:
        return float(seq.geometry.pad_value)
    starts = flat_starts(seq)
    ends = np.append(0, starts + seq.host_lengths)
    gaps = np.flatnonzero(np.append(starts, flat.numel()) > ends)
    return flat.view(-1)[ends[gaps[0]]] if len(gaps) else 0.0


def resampled(
    seq: Seq,
    like: Seq,
    width: int,
    queue: Queue,
    empty: Empty,
    filters: Sequence[torch.Tensor | None] = (None,),
    chosen: Ints | int = 0,
) -> Seq:
    """`seq` through the filters that are `chosen`, in a new tensor. `like` has the result's lengths and starts."""
    waves, lengths, is_packed = waves_of(seq, queue), like.host_lengths, seq.geometry.batch_axis is None
    is_final = seq.values.dtype == torch.float32 and seq.geometry.batch_axis != 1
    out = empty(shape_of(seq, width), seq.values.device)
    result = like._replace(values=out, is_owned=True)
    starts = result.host_starts()
    before = 0 if is_packed or starts is None else starts
    if out.numel():
        places = flat_starts(result), lengths, before, 0 if is_packed else width - before - lengths
        if isinstance(pad := pad_of(seq, waves.memory), torch.Tensor):
            queue.flush()  # Every sample reads it, and queued work may have yet to write it.
        audio.resample(queue, waves, out, places, pad, filters, chosen)
    if is_final:
        return result
    queue.flush()
    return result._replace(values=laid_out(out.view(-1), seq, width))


def written(seq: Seq, queue: Queue, empty: Empty) -> Seq:
    """With its values in a tensor, if they were still in their column."""
    return resampled(seq, seq, seq.width, queue, empty) if isinstance(seq.values, ColumnWindows) else seq
