"""How each well-known project computes its log-mels, as one table, and the windows and filters that follow from it."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from gpuloader._errors import DataError, unknown_name
from gpuloader._kernels.audio import Spectrum
from gpuloader._types import Ints
from gpuloader.transforms._waveforms import Edges, Framing

Floats = npt.NDArray[np.float64]
SIZES = ("n_fft", "win_length", "hop_length", "n_mels", "f_min", "f_max")
WHISPER_RATE, WHISPER_STEPS = 16_000, 30 * 16_000
TINY = 1e-30
"""Under a square root it is too small to show, but gives silence a gradient."""
_BANDS = 5


@dataclasses.dataclass(frozen=True)
class Recipe:
    """In the table, a length given as a float is in seconds, and an `f_max` up to 0 counts from half the rate."""

    n_fft: Any
    """None is the window's length, rounded up to a power of two."""
    win_length: Any
    hop_length: Any
    n_mels: int = 80
    f_min: float = 0
    f_max: float = 0
    frames: Literal["centred", "centred but the last", "between hops", "inside", "nearest"] = "centred"
    edges: Edges = "reflect"
    window: Literal["hann", "symmetric hann", "povey"] = "hann"
    filters: Literal["slaney", "htk", "kaldi"] = "slaney"
    gain: float = 1
    emphasis: Literal["waveform", "frame"] | None = None
    """Where pre-emphasis is done. A frame first loses its mean."""
    under_root: float | None = None
    """If set, the filters take the square root of the power plus this."""
    floor: float = 0
    offset: float = 0
    """Added before the logarithm."""
    scaling: Literal["whisper", "each bin"] | None = None
    time_first: bool = False
    sample_rate: int = 0

    @property
    def framing(self) -> Framing:
        """A frame begins where its window does. Where that sits in the FFT changes only the phase."""
        size, hop, n_fft = self.win_length, self.hop_length, self.n_fft
        first = {
            "between hops": (n_fft - size) // 2 - (n_fft - hop) // 2,
            "inside": 0,
            "nearest": -((size - hop) // 2),
        }.get(self.frames, (n_fft - size) // 2 - n_fft // 2)
        extent = WHISPER_STEPS if self.scaling == "whisper" else None
        return Framing(n_fft + (self.emphasis == "frame"), hop, first, self.edges, extent)

    def counts(self, lengths: Ints) -> Ints:
        """The frames in waveforms of these lengths."""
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


_KALDI = Recipe(
    *(None, 0.025, 0.010),
    f_min=20,
    window="povey",
    filters="kaldi",
    emphasis="frame",
    floor=2**-23,
    time_first=True,
)
RECIPES = {
    "tacotron2": Recipe(1024, 1024, 256, f_max=8000, under_root=TINY, floor=1e-5),
    "hifigan": Recipe(1024, 1024, 256, f_max=8000, frames="between hops", under_root=1e-9, floor=1e-5),
    "vits": Recipe(1024, 1024, 256, frames="between hops", under_root=1e-6, floor=1e-5),
    "vocos": Recipe(1024, 1024, 256, 100, filters="htk", under_root=TINY, floor=1e-7),
    "whisper": Recipe(400, 400, 160, frames="centred but the last", floor=1e-10, scaling="whisper"),
    "kaldi": dataclasses.replace(_KALDI, frames="inside", gain=32768),
    "lhotse": dataclasses.replace(_KALDI, frames="nearest", edges="mirror", f_max=-400),
    "nemo": Recipe(
        *(512, 400, 160),
        frames="centred but the last",
        edges="zeros",
        window="symmetric hann",
        emphasis="waveform",
        offset=2**-24,
        scaling="each bin",
    ),
}


def recipe_of(name: str, sample_rate: int, sizes: dict[str, Any]) -> Recipe:
    """A row of the table with the user's sizes, every length in steps, and `f_max` in hertz."""
    if name not in RECIPES:
        raise DataError(unknown_name("recipe", name, RECIPES))
    for size, value in {"sample_rate": sample_rate, **sizes}.items():
        if size not in (*SIZES, "sample_rate"):
            raise DataError(unknown_name("size", size, SIZES))
        in_hertz = size.startswith("f_")
        kinds = (int, float, np.integer, np.floating) if in_hertz else (int, np.integer)
        if (size, value) != ("f_max", None) and not (isinstance(value, kinds) and value >= (size != "f_min")):
            wanted = "a frequency in hertz" if in_hertz else "a positive integer"
            raise DataError(f"{size} must be {wanted}; found {value!r}")
    if name == "whisper" and sample_rate != WHISPER_RATE:
        raise DataError(f"Whisper takes 16 kHz audio, not {sample_rate} Hz. Read the files with sample_rate=16000.")
    row = dataclasses.replace(RECIPES[name], **sizes)
    window, hop = (
        int(n * sample_rate + 1e-6) if type(n) is float else int(n) for n in (row.win_length, row.hop_length)
    )
    if "win_length" not in sizes and RECIPES[name].win_length == RECIPES[name].n_fft:
        window = int(row.n_fft)
    n_fft, f_max = int(row.n_fft or 1 << (window - 1).bit_length()), row.f_max or 0
    f_max = f_max if f_max > 0 else sample_rate / 2 + f_max
    row = dataclasses.replace(row, n_fft=n_fft, win_length=window, hop_length=hop, f_max=f_max, sample_rate=sample_rate)
    _check(row)
    return row


def _check(recipe: Recipe) -> None:
    if not 1 < recipe.win_length <= recipe.n_fft or not recipe.hop_length:
        raise DataError(f"win_length must be from 2 to n_fft, which is {recipe.n_fft}; found {recipe.win_length}")
    if not recipe.f_min < recipe.f_max <= recipe.sample_rate / 2:
        raise DataError(
            f"the filters run from {recipe.f_min:g} to {recipe.f_max:g} Hz, but audio at {recipe.sample_rate} Hz has "
            f"nothing above {recipe.sample_rate / 2:g}. Pass an f_max up to that, and above f_min."
        )
    # Kaldi's makers allow empty filters, and AST and BEATs were trained with one.
    if recipe.filters != "kaldi" and (empty := int((~filters_of(recipe).any(0)).sum())):
        raise DataError(
            f"{empty} of the {recipe.n_mels} filters fall between the bins of an FFT of {recipe.n_fft}, and would be "
            "empty. Pass a lower n_mels, or a higher n_fft."
        )


def window_of(recipe: Recipe) -> Floats:
    """Filled out to the FFT's size. Pre-emphasis within a frame uses up its first step, where a window is 0 anyway."""
    size = recipe.win_length
    hann = np.hanning(size + 1)[:size] if recipe.window == "hann" else np.hanning(size)
    window = (np.abs(hann) ** 0.85 if recipe.window == "povey" else hann)[recipe.emphasis == "frame" :]
    return recipe.gain * np.pad(window, (0, recipe.n_fft - len(window)))


def filters_of(recipe: Recipe) -> Floats:
    """`[bins, n_mels]`, for the FFT's bins up to `f_max`. Kaldi's triangles are straight in mels, not in hertz."""
    hertz = np.arange(int(recipe.f_max * recipe.n_fft / recipe.sample_rate) + 1) * recipe.sample_rate / recipe.n_fft
    to_mels, to_hertz = (_to_slaney, _from_slaney) if recipe.filters == "slaney" else (_to_htk, _from_htk)
    corners = np.linspace(to_mels(recipe.f_min), to_mels(recipe.f_max), recipe.n_mels + 2)
    at, corners = (to_mels(hertz), corners) if recipe.filters == "kaldi" else (hertz, to_hertz(corners))
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    triangles: Floats = np.minimum((at[:, None] - low) / (middle - low), (high - at[:, None]) / (high - middle)).clip(0)
    return triangles * 2 / (high - low) if recipe.filters == "slaney" else triangles


@functools.lru_cache(maxsize=64)
def bands_of(recipe: Recipe) -> list[tuple[slice, slice]]:
    """Runs of filters, after the bins that each run covers. Multiplying only these skips most of the zeros."""
    filters, size = filters_of(recipe), -(-recipe.n_mels // _BANDS)
    runs = [slice(first, first + size) for first in range(0, recipe.n_mels, size)]
    covered = [np.flatnonzero(filters[:, run].any(1)).tolist() or [0] for run in runs]
    return [(slice(bins[0], bins[-1] + 1), run) for bins, run in zip(covered, runs, strict=True)]


@functools.lru_cache(maxsize=64)
def spectrum_of(recipe: Recipe) -> Spectrum:
    """The recipe as the kernels take it. Their frames keep the first step that pre-emphasis uses up."""
    _, hop, first, edges, extent = recipe.framing
    return Spectrum(
        window=np.roll(window_of(recipe), recipe.emphasis == "frame"),
        filters=filters_of(recipe),
        size=recipe.win_length,
        hop=hop,
        first=first,
        edges=edges,
        extent=extent or 0,
        emphasis=recipe.emphasis,
        under_root=recipe.under_root,
        floor=recipe.floor,
        offset=recipe.offset,
        time_first=recipe.time_first,
        as_whisper=recipe.scaling == "whisper",
    )


# Slaney's scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels to rise 6.4 times.
_LOG_STEP = math.log(6.4) / 27


def _to_slaney(hertz: Any) -> Any:
    return np.minimum(hertz, 1000) * 0.015 + np.log(np.maximum(hertz, 1000) / 1000) / _LOG_STEP


def _from_slaney(mels: Any) -> Any:
    return np.minimum(mels, 15) / 0.015 * np.exp(np.maximum(mels - 15, 0) * _LOG_STEP)


def _to_htk(hertz: Any) -> Any:
    """Its constant factor is left out, since it cancels."""
    return np.log1p(hertz / 700)


def _from_htk(mels: Any) -> Any:
    return 700 * np.expm1(mels)
