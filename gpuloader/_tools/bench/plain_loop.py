"""References for the audio transforms, in float64 and by their definitions, with no thought for speed."""

from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from numpy.lib.stride_tricks import sliding_window_view

from gpuloader._tools.bench.augmentation import EPS
from gpuloader._tools.bench.chain import EMPHASIS, Chain

Floats = npt.NDArray[np.float64]


def played(wave: Floats, speed: float) -> Floats:
    """Resample by the ideal filter, through one FFT of the whole clip. Some silence follows the result."""
    old, new = Fraction(speed).limit_denominator(100).as_integer_ratio()
    blocks = 1 << (len(wave) // old + 100).bit_length()
    return np.fft.irfft(np.fft.rfft(wave, blocks * old), blocks * new) / speed


def with_noise(wave: Floats, period: Any, snr_db: float) -> Floats:
    noise = np.resize(period, len(wave))
    result: Floats = wave + noise * np.linalg.norm(wave) / np.linalg.norm(noise) / 10 ** (snr_db / 20)
    return result


def log_mel(chain: Chain, wave: Floats) -> Floats:
    """Return `[T, bins]`, by Kaldi's recipe or else by Tacotron2's."""
    recipe, filters = chain.recipe, chain.filters
    size, hop = recipe.win_length, recipe.hop_length
    if chain.name == "kaldi":
        frames = sliding_window_view(wave * 32768, size)[::hop]
        frames = frames - frames.mean(1, keepdims=True)
        frames = (frames - EMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])) * np.hanning(size) ** 0.85
    else:
        frames = sliding_window_view(np.pad(wave, size // 2, "reflect"), size)[::hop] * np.hanning(size + 1)[:-1]
    spectrum = np.abs(np.fft.rfft(frames, recipe.n_fft)[:, : len(filters)]) ** (2 if chain.name == "kaldi" else 1)
    result: Floats = np.log(np.maximum(spectrum @ filters, recipe.floor))
    return result


def normalised(mel: torch.Tensor) -> torch.Tensor:
    """Return `[T, bins]` with each bin at mean 0 and variance 1."""
    centred = mel.double() - mel.double().mean(0)
    return (centred / (centred.square().mean(0) + EPS).sqrt()).float()
