"""A chain in DALI's own operators, on the CPU or wholly on a GPU."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._tools.bench import augmentation, dali
from gpuloader._tools.bench.audio.chain import EMPHASIS, EPS, Chain, longest_of
from gpuloader._tools.bench.contenders import Contender, shuffled
from gpuloader._tools.bench.workloads import InMemory, Sample
from gpuloader.transforms._recipes import window_of

_RECIPES = ("tacotron2", "vocos", "kaldi")


class _Plan(NamedTuple):
    """One batch."""

    waves: list[Any]
    """The clips, and their windows of noise."""
    numbers: list[Any]
    """Each clip's rate, level of noise, and masks."""
    lengths: list[int]


def contender(chain: Chain, corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    """Clips and noise stay on the device as float32. The host draws each clip's few numbers, and so knows its size."""
    library = dali.imported(device)
    if chain.name not in _RECIPES:
        raise NotImplementedError(f"it is set up for the recipes {', '.join(_RECIPES)}")
    recipe, settings, generator = chain.recipe, chain.augmentation, torch.Generator()
    noise = settings.noise(longest_of(corpus.samples)) if settings else []
    clips, recordings = (
        [each.numpy() if device.type == "cpu" else each.to(device) for each in tensors]
        for tensors in (corpus.column("audio"), map(torch.from_numpy, noise))
    )
    plans: dict[str, Iterator[_Plan]] = {}  # DALI calls its sources ahead of time, and in any order.

    def frames_in(steps: int) -> int:
        return int(1 + (steps - (recipe.win_length if recipe.frames == "inside" else 0)) // recipe.hop_length)

    def planned(indices: torch.Tensor) -> _Plan:
        waves = [clips[index] for index in indices.tolist()]
        if settings is None:
            return _Plan([waves], [], [frames_in(len(wave)) for wave in waves])
        draws = [settings.draw(noise) for _ in waves]
        rates = [round(chain.rate * draw.speed) for draw in draws]
        steps = [-(-len(wave) * chain.rate // rate) for wave, rate in zip(waves, rates, strict=True)]
        levels = [draw.level * (draw.recording >= 0) for draw in draws]
        windows = [
            recordings[draw.recording][draw.start : draw.start + (count if draw.recording >= 0 else 1)]
            for draw, count in zip(draws, steps, strict=True)
        ]
        lengths = [frames_in(count) for count in steps]
        anchors, shapes = zip(*(_regions(count, recipe.n_mels) for count in lengths), strict=True)
        numbers = [np.array(each, np.float32) for each in (rates, levels, anchors, shapes)]
        return _Plan([waves, windows], numbers, lengths)

    def feed_waves() -> list[Any]:
        return next(plans["waves"]).waves

    def feed_numbers() -> list[Any]:
        return next(plans["numbers"]).numbers

    fn, backend = library.fn, "cpu" if device.type == "cpu" else "gpu"

    def log_mel(wave: Any) -> Any:
        if recipe.emphasis:
            wave = fn.preemphasis_filter(wave, preemph_coeff=EMPHASIS)
        # Kaldi's window comes without its first step, which is zero.
        window = np.roll(window_of(recipe), recipe.emphasis == "frame")[: recipe.win_length]
        spectrum = fn.spectrogram(
            wave,
            nfft=recipe.n_fft,
            window_length=recipe.win_length,
            window_step=recipe.hop_length,
            window_fn=window.tolist(),
            center_windows=recipe.frames == "centred",
            power=1 if recipe.under_root else 2,
            layout="tf",  # The faster, so bins first is left as a transposed view.
        )
        mel = fn.mel_filter_bank(
            spectrum,
            sample_rate=float(chain.rate),
            nfilter=recipe.n_mels,
            freq_low=float(recipe.f_min),
            freq_high=float(recipe.f_max),
            mel_formula="slaney" if recipe.filters == "slaney" else "htk",
            normalize=recipe.filters == "slaney",
        )
        return fn.to_decibels(mel, multiplier=math.log(10), reference=1.0, cutoff_db=math.log(recipe.floor))

    def plain() -> Any:
        (wave,) = fn.external_source(source=feed_waves, num_outputs=1, no_copy=True, device=backend)
        return fn.pad(log_mel(wave), fill_value=0.0)

    def augmented() -> Any:
        wave, window = fn.external_source(source=feed_waves, num_outputs=2, no_copy=True, device=backend)
        rate, level, anchors, shapes = fn.external_source(source=feed_numbers, num_outputs=4)
        # DALI splits the batch at each `if`, so a clip pays only for what it drew.
        if rate != chain.rate:
            wave = fn.audio_resample(wave, in_rate=rate, out_rate=float(chain.rate))
        if level > 0:
            power = fn.reductions.mean_square(wave) / fn.reductions.mean_square(window)
            wave = wave + window * (library.math.sqrt(power) * level)
        mel = fn.normalize(log_mel(wave), axis_names="t", epsilon=EPS)
        return fn.pad(fn.erase(mel, anchor=anchors, shape=shapes, axis_names="tf"), fill_value=0.0)

    pipeline = dali.built(augmented if settings else plain, batch_size, device, conditionals=settings is not None)

    def epoch() -> Iterator[Sample]:
        order = shuffled(len(corpus), batch_size, generator)
        plans["waves"], plans["numbers"], delivered = itertools.tee(map(planned, order), 3)
        for (mel,), plan in zip(dali.epoch(pipeline, device), delivered, strict=True):
            mel = mel.movedim(1, 1 + chain.time_axis)
            yield {"mel": mel, "mel_lengths": torch.tensor(plan.lengths)}

    return Contender(epoch, corpus.nbytes, generator)


def _regions(frames: int, bins: int) -> tuple[list[int], list[int]]:
    """SpecAugment's masks as `fn.erase` takes them: each one's first frame and bin, and how many of each it covers."""
    bands, stretches = augmentation.spans(bins, frames)
    boxes = [(slice(0, frames), band) for band in bands] + [(stretch, slice(0, bins)) for stretch in stretches]
    return [side.start for box in boxes for side in box], [side.stop - side.start for box in boxes for side in box]
