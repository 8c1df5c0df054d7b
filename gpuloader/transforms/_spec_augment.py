"""`SpecAugment`."""

import dataclasses
import math
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._kernels.features import Masks
from gpuloader._kernels.stages import Queue
from gpuloader._ops.context import Draws
from gpuloader._ops.padding import laid_out
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader.transforms._features import BatchFirstView, FeatureOp


@dataclasses.dataclass(frozen=True)
class SpecAugment(FeatureOp):
    """Masks bands of frequency and stretches of time, drawn for each sample and inside its true length.

    Frequency is the last axis of a sample other than time. A loader's `seed` fixes the masks.

    Args:
        field: The field's name or position.
        freq_masks: How many bands to mask.
        freq_width: The most bins in a band. Each width from 0 up is equally likely.
        time_masks: How many stretches to mask.
        time_width: The most steps in a stretch.
        time_ratio: The largest fraction of its sample that a stretch may cover.
        value: What masked elements become.
        axis: One sample's time axis, for a field that your own transform made, beside its `<name>_lengths`.
    """

    _is_random = True

    field: str | int = "data"
    _: dataclasses.KW_ONLY
    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 2
    time_width: int = 100
    time_ratio: float = 0.2
    value: float = 0.0
    axis: int | None = None

    def __post_init__(self) -> None:
        self._check_axis()
        for name in ("freq_masks", "freq_width", "time_masks", "time_width"):
            count = getattr(self, name)
            self._require(type(count) is int and count >= 0, name, "an integer from 0 up", count)
        self._require(0 <= self.time_ratio <= 1, "time_ratio", "from 0 to 1", self.time_ratio)

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        if self.freq_masks and not spec.geometry.step_shape:
            raise DataError(f"field {spec.name!r} has no axis but time; pass freq_masks=0")
        return spec

    def _bounds(self) -> tuple[int, int, int]:
        return min(self.freq_width, 2**62), min(self.time_width, 2**62), round(self.time_ratio * 2**20)

    def _suits_kernel(self, seq: Seq) -> bool:
        overflows = self.value and torch.finfo(seq.values.dtype).max < abs(self.value) < math.inf  # torch refuses that.
        return not overflows and super()._suits_kernel(seq)

    def _enqueue(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        words = draws.words(2 * len(seq.lengths) * (self.time_masks + self.freq_masks))
        masks = Masks(self.time_masks, self.freq_masks, self._bounds(), self.value, words)
        return self._queued(seq, queue, masks=masks)

    def _apply(self, seq: Seq, draws: Draws) -> Seq:
        steps, (freq_width, time_width, time_fraction) = BatchFirstView(seq), self._bounds()
        values, lengths = steps.values, steps.lengths
        # These are the whole numbers that the kernels make of their words, so the masks are the same too.
        numbers = draws.generator().integers(0, 2**62, (2, len(lengths), self.time_masks + self.freq_masks))
        time_draws, freq_draws = _runtime.send(numbers, values.device).split([self.time_masks, self.freq_masks], -1)
        widest = (lengths * time_fraction >> 20).clamp(max=time_width)
        first, last = map(steps.spread, _spans(time_draws, widest[:, None], lengths[:, None]))
        covered = steps.per_step(_covers(first, last, steps.step))
        if self.freq_masks:
            bins = values.shape[-1]
            first, last = (each[:, None] for each in _spans(freq_draws, min(freq_width, bins), bins))
            bands = steps.spread(_covers(first, last, torch.arange(bins, device=values.device)))
            covered = covered | bands[(slice(None), slice(None), *[None] * (values.ndim - 3))]
        return seq._replace(values=laid_out(values.masked_fill(covered & steps.real, self.value), seq.geometry))


def _spans(draws: torch.Tensor, widest: Any, size: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the starts and ends of spans of at most `widest` that lie within `[0, size)`."""
    width = draws[0] % (widest + 1)
    first = draws[1] % (size - width + 1)
    return first, first + width


def _covers(first: torch.Tensor, last: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return ((first <= places[..., None]) & (places[..., None] < last)).any(-1)
