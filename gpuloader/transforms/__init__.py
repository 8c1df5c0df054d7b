"""Augmentation and normalisation of whole batches, on their device and aware of each sample's length.

Each is a callable from batch to batch, for `DataLoader(transform=...)`. It works on any layout of a field with one
ragged axis, leaves padding and the batch it was given as they were, and never makes the host wait.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader.transforms._sequence import SequenceField, generator

__all__ = ["Normalize", "SpecAugment"]


@dataclasses.dataclass(frozen=True)
class SpecAugment:
    """Masks bands of frequency and stretches of time, drawn for each sample and inside its true length.

    Frequency is the last axis of a sample other than time. A loader's `seed` fixes the masks.

    Attributes:
        field: The field's name, or its position.
        freq_masks: How many bands to mask.
        freq_width: The most bins in a band. Each width from 0 up is equally likely.
        time_masks: How many stretches to mask.
        time_width: The most steps in a stretch.
        time_ratio: The largest share of its sample that a stretch may cover.
        value: What masked entries become.
    """

    field: str | int = "data"
    _: dataclasses.KW_ONLY
    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 2
    time_width: int = 100
    time_ratio: float = 0.2
    value: float = 0.0

    def __post_init__(self) -> None:
        for name in ("freq_masks", "freq_width", "time_masks", "time_width"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise DataError(f"SpecAugment: {name} must be an integer from 0 up; found {count!r}")
        if not 0 <= self.time_ratio <= 1:
            raise DataError(f"SpecAugment: time_ratio must be from 0 to 1; found {self.time_ratio!r}")

    def __call__(self, batch: Any) -> Any:
        steps = SequenceField(batch, self.field, "SpecAugment")
        values, lengths = steps.values, steps.lengths
        if self.freq_masks and values.ndim < 3:
            raise DataError(f"SpecAugment: field {self.field!r} has no axis but time; pass freq_masks=0")
        # Whole numbers, so that the masks are the same on every device.
        draws = generator().integers(0, 2**62, (2, len(lengths), self.time_masks + self.freq_masks))
        time_draws, freq_draws = _runtime.send(draws, values.device).split([self.time_masks, self.freq_masks], -1)

        widest = (lengths * round(self.time_ratio * 2**20) >> 20).clamp(max=self.time_width)
        first, last = map(steps.spread, _spans(time_draws, widest[:, None], lengths[:, None]))
        masked = steps.per_step(_covers(first, last, steps.step))
        if self.freq_masks:
            bins = values.shape[-1]
            first, last = (each[:, None] for each in _spans(freq_draws, min(self.freq_width, bins), bins))
            bands = steps.spread(_covers(first, last, torch.arange(bins, device=values.device)))
            masked = masked | bands[(slice(None), slice(None), *[None] * (values.ndim - 3))]
        return steps.replaced(values.masked_fill(masked & steps.real, self.value))


def _spans(draws: torch.Tensor, widest: Any, size: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Spans of at most `widest` that lie within `[0, size)`."""
    width = draws[0] % (widest + 1)
    first = draws[1] % (size - width + 1)
    return first, first + width


def _covers(first: torch.Tensor, last: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return ((first <= places[..., None]) & (places[..., None] < last)).any(-1)


class Normalize:
    """Subtracts a mean and divides by a standard deviation, for each feature.

    Args:
        field: The field's name, or its position.
        mean: A number, or values that broadcast against one step of a sample, such as `[80]` for a mel in either
            layout. Give both this and `std`, or neither to use each utterance's own over its real steps.
        std: As `mean`, and positive.
        eps: Added to an utterance's own variance, which is not corrected for bias.
    """

    def __init__(
        self,
        field: str | int = "data",
        *,
        mean: float | Sequence[float] | torch.Tensor | None = None,
        std: float | Sequence[float] | torch.Tensor | None = None,
        eps: float = 1e-5,
    ) -> None:
        if (mean is None) != (std is None):
            raise DataError("Normalize: give both mean and std, or neither to normalise each utterance by its own")
        self._field, self._eps = field, eps
        self._given = [
            torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (mean, std) if each is not None
        ]
        if self._given and not (self._given[0].isfinite().all() and (self._given[1] > 0).all()):
            raise DataError("Normalize: mean must be finite and std must be positive")

    def __call__(self, batch: Any) -> Any:
        steps = SequenceField(batch, self._field, "Normalize")
        values = steps.values.to(torch.promote_types(steps.values.dtype, torch.float32))
        if self._given:
            mean, std = (self._like_a_step(each, values) for each in self._given)
            result = (values - mean) / std
        else:
            count = steps.per_step(steps.lengths.clamp(min=1)[:, None])[:, 0]
            centred = values - steps.spread(steps.total(values) / count)
            result = centred * steps.spread((steps.total(centred.square()) / count + self._eps).rsqrt())
        return steps.replaced(torch.where(steps.real, result.to(steps.values.dtype), steps.values))

    def _like_a_step(self, statistic: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        step = values.shape[2:]
        sizes = zip(reversed(statistic.shape), reversed(step), strict=False)
        if statistic.ndim > len(step) or any(size not in (1, wanted) for size, wanted in sizes):
            raise DataError(
                f"Normalize: the statistics have shape {list(statistic.shape)}, but one step of field "
                f"{self._field!r} has shape {list(step)}; give a number, or values of that shape"
            )
        return _runtime.move(statistic.to(values.dtype), values.device)
