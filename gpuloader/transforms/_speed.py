"""`SpeedPerturb`: resampling by a windowed sinc."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._kernels import audio
from gpuloader._kernels.stages import Queue, constant
from gpuloader._ops import waves
from gpuloader._ops.context import Draws
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._types import Ints
from gpuloader.transforms._frames import Framing, map_frames

_Speed: TypeAlias = tuple[int, int]
"""A speed as a numerator and a denominator."""
_SLOWEST, _FASTEST, _DENOMINATOR = 0.25, 4, 1000
_HOP = 128
"""About how far the torch form's frames lie apart. More would multiply more zeros, and less would copy more overlap."""
# Flat to 91% of the lower Nyquist frequency, and 80 dB down from 100%.
_REACH, _CUT_OFF, _KAISER_BETA = 64, 0.955, 8.0


@dataclasses.dataclass(frozen=True)
class SpeedPerturb(KernelOp):
    """Plays each waveform at a speed drawn for it, which changes its length and its pitch.

    The field's lengths and mask follow, and so does any waveform that is aligned with it step by step.

    Args:
        field: The name or position of the waveforms.
        speeds: The equally likely speeds, from 0.25 to 4. Each is taken as the nearest fraction whose denominator
            is at most 1,000. A speed of 1 leaves a waveform exactly as it is.
    """

    _is_random = _takes_waveforms = _changes_lengths = True

    field: str | int = "audio"
    speeds: Sequence[float] = (0.9, 1.0, 1.1)

    def __post_init__(self) -> None:
        self._require(isinstance(self.field, str | int), "field", "a name (give factors as speeds=)", self.field)
        speeds = tuple(self.speeds) if isinstance(self.speeds, Sequence | np.ndarray) else ()
        are_factors = speeds and all(isinstance(each, numbers.Real) and _SLOWEST <= each <= _FASTEST for each in speeds)
        wanted = f"factors from {_SLOWEST} to {_FASTEST}, such as (0.9, 1.0, 1.1)"
        self._require(are_factors, "speeds", wanted, self.speeds)
        object.__setattr__(self, "speeds", tuple(map(float, speeds)))

    @functools.cached_property
    def _speeds(self) -> list[_Speed]:
        return [Fraction(each).limit_denominator(_DENOMINATOR).as_integer_ratio() for each in self.speeds]

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        numerator, denominator = self._speeds[self.speeds.index(min(self.speeds))]
        return spec._replace(
            longest=_length(spec.longest, numerator, denominator),
            longest_sample=lambda: f"{spec.longest_sample()}, played at a speed of {numerator / denominator:g},",
        )

    def _drawn(self, seq: Seq, draws: Draws) -> tuple[Ints, Ints]:
        """Return the number of each sample's speed, and its length at that speed."""
        drawn = draws.generator().integers(len(self._speeds), size=len(seq.lengths))
        if draws.request.is_largest:
            drawn[:] = self.speeds.index(min(self.speeds))
        return drawn, _length(seq.host_lengths, *np.array(self._speeds)[drawn].T)

    def _enqueue(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        (drawn, lengths), shape, device = self._drawn(seq, draws), list(seq.values.shape), seq.values.device
        shape[seq.geometry.time_axis or 0] = self._width(seq, lengths)
        result = Seq(self._empty(shape, device), lengths, seq.geometry, seq.sample_rate, is_owned=True)
        filters = [None if each == (1, 1) else constant(_filter, each, device) for each in self._speeds]
        waves.resample(seq, result, queue, filters, drawn)
        return result

    def _apply(self, seq: Seq, draws: Draws) -> Seq:
        drawn, lengths = self._drawn(seq, draws)
        played = seq.tensor.new_zeros(len(lengths), lengths.max(initial=0))
        for number in np.unique(drawn):
            chosen = np.flatnonzero(drawn == number)
            samples, width = _runtime.send(chosen, played.device), lengths[chosen].max()
            waveforms = _played(seq.tensor.index_select(0, samples), seq.host_lengths[chosen], self._speeds[number])
            played[:, :width].index_copy_(0, samples, waveforms[:, :width])
        return seq._replace(values=played, lengths=lengths)


def _length(length: Any, numerator: Any, denominator: Any) -> Any:
    """Return a waveform's length at a speed, rounded half up, as by sox."""
    return (2 * length * denominator + numerator) // (2 * numerator)


def _reach(speed: _Speed) -> int:
    return math.ceil(_REACH * max(speed[0] / speed[1], 1))


def _response(speed: _Speed, distance: Any) -> Any:
    """Return the weight of an old step at a distance from a new step."""
    band, reach = _CUT_OFF / max(speed[0] / speed[1], 1), _reach(speed)
    window = np.i0(_KAISER_BETA * np.sqrt((1 - (distance / reach) ** 2).clip(0))) / np.i0(_KAISER_BETA)
    return band * np.sinc(band * distance) * window * (np.abs(distance) < reach)


def _filter(speed: _Speed) -> Any:
    return audio.filter_weights(*speed, _reach(speed), functools.partial(_response, speed))


def _played(waveforms: torch.Tensor, lengths: Ints, speed: _Speed) -> torch.Tensor:
    """Return padded waveforms at one speed. Each frame gives a whole number of new steps, so one matrix serves all."""
    if speed == (1, 1):
        return waveforms
    matrix, reach = constant(_matrix, speed, waveforms.device), _reach(speed)
    size, new_steps = matrix.shape
    counts = -(-_length(lengths, *speed) // new_steps)
    played = waveforms.new_zeros(len(counts), counts.max(), new_steps)
    framing = Framing(size, size - 2 * reach, -reach)
    return map_frames(lambda frames: frames @ matrix, waveforms, lengths, framing, counts, played).flatten(1)


def _matrix(speed: _Speed) -> Any:
    """Return the matrix that turns the steps of a frame into new steps."""
    (old, new), periods, reach = speed, max(1, _HOP // speed[0]), _reach(speed)
    return _response(speed, np.arange(-reach, old * periods + reach)[:, None] - np.arange(new * periods) * old / new)
