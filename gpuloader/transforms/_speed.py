"""`SpeedPerturb`: resampling by a windowed sinc, as one matrix product for each speed."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._pipeline.transforming import BuiltInTransform, rng
from gpuloader._types import Ints
from gpuloader.transforms._sequence import SequenceField, WaveformField
from gpuloader.transforms._waveforms import Framing, Waveforms, constant

_SLOWEST, _FASTEST, _DENOMINATOR = 0.25, 4, 1000
_HOP = 128
"""About how many steps a frame moves on. More would waste products on zeros, and fewer would copy more overlap."""
# Flat to 91% of the lower Nyquist frequency, and 80 dB down from 100%.
_REACH, _CUT_OFF, _KAISER_BETA = 64, 0.955, 8.0


@dataclasses.dataclass(frozen=True)
class SpeedPerturb(BuiltInTransform):
    """Plays each waveform at a speed drawn for it, which changes its length and its pitch. Lengths and masks follow.

    Attributes:
        field: The field's name, or its position.
        speeds: The equally likely speeds, from 0.25 to 4. Each is taken as the nearest fraction whose denominator
            is at most 1,000. A speed of 1 leaves a waveform exactly as it is.
    """

    __module__ = "gpuloader.transforms"

    field: str | int = "audio"
    speeds: Sequence[float] = (0.9, 1.0, 1.1)

    def __post_init__(self) -> None:
        if not isinstance(self.field, str | int):
            raise DataError(f"SpeedPerturb: field must be a name; found {self.field!r}. Give factors as speeds=.")
        speeds = tuple(self.speeds) if isinstance(self.speeds, Sequence | np.ndarray) else ()
        if not speeds or not all(isinstance(each, numbers.Real) and _SLOWEST <= each <= _FASTEST for each in speeds):
            raise DataError(
                f"SpeedPerturb: speeds must be factors from {_SLOWEST} to {_FASTEST}, such as (0.9, 1.0, 1.1); "
                f"found {self.speeds!r}"
            )
        object.__setattr__(self, "speeds", tuple(map(float, speeds)))

    def _apply(self, batch: Any, owned: bool) -> Any:
        field = WaveformField(batch, self.field, "SpeedPerturb", owned)
        if followers := field.followers():
            raise DataError(
                f"SpeedPerturb would put {field.name!r} out of step with {followers[0]!r}, which is aligned with it. "
                "Leave that field out of the outputs, and compute it afterwards, as LogMel does."
            )
        waveforms = Waveforms.of(field, "SpeedPerturb")
        speeds = [Fraction(each).limit_denominator(_DENOMINATOR) for each in self.speeds]
        drawn = rng().integers(len(speeds), size=len(waveforms.lengths))
        with torch.autocast(waveforms.device.type, enabled=False):
            played = _played(waveforms, speeds, drawn)
        width = _width(field, int(played.lengths.max(initial=0)), min(speeds))
        return field.resized(played.laid_out(field, width, _pad_value(field, waveforms)), played.lengths)


def _played(waveforms: Waveforms, speeds: list[Fraction], drawn: Ints) -> Waveforms:
    starts, lengths, passes, total = np.zeros_like(drawn), np.zeros_like(drawn), [], 0
    for number in np.unique(drawn):
        rows, speed = np.flatnonzero(drawn == number), speeds[number]
        size = int(_framing(speed).hop / speed)  # Of what a frame becomes.
        lengths[rows] = _length(waveforms.lengths[rows], speed)
        counts = -(-lengths[rows] // size)
        starts[rows] = total + (counts.cumsum() - counts) * size
        passes.append((rows, speed, counts, total, size))
        total += int(counts.sum()) * size
    values = waveforms.values.new_zeros(total + lengths.max(initial=0))  # With room to cut the last row from.
    for rows, speed, counts, first, size in passes:
        results = values[first : first + int(counts.sum()) * size].view(-1, size)
        for frames, places in waveforms.chosen(rows).frames(_framing(speed), counts, counts.cumsum() - counts):
            results.index_copy_(0, places, frames if speed == 1 else frames @ constant(_matrix, speed, frames.device))
    return Waveforms(values, starts, lengths)


def _length(length: Any, speed: Fraction) -> Any:
    """Rounded half up, as by sox."""
    return (2 * length * speed.denominator + speed.numerator) // (2 * speed.numerator)


def _framing(speed: Fraction) -> Framing:
    """Each frame gives a whole number of new steps, so that all frames share a matrix."""
    hop, reach = (
        speed.numerator * max(1, _HOP // speed.numerator),
        0 if speed == 1 else math.ceil(_REACH * max(float(speed), 1)),
    )
    return Framing(hop + 2 * reach, hop, -reach)


def _matrix(speed: Fraction) -> Any:
    """From a frame's steps to the new ones."""
    size, hop, first, *_ = _framing(speed)
    distance = np.arange(first, first + size)[:, None] - np.arange(int(hop / speed)) * float(speed)
    band = _CUT_OFF / max(float(speed), 1)
    window = np.i0(_KAISER_BETA * np.sqrt((1 - (distance / first) ** 2).clip(0))) / np.i0(_KAISER_BETA)
    return band * np.sinc(band * distance) * window * (np.abs(distance) < -first)


def _width(field: SequenceField, longest: int, slowest: Fraction) -> int:
    """The new padded length. Where the old one was fixed or one of few, so is this."""
    spec, context = field.spec, field.context
    if spec is None or context is None or field.layout.batch_axis is None:
        return longest
    if spec.pad_to is not None:
        if longest > spec.pad_to:
            raise DataError(
                f"SpeedPerturb: a sample of field {field.name!r} grew to {longest} steps, which exceeds "
                f"pad_to={spec.pad_to}. Raise pad_to to the longest sample's length over {float(slowest):g}."
            )
        return spec.pad_to
    if context.shaping.shapes is not None or field.stored in context.shaping.crop:
        longest = _length(field.tensor.shape[field.layout.time_axis or 0], slowest)
    return longest + -longest % spec.pad_to_multiple


def _pad_value(field: SequenceField, waveforms: Waveforms) -> Any:
    """Outside a loader, what the batch is padded with, if it has any padding to tell by."""
    values, starts, lengths = waveforms
    if field.spec is not None:
        return torch.frombuffer(bytearray(field.spec.pad_value), dtype=field.spec.dtype).item()
    gaps = np.flatnonzero(np.append(starts, len(values)) > np.append(0, starts + lengths))
    return values[np.append(0, starts + lengths)[gaps[0]]] if len(gaps) else 0.0
