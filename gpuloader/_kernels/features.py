"""The kernel stage that normalises and masks a float32 field in place, by features.c or features.cu."""

import math
import struct
from typing import NamedTuple

import numpy as np
import torch

from gpuloader._batch import Geometry
from gpuloader._kernels import host
from gpuloader._kernels.stages import FEATURES, Queue, Stage
from gpuloader._types import Ints

_HEADER = struct.Struct("=3Q5q3i2f4x")
_TO_A_BLOCK = 8
NO_STATISTICS, GIVEN_STATISTICS, OWN_STATISTICS, UNBIASED_STATISTICS, OWN_MEAN = range(5)


class Statistics(NamedTuple):
    """How to normalise. `enum Statistics` in stage.h has the kinds."""

    kind: int = NO_STATISTICS
    eps: float = 0.0
    given: torch.Tensor | None = None
    """The mean and the scale of each feature, as `[2, features]`."""


class Masks(NamedTuple):
    """SpecAugment's masks for one batch."""

    time_masks: int = 0
    freq_masks: int = 0
    bounds: tuple[int, int, int] = (0, 0, 0)
    """The most bins in a band, the most steps in a stretch, and the most 2^-20ths of its sample in a stretch."""
    value: float = 0.0
    draws: bytes = b""
    """Random uint64s, `[2, samples, masks]`. Their upper 62 bits pick each mask's width, and then its place."""


_UNNORMALISED, _UNMASKED = Statistics(), Masks()


class Features(NamedTuple):
    """The normalising and masking of one contiguous tensor, whose lengths and starts have been checked."""

    tensor: torch.Tensor
    geometry: Geometry
    lengths: Ints
    starts: Ints | None
    """Where each sample begins on the time axis, or None if all begin at 0."""
    statistics: Statistics = _UNNORMALISED
    masks: Masks = _UNMASKED

    def add_to(self, queue: Queue) -> None:
        """Queue the work. Masks that come straight after a normalisation are merged into its pass."""
        last = queue.work[-1] if queue.work and self.statistics is _UNNORMALISED else None
        if isinstance(last, Features) and last.masks is _UNMASKED and self._has_the_steps_of(last):
            queue.work[-1] = Features(*last[:5], self.masks)
        else:
            queue.add(self, len(self.lengths), self.tensor.device)

    def encoded(self) -> Stage:
        tensor, geometry, lengths, _, (kind, eps, given), masks = self
        shape, steps = tensor.shape, geometry.step_shape or ()
        width, step_stride = shape[geometry.time_axis or 0], math.prod(shape[(geometry.time_axis or 0) + 1 :])
        features = math.prod(steps)
        inner = features if geometry.batch_axis == 1 else step_stride
        mean = 0 if given is None else given.data_ptr()
        addresses = tensor.data_ptr(), mean, mean and mean + 4 * features
        sizes = features // inner, inner, steps[-1] if steps else 1, width * step_stride, step_stride
        header = _HEADER.pack(*addresses, *sizes, kind, masks.time_masks, masks.freq_masks, eps, masks.value)
        offsets = self._offsets(width, step_stride, features if geometry.batch_axis == 1 else features * width)
        entries = host.extension.utterances(header, offsets, lengths, masks.draws, masks.bounds)
        return Stage(FEATURES, header, entries, -(-features // _TO_A_BLOCK), tensor.nbytes, self)

    def _has_the_steps_of(self, other: "Features") -> bool:
        return self.tensor is other.tensor and self.lengths is other.lengths and self.geometry == other.geometry

    def _offsets(self, width: int, step_stride: int, sample_stride: int) -> Ints:
        """Return the element at which each sample's first real step lies."""
        if self.geometry.batch_axis is not None:
            offsets = np.arange(0, len(self.lengths) * sample_stride, sample_stride, dtype=np.int64)
            return offsets if self.starts is None else offsets + self.starts * step_stride
        assert self.starts is not None
        row, column = np.divmod(self.starts, width)
        return np.asarray(row * sample_stride + column * step_stride)
