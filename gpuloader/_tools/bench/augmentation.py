"""Normalising each `[80, T]` mel and then applying SpecAugment, as each loader's user would write it."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import layer_norm

from gpuloader import _runtime
from gpuloader.transforms import Normalize, SpecAugment

_MASKS = SpecAugment("x")
"""gpuloader's transform, whose settings the peers follow."""
EPS = 1e-5


def transform() -> list[Callable[[Any], Any]]:
    """Return gpuloader's transforms."""
    return [Normalize("x", eps=EPS), _MASKS]


def one_sample(mel: torch.Tensor) -> torch.Tensor:
    """Normalise and mask one mel, for torch's collate. Over time, `layer_norm` normalises in one operation."""
    mel = layer_norm(mel, mel.shape[1:], eps=EPS)
    mask(mel)
    return mel


def mask(mel: torch.Tensor) -> None:
    bands, stretches = spans(*mel.shape)
    for band in bands:
        mel[band] = 0
    for stretch in stretches:
        mel[:, stretch] = 0


def spans(bins: int, steps: int) -> tuple[list[slice], list[slice]]:
    """Draw the bands of bins and the stretches of steps to mask."""
    bands = [_span(_MASKS.freq_width, bins) for _ in range(_MASKS.freq_masks)]
    return bands, [_span(_longest_stretch(steps), steps) for _ in range(_MASKS.time_masks)]


def most_masked(steps: int) -> tuple[int, int]:
    """Return how many bins, and how many of these steps, the masks can cover."""
    return _MASKS.freq_masks * _MASKS.freq_width, _MASKS.time_masks * _longest_stretch(steps)


def _span(widest: int, size: int) -> slice:
    width = random.randint(0, widest)
    first = random.randint(0, size - width)
    return slice(first, first + width)


def _longest_stretch(steps: int) -> int:
    return min(_MASKS.time_width, int(steps * _MASKS.time_ratio))


def whole_batch(mels: torch.Tensor, lengths: torch.Tensor) -> None:
    """Normalise and mask a zero-padded batch in place, for the peers that keep their data on the device."""
    _, bins, steps = mels.shape
    lengths = _runtime.move(lengths, mels.device)[:, None, None]
    real, count = torch.arange(steps, device=mels.device) < lengths, lengths.clamp(min=1)
    mels.addcmul_(mels.sum(2, keepdim=True) / count, real.float(), value=-1)
    scale = (mels.square().sum(2, keepdim=True) / count + EPS).rsqrt_()
    longest = (lengths * _MASKS.time_ratio).floor_().clamp_(max=_MASKS.time_width)
    bands = _covered(_MASKS.freq_masks, _MASKS.freq_width, torch.full_like(lengths, bins), bins)
    stretches = _covered(_MASKS.time_masks, longest, lengths, steps)
    mels.mul_(scale.masked_fill_(bands.mT, 0)).mul_((~stretches).float())


def _covered(spans: int, widest: torch.Tensor | int, sizes: torch.Tensor, places: int) -> torch.Tensor:
    """Draw spans for each sample, and return `[B, 1, places]`, true inside them. `sizes` is `[B, 1, 1]`."""
    draws = torch.rand(2, len(sizes), spans, 1, device=sizes.device)
    width = (draws[0] * (widest + 1)).floor_()
    first = (draws[1] * (sizes - width + 1)).floor_()
    place = torch.arange(places, device=sizes.device)
    return ((first <= place) & (place < first + width)).any(1, keepdim=True)
