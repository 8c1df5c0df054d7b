"""Holding each loader's log-mels to the plain loop, though each draws speeds, noise and masks of its own."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._tools.bench import augmentation
from gpuloader._tools.bench.audio import plain_loop
from gpuloader._tools.bench.audio.chain import EPS, Augmentation, Chain
from gpuloader._tools.bench.audio.plain_loop import Floats
from gpuloader._tools.bench.checks import DISAGREE, bytes_in
from gpuloader._tools.bench.contenders import Contender, shuffled
from gpuloader._tools.bench.workloads import InMemory
from gpuloader.transforms._recipes import filters_of

Maker = Callable[[Chain, InMemory, int, torch.device], Contender]
TOLERANCE = 0.01
"""Of each value, where nothing is random and all do the same work."""
BIN_TOLERANCE = 0.03
"""Of each bin's root-mean-square error in a clip, before it is divided by its deviation."""
BAND = 150, 6000
"""In hertz. Below, it matters whether frames lose their means, and above, which filter resampled the clip."""
_FIXED_CLIPS, _FIXED_SNR = 4, 10
_HUM = 0.25, 0.125, -0.25, -0.125
_ENOUGH_TO_SEE_EVERY_DRAW = 100


@dataclasses.dataclass
class Check:
    chain: Chain
    corpus: InMemory
    batch_size: int
    device: torch.device
    _expected: dict[int, Any] = dataclasses.field(default_factory=dict)

    @property
    def claim(self) -> str:
        if self.chain.augmentation is None:
            return f"For a whole epoch, each loader's mels were within {TOLERANCE} of a plain loop's."
        return (
            "Each loader draws its own speeds, noise and masks, so a whole epoch was checked only for lengths, padding "
            f"and masks.\nWith speed and noise fixed, each one's mels of {min(_FIXED_CLIPS, len(self.corpus))} clips "
            f"were within {BIN_TOLERANCE} RMS of a plain loop's, in each bin from {BAND[0]} to {BAND[1]:,} Hz."
        )

    def __call__(self, name: str, contender: Contender, make: Maker) -> list[int]:
        """Check an epoch of `contender`, and others from `make` with fixed draws. Return each batch's bytes."""
        settings, speeds, masked = self.chain.augmentation, set(), np.zeros(2)
        sizes: list[int] = []
        for index, mel in self._mels(name, contender, self.corpus, self.batch_size, sizes):
            if settings is None:
                self._check_values(name, index, mel)
            else:
                speeds.add(self._speed(name, index, mel, settings))
                masked += [each.sum() for each in _masks(name, index, mel)]
        if settings is not None:
            long_enough = sum(len(wave) >= self.chain.rate for wave in self.corpus.column("audio"))
            if long_enough >= _ENOUGH_TO_SEE_EVERY_DRAW and not (speeds >= set(settings.speeds) and masked.all()):
                raise DataError(f"{DISAGREE}: in a whole epoch, {name} never drew some speed or some kind of mask")
            for speed, p in ((min(settings.speeds), 1), (1, 0), (max(settings.speeds), 1)):
                self._check_fixed(name, make, Augmentation((speed,), (_FIXED_SNR, _FIXED_SNR), p, _HUM))
        return sizes

    def _mels(
        self, name: str, contender: Contender, corpus: InMemory, batch_size: int, sizes: list[int]
    ) -> Iterator[tuple[int, Floats]]:
        """Each clip's index and real frames as `[T, bins]`, from batches of the right form. `sizes` gains theirs."""
        order = shuffled(len(corpus), batch_size, torch.Generator().manual_seed(0))
        contender.generator.manual_seed(0)
        for number, (indices, batch) in enumerate(zip(order, contender, strict=True)):
            mels, lengths = batch["mel"].movedim(1 + self.chain.time_axis, 1), batch["mel_lengths"]
            found = mels.dtype, mels.device, lengths.device, len(lengths), mels.shape
            shape = len(indices), int(lengths.max()), self.chain.recipe.n_mels
            if found != (torch.float32, self.device, _runtime.CPU, len(indices), shape):
                raise DataError(f"{DISAGREE}: batch {number} of {name} has the wrong dtype, device or shape")
            sizes.append(bytes_in(batch))
            for index, mel, length in zip(indices.tolist(), mels.cpu().double().numpy(), lengths.tolist(), strict=True):
                if mel[length:].any() or not np.isfinite(mel).all():
                    raise _differs(name, index, "it is not finite, or not padded with zeros")
                yield index, mel[:length]

    def _wave(self, index: int) -> Floats:
        wave: Floats = self.corpus[index]["audio"].double().numpy()
        return wave

    def _check_values(self, name: str, index: int, mel: Floats) -> None:
        if index not in self._expected:
            self._expected[index] = plain_loop.log_mel(self.chain, self._wave(index)).astype(np.float32)
        if len(mel) != len(expected := self._expected[index]):
            raise _differs(name, index, f"it has {len(mel)} frames, not {len(expected)}")
        error = np.abs(mel - expected).max()
        if not error <= TOLERANCE:
            raise _differs(name, index, f"a value is off by {error:.3g}")

    def _steps(self, index: int, speed: float, frames: int) -> int | None:
        """The clip's length at this speed, rounded whichever way gives so many frames, if either does."""
        exact = len(self.corpus[index]["audio"]) / speed
        rounded = math.floor(exact), math.ceil(exact)
        return next((steps for steps in rounded if plain_loop.frames_in(self.chain, steps) == frames), None)

    def _speed(self, name: str, index: int, mel: Floats, settings: Augmentation) -> float:
        for speed in settings.speeds:
            if self._steps(index, speed, len(mel)):
                return speed
        raise _differs(name, index, f"its {len(mel)} frames fit no speed of {settings.speeds}")

    def _check_fixed(self, name: str, make: Maker, settings: Augmentation) -> None:
        """What stays random is where the hum begins, which is one of few places, and the masks, which show."""
        chain = dataclasses.replace(self.chain, augmentation=settings)
        corpus = InMemory(self.corpus.samples[:_FIXED_CLIPS], self.corpus.fields, self.corpus.collate)
        peaks = filters_of(chain.recipe).argmax(0) * chain.rate / chain.recipe.n_fft
        in_band = (BAND[0] <= peaks) & (peaks <= BAND[1])
        for index, mel in self._mels(name, make(chain, corpus, _FIXED_CLIPS, self.device), corpus, _FIXED_CLIPS, []):
            speed = self._speed(name, index, mel, settings)
            waves = [plain_loop.played(self._wave(index), speed)[: self._steps(index, speed, len(mel))]]
            if settings.p:
                waves = [plain_loop.with_noise(waves[0], np.roll(_HUM, n), _FIXED_SNR) for n in range(len(_HUM))]
            bands, stretches = _masks(name, index, mel)
            errors = (_errors(mel, plain_loop.log_mel(chain, wave), stretches)[in_band & ~bands] for wave in waves)
            error = min(each.max(initial=0) for each in errors)
            if not error <= BIN_TOLERANCE:
                raise _differs(name, index, f"at speed {speed}, a bin is off by {error:.3g}")


def _masks(name: str, index: int, mel: Floats) -> tuple[Any, Any]:
    """Which bins and which frames are masked. A lone frame is all zeros once normalised, and shows no mask."""
    zeros = (mel == 0) & (len(mel) > 1)
    bands, stretches = zeros.all(0), zeros.all(1)
    most_bins, most_steps = augmentation.most_masked(len(mel))
    if bands.sum() > most_bins or stretches.sum() > most_steps:
        raise _differs(name, index, "more is masked than the settings allow")
    return bands, stretches


def _errors(normalised: Floats, mel: Floats, stretches: Any) -> Floats:
    """For each bin, in the logarithm's own units, since a short clip's deviation may be next to nothing."""
    errors = normalised * np.sqrt(mel.var(0) + EPS) - (mel - mel.mean(0))
    result: Floats = np.sqrt(np.mean(errors[~stretches] ** 2, 0))
    return result


def _differs(name: str, index: int, how: str) -> DataError:
    return DataError(f"{DISAGREE}: the mel of clip {index} differs between {name} and the plain loop: {how}")
