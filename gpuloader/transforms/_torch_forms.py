"""`Normalize` and `SpecAugment` as torch operations: for other devices and dtypes, and for gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Geometry
from gpuloader._kernels.features import Masks
from gpuloader._kernels.stages import Queue
from gpuloader._ops.seq import Seq
from gpuloader._types import Ints


def applied(form: Callable[..., torch.Tensor], seq: Seq, queue: Queue, *arguments: Any) -> Seq:
    """The field after `form(tensor, seq, *arguments)`. A form sees a field in rows packed, as `[total, ...]`."""
    queue.flush()
    tensor, time_axis = seq.values, seq.geometry.time_axis or 0
    assert isinstance(tensor, torch.Tensor)
    if not seq.geometry.in_rows:
        return seq._replace(values=form(tensor, seq, *arguments), is_owned=False)
    lengths, starts = seq.host_lengths, seq.host_starts()
    steps = (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(lengths.sum())
    real = tuple(_runtime.send(np.stack(np.divmod(steps, seq.width)), tensor.device))
    packed, rows = tensor.movedim(time_axis, 1)[real], tensor.clone()
    rows.movedim(time_axis, 1).index_put_(real, form(packed, Seq(packed, lengths, Geometry(None, 0)), *arguments))
    return seq._replace(values=rows, is_owned=False)


def normalized(tensor: torch.Tensor, seq: Seq, given: Sequence[torch.Tensor], eps: float) -> torch.Tensor:
    steps = _BatchFirst(tensor, seq)
    values = steps.values.to(torch.promote_types(tensor.dtype, torch.float32))
    if given:
        mean, std = (_on_device(each.to(values.dtype), values.device) for each in given)
        result = (values - mean) / std
    else:
        count = steps.per_step(steps.lengths.clamp(min=1)[:, None])[:, 0]
        centred = values - steps.spread(steps.total(values) / count)
        result = centred * steps.spread((steps.total(centred.square()) / count + eps).rsqrt())
    return steps.laid_out(torch.where(steps.real, result.to(tensor.dtype), steps.values))


def _on_device(statistic: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A CUDA graph must not read host memory that will be gone, so in a capture the numbers go as arguments."""
    if not _runtime.is_cuda(device) or torch.compiler.is_compiling() or not _runtime.is_capturing():
        return _runtime.move(statistic, device)
    numbers = torch.zeros(statistic.numel(), dtype=statistic.dtype, device=device)
    torch._foreach_add_(numbers.split(1), statistic.ravel().tolist())
    return numbers.view(statistic.shape)


def masked(tensor: torch.Tensor, seq: Seq, masks: Masks, draws: Ints) -> torch.Tensor:
    steps = _BatchFirst(tensor, seq)
    values, lengths, (freq_width, time_width, time_share) = steps.values, steps.lengths, masks.bounds
    time_draws, freq_draws = _runtime.send(draws, values.device).split([masks.time_masks, masks.freq_masks], -1)
    widest = (lengths * time_share >> 20).clamp(max=time_width)
    first, last = map(steps.spread, _spans(time_draws, widest[:, None], lengths[:, None]))
    covered = steps.per_step(_covers(first, last, steps.step))
    if masks.freq_masks:
        bins = values.shape[-1]
        first, last = (each[:, None] for each in _spans(freq_draws, min(freq_width, bins), bins))
        bands = steps.spread(_covers(first, last, torch.arange(bins, device=values.device)))
        covered = covered | bands[(slice(None), slice(None), *[None] * (values.ndim - 3))]
    return steps.laid_out(values.masked_fill(covered & steps.real, masks.value))


def _spans(draws: torch.Tensor, widest: Any, size: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Spans of at most `widest` that lie within `[0, size)`."""
    width = draws[0] % (widest + 1)
    first = draws[1] % (size - width + 1)
    return first, first + width


def _covers(first: torch.Tensor, last: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return ((first <= places[..., None]) & (places[..., None] < last)).any(-1)


def _moved(numbers: Any, device: torch.device) -> torch.Tensor:
    return _runtime.move(numbers if isinstance(numbers, torch.Tensor) else torch.from_numpy(numbers.copy()), device)


class _BatchFirst:
    """A sequence field, seen as `[B, T, ...]` if it is padded and as `[1, total, ...]` if it is packed."""

    def __init__(self, tensor: torch.Tensor, seq: Seq) -> None:
        geometry = seq.geometry
        self.packed = geometry.batch_axis is None
        time_axis = geometry.time_axis or 0
        self._axes = (0, time_axis + 1) if geometry.batch_axis is None else (geometry.batch_axis, time_axis)
        self.values = (tensor[None] if self.packed else tensor).movedim(self._axes, (0, 1))
        self.lengths = _moved(seq.lengths, tensor.device)
        """int64 `[B]`, on the field's device."""
        width = self.values.shape[1]
        self.step = torch.arange(width, device=tensor.device)[None]
        """Each step's number within its sample. Padding has numbers outside `[0, length)`."""
        if self.packed:
            self._owner = torch.repeat_interleave(self.lengths, output_size=width)
            self.step = self.step - self.spread(self.lengths.cumsum(0) - self.lengths)
        elif seq.starts is not None:
            self.step = self.step - self.spread(_moved(seq.starts, tensor.device))
        elif geometry.left:
            self.step = self.step - self.spread(width - self.lengths)
        self.real = self.per_step((self.step >= 0) & (self.step < self.spread(self.lengths)))

    def spread(self, per_sample: torch.Tensor) -> torch.Tensor:
        """`[B, ...]` as a tensor that broadcasts against `[B, T, ...]`."""
        return per_sample[self._owner][None] if self.packed else per_sample[:, None]

    def per_step(self, flags: torch.Tensor) -> torch.Tensor:
        """`[B, T]` as a tensor that broadcasts against the values."""
        return flags[(..., *[None] * (self.values.ndim - 2))]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """`[B, ...]`: each sample's sum over its real steps."""
        if self.packed:
            return values.new_zeros((len(self.lengths), *values.shape[2:])).index_add_(0, self._owner, values[0])
        return torch.where(self.real, values, 0).sum(1)

    def laid_out(self, values: torch.Tensor) -> torch.Tensor:
        """In the field's own layout again."""
        tensor = values.movedim((0, 1), self._axes)
        return (tensor[0] if self.packed else tensor).contiguous()
