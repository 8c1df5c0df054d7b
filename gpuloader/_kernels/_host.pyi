from typing import Any

import torch

from gpuloader._kernels.description import Measures
from gpuloader._types import Ints

_DeviceInputs = tuple[bytes, bytes, int]

def address(array: Any, /) -> int:
    """Of a contiguous numpy array."""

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
    transform: bytes,
    offsets: Ints,
    lengths: Ints,
    draws: Any,
    bounds: tuple[int, int, int],
    threads: int,
    kernel: bytes | None,
    stream: int,
    /,
) -> int:
    """Runs on the host if there is no `kernel`. Returns CUDA's status."""
