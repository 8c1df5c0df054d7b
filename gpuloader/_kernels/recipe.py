"""`Recipe`, the settings of a log-mel spectrogram, and the window and filters that follow from them."""

import dataclasses
import functools
import math
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from gpuloader._types import Ints

Floats: TypeAlias = npt.NDArray[np.float64]
Edges: TypeAlias = Literal["zeros", "reflect", "mirror"]
"""What lies beyond a waveform's ends. To reflect `abc` gives `cb|abc|ba`, and to mirror it gives `ba|abc|cb`."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How one project computes its log-mels. Frame `t` is the `win_length` steps from `first + t * hop_length`."""

    n_fft: Any
    win_length: Any
    hop_length: Any
    n_mels: int = 80
    f_min: float = 0
    f_max: float = 0
    frames: Literal["centred", "centred but the last", "between hops", "inside", "nearest"] = "centred"
    edges: Edges = "reflect"
    extent: int = 0
    """If set, the most steps in a waveform. A shorter one is filled out with zeros before `edges` applies."""
    window: Literal["hann", "symmetric hann", "povey"] = "hann"
    filters: Literal["slaney", "htk", "kaldi"] | None = "slaney"
    """With None, the result is the spectrum that the filters would take, and `n_mels` counts its bins."""
    gain: float = 1
    emphasis: Literal["waveform", "frame"] | None = None
    """Where pre-emphasis is done. With `"frame"`, each frame first loses its mean."""
    under_root: float | None = None
    """If set, the filters take the square root of the power plus this number."""
    floor: float = 0
    offset: float = 0
    """What is added before the logarithm."""
    scaling: Literal["whisper", "each bin"] | None = None
    time_first: bool = False
    sample_rate: int = 0

    @functools.cached_property
    def first(self) -> int:
        """The step at which the first frame's window begins. Where a window sits in the FFT changes only the phase."""
        size, hop, n_fft = self.win_length, self.hop_length, self.n_fft
        first = {
            "between hops": (n_fft - size) // 2 - (n_fft - hop) // 2,
            "inside": 0,
            "nearest": -((size - hop) // 2),
        }.get(self.frames, (n_fft - size) // 2 - n_fft // 2)
        return int(first)

    def counts(self, lengths: Ints) -> Ints:
        """Return the number of frames in waveforms of the given lengths."""
        return np.where(lengths > 0, np.maximum((lengths + self._surplus) // self.hop_length, 0), 0)

    def count(self, length: int) -> int:
        return max((length + self._surplus) // int(self.hop_length), 0) if length else 0

    @functools.cached_property
    def _surplus(self) -> int:
        hop, n_fft = self.hop_length, self.n_fft
        more = {
            "centred": hop - n_fft % 2,
            "centred but the last": 0,
            "between hops": -((n_fft - hop) % 2),
            "inside": hop - self.win_length,
            "nearest": hop // 2,
        }[self.frames]
        return int(more)


def window_of(recipe: Recipe) -> Floats:
    """Return the window of `win_length` steps, times the recipe's gain."""
    size = recipe.win_length
    hann = np.hanning(size + 1)[:size] if recipe.window == "hann" else np.hanning(size)
    return recipe.gain * (np.abs(hann) ** 0.85 if recipe.window == "povey" else hann)


def filters_of(recipe: Recipe) -> Floats:
    """Return the filters as `[bins up to f_max, n_mels]`. Kaldi's triangles are straight in mels, not in hertz."""
    hertz = np.arange(int(recipe.f_max * recipe.n_fft / recipe.sample_rate) + 1) * recipe.sample_rate / recipe.n_fft
    to_mels, to_hertz = (_to_slaney, _from_slaney) if recipe.filters == "slaney" else (_to_htk, _from_htk)
    corners = np.linspace(to_mels(recipe.f_min), to_mels(recipe.f_max), recipe.n_mels + 2)
    at, corners = (to_mels(hertz), corners) if recipe.filters == "kaldi" else (hertz, to_hertz(corners))
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    triangles: Floats = np.minimum((at[:, None] - low) / (middle - low), (high - at[:, None]) / (high - middle)).clip(0)
    return triangles * 2 / (high - low) if recipe.filters == "slaney" else triangles


# Slaney's scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels to rise 6.4 times.
_LOG_STEP = math.log(6.4) / 27


def _to_slaney(hertz: Any) -> Any:
    return np.minimum(hertz, 1000) * 0.015 + np.log(np.maximum(hertz, 1000) / 1000) / _LOG_STEP


def _from_slaney(mels: Any) -> Any:
    return np.minimum(mels, 15) / 0.015 * np.exp(np.maximum(mels - 15, 0) * _LOG_STEP)


def _to_htk(hertz: Any) -> Any:
    """Return HTK's mels without their constant factor, which cancels."""
    return np.log1p(hertz / 700)


def _from_htk(mels: Any) -> Any:
    return 700 * np.expm1(mels)
