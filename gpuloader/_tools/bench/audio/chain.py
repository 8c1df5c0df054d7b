"""What is to be done to each clip, and the made-up recordings that it is done to."""

import dataclasses
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._dataset import GPUDataset
from gpuloader._field import Field
from gpuloader.transforms import AddNoise, LogMel, Normalize, SpecAugment, SpeedPerturb
from gpuloader.transforms._recipes import recipe_of

Wave = npt.NDArray[np.float32]
FIELDS = {"audio": Field(axis=0, storage_dtype=torch.int16)}
EMPHASIS, EPS = 0.97, 1e-5
FEWEST_FRAMES = 3
"""A shorter clip cannot be reflected by `torch.stft`, and gives DALI no frame."""
_FRAME, _FRAME_RATE = 256, 22_050
_RECORDINGS = 8


class Draw(NamedTuple):
    """A peer's random choices for one clip."""

    speed: float
    recording: int
    """Which noise to add, or -1 for none."""
    start: int
    level: float
    """The noise's amplitude over the clip's."""


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The defaults are those of gpuloader's transforms."""

    speeds: tuple[float, ...] = tuple(SpeedPerturb().speeds)
    snr_db: tuple[float, float] = (10, 20)
    p: float = 0.5
    hum: tuple[float, ...] | None = None
    """If set, the noise is these few steps over and over, so that there are only as many different windows."""

    def noise(self, longest: int) -> list[Wave]:
        """Recordings that hold a window for a clip of `longest` steps at any speed, so that nobody has to loop them."""
        steps = 2 * int(longest / min(self.speeds))
        if self.hum:
            return [np.resize(np.array(self.hum, np.float32), steps)]
        return list(np.random.default_rng(0).integers(-8192, 8192, (_RECORDINGS, steps)).astype(np.float32) / 32768)

    def draw(self, noise: list[Wave]) -> Draw:
        recording = random.randrange(len(noise)) if random.random() < self.p else -1
        level = 10 ** (-random.uniform(*self.snr_db) / 20)
        return Draw(random.choice(self.speeds), recording, random.randrange(len(noise[0]) // 2), level)


@dataclasses.dataclass(frozen=True)
class Chain:
    """Log-mels by a recipe. With `augmentation`, speed and noise come first, and normalising and masking follow."""

    name: str
    rate: int
    augmentation: Augmentation | None = None

    @functools.cached_property
    def recipe(self) -> Any:
        return recipe_of(self.name, self.rate, {})

    @property
    def time_axis(self) -> int:
        """Of one clip's mel."""
        return 0 if self.recipe.time_first else 1

    def steps_in(self, frames: int) -> int:
        """The length of a clip that lasts as long as so many of LJ Speech's frames."""
        return frames * _FRAME * self.rate // _FRAME_RATE

    def clip(self, index: int, frames: int) -> dict[str, Any]:
        """Hiss that swells like syllables and is exact in 16 bits."""
        steps = self.steps_in(frames)
        loudness = torch.arange(steps).mul(2 * np.pi * 4 / self.rate).add_(index).sin_().mul_(0.45).add_(0.55)
        return {"audio": torch.rand(steps).sub_(0.5).mul_(loudness).mul_(32768).round_().div_(32768)}

    def transforms(self, longest: int, device: torch.device) -> list[Callable[[Any], Any]]:
        """gpuloader's, for clips of up to `longest` steps."""
        log_mel, settings = LogMel(self.name, sample_rate=self.rate), self.augmentation
        if settings is None:
            return [log_mel]
        recordings = [{"audio": torch.from_numpy(each)} for each in settings.noise(longest)]
        noise = GPUDataset(recordings, FIELDS, device=device, progress=False)
        return [
            SpeedPerturb(speeds=settings.speeds),
            AddNoise(noise, snr_db=settings.snr_db, p=settings.p),
            log_mel,
            Normalize("mel", eps=EPS),
            SpecAugment("mel"),
        ]


def longest_of(samples: list[dict[str, Any]]) -> int:
    return max(len(sample["audio"]) for sample in samples)
