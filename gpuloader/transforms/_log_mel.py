"""`LogMel`: one implementation of every recipe."""

import math
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError, naming
from gpuloader._field import Field
from gpuloader._pipeline.transforming import BuiltInTransform
from gpuloader._types import Ints
from gpuloader.transforms._recipes import (
    TINY,
    WHISPER_RATE,
    WHISPER_STEPS,
    Recipe,
    bands_of,
    filters_of,
    recipe_of,
    window_of,
)
from gpuloader.transforms._sequence import WaveformField
from gpuloader.transforms._waveforms import Waveforms, constant

_EMPHASIS = 0.97


class LogMel(BuiltInTransform):
    """Adds a log-mel spectrogram and its lengths. Each utterance's frames equal those of that utterance alone.

    The result is float32, padded on the right: `[B, T, n_mels]` for Kaldi's and Lhotse's recipes, and else
    `[B, n_mels, T]`. Whisper's always has the 3,000 frames that the model takes, with true lengths beside them.

    Args:
        recipe: `"tacotron2"`, `"hifigan"`, `"vits"`, `"vocos"`, `"whisper"`, `"kaldi"`, `"lhotse"` or `"nemo"`.
        sample_rate: That of the waveforms, whose values run from -1 to 1.
        field: The waveforms' name, or their position.
        out: The spectrogram's name.
        pad_value: What its padding holds. Whisper's holds the features of silence instead.
        sizes: Any of `n_fft`, `win_length`, `hop_length`, `n_mels`, `f_min` and `f_max`, in place of the recipe's.
    """

    __module__ = "gpuloader.transforms"

    def __init__(
        self,
        recipe: str,
        *,
        sample_rate: int,
        field: str | int = "audio",
        out: str = "mel",
        pad_value: float = 0.0,
        **sizes: float | None,
    ) -> None:
        self._arguments = recipe, sample_rate, sizes
        self._field, self._out, self._pad_value = field, out, float(pad_value)
        with naming("LogMel"):
            self._recipe = recipe_of(*self._arguments)
            if not (isinstance(out, str) and out):
                raise DataError(f"out must be a name for the spectrogram; found {out!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_recipe"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _recipe=recipe_of(*state["_arguments"]))

    def _apply(self, batch: Any, owned: bool) -> Any:
        field, recipe = WaveformField(batch, self._field, "LogMel", owned), self._recipe
        if owned:
            field.warn_unless_at(self._arguments[1], "its sample_rate")
        waveforms = Waveforms.of(field, "LogMel")
        counts, time_axis = recipe.counts(waveforms.lengths), 1 if recipe.time_first else 2
        with torch.autocast(waveforms.device.type, enabled=False):
            if recipe.scaling == "whisper":
                mels, stored_as = _as_whisper_does(recipe, waveforms, field.name), Field()
            else:
                # From the padded length, so that waveforms of few shapes give spectrograms of as few.
                packed = field.layout.batch_axis is None
                steps = waveforms.lengths.max(initial=0) if packed else field.tensor.shape[field.layout.time_axis or 0]
                width = int(recipe.counts(np.array(steps)))
                if recipe.scaling == "each bin":
                    mels = _standardised(_log_mels(recipe, waveforms, counts, width, 0), counts, self._pad_value)
                else:
                    mels = _log_mels(recipe, waveforms, counts, width, self._pad_value)
                mels = mels.movedim(1, time_axis).contiguous()
                stored_as = Field(axis=time_axis - 1, pad_value=self._pad_value)
        return field.beside(self._out, mels, time_axis, counts, stored_as)


