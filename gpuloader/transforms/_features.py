"""What `Normalize` and `SpecAugment` share: the kernel that works on a field's features in place."""

from typing import Any

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._kernels import audio, stages
from gpuloader._kernels.features import Features
from gpuloader._kernels.stages import Queue
from gpuloader._ops.seq import Seq
from gpuloader._ops.waves import Empty

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_axis(transform: str, axis: Any) -> None:
    if axis is not None and type(axis) is not int:
        raise DataError(f"{transform}: axis must be an integer, the time axis of one sample; found {axis!r}")


def suits_kernels(seq: Seq) -> bool:
    """If not, the work is for the torch forms."""
    tensor = seq.values
    assert isinstance(tensor, torch.Tensor)
    is_plain = seq.is_owned or stages.is_ordinary(tensor)
    if not (is_plain and tensor.dtype in _KERNEL_DTYPES and isinstance(seq.lengths, np.ndarray)):
        return False
    return 0 < tensor.numel() < 2**31 and stages.has_kernels(tensor.device)


def queued(seq: Seq, queue: Queue, empty: Empty, **work: Any) -> Seq:
    """The field after the kernel. `work` is the `statistics` or the `masks` of `Features`."""
    source = tensor = seq.values
    assert isinstance(source, torch.Tensor)
    assert isinstance(tensor, torch.Tensor)
    if not (seq.is_owned and source.dtype == torch.float32 and source.is_contiguous()):
        tensor = empty(source.shape, source.device)
        _copy(source, tensor, seq, queue)
    Features(tensor, seq.geometry, seq.host_lengths, seq.host_starts(), **work).add_to(queue)
    if source.dtype != torch.float32:
        queue.flush()
        tensor = source.copy_(tensor) if seq.is_owned else tensor.to(source.dtype)
    return seq if tensor is source else seq._replace(values=tensor, is_owned=True)


def _copy(source: torch.Tensor, tensor: torch.Tensor, seq: Seq, queue: Queue) -> None:
    """On the host, each sample is copied just before its turn, so that it is still in the cache."""
    is_plain = source.dtype == torch.float32 and source.is_contiguous() and not source.is_neg()
    if is_plain and seq.geometry.batch_axis == 0 and stages.is_on_host(source.device):
        sizes = np.full(len(source), source.numel() // len(source))
        firsts = np.arange(len(source)) * sizes
        audio.resample(
            queue, audio.Waves(source.data_ptr() + 4 * firsts, sizes, False, source), tensor, (firsts, sizes, 0, 0), 0.0
        )
    else:
        queue.flush()
        tensor.copy_(source)
