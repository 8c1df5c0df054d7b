"""The reverse of a gather: a batch's tensor as its samples."""

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._types import Ints


def samples_in(
    tensor: torch.Tensor,
    axes: tuple[int, ...],
    sizes: Ints,
    *,
    batch_axis: int | None = 0,
    spans: Ints | None = None,
) -> list[torch.Tensor]:
    """Return a view of each sample's real steps.

    Args:
        tensor: One field of a batch.
        axes: One sample's ragged axes.
        sizes: The samples' sizes on those axes, `[B]` or `[B, 2]`.
        batch_axis: 0; or 1 if the tensor is time-major, and None if it is packed.
        spans: If the tensor is padded on the left, how far from the end each sample begins.
    """
    sizes, shape = sizes.reshape(len(sizes), len(axes)), list(tensor.shape)
    if tensor.ndim <= max(axes) + (batch_axis is not None) or (sizes < 0).any():
        fits = False
    elif batch_axis is None:
        fits = shape[axes[0]] == sizes.sum()
    else:
        tensor = tensor.movedim(0, 1 + axes[0]) if batch_axis else tensor
        widths = np.array([tensor.shape[1 + axis] for axis in axes])
        spans = None if spans is None else spans.reshape(sizes.shape)
        fits = len(tensor) == len(sizes) and bool(((sizes if spans is None else spans) <= widths).all())
    if not fits:
        layout = {0: "padded", 1: "padded time-major", None: "packed"}[batch_axis]
        lengths = np.array2string(sizes.squeeze(1) if len(axes) == 1 else sizes, threshold=8, separator=", ")
        raise DataError(f"found shape {shape}, which is not a {layout} batch of samples with the lengths {lengths}")
    if batch_axis is None:
        return list(tensor.split(sizes[:, 0].tolist(), axes[0]))
    samples, leads = list(tensor.unbind()), np.zeros_like(sizes) if spans is None else widths - spans
    for axis, firsts, counts in zip(axes, leads.T.tolist(), sizes.T.tolist(), strict=True):
        samples = [each.narrow(axis, first, count) for each, first, count in zip(samples, firsts, counts, strict=True)]
    return samples
