"""Features and augmentation for whole batches, on their device and aware of each sample's length.

Each transform is a callable from batch to batch, for `DataLoader(transform=[...])`. It works on any layout of a field
with one ragged axis, leaves the padding and the batch it was given as they were, and never makes the host wait.
"""

from gpuloader._ops.context import rng
from gpuloader.transforms._causal import CausalLM
from gpuloader.transforms._crop import Crop
from gpuloader.transforms._gain import Gain
from gpuloader.transforms._noise import AddNoise
from gpuloader.transforms._normalize import Normalize
from gpuloader.transforms._reverb import Reverb
from gpuloader.transforms._spec_augment import SpecAugment
from gpuloader.transforms._spectral import LogMel, Spectrogram
from gpuloader.transforms._speed import SpeedPerturb

__all__ = [
    "AddNoise",
    "CausalLM",
    "Crop",
    "Gain",
    "LogMel",
    "Normalize",
    "Reverb",
    "SpecAugment",
    "Spectrogram",
    "SpeedPerturb",
    "rng",
]

for _name in __all__:  # Pickles and configuration files then name the public module.
    globals()[_name].__module__ = __name__