def _log_mels(recipe: Recipe, waveforms: Waveforms, counts: Ints, width: int, pad: float) -> torch.Tensor:
    """`[B, width, n_mels]`. No work is done for the padding."""
    if recipe.emphasis == "waveform":
        waveforms = _emphasised(waveforms)
    mels = waveforms.values.new_full((len(counts) * width, recipe.n_mels), pad)
    window, filters = (constant(make, recipe, waveforms.device) for make in (window_of, filters_of))
    bands = [(bins, filters[bins, chosen]) for bins, chosen in bands_of(recipe)]
    for frames, rows in waveforms.frames(recipe.framing, counts, np.arange(len(counts)) * width):
        if recipe.emphasis == "frame":
            mean = frames[:, : recipe.win_length].mean(1, keepdim=True)
            frames = frames[:, 1:].sub(frames[:, :-1], alpha=_EMPHASIS).sub_(mean, alpha=1 - _EMPHASIS)
        parts = torch.view_as_real(_fft(frames.mul_(window)))[:, : len(filters)]
        spectrum = torch.add(*(parts * parts).unbind(2))
        if recipe.under_root is not None:
            spectrum = spectrum.add_(recipe.under_root).sqrt_()
        energies = torch.cat([spectrum[:, bins] @ band for bins, band in bands], 1)
        energies = energies.clamp_(min=recipe.floor) if recipe.floor else energies.add_(recipe.offset)
        mels.index_copy_(0, rows, energies.log_())
    return mels.view(len(counts), width, recipe.n_mels)


def _fft(frames: torch.Tensor) -> torch.Tensor:
    """cuFFT makes a plan for each number of frames, slowly, so on a GPU that is rounded up to one of few."""
    count = len(frames)
    if frames.is_cuda:
        more = -count % (1 << max(count.bit_length() - 4, 6))
        frames = torch.nn.functional.pad(frames, (0, 0, 0, more))
    spectra: torch.Tensor = torch.fft.rfft(frames)
    return spectra[:count]


def _emphasised(waveforms: Waveforms) -> Waveforms:
    values, starts, lengths = waveforms
    emphasised = values.clone()
    emphasised[1:].sub_(values[:-1], alpha=_EMPHASIS)
    firsts = _runtime.send(starts[lengths > 0], values.device)
    return Waveforms(emphasised.index_copy_(0, firsts, values.index_select(0, firsts)), starts, lengths)


def _standardised(mels: torch.Tensor, counts: Ints, pad: float) -> torch.Tensor:
    """As NeMo does, by each bin's mean and unbiased deviation. `mels` is padded with zeros. One frame becomes zeros."""
    count = _runtime.send(counts, mels.device)[:, None, None]
    real = torch.arange(mels.shape[1], device=mels.device)[:, None] < count
    centred = mels.addcmul(mels.sum(1, keepdim=True) / count.clamp(min=1), real.float(), value=-1)
    variance = centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
    standardised = centred / ((variance + TINY).sqrt() + 1e-5)
    return standardised.masked_fill_(~real, pad) if pad else standardised


def _as_whisper_does(recipe: Recipe, waveforms: Waveforms, name: str) -> torch.Tensor:
    """`[B, n_mels, 3000]`. Only the frames that touch a waveform are computed, as the rest are silent."""
    lengths, framing, width = waveforms.lengths, recipe.framing, WHISPER_STEPS // recipe.hop_length
    if lengths.max(initial=0) > WHISPER_STEPS:
        raise DataError(
            f"LogMel: row {lengths.argmax()} of field {name!r} lasts {lengths.max() / WHISPER_RATE:.2f} s, but Whisper "
            "takes at most 30. Split the clip, or leave it out with a Subset."
        )
    touching = np.minimum(-((framing.first - lengths) // framing.hop), width) * (lengths > 0)
    heard = _log_mels(recipe, waveforms, touching, int(touching.max(initial=1)), math.log(recipe.floor))
    heard = heard.div_(math.log(10)).mT
    lowest = (heard.amax((1, 2), keepdim=True) - 8).clamp(min=math.log10(recipe.floor))
    silence = ((lowest + 4) / 4).expand(-1, recipe.n_mels, width - heard.shape[2])
    return torch.cat([torch.maximum(heard, lowest).add_(4).div_(4).contiguous(), silence], 2)
