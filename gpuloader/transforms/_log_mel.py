"""`LogMel`: one implementation of every recipe."""

import functools
import math
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Geometry
from gpuloader._errors import DataError, naming
from gpuloader._field import Field
from gpuloader._kernels import audio
from gpuloader._kernels.features import UNBIASED_STATISTICS, Features, Statistics
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._types import Ints
from gpuloader.transforms._recipes import (
    TINY,
    WHISPER_RATE,
    WHISPER_STEPS,
    Recipe,
    bands_of,
    filters_of,
    recipe_of,
    spectrum_of,
    window_of,
)
from gpuloader.transforms._waveforms import Waveforms, constant

_NEMO_EPS = 1e-5
_EMPHASIS = 0.97


class LogMel(Op):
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
    _takes_waveforms = True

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
            recipe_of(*self._arguments)
            if not (isinstance(out, str) and out):
                raise DataError(f"out must be a name for the spectrogram; found {out!r}")

    @functools.cached_property
    def _recipe(self) -> Recipe:
        return recipe_of(*self._arguments)

    @functools.cached_property
    def _stored_as(self) -> Field:  # type: ignore[override]
        """Whisper's model takes the padding too, so that is stored."""
        axis = int(not self._recipe.time_first)
        return Field() if self._recipe.scaling == "whisper" else Field(axis=axis, pad_value=self._pad_value)

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        recipe = self._recipe
        if spec.sample_rate and spec.sample_rate != recipe.sample_rate:
            fix = f"Make them agree, as with read(..., sample_rate={recipe.sample_rate})."
            if spec.name.rpartition(".")[2] == "array":
                fix += " If it is a cell's array, resample it with map, which must also return the new sampling_rate."
            raise DataError(
                f"field {spec.name!r} was recorded at {spec.sample_rate:,} Hz, but its sample_rate is "
                f"{recipe.sample_rate:,}. {fix}"
            )
        if recipe.scaling == "whisper" and spec.longest > WHISPER_STEPS:
            raise DataError(
                f"{spec.longest_sample()} lasts {spec.longest / WHISPER_RATE:.2f} s in field {spec.name!r}, but "
                "Whisper takes at most 30. Split the clip, crop it, or leave it out with a Subset."
            )
        return spec._replace(
            geometry=self._geometry(spec.geometry), sample_rate=None, longest=recipe.count(spec.longest)
        )

    def _geometry(self, source: Geometry) -> Geometry:
        recipe, few_widths = self._recipe, source.few_widths or source.pad_to is not None
        options: dict[str, Any] = {"step_shape": (recipe.n_mels,), "pad_value": repr(self._pad_value)}
        return Geometry(0, 1 if recipe.time_first else 2, few_widths=few_widths, **options)

    def _apply(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        recipe, lengths, device, geometry = (
            self._recipe,
            seq.host_lengths,
            seq.values.device,
            self._geometry(seq.geometry),
        )
        counts = computed = recipe.counts(lengths)
        # From the padded length, so that waveforms of few shapes give spectrograms of as few.
        width = recipe.count(int(lengths.max(initial=0)) if seq.geometry.batch_axis is None else seq.width)
        if recipe.scaling == "whisper":  # Only the frames that touch a waveform are computed, as the rest are silent.
            width = WHISPER_STEPS // recipe.hop_length
            computed = np.minimum(-((recipe.framing.first - lengths) // recipe.hop_length), width) * (lengths > 0)

        if waves.suits_kernels(seq) and audio.has_fft(recipe.n_fft, device) and 0 < width * recipe.n_mels < 2**31:
            shape = (width, recipe.n_mels) if recipe.time_first else (recipe.n_mels, width)
            mels = self._empty((len(lengths), *shape), device)
            pad = math.log(recipe.floor) if recipe.scaling == "whisper" else self._pad_value
            audio.log_mel(queue, waves.waves_of(seq, queue), spectrum_of(recipe), mels, computed, pad)
            if recipe.scaling == "each bin":
                Features(mels, geometry, counts, None, Statistics(UNBIASED_STATISTICS, _NEMO_EPS)).add_to(queue)
            return Seq(mels, counts, geometry, is_owned=True)

        waveforms = Waveforms.of(seq, queue, self._empty)
        with torch.autocast(device.type, enabled=False):
            if recipe.scaling == "whisper":
                mels = _as_whisper_does(recipe, waveforms, computed, width).mT
            elif recipe.scaling == "each bin":
                mels = _standardised(_log_mels(recipe, waveforms, counts, width, 0), counts, self._pad_value)
            else:
                mels = _log_mels(recipe, waveforms, counts, width, self._pad_value)
        return Seq(mels.movedim(1, geometry.time_axis or 0).contiguous(), counts, geometry)


# ---- The torch form ----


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
    count = len(frames)
    if frames.is_cuda:
        frames = torch.nn.functional.pad(frames, (0, 0, 0, audio.few_sizes(count) - count))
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
    standardised = centred / ((variance + TINY).sqrt() + _NEMO_EPS)
    return standardised.masked_fill_(~real, pad) if pad else standardised


def _as_whisper_does(recipe: Recipe, waveforms: Waveforms, touching: Ints, width: int) -> torch.Tensor:
    """`[B, n_mels, width]`. The frames past those `touching` a waveform are silent."""
    heard = _log_mels(recipe, waveforms, touching, int(touching.max(initial=1)), math.log(recipe.floor))
    heard = heard.div_(math.log(10)).mT
    lowest = (heard.amax((1, 2), keepdim=True) - 8).clamp(min=math.log10(recipe.floor))
    silence = ((lowest + 4) / 4).expand(-1, recipe.n_mels, width - heard.shape[2])
    return torch.cat([torch.maximum(heard, lowest).add_(4).div_(4).contiguous(), silence], 2)
