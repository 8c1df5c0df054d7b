"""Checks that a loader does the benchmark's job, by comparing its batches with a plain loop's."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from gpuloader import _runtime
from gpuloader._dtypes import as_bits
from gpuloader._tools.bench import augmentation, plain_loop
from gpuloader._tools.bench.chain import Augmentation, Chain
from gpuloader._tools.bench.contenders import Contender, shuffled
from gpuloader._tools.bench.workloads import InMemory, Sample, crop_at, pad_fields

Maker = Callable[[InMemory, int, torch.device], Contender]
_NORMALISED_TOLERANCE, _LOG_MEL_TOLERANCE = 1e-4, 0.01
_BIN_TOLERANCE = 0.03
"""The limit on each bin's root-mean-square error in a clip, in units of the logarithm."""
_BAND = 150, 6000
"""The hertz that are compared. Lower bins depend on whether frames lose their means, and higher on the resampler."""
_FIXED_CLIPS, _FIXED_SNR = 4, 10
_HUM = 0.25, 0.125, -0.25, -0.125
_ENOUGH_TO_SEE_EVERY_DRAW = 100


class WrongBatch(Exception):
    """A loader's batch differs from the plain loop's. The message says where and how."""


class Checker:
    """Checks each loader on one corpus. Crops, masks and speeds are random, so a batch's own values tell which."""

    def __init__(self, corpus: InMemory, batch_size: int, device: torch.device) -> None:
        self._corpus, self._batch_size, self._device = corpus, batch_size, device
        self._log_mels: dict[int, torch.Tensor] = {}
        self._tolerance: float | None = None
        self.claim = "The loaders gave equal batches for a whole epoch."
        if corpus.augmented:
            self._tolerance = _NORMALISED_TOLERANCE
            self.claim = f"Masks are random, so a whole epoch was compared outside them, to within {self._tolerance}."
        elif corpus.chain and corpus.chain.augmentation is None:
            self._tolerance = _LOG_MEL_TOLERANCE
            self.claim = f"For a whole epoch, each loader's mels were within {self._tolerance} of a plain loop's."
        elif corpus.chain:
            self._tolerance = 0
            self.claim = (
                "Each loader draws its own speeds, noise and masks, so a whole epoch was checked only for lengths, "
                "padding and masks.\nWith speed and noise fixed, each one's mels of "
                f"{min(_FIXED_CLIPS, len(corpus))} clips were within {_BIN_TOLERANCE} RMS of a plain loop's, in each "
                f"bin from {_BAND[0]} to {_BAND[1]:,} Hz."
            )

    def check(self, contender: Contender, make: Maker) -> list[int]:
        """Check an epoch of `contender`, which `make` made, and return each batch's bytes."""
        chain, sizes, speeds, masked = self._corpus.chain, [], set(), np.zeros(2)
        for samples, batch in self._epoch(contender):
            sizes.append(bytes_in(batch))
            if chain and chain.augmentation:
                for sample, mel in zip(samples, _real_frames(chain, batch), strict=True):
                    speeds.add(_speed_and_steps(chain, len(sample["audio"]), len(mel))[0])
                    masked += [int(each.sum()) for each in _masks(mel)]
        if chain and chain.augmentation:
            wanted = chain.augmentation.speeds
            long_enough = sum(len(wave) >= chain.rate for wave in self._corpus.column("audio"))
            if long_enough >= _ENOUGH_TO_SEE_EVERY_DRAW and not (speeds >= set(wanted) and masked.all()):
                raise WrongBatch("in a whole epoch, it never drew some speed or some kind of mask")
            for speed, p in ((min(wanted), 1), (1, 0), (max(wanted), 1)):
                fixed = dataclasses.replace(chain, augmentation=Augmentation((speed,), (_FIXED_SNR,) * 2, p, _HUM))
                clips = InMemory(self._corpus.samples[:_FIXED_CLIPS], self._corpus.fields, chain=fixed)
                setting = clips, _FIXED_CLIPS, self._device
                ((samples, batch),) = Checker(*setting)._epoch(make(*setting))
                for sample, mel in zip(samples, _real_frames(chain, batch), strict=True):
                    _check_fixed_draws(fixed, sample["audio"].double().numpy(), mel, is_noisy=p > 0)
        return sizes

    def _epoch(self, contender: Contender) -> Iterator[tuple[list[Sample], Sample]]:
        """Yield each batch after its samples, once the batch has been compared with the expected one."""
        order = shuffled(len(self._corpus), self._batch_size, torch.Generator().manual_seed(0))
        contender.generator.manual_seed(0)
        for number, (indices, found) in enumerate(zip(order, contender, strict=True)):
            samples = [self._corpus[index] for index in indices.tolist()]
            expected = self._expected(samples, found)
            if found.keys() - ({"audio", "audio_lengths"} if self._corpus.chain else set()) != expected.keys():
                raise WrongBatch(f"batch {number} holds {list(found)}, not {list(expected)}")
            for field, value in expected.items():
                device = _runtime.CPU if field.endswith("_lengths") else self._device
                if how := _difference(found[field], value, device, self._tolerance):
                    raise WrongBatch(f"field {field!r} of batch {number} differs from the plain loop's: {how}")
            yield samples, found

    def _expected(self, samples: list[Sample], found: Sample) -> Sample:
        corpus, chain = self._corpus, self._corpus.chain
        if chain:
            mels = _real_frames(chain, found) if chain.augmentation else [self._log_mel(chain, s) for s in samples]
            padded = pad_sequence(mels, batch_first=True).movedim(1, 1 + chain.time_axis)
            return {"mel": padded, "mel_lengths": torch.tensor([len(mel) for mel in mels])}
        if corpus.crop:  # The first bin of each frame holds the frame's number.
            return crop_at(samples, found["mel"][:, 0, 0].long().tolist())
        if not corpus.augmented:
            return corpus.collate(samples)
        batch = pad_fields(corpus.fields, [{"x": plain_loop.normalised(each["x"].T).T} for each in samples])
        if found["x"].shape == batch["x"].shape:
            for mel, delivered, length in zip(batch["x"], found["x"].cpu(), batch["x_lengths"], strict=True):
                bands, stretches = _masks(delivered.T[:length])
                mel[:, :length].masked_fill_(bands[:, None] | stretches, 0)
        return batch

    def _log_mel(self, chain: Chain, sample: Sample) -> torch.Tensor:
        """Return a clip's plain log-mel, which is slow to compute and so is kept for the next loader."""
        if id(sample) not in self._log_mels:
            mel = plain_loop.log_mel(chain, sample["audio"].double().numpy())
            self._log_mels[id(sample)] = torch.from_numpy(mel).float()
        return self._log_mels[id(sample)]


