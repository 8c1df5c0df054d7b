"""The `collate_fn` that a speed-minded user would give torch's loader: soxr, numpy and `torch.stft` on each clip."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.nn.functional import batch_norm, pad
from torch.nn.utils.rnn import pad_sequence

from gpuloader._tools.bench import augmentation
from gpuloader._tools.bench.chain import EMPHASIS, Chain, Wave

_LOBES = 16
_WHISPER_FRAMES = 3000


class Collate:
    """Turns clips into `mel` and `mel_lengths`. It pads time first, and leaves bins first as a transposed view."""

    def __init__(self, chain: Chain, clips: Sequence[torch.Tensor]) -> None:
        self._chain, self._recipe = chain, chain.recipe
        self._noise = chain.augmentation.noise(clips) if chain.augmentation else []
        self._resampled = by_soxr if importlib.util.find_spec("soxr") else by_matrix
        window = chain.window[chain.recipe.emphasis == "frame" :]  # Pre-emphasis uses up a step.
        self._window = torch.from_numpy(np.pad(window, (0, chain.recipe.n_fft - len(window)))).float()
        self._filters = torch.from_numpy(chain.filters).float()
        matrix = f"a matrix product with a sinc of {_LOBES} lobes, as soxr is not installed"
        resampler = "soxr at medium quality" if self._resampled is by_soxr else matrix
        note = f"torch's collate resamples by {resampler}, and leaves each frame's mean in."
        self.note = note if chain.augmentation else None

    def __call__(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        one = self._augmented if self._chain.augmentation else self._log_mel
        mels = [one(sample["audio"].numpy()) for sample in samples]
        lengths = torch.tensor([len(mel) for mel in mels])
        if self._recipe.scaling == "whisper":  # The silence up to 30 s is filled in, not computed.
            mels = [pad(mel, (0, 0, 0, _WHISPER_FRAMES - len(mel)), value=float(mel.max()) - 2) for mel in mels]
        padded = pad_sequence(mels, batch_first=True)
        return {"mel": padded.movedim(1, 1 + self._chain.time_axis), "mel_lengths": lengths}

    def _augmented(self, wave: Wave) -> torch.Tensor:
        assert self._chain.augmentation is not None
        speed, recording, start, level = self._chain.augmentation.draw(self._noise)
        if speed != 1:
            wave = self._resampled(wave, speed)
        if recording >= 0:
            wave = mixed(wave, self._noise[recording][start : start + len(wave)], level)
        mel = _standardised(self._log_mel(wave))
        augmentation.mask(mel.T)
        return mel

    def _log_mel(self, wave: Wave) -> torch.Tensor:
        """Return `[T, bins]`. `torch.stft` cannot take each frame's mean out, and the whole wave is pre-emphasised."""
        recipe = self._recipe
        wave = self._with_edges(_emphasised(wave) if recipe.emphasis == "waveform" else wave)
        framed = torch.from_numpy(_emphasised(wave)[1:] if recipe.emphasis == "frame" else wave)
        spectrum = torch.stft(
            framed, recipe.n_fft, recipe.hop_length, window=self._window, center=False, return_complex=True
        ).T[:, : len(self._filters)]
        # torch's complex `abs`, and its sum over the two parts, are each several times slower than these.
        if recipe.under_root and recipe.under_root < 1e-20:
            energy = torch.from_numpy(np.abs(spectrum.numpy()))
        else:
            squares = torch.view_as_real(spectrum).square_()
            energy = squares[..., 0] + squares[..., 1]
            energy = energy.add_(recipe.under_root).sqrt_() if recipe.under_root else energy
        mel = energy @ self._filters
        mel = (mel.add_(recipe.offset) if recipe.offset else mel.clamp_(min=recipe.floor)).log_()
        if recipe.scaling == "whisper":
            return mel.clamp_(min=float(mel.max()) - 8 * math.log(10)).mul_(0.25 / math.log(10)).add_(1)
        return _standardised(mel) if recipe.scaling else mel

    def _with_edges(self, wave: Wave) -> Wave:
        """Pad or cut a wave to run from where the first frame's window begins to where the last frame's FFT ends."""
        size, hop, n_fft = self._recipe.win_length, self._recipe.hop_length, self._recipe.n_fft
        before, frames = {
            "centred": (size // 2, 1 + len(wave) // hop),
            "centred but the last": (size // 2, len(wave) // hop),
            "between hops": ((size - hop) // 2, len(wave) // hop),
            "nearest": ((size - hop) // 2, (len(wave) + hop // 2) // hop),
            "inside": (0, 1 + (len(wave) - size) // hop),
        }[self._recipe.frames]
        total = (frames - 1) * hop + n_fft + (self._recipe.emphasis == "frame")  # Pre-emphasis uses up a step.
        mode: Any = {"reflect": "reflect", "mirror": "symmetric", "zeros": "constant"}[self._recipe.edges]
        edges = before, max(0, total - before - len(wave))
        return (np.pad(wave, edges, mode) if any(edges) else wave)[:total]


def mixed(wave: Wave, noise: Wave, level: float) -> Wave:
    """Add noise at `level`. It uses torch, since numpy's dot product may start threads in every worker."""
    signal, added = torch.from_numpy(wave), torch.from_numpy(noise)
    return signal.add(added, alpha=level * math.sqrt(float(signal @ signal) / float(added @ added))).numpy()


def _emphasised(wave: Wave) -> Wave:
    signal = torch.from_numpy(wave)
    result = torch.empty_like(signal)
    result[0] = signal[0]
    torch.sub(signal[1:], signal[:-1], alpha=EMPHASIS, out=result[1:])
    return result.numpy()


def _standardised(mel: torch.Tensor) -> torch.Tensor:
    """Normalise `[T, bins]` over time, which `batch_norm` does in one operation."""
    return batch_norm(mel, None, None, training=True, eps=augmentation.EPS) if len(mel) > 1 else torch.zeros_like(mel)


def by_soxr(wave: Wave, speed: float) -> Wave:
    """Resample at medium quality, which is the nearest to `SpeedPerturb`'s filter, and less work than the default."""
    import soxr

    result: Wave = soxr.resample(wave, speed, 1, "MQ")
    return result


def by_matrix(wave: Wave, speed: float) -> Wave:
    """Resample without soxr, by a sinc of few lobes under a Hann window, as one matrix product."""
    matrix, hop, reach = _polyphase(speed)
    length = round(len(wave) / speed)
    frames = -(-length // matrix.shape[1])
    padded = pad(torch.from_numpy(wave), (reach, frames * hop + reach - len(wave)))
    return (padded.unfold(0, len(matrix), hop) @ matrix).view(-1)[:length].numpy()


@functools.cache
def _polyphase(speed: float) -> tuple[torch.Tensor, int, int]:
    """Return the matrix from old steps to new, its hop in old steps, and how many steps it reaches back."""
    hop, new = (8 * each for each in Fraction(speed).limit_denominator(100).as_integer_ratio())
    band = min(1, 1 / speed)
    reach = math.ceil(_LOBES / band)
    lobes = (band * (np.arange(-reach, hop + reach)[:, None] - np.arange(new) * speed)).clip(-_LOBES, _LOBES)
    return torch.from_numpy(band * np.sinc(lobes) * np.cos(np.pi * lobes / (2 * _LOBES)) ** 2).float(), hop, reach
