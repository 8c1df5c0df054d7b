from typing import Any

import torch

from gpuloader._kernels.description import Measures
from gpuloader._types import Ints

_DeviceInputs = tuple[bytes, bytes, int]
_Utterances = tuple[bytes, Ints, Ints, Any, tuple[int, int, int]]
"""A `Transform`, each sample's offset and length, and the draws and bounds of the masks."""

def address(array: Any, /) -> int:
    """Of a contiguous numpy array."""

def all_below(numbers: Ints, limit: int, /) -> bool: ...
def scan(tensors: tuple[Any, ...], cls: type, dtype: torch.dtype, shape: tuple[int, ...], /) -> bytearray | None:
    """Each tensor's address and then their offsets, as int64, if all are plain host memory of this type and shape."""

def measure(sequences: bytes, inputs: bytes, indices: Ints, limits: Ints = ..., draws: Any = ..., /) -> Measures: ...
def gather(measures: Measures, jobs: bytes, outs: list[torch.Tensor], threads: int, /) -> int:
    """Returns how many threads ran."""

def stage(
    measures: Measures, jobs: bytes, inputs: _DeviceInputs, staged: int = 0, buffer: int = 0, threads: int = 1, /
) -> int:
    """Fills the host's `buffer`, if it is given, for a copy to the device's `staged`. Returns the bytes needed."""

def launch_gather(
    kernel: bytes,
    stream: int,
    measures: Measures,
    jobs: bytes,
    outs: list[torch.Tensor],
    inputs: _DeviceInputs,
    staged: int,
    /,
) -> int:
    """Returns CUDA's status, or -1 if a sample is too large for the kernel."""

def transform(
    utterances: _Utterances,
    threads: int,
    copied: int,
    measures: Measures = ...,
    jobs: bytes = ...,
    outs: list[torch.Tensor] = ...,
    /,
) -> None:
    """Each sample is first copied from the address `copied` if that is not 0, or gathered if there are `jobs`."""

def launch_transform(kernel: bytes, stream: int, utterances: _Utterances, /) -> int:
    """Returns CUDA's status."""
