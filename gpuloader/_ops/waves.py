"""A `Seq` of contiguous float32 waveforms, as the audio kernels read and write it."""

from collections.abc import Callable, Sequence

import torch

from gpuloader._batch import Geometry
from gpuloader._gather.windows import ColumnWindows
from gpuloader._kernels import audio
from gpuloader._kernels.audio import Waves
from gpuloader._kernels.stages import Queue
from gpuloader._ops.padding import padding_value
from gpuloader._ops.seq import Seq
from gpuloader._types import Ints

WAVEFORMS = Geometry(time_axis=1, step_shape=())
"""The geometry of `[B, T]`, padded on the right."""


def waves_of(seq: Seq) -> Waves:
    """Return where a kernel finds each sample's real steps."""
    if isinstance(values := seq.values, ColumnWindows):
        return values.waves()
    return Waves(values.data_ptr() + 4 * seq.flat_starts(), seq.host_lengths, False, values)


def resample(
    seq: Seq,
    result: Seq,
    queue: Queue,
    filters: Sequence[torch.Tensor | None] = (None,),
    chosen: Ints | int = 0,
    skips: Ints | None = None,
) -> None:
    """Queue the writing of `result`: each sample of `seq` through the filter `chosen` for it, and the padding.

    With `skips`, each sample of a tensor is read from that step on.
    """
    if not result.tensor.numel():
        return
    lengths, starts, is_packed = result.host_lengths, result.host_starts(), seq.geometry.is_packed
    before = 0 if is_packed or starts is None else starts
    after = 0 if is_packed else result.width - before - lengths
    if isinstance(pad := padding_value(seq), torch.Tensor):
        queue.flush()  # Every sample reads that element, and queued work may have yet to write it.
    source, places = waves_of(seq), (result.flat_starts(), lengths, before, after)
    if skips is not None:
        source = source._replace(addresses=source.addresses + 4 * skips, lengths=source.lengths - skips)
    audio.resample(queue, source, result.tensor, places, pad, filters, chosen)


def written(seq: Seq, queue: Queue, empty: Callable[[Sequence[int], torch.device], torch.Tensor]) -> Seq:
    """Return the sequence with its values in a tensor. If they are still in their column, `empty` makes one."""
    if not isinstance(seq.values, ColumnWindows):
        return seq
    result = seq._replace(values=empty(seq.values.shape, seq.values.device), is_owned=True)
    resample(seq, result, queue)
    return result
