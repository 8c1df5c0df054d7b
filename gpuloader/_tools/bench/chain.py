"""The settings of the audio workloads, and the made-up recordings that they use."""

import dataclasses
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gpuloader import Field, GPUDataset
from gpuloader._kernels.recipe import filters_of, window_of
from gpuloader._tools.bench import augmentation
from gpuloader.transforms import AddNoise, LogMel, Normalize, SpecAugment, SpeedPerturb
from gpuloader.transforms._recipes import recipe_of

Wave = npt.NDArray[np.float32]
FIELDS = {"audio": Field(axis=0, storage_dtype=torch.int16)}
EMPHASIS = 0.97
_FRAME, _FRAME_RATE = 256, 22_050
_RECORDINGS = 8


class Draw(NamedTuple):
    """A peer's random choices for one clip."""

    speed: float
    recording: int
    """The index of the noise to add, or -1 for none."""
    start: int
    level: float
    """The noise's amplitude over the clip's."""


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The settings of speed and noise. The defaults are those of gpuloader's transforms."""

    speeds: tuple[float, ...] = tuple(SpeedPerturb().speeds)
    snr_db: tuple[float, float] = (10, 20)
    p: float = 0.5
    hum: tuple[float, ...] | None = None
    """If set, the noise repeats these few steps, so that a check can try every window of it."""

    def noise(self, clips: Sequence[torch.Tensor]) -> list[Wave]:
        """Make recordings of noise that are long enough for any of `clips` at any speed, so no loader loops them."""
        steps = 2 * int(max(map(len, clips)) / min(self.speeds))
        if self.hum:
            return [np.resize(np.array(self.hum, np.float32), steps)]
        return list(np.random.default_rng(0).integers(-8192, 8192, (_RECORDINGS, steps)).astype(np.float32) / 32768)

    def draw(self, noise: list[Wave]) -> Draw:
        recording = random.randrange(len(noise)) if random.random() < self.p else -1
        level = 10 ** (-random.uniform(*self.snr_db) / 20)
        return Draw(random.choice(self.speeds), recording, random.randrange(len(noise[0]) // 2), level)


@dataclasses.dataclass(frozen=True)
class Chain:
    """The steps from a clip to its log-mel. `augmentation` adds speed and noise before, normalising and masks after."""

    name: str
    rate: int
    augmentation: Augmentation | None = None

    @functools.cached_property
    def recipe(self) -> Any:
        return recipe_of(self.name, self.rate, {})

    @functools.cached_property
    def window(self) -> npt.NDArray[np.float64]:
        return window_of(self.recipe)

    @functools.cached_property
    def filters(self) -> npt.NDArray[np.float64]:
        return filters_of(self.recipe)

    @property
    def time_axis(self) -> int:
        """The axis of time in one clip's mel."""
        return 0 if self.recipe.time_first else 1

    def frames_in(self, steps: int) -> int:
        """Count the frames of a clip, by Kaldi's recipe or else by one that centres its frames."""
        return int(1 + (steps - (self.recipe.win_length if self.name == "kaldi" else 0)) // self.recipe.hop_length)

    def steps_in(self, frames: int) -> int:
        """Return the length of a clip that lasts as long as so many of LJ Speech's frames."""
        return frames * _FRAME * self.rate // _FRAME_RATE

    def clip(self, index: int, frames: int) -> dict[str, Any]:
        """Make a sample of hiss that swells like syllables and is exact in 16 bits."""
        steps = self.steps_in(frames)
        loudness = torch.arange(steps).mul(2 * np.pi * 4 / self.rate).add_(index).sin_().mul_(0.45).add_(0.55)
        return {"audio": torch.rand(steps).sub_(0.5).mul_(loudness).mul_(32768).round_().div_(32768)}

    def transforms(self, clips: Sequence[torch.Tensor], device: torch.device) -> list[Callable[[Any], Any]]:
        """Return gpuloader's transforms for `clips`."""
        log_mel, settings = LogMel(self.name, sample_rate=self.rate), self.augmentation
        if settings is None:
            return [log_mel]
        recordings = [{"audio": torch.from_numpy(each)} for each in settings.noise(clips)]
        noise = GPUDataset(recordings, FIELDS, device=device, progress=False)
        return [
            SpeedPerturb(speeds=settings.speeds),
            AddNoise(noise, snr_db=settings.snr_db, p=settings.p),
            log_mel,
            Normalize("mel", eps=augmentation.EPS),
            SpecAugment("mel"),
        ]
