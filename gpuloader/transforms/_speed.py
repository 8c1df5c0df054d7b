"""`SpeedPerturb`: resampling by a windowed sinc."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._kernels import audio, stages
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.context import Draws
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._types import Ints
from gpuloader.transforms._waveforms import Framing, Waveforms, constant

_SLOWEST, _FASTEST, _DENOMINATOR = 0.25, 4, 1000
_HOP = 128
"""About how many steps a frame moves on. More would waste products on zeros, and fewer would copy more overlap."""
# Flat to 91% of the lower Nyquist frequency, and 80 dB down from 100%.
_REACH, _CUT_OFF, _KAISER_BETA = 64, 0.955, 8.0


@dataclasses.dataclass(frozen=True)
class SpeedPerturb(Op):
    """Plays each waveform at a speed drawn for it, which changes its length and its pitch.

    Its lengths and mask follow, and so does any waveform that is aligned with it step by step.

    Attributes:
        field: The field's name, or its position.
        speeds: The equally likely speeds, from 0.25 to 4. Each is taken as the nearest fraction whose denominator
            is at most 1,000. A speed of 1 leaves a waveform exactly as it is.
    """

    __module__ = "gpuloader.transforms"
    _is_random = _takes_waveforms = _changes_lengths = True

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

    _field = property(lambda self: self.field)

    @functools.cached_property
    def _fractions(self) -> list[Fraction]:
        return [Fraction(each).limit_denominator(_DENOMINATOR) for each in self.speeds]

    @functools.cached_property
    def _slowest(self) -> Fraction:
        return min(self._fractions)

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        longest, pad_to = _length(spec.longest, *self._slowest.as_integer_ratio()), spec.geometry.pad_to

        def slowed() -> str:
            return f"{spec.longest_sample()}, played at a speed of {float(self._slowest):g},"

        if pad_to is not None and longest > pad_to:
            raise DataError(
                f"{slowed()} has {longest} steps in field {spec.name!r}, which exceeds pad_to={pad_to}. "
                f"Raise pad_to to {longest}."
            )
        return spec._replace(longest=longest, longest_sample=slowed)

    def _apply(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        speeds, ratios = self._fractions, [each.as_integer_ratio() for each in self._fractions]
        drawn = draws.generator().integers(len(speeds), size=len(seq.lengths))
        result = seq._replace(lengths=_length(seq.host_lengths, *np.array(ratios)[drawn].T), starts=None)
        width, device = self._width(seq, result.host_lengths), seq.values.device
        if waves.suits_kernels(seq):
            filters = [None if each == (1, 1) else stages.constant(_filter, each, device) for each in ratios]
            return waves.resampled(seq, result, width, queue, self._empty, filters, drawn)
        waveforms = Waveforms.of(seq, queue, self._empty)
        with torch.autocast(device.type, enabled=False):
            played = _played(waveforms, speeds, drawn)
        if seq.geometry.batch_axis is None:
            flat = played.values.index_select(0, played.steps())
        else:
            pad = waves.pad_of(seq, waveforms.values)
            flat = played.padded(width, pad, width - played.lengths if seq.geometry.left else 0).reshape(-1)
        return result._replace(values=waves.laid_out(flat, seq, width), is_owned=False)

    def _width(self, seq: Seq, lengths: Ints) -> int:
        """The new size of the time axis. Where the old one was fixed or one of few, so is this."""
        geometry = seq.geometry
        if geometry.batch_axis is None or geometry.pad_to is not None:
            return geometry.pad_to if geometry.batch_axis is not None and geometry.pad_to else int(lengths.sum())
        longest = (
            _length(seq.width, *self._slowest.as_integer_ratio()) if geometry.few_widths else lengths.max(initial=0)
        )
        return int(longest + -longest % geometry.pad_to_multiple)


def _length(length: Any, numerator: Any, denominator: Any) -> Any:
    """At a speed that is this fraction. It is rounded half up, as by sox."""
    return (2 * length * denominator + numerator) // (2 * numerator)


def _reach(speed: float) -> int:
    return math.ceil(_REACH * max(speed, 1))


def _response(speed: float, distance: Any) -> Any:
    """The weight of an old step at this distance from a new one."""
    band, reach = _CUT_OFF / max(speed, 1), _reach(speed)
    window = np.i0(_KAISER_BETA * np.sqrt((1 - (distance / reach) ** 2).clip(0))) / np.i0(_KAISER_BETA)
    return band * np.sinc(band * distance) * window * (np.abs(distance) < reach)


def _filter(ratio: tuple[int, int]) -> Any:
    speed = ratio[0] / ratio[1]
    return audio.filter_table(*ratio, _reach(speed), functools.partial(_response, speed))


# ---- The torch form: one matrix product for each speed ----


def _played(waveforms: Waveforms, speeds: list[Fraction], drawn: Ints) -> Waveforms:
    starts, lengths, passes, total = np.zeros_like(drawn), np.zeros_like(drawn), [], 0
    for number in np.unique(drawn):
        rows, speed = np.flatnonzero(drawn == number), speeds[number]
        size = int(_framing(speed).hop / speed)  # Of what a frame becomes.
        lengths[rows] = _length(waveforms.lengths[rows], *speed.as_integer_ratio())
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


def _framing(speed: Fraction) -> Framing:
    """Each frame gives a whole number of new steps, so that all frames share a matrix."""
    hop, reach = speed.numerator * max(1, _HOP // speed.numerator), 0 if speed == 1 else _reach(float(speed))
    return Framing(hop + 2 * reach, hop, -reach)


def _matrix(speed: Fraction) -> Any:
    """From a frame's steps to the new ones."""
    size, hop, first, *_ = _framing(speed)
    return _response(float(speed), np.arange(first, first + size)[:, None] - np.arange(int(hop / speed)) * float(speed))
