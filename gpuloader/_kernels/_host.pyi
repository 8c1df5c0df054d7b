from typing import Any

import torch

from gpuloader._kernels.description import Measures
from gpuloader._types import Ints

_DeviceInputs = tuple[bytes, bytes, int]
_Stage = tuple[Any, ...]
"""A kernel stage, which begins with the kind, the header and the entries."""

ROOM_FOR_ENTRIES: int
"""The bytes of a kernel stage's entries that fit a CUDA kernel's arguments."""
STAGE_THREADS: int
HAS_AVX2: int

def address(array: Any, /) -> int:
    """Return the address of a contiguous numpy array."""

def all_below(numbers: Ints, limit: int, /) -> bool: ...
def scan(
    tensors: tuple[Any, ...], cls: type, dtype: torch.dtype, shape: tuple[int, ...], exchange: object, /
) -> bytearray | None:
    """Return the tensors' addresses and then offsets, as int64, if all are plain host memory of the type and shape.

    `exchange` is the class's DLPack table, which makes the check quicker, or None.
    """

def measure(
    sequences: bytes, inputs: bytes, indices: Ints, limits: Ints = ..., draws: Any = ..., pieces: Ints = ..., /
) -> Measures: ...
def draw(key: tuple[int, ...], count: int, /) -> bytes | None:
    """Return the uint64s that numpy's PCG64 gives for the seed `key`, or None if that is over a few 64-bit numbers."""

def allocate(allocations: list[Any], sizes: tuple[int, ...], /) -> list[Any]: ...
def gather(measures: Measures, jobs: bytes, outs: list[torch.Tensor], threads: int, /) -> int:
    """Write the jobs' outputs on the host, and return how many threads ran."""

def stage(
    measures: Measures, jobs: bytes, inputs: _DeviceInputs, staged: int = 0, buffer: int = 0, threads: int = 1, /
) -> int:
    """Return the bytes to stage, and fill the host's `buffer`, if it is given, for a copy to the device's `staged`."""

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
    """Launch the gather, and return CUDA's status, or -1 if a sample is too large for the kernel."""

def utterances(header: bytes, offsets: Ints, lengths: Ints, draws: Any, bounds: tuple[int, int, int], /) -> bytes:
    """Return the entries of a FEATURES kernel stage, with the masks that the draws pick."""

def run_stages(
    stages: list[Any],
    samples: int,
    nbytes: int,
    threads: int,
    portable: bool,
    measures: Measures = ...,
    jobs: bytes = ...,
    outs: list[torch.Tensor] = ...,
    /,
) -> None:
    """Take each sample through the gather's `jobs`, if any, and the kernel stages. `nbytes` decides the threads."""

def launch_stage(kernel: bytes, stream: int, stage: _Stage, samples: int, blocks: int, uploaded: int, /) -> int:
    """Launch a kernel stage, and return CUDA's status. Entries that overflow the arguments go to `uploaded`."""