def bytes_in(batch: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in batch.values() if torch.is_tensor(value))


def _difference(found: Any, expected: Any, device: torch.device, tolerance: float | None) -> str | None:
    """Say how two values differ, if they do. With no `tolerance`, bits are compared, so that NaN equals NaN."""
    if not torch.is_tensor(expected):
        return None if found == expected else "the objects are not equal"
    if (found.dtype, found.device, found.shape) != (expected.dtype, device, expected.shape):
        return "it has the wrong dtype, device or shape"
    if not found.numel():
        return None
    if tolerance is None:
        return None if torch.equal(as_bits(found.cpu().contiguous()), as_bits(expected)) else "a value is not equal"
    error = float((found.cpu() - expected).abs().max())
    return None if error <= tolerance else f"a value is off by {error:.3g}"


def _real_frames(chain: Chain, batch: Sample) -> list[torch.Tensor]:
    """Return each clip's delivered mel as `[T, bins]`, without its padding."""
    mels = batch["mel"].cpu().float().movedim(1 + chain.time_axis, 1)
    if mels.shape[2] != chain.recipe.n_mels:
        raise WrongBatch(f"its mels have {mels.shape[2]} bins, not {chain.recipe.n_mels}")
    return [mel[:length] for mel, length in zip(mels, batch["mel_lengths"].tolist(), strict=True)]


def _masks(mel: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return which bins and which frames of `[T, bins]` are masked. A lone frame is all zeros, and shows no mask."""
    bands, stretches = ((mel == 0).all(axis) & (len(mel) > 1) for axis in (0, 1))
    most_bins, most_frames = augmentation.most_masked(len(mel))
    if bands.sum() > most_bins or stretches.sum() > most_frames:
        raise WrongBatch("more is masked than the settings allow")
    return bands, stretches


def _speed_and_steps(chain: Chain, steps: int, frames: int) -> tuple[float, int]:
    """Return the speed at which a clip of `steps` gives `frames`, and its new length, rounded whichever way fits."""
    assert chain.augmentation is not None
    for speed in chain.augmentation.speeds:
        for rounded in (math.floor(steps / speed), math.ceil(steps / speed)):
            if chain.frames_in(rounded) == frames:
                return speed, rounded
    raise WrongBatch(f"the {frames} frames of a clip of {steps} steps fit no speed of {chain.augmentation.speeds}")


def _check_fixed_draws(chain: Chain, wave: plain_loop.Floats, found: torch.Tensor, *, is_noisy: bool) -> None:
    """Compare a mel with the plain loop's, outside its masks, and at each of the few steps where the hum can begin."""
    speed, steps = _speed_and_steps(chain, len(wave), len(found))
    waves = [plain_loop.played(wave, speed)[:steps]]
    if is_noisy:
        waves = [plain_loop.with_noise(waves[0], np.roll(_HUM, start), _FIXED_SNR) for start in range(len(_HUM))]
    bands, stretches = (each.numpy() for each in _masks(found))
    hertz = chain.filters.argmax(0) * chain.rate / chain.recipe.n_fft
    compared = (_BAND[0] <= hertz) & (hertz <= _BAND[1]) & ~bands
    errors = []
    for mel in (plain_loop.log_mel(chain, each) for each in waves):
        # In the logarithm's own units, since a short clip's deviation may be next to nothing.
        off = found.numpy() * np.sqrt(mel.var(0) + augmentation.EPS) - (mel - mel.mean(0))
        errors.append(np.sqrt(np.mean(off[~stretches] ** 2, 0))[compared].max(initial=0))
    if not min(errors) <= _BIN_TOLERANCE:
        raise WrongBatch(f"at speed {speed}, a bin is off by {min(errors):.3g}")
