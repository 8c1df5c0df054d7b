"""What `Normalize` and `SpecAugment` have in common: one kernel, and a view of any layout for their torch forms."""

from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._kernels.features import Features
from gpuloader._kernels.stages import Queue
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.padding import batch_first
from gpuloader._ops.seq import Seq

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class FeatureOp(KernelOp):
    """An op that changes a field's features in place, by the kernel stage `Features`."""

    _takes_any_layout = True

    def _check_axis(self) -> None:
        is_axis = self.axis is None or type(self.axis) is int
        self._require(is_axis, "axis", "an integer, the time axis of one sample", self.axis)

    def _suits_kernel(self, seq: Seq) -> bool:
        tensor = seq.tensor
        return super()._suits_kernel(seq) and tensor.dtype in _KERNEL_DTYPES and 0 < tensor.numel() < 2**31

    def _queued(self, seq: Seq, queue: Queue, **work: Any) -> Seq:
        """Return the field after the kernel. `work` is the `statistics` or the `masks` of `Features`."""
        seq = self._writable(seq, queue)
        Features(seq.tensor, seq.geometry, seq.host_lengths, seq.host_starts(), **work).add_to(queue)
        return seq


class BatchFirstView:
    """A padded field as `[B, T, ...]`, or a packed one as `[1, total, ...]`. The host never reads the lengths.

    Attributes:
        values: The field, viewed so.
        lengths: Each sample's length, on the field's device.
        step: Each step's number within its sample. Padding has numbers outside `[0, length)`.
        real: A mask of the real steps that broadcasts against the values.
    """

    def __init__(self, seq: Seq) -> None:
        self._is_packed = seq.geometry.is_packed
        self.values = batch_first(seq.tensor, seq.geometry)
        self.lengths = self._on_device(seq.lengths)
        self.step = torch.arange(seq.width, device=self.values.device)[None]
        if self._is_packed:
            self._owner = torch.repeat_interleave(self.lengths, output_size=seq.width)
            self.step = self.step - self.spread(self.lengths.cumsum(0) - self.lengths)
        elif seq.starts is not None:
            self.step = self.step - self.spread(self._on_device(seq.starts))
        elif seq.geometry.left:
            self.step = self.step - self.spread(seq.width - self.lengths)
        self.real = self.per_step((self.step >= 0) & (self.step < self.spread(self.lengths)))

    def spread(self, per_sample: torch.Tensor) -> torch.Tensor:
        """Return `[B, ...]` as a tensor that broadcasts against `[B, T, ...]`."""
        return per_sample[self._owner][None] if self._is_packed else per_sample[:, None]

    def per_step(self, flags: torch.Tensor) -> torch.Tensor:
        """Return `[B, T]` as a tensor that broadcasts against the values."""
        return flags[(..., *[None] * (self.values.ndim - 2))]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Return each sample's sum over its real steps, as `[B, ...]`."""
        if self._is_packed:
            return values.new_zeros((len(self.lengths), *values.shape[2:])).index_add_(0, self._owner, values[0])
        return torch.where(self.real, values, 0).sum(1)

    def _on_device(self, numbers: Any) -> torch.Tensor:
        tensor = numbers if isinstance(numbers, torch.Tensor) else torch.from_numpy(numbers.copy())
        return _runtime.move(tensor, self.values.device)
