"""Per-utterance normalisation and then SpecAugment, on `x` of shape `[80, T]`, as each loader's user would write it."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import layer_norm

from gpuloader import _runtime
from gpuloader.transforms import Normalize, SpecAugment

_MASKS = SpecAugment("x")
"""The others take their settings from it."""
_EPS = 1e-5
TOLERANCE = 1e-4
"""Each sums in an order of its own, so their values differ by rounding."""


def transform() -> list[Callable[[Any], Any]]:
    """For gpuloader."""
    return [Normalize("x", eps=_EPS), _MASKS]


def one_sample(mel: torch.Tensor) -> torch.Tensor:
    """For torch's loader. Over time, `layer_norm` is this normalisation in one operation."""
    mel = layer_norm(mel, mel.shape[1:], eps=_EPS)
    mask(mel)
    return mel


def mask(mel: torch.Tensor) -> None:
    bands, stretches = spans(*mel.shape)
    for band in bands:
        mel[band] = 0
    for stretch in stretches:
        mel[:, stretch] = 0


def spans(bins: int, steps: int) -> tuple[list[slice], list[slice]]:
    """Random bands of bins, and stretches of steps."""
    bands = [_span(_MASKS.freq_width, bins) for _ in range(_MASKS.freq_masks)]
    return bands, [_span(_longest_stretch(steps), steps) for _ in range(_MASKS.time_masks)]


def most_masked(steps: int) -> tuple[int, int]:
    """How many bins, and how many of these steps, the masks can cover."""
    return _MASKS.freq_masks * _MASKS.freq_width, _MASKS.time_masks * _longest_stretch(steps)


def _span(widest: int, size: int) -> slice:
    width = random.randint(0, widest)
    first = random.randint(0, size - width)
    return slice(first, first + width)


def _longest_stretch(steps: int) -> int:
    return min(_MASKS.time_width, int(steps * _MASKS.time_ratio))


def whole_batch(mels: torch.Tensor, lengths: torch.Tensor) -> None:
    """For the peers on the device. It changes `mels`, which are padded with zeros, in place."""
    _, bins, steps = mels.shape
    lengths = _runtime.move(lengths, mels.device)[:, None, None]
    real, count = torch.arange(steps, device=mels.device) < lengths, lengths.clamp(min=1)
    mels.addcmul_(mels.sum(2, keepdim=True) / count, real.float(), value=-1)
    scale = (mels.square().sum(2, keepdim=True) / count + _EPS).rsqrt_()
    longest = (lengths * _MASKS.time_ratio).floor_().clamp_(max=_MASKS.time_width)
    bands = _covered(_MASKS.freq_masks, _MASKS.freq_width, torch.full_like(lengths, bins), bins)
    stretches = _covered(_MASKS.time_masks, longest, lengths, steps)
    mels.mul_(scale.masked_fill_(bands.mT, 0)).mul_((~stretches).float())


def _covered(spans: int, widest: torch.Tensor | int, sizes: torch.Tensor, places: int) -> torch.Tensor:
    """`[B, 1, places]`: which places lie in a sample's random spans. `sizes` is `[B, 1, 1]`."""
    draws = torch.rand(2, len(sizes), spans, 1, device=sizes.device)
    width = (draws[0] * (widest + 1)).floor_()
    first = (draws[1] * (sizes - width + 1)).floor_()
    place = torch.arange(places, device=sizes.device)
    return ((first <= place) & (place < first + width)).any(1, keepdim=True)


def expected(mels: Sequence[torch.Tensor], found: Mapping[str, Any]) -> list[torch.Tensor]:
    """Each mel normalised, and masked where `found` has whole bands or stretches of zeros within the settings."""
    results = []
    for mel, delivered in zip(mels, found["x"].cpu(), strict=True):
        centred = mel.double() - mel.double().mean(1, keepdim=True)
        result = (centred / (centred.square().mean(1, keepdim=True) + _EPS).sqrt()).float()
        zeros = delivered[:, : mel.shape[1]] == 0
        if zeros.shape == mel.shape:
            bands, stretches = zeros.all(1), zeros.all(0)
            most_bins, most_steps = most_masked(mel.shape[1])
            if bands.sum() <= most_bins:
                result[bands] = 0
            if stretches.sum() <= most_steps:
                result[:, stretches] = 0
        results.append(result)
    return results
