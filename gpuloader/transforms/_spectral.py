"""`LogMel` and `Spectrogram`, and the one implementation of every recipe that both use."""

import functools
import math
from typing import Any

import numpy as np
import torch

from gpuloader._batch import Geometry
from gpuloader._errors import DataError, naming
from gpuloader._field import Field
from gpuloader._kernels import mel
from gpuloader._kernels.features import UNBIASED_STATISTICS, Features, Statistics
from gpuloader._kernels.recipe import Recipe, filters_of, window_of
from gpuloader._kernels.stages import Queue, constant
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.padding import real_steps
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._ops.waves import waves_of
from gpuloader._types import Ints
from gpuloader.transforms._frames import Framing, map_frames
from gpuloader.transforms._recipes import TINY, recipe_of

_NEMO_EPS = 1e-5
_EMPHASIS = 0.97


class SpectralOp(KernelOp):
    """An op that adds a recipe's log-mels, or its spectrum before the filters."""

    _takes_waveforms, _reads_padding = True, False

    def __init__(self, field: str | int, out: str, pad_value: float, *arguments: Any) -> None:
        """Check the arguments. The last ones are those of `recipe_of`."""
        self.field, self._out, self._pad_value, self._arguments = field, out, float(pad_value), arguments
        self._require(isinstance(out, str) and out, "out", "a name for the spectrogram", out)
        with naming(type(self).__name__):
            _ = self._recipe

    @functools.cached_property
    def _recipe(self) -> Recipe:
        return recipe_of(*self._arguments)

    @functools.cached_property
    def _stored_as(self) -> Field:  # type: ignore[override]
        if self._recipe.scaling == "whisper":  # The model takes the padding too, so that is stored.
            return Field()
        return Field(axis=int(not self._recipe.time_first), pad_value=self._pad_value, mask=self._mask)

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
        if recipe.extent and spec.longest > recipe.extent:
            raise DataError(
                f"{spec.longest_sample()} lasts {spec.longest / recipe.sample_rate:.2f} s in field {spec.name!r}, but "
                "Whisper takes at most 30. Split the clip, crop it, or leave it out with a Subset."
            )
        geometry = self._geometry(spec.geometry)
        return spec._replace(geometry=geometry, sample_rate=None, longest=recipe.count(spec.longest))

    def _geometry(self, source: Geometry) -> Geometry:
        recipe, few_widths = self._recipe, source.few_widths or source.pad_to is not None
        time_axis, pad = 1 if recipe.time_first else 2, repr(self._pad_value)
        return Geometry(0, time_axis, step_shape=(recipe.n_mels,), pad_value=pad, few_widths=few_widths)

    def _frames(self, seq: Seq) -> tuple[Ints, Ints, int]:
        """Return each sample's real frames, the frames to compute for it, and the size of the result's time axis."""
        recipe, lengths = self._recipe, seq.host_lengths
        counts = recipe.counts(lengths)
        if recipe.scaling == "whisper":  # Only the frames that touch a waveform are computed, as the rest are silent.
            width = recipe.extent // recipe.hop_length
            return counts, np.minimum(-((recipe.first - lengths) // recipe.hop_length), width) * (lengths > 0), width
        # From the padded length, so that waveforms of few shapes give spectrograms of as few.
        longest = int(lengths.max(initial=0)) if seq.geometry.batch_axis is None else seq.width
        return counts, counts, recipe.count(longest)

    def _suits_kernel(self, seq: Seq) -> bool:
        recipe = self._recipe
        fits = recipe.count(recipe.extent or seq.width) * recipe.n_mels < 2**31
        return fits and super()._suits_kernel(seq) and mel.has_fft(recipe.n_fft, seq.values.device)

    def _enqueue(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        recipe, geometry, (counts, computed, width) = self._recipe, self._geometry(seq.geometry), self._frames(seq)
        shape = (width, recipe.n_mels) if recipe.time_first else (recipe.n_mels, width)
        mels = self._empty((len(counts), *shape), seq.values.device)
        if width:
            pad = math.log(recipe.floor) if recipe.scaling == "whisper" else self._pad_value
            mel.log_mel(queue, waves_of(seq), recipe, mels, computed, pad)
        if width and recipe.scaling == "each bin":
            Features(mels, geometry, counts, None, Statistics(UNBIASED_STATISTICS, _NEMO_EPS)).add_to(queue)
        return Seq(mels, counts, geometry, is_owned=True)

    def _apply(self, seq: Seq, draws: Any) -> Seq:
        recipe, geometry, (counts, computed, width) = self._recipe, self._geometry(seq.geometry), self._frames(seq)
        waveforms, pad = seq.tensor, math.log(recipe.floor) if recipe.scaling == "whisper" else self._pad_value
        if recipe.emphasis == "waveform":
            waveforms = waveforms.clone()
            waveforms[:, 1:].sub_(seq.tensor[:, :-1], alpha=_EMPHASIS)
        framing = Framing(recipe.n_fft, recipe.hop_length, recipe.first, recipe.edges, recipe.extent)
        heard = min(int(computed.max(initial=0)) + 1, width) if recipe.scaling == "whisper" else width
        mels = waveforms.new_full((len(counts), heard, recipe.n_mels), 0 if recipe.scaling == "each bin" else pad)
        window, bands = constant(_padded_window, recipe, waveforms.device), []
        if recipe.filters:
            filters, runs = constant(filters_of, recipe, window.device), _bands_of(recipe, 5 if window.is_cpu else 1)
            bands = [(bins, filters[bins, run]) for bins, run in runs]
        features = functools.partial(_features, recipe, window, bands)
        mels = map_frames(features, waveforms, seq.host_lengths, framing, computed, mels)
        if recipe.scaling == "whisper":
            decades = mels.div_(math.log(10)).mT
            scaled = torch.maximum(decades, decades.amax((1, 2), keepdim=True) - 8).add_(4).div_(4)
            mels = torch.cat([scaled.contiguous(), scaled[..., -1:].expand(-1, -1, width - heard)], 2).mT  # Silence.
        elif recipe.scaling == "each bin":
            mels = _standardised(mels, real_steps(counts, mels), pad)
        return Seq(mels.movedim(1, geometry.time_axis or 0).contiguous(), counts, geometry)


class LogMel(SpectralOp):
    """Adds a log-mel spectrogram and its lengths. Each utterance's frames equal those of that utterance alone.

    The result is float32, padded on the right: `[B, T, n_mels]` for Kaldi's and Lhotse's recipes, and else
    `[B, n_mels, T]`. Whisper's always has the 3,000 frames that the model takes, with true lengths beside them.

    Args:
        recipe: `"tacotron2"`, `"hifigan"`, `"vits"`, `"vocos"`, `"whisper"`, `"kaldi"`, `"lhotse"` or `"nemo"`.
        sample_rate: The sample rate of the waveforms, whose values run from -1 to 1.
        field: The name or position of the waveforms.
        out: The name of the spectrogram.
        pad_value: What the spectrogram's padding holds. Whisper's holds the features of silence instead.
        mask: Whether to add `<out>_mask`, which is true on the real frames, or a name for that mask.
        sizes: Any of `n_fft`, `win_length`, `hop_length`, `n_mels`, `f_min` and `f_max`, in place of the recipe's.
    """

    def __init__(
        self,
        recipe: str,
        *,
        sample_rate: int,
        field: str | int = "audio",
        out: str = "mel",
        pad_value: float = 0.0,
        mask: bool | str = False,
        **sizes: float | None,
    ) -> None:
        super().__init__(field, out, pad_value, recipe, sample_rate, sizes)
        is_name = isinstance(mask, str) and mask not in ("", out, f"{out}_lengths")
        self._require(is_name or isinstance(mask, bool), "mask", "True, False or a name of its own", mask)
        self._mask = f"{out}_mask" if mask is True else mask or None


class Spectrogram(SpectralOp):
    """Adds the linear spectrogram that a recipe's mel filters would take, and its lengths. VITS trains on that.

    The result is float32, padded on the right, with `n_fft // 2 + 1` bins: `[B, T, bins]` for Kaldi's and Lhotse's
    recipes, and else `[B, bins, T]`. It is a magnitude or a power as the recipe has it, with no logarithm.

    Args:
        recipe: The name of one of `LogMel`'s recipes.
        sample_rate: The sample rate of the waveforms, whose values run from -1 to 1.
        field: The name or position of the waveforms.
        out: The name of the spectrogram.
        pad_value: What the spectrogram's padding holds.
        sizes: Any of `n_fft`, `win_length` and `hop_length`, in place of the recipe's.
    """

    def __init__(
        self,
        recipe: str,
        *,
        sample_rate: int,
        field: str | int = "audio",
        out: str = "spec",
        pad_value: float = 0.0,
        **sizes: int,
    ) -> None:
        super().__init__(field, out, pad_value, recipe, sample_rate, sizes, False)


def _features(
    recipe: Recipe, window: torch.Tensor, bands: list[tuple[slice, torch.Tensor]], frames: torch.Tensor
) -> torch.Tensor:
    """Return the log-mels of `[frames, n_fft]` before any scaling, or their spectra if there are no filter `bands`."""
    if recipe.emphasis == "frame":  # The first step has none before it, but there the window is 0.
        plain, frames = frames, frames.sub(frames[:, : recipe.win_length].mean(1, keepdim=True), alpha=1 - _EMPHASIS)
        frames[:, 1 : recipe.win_length].sub_(plain[:, : recipe.win_length - 1], alpha=_EMPHASIS)
    count, frames = frames.shape[0], frames.mul_(window)
    if frames.is_cuda:
        frames = torch.nn.functional.pad(frames, (0, 0, 0, mel.few_sizes(count) - count))
    parts = torch.view_as_real(torch.fft.rfft(frames))[:count, : max((bins.stop for bins, _ in bands), default=None)]
    spectrum = torch.add(*(parts * parts).unbind(2))
    if recipe.under_root is not None:
        spectrum = spectrum.add_(recipe.under_root).sqrt_()
    if not bands:
        return spectrum
    energies = torch.cat([spectrum[:, bins] @ filters for bins, filters in bands], 1)
    return (energies.clamp_(min=recipe.floor) if recipe.floor else energies.add_(recipe.offset)).log_()


def _padded_window(recipe: Recipe) -> Any:
    return np.pad(window_of(recipe), (0, recipe.n_fft - recipe.win_length))


@functools.lru_cache(maxsize=64)
def _bands_of(recipe: Recipe, count: int) -> list[tuple[slice, slice]]:
    """Return `count` runs of filters, each after the bins that it covers. Multiplying only these skips most zeros."""
    filters, size = filters_of(recipe), -(-recipe.n_mels // count)
    runs = [slice(first, first + size) for first in range(0, recipe.n_mels, size)]
    covered = [np.flatnonzero(filters[:, run].any(1)).tolist() or [0] for run in runs]
    return [(slice(bins[0], bins[-1] + 1), run) for bins, run in zip(covered, runs, strict=True)]


def _standardised(mels: torch.Tensor, real: torch.Tensor, pad: float) -> torch.Tensor:
    """Return each bin less its mean and over its unbiased deviation, as in NeMo. A single frame becomes zeros.

    `mels` is padded with zeros, and the result with `pad`.
    """
    count, weights = real.sum(1, keepdim=True), real.float()
    centred = mels.addcmul(mels.sum(1, keepdim=True) / count.clamp(min=1), weights, value=-1)
    variance = centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
    standardised = centred / ((variance + TINY).sqrt() + _NEMO_EPS)
    return standardised.masked_fill_(~real, pad) if pad else standardised
