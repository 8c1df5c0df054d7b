"""Normalising and masking a float32 field in place, by transform.c or transform.cu."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Layout
from gpuloader._kernels import cuda, executors, host
from gpuloader._kernels.measuring import all_below
from gpuloader._types import Ints

_TRANSFORM = struct.Struct("=3Q5q3i2f4x")
_MOST_MASKS = 400
"""A sample's masks must fit the CUDA kernel's arguments."""
_NO_STATISTICS, _OWN_STATISTICS, _GIVEN_STATISTICS = range(3)
_NO_DRAWS = np.empty(0, np.int64)


class Masks(NamedTuple):
    time_masks: int = 0
    freq_masks: int = 0
    bounds: tuple[int, int, int] = (0, 0, 0)
    """The most bins in a band, the most steps in a stretch, and a stretch's largest share of its sample in 2^-20ths."""
    value: float = 0.0
    draws: Any = _NO_DRAWS
    """`[2, samples, masks]`: whole numbers that pick each mask's width, and then its place."""


def offsets_of(tensor: torch.Tensor, layout: Layout, lengths: Ints, lead: Ints | None, masks: int) -> Ints | None:
    """Where each sample's first real step would be in a contiguous `tensor`, or None if the kernels cannot serve it."""
    shape, time_axis = tensor.shape, layout.time_axis or 0
    width, step = shape[time_axis], math.prod(shape[time_axis + 1 :])
    if executors.executor_for(tensor.device).name == "torch" or masks > _MOST_MASKS or not 0 < tensor.numel() < 2**31:
        return None
    if lengths.ndim != 1 or not len(lengths) or not all_below(lengths, width + 1):
        return None
    if layout.batch_axis is None:
        ends = lengths.cumsum()
        return (ends - lengths) * step if ends[-1] == width else None
    if len(lengths) != shape[layout.batch_axis]:
        return None
    stride = math.prod(shape[layout.batch_axis + 1 :])
    offsets = np.arange(0, len(lengths) * stride, stride, dtype=np.int64)
    if not layout.left:
        return offsets
    lead = width - lengths if lead is None else lead
    return offsets + lead * step if len(lead) == len(lengths) and (lead + lengths).max() <= width else None


def run(
    source: torch.Tensor,
    tensor: torch.Tensor,
    layout: Layout,
    offsets: Ints,
    lengths: Ints,
    eps: float | None,
    given: torch.Tensor | None,
    masks: Masks,
    pending: host.Pending | None,
) -> None:
    """Make `tensor`, which is contiguous float32 and may be `source` itself, the transform of `source`.

    It is normalised if there is an `eps`: by the `given` means and scales, or else by each sample's own. A gather
    that is `pending` has `tensor` among its outputs. On the host, each sample is gathered or copied just before its
    turn.
    """
    shape, time_axis, device = tuple(tensor.shape), layout.time_axis or 0, tensor.device
    step_stride = math.prod(shape[time_axis + 1 :])
    features = [size for axis, size in enumerate(shape) if axis not in (time_axis, layout.batch_axis)]
    inner = math.prod(features) if layout.batch_axis == 1 else step_stride
    planes = math.prod(features) // inner
    kind = _NO_STATISTICS if eps is None else _OWN_STATISTICS if given is None else _GIVEN_STATISTICS
    mean, scale = (0, 0) if given is None else (given.data_ptr(), given.data_ptr() + given.nbytes // 2)
    geometry = planes, inner, features[-1] if features else 1, shape[time_axis] * step_stride, step_stride
    transform = _TRANSFORM.pack(tensor.data_ptr(), mean, scale, *geometry, kind, *masks[:2], eps or 0, masks.value)
    on_host = executors.executor_for(device).name == "host"
    by_sample = (
        on_host
        and layout.batch_axis == 0
        and source.dtype == torch.float32
        and source.is_contiguous()
        and not source.is_neg()
    )
    if source is not tensor and not by_sample:
        source = tensor.copy_(source)
    utterances = transform, offsets, lengths, masks.draws, masks.bounds
    if on_host:
        copied = 0 if source is tensor else source.data_ptr()
        host.extension.transform(utterances, torch.get_num_threads(), copied, *(() if pending is None else pending[:3]))
    else:
        kernel, stream = cuda.kernel("transform", device), _runtime.stream_reader(device)()
        cuda.check(host.extension.launch_transform(kernel, stream, utterances))
