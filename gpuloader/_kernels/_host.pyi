from typing import Any

import torch

from gpuloader._kernels.description import Measures
from gpuloader._types import Ints

_DeviceInputs = tuple[bytes, bytes, int]
_Stage = tuple[Any, ...]
"""It begins with the kind, the header and the rows."""

ROOM_FOR_ROWS: int
"""The bytes of a stage's rows that fit a CUDA kernel's arguments."""
STAGE_THREADS: int
HAS_AVX2: int

def address(array: Any, /) -> int:
    """Of a contiguous numpy array."""

def all_below(numbers: Ints, limit: int, /) -> bool: ...
def scan(
    tensors: tuple[Any, ...], cls: type, dtype: torch.dtype, shape: tuple[int, ...], exchange: object, /
) -> bytearray | None:
    """Each tensor's address and then their offsets, as int64, if all are plain host memory of this type and shape.

    `exchange` is the class's DLPack table, through which that is quicker to tell, or None.
    """

def measure(sequences: bytes, inputs: bytes, indices: Ints, limits: Ints = ..., draws: Any = ..., /) -> Measures: ...
def draw(key: tuple[int, ...], count: int, /) -> bytes | None:
    """The uint64s that numpy's PCG64 gives for this seed, or None if the key is more than a few 64-bit numbers."""

def allocate(allocations: list[Any], sizes: tuple[int, ...], /) -> list[Any]: ...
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

def utterances(header: bytes, offsets: Ints, lengths: Ints, draws: Any, bounds: tuple[int, int, int], /) -> bytes:
    """The rows of a FEATURES stage, with the masks that the draws pick."""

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
    """Each sample is first gathered, if there are `jobs`. `nbytes` tells how many threads the stages are worth."""

def launch_stage(kernel: bytes, stream: int, stage: _Stage, samples: int, blocks: int, uploaded: int, /) -> int:
    """Returns CUDA's status. Rows that do not fit the arguments need room at the device's address `uploaded`."""
