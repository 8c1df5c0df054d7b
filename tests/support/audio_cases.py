"""Chains of the waveform transforms, and what they should give, one clip at a time and in float64."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._kernels.recipe import filters_of
from gpuloader.transforms import AddNoise, LogMel, SpeedPerturb
from gpuloader.transforms._recipes import RECIPES
from tests.support import oracle
from tests.support.transform_cases import LAYOUTS

PAD, MEL_PAD, SEED, SNR_DB, CHANCE = 0.75, -7.0, 3, (0, 20), 0.7
SIZES = [
    {},
    {"n_fft": 64, "win_length": 50, "hop_length": 90, "n_mels": 5},
    {"n_fft": 240, "win_length": 240, "hop_length": 37, "n_mels": 13},
    {"n_fft": 126, "win_length": 101, "hop_length": 32, "n_mels": 9},  # The host has no FFT of this size.
]


class Case(NamedTuple):
    lengths: list
    layout: dict
    is_pcm: bool = True
    speeds: tuple = ()
    noise_lengths: tuple = ()
    recipe: str | None = None
    sizes: dict | None = None
    in_a_lambda: bool = False


def cases(longest=3000):
    lengths = st.sampled_from([0, 1, 2, 159, 399, 400, 401]) | st.integers(0, longest)
    return st.builds(
        Case,
        st.lists(lengths, min_size=1, max_size=4),
        st.sampled_from([*LAYOUTS, {"layout": "packed"}]),
        st.booleans(),
        st.lists(st.sampled_from([0.9, 1.0, 1.1, 0.25, 4, 0.937]), max_size=3).map(tuple),
        st.lists(st.sampled_from([1, 7, 2049, 9000]), max_size=2).map(tuple),
        st.sampled_from([None, *RECIPES]),
        st.sampled_from(SIZES),
        st.booleans(),
    )


def hiss(length, seed):
    """Loud in every bin, and exact in 16 bits."""
    return np.random.default_rng([seed, length]).integers(-9000, 9000, length) / 32768


def played(wave, speed):
    if speed == 1:
        return wave
    count = math.floor(len(wave) / Fraction(speed).limit_denominator(1000) + Fraction(1, 2))
    reach, band = math.ceil(64 * max(speed, 1)), 0.955 / max(speed, 1)
    steps = np.floor(np.arange(count) * speed).astype(int)[:, None] + np.arange(-reach, reach + 1)
    distance = steps - np.arange(count)[:, None] * speed
    window = np.i0(8 * np.sqrt(np.clip(1 - (distance / reach) ** 2, 0, 1))) / np.i0(8) * (abs(distance) < reach)
    return (np.pad(wave, 2 * reach)[steps + 2 * reach] * band * np.sinc(band * distance) * window).sum(1)


def with_noise(waves, noises, generator):
    """The draws are in the order that stored states repeat."""
    rows = [at for at, draw in enumerate(generator.random(len(waves))) if draw < CHANCE and len(waves[at])]
    if not rows:
        return waves
    chosen, width = generator.integers(len(noises), size=len(rows)), max(len(waves[at]) for at in rows)
    crops = np.random.default_rng([1, generator.integers(2**32)]).random(len(rows))
    skips = [int(crop * (max(len(noises[at]) - width, 0) + 1)) for at, crop in zip(chosen, crops, strict=True)]
    windows = [noises[at][skip : skip + width] for at, skip in zip(chosen, skips, strict=True)]
    spare = [len(window) - len(waves[at]) for at, window in zip(rows, windows, strict=True)]
    firsts = generator.integers(
        [more + 1 if more >= 0 else len(each) for more, each in zip(spare, windows, strict=True)]
    )
    waves = list(waves)
    for at, window, first, ratio in zip(rows, windows, firsts, generator.uniform(*SNR_DB, len(rows)), strict=True):
        noise = np.resize(np.roll(window, -first), len(waves[at]))
        waves[at] = waves[at] + noise * np.linalg.norm(waves[at]) / np.linalg.norm(noise) / 10 ** (ratio / 20)
    return waves


def log_mel(wave, name, recipe):
    """`[T, n_mels]`, by the table in docs/transforms.md. test_log_mel.py holds the filters to other libraries'."""
    n_fft, size, hop, is_kaldi = recipe.n_fft, recipe.win_length, recipe.hop_length, name in ("kaldi", "lhotse")
    count = {"kaldi": 1 + (len(wave) - size) // hop, "lhotse": (len(wave) + hop // 2) // hop}.get(
        name, len(wave) // hop
    )
    margin = (n_fft - hop) // 2 if name in ("hifigan", "vits") else n_fft // 2
    count = 1 + (len(wave) + 2 * margin - n_fft) // hop if name in ("tacotron2", "vocos", "hifigan", "vits") else count
    if name == "whisper":
        wave, count = np.pad(wave, (0, 480_000 - len(wave))), 480_000 // hop
    if count <= 0 or not len(wave):
        return np.zeros((0, recipe.n_mels))
    if name == "nemo":
        wave = wave - 0.97 * np.append(0, wave[:-1])
    first = {"kaldi": 0, "lhotse": -((size - hop) // 2)}.get(name, (n_fft - size) // 2 - margin)
    mode, room = {"lhotse": "symmetric", "nemo": "constant"}.get(name, "reflect"), 2 * (n_fft + hop)
    frames = np.pad(wave, room, mode)[room + first + np.arange(count)[:, None] * hop + np.arange(size)]
    window = np.hanning(size) ** 0.85 if is_kaldi else np.hanning(size) if name == "nemo" else np.hanning(size + 1)[:-1]
    if is_kaldi:
        frames = (frames - frames.mean(1, keepdims=True)) * (32768 if name == "kaldi" else 1)
        frames = frames - 0.97 * np.hstack([frames[:, :1], frames[:, :-1]])
    filters = filters_of(recipe)
    power = abs(np.fft.rfft(frames * window, n_fft)[:, : len(filters)]) ** 2
    under_root = {"tacotron2": 0, "vocos": 0, "hifigan": 1e-9, "vits": 1e-6}.get(name)
    energies = (power if under_root is None else np.sqrt(power + under_root)) @ filters
    if name == "whisper":
        decades = np.log10(np.maximum(energies, 1e-10))
        return (np.maximum(decades, decades.max() - 8) + 4) / 4
    if name == "nemo":
        mels = np.log(energies + 2**-24)
        return (mels - mels.mean(0)) / (mels.std(0, ddof=int(count > 1)) + 1e-5)
    return np.log(np.maximum(energies, 2**-23 if is_kaldi else 1e-7 if name == "vocos" else 1e-5))


def check(case, device):
    storage = {"storage_dtype": torch.int16} if case.is_pcm else {}

    def dataset(waves, **options):
        samples = [{"audio": wave.astype(np.float32)} for wave in waves]
        return GPUDataset(samples, {"audio": Field(axis=0, **storage, **options)}, device=device)

    waves = [hiss(length, at) for at, length in enumerate(case.lengths)]
    is_packed = "layout" in case.layout
    data, steps = dataset(waves, **case.layout, **({} if is_packed else {"pad_value": PAD})), []
    generators = (np.random.default_rng([number, SEED, 0, 0, 0]) for number in (1, 2))
    if case.speeds:
        steps.append(SpeedPerturb(speeds=case.speeds))
        drawn = next(generators).integers(len(case.speeds), size=len(waves))
        waves = [played(wave, case.speeds[at]) for wave, at in zip(waves, drawn, strict=True)]
    if noises := [hiss(length, 99) for length in case.noise_lengths]:
        steps.append(AddNoise(dataset(noises), snr_db=SNR_DB, p=CHANCE))
        waves = with_noise(waves, noises, next(generators))
    if case.recipe:
        sizes = {} if case.recipe == "whisper" else case.sizes or {}
        steps.append(LogMel(case.recipe, sample_rate=16_000, pad_value=MEL_PAD, **sizes))
    (batch,) = DataLoader(data, len(waves), seed=SEED, transform=[dict] * case.in_a_lambda + steps)

    rows, left = [torch.from_numpy(wave).float() for wave in waves], "pad_side" in case.layout
    batch_first = "batch_first" not in case.layout
    expected = oracle.pack(rows, 0) if is_packed else oracle.pad(rows, (0,), PAD, left=left, batch_first=batch_first)
    torch.testing.assert_close(batch.audio.cpu(), expected, atol=2e-5, rtol=0)
    assert batch.audio_lengths.tolist() == list(map(len, waves))
    if not case.recipe:
        return
    # Of the delivered audio, whose rounding would show in the bins that a slowed clip leaves empty.
    found = batch.audio.cpu().double()
    found = found.split(list(map(len, waves))) if is_packed else found if batch_first else found.T
    mels = batch.mel.cpu() if case.recipe in ("kaldi", "lhotse") else batch.mel.cpu().mT
    for wave, row, mel, frames in zip(waves, found, mels.double().numpy(), batch.mel_lengths, strict=True):
        real = row[len(row) - len(wave) :] if left else row[: len(wave)]
        expected = log_mel(real.numpy(), case.recipe, steps[-1]._recipe)
        assert frames == (len(wave) // 160 if case.recipe == "whisper" else len(expected))
        assert (mel[len(expected) :] == MEL_PAD).all()
        if case.recipe == "nemo" and (len(expected) < 4 or min(case.speeds, default=1) < 1):
            assert np.isfinite(mel).all()  # Dividing by so small a deviation leaves little but rounding.
        elif case.recipe in ("nemo", "whisper"):
            np.testing.assert_allclose(mel[: len(expected)], expected, atol=5e-3)
        else:
            peak = expected.max(initial=-99)
            np.testing.assert_allclose(np.exp(mel[: len(expected)] - peak), np.exp(expected - peak), 1e-3, 1e-6)
