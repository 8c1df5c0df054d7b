"""The CUDA executor: lays a batch's gathers out on a grid and launches gather.cu once."""

import functools
import struct
from collections.abc import Sequence
from importlib import resources

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._kernels import wire
from gpuloader._kernels.description import Gather

# These four are repeated in gather.cu.
_BLOCK = 256
_CHUNK = 16
_CHUNKS_PER_LANE = 4
_INLINE_BYTES = 510 * wire.WORD

_WARP_LOG2 = 5
_SHARE = struct.Struct("=3q")
_ARGS = struct.Struct(f"=Qq{_INLINE_BYTES}s")
_ARGS_DTYPE = np.dtype([("bytes", np.uint8, _ARGS.size)])


def source() -> str:
    """The kernel's text. The header is pasted in because CuPy's cache does not look inside includes."""
    folder = resources.files("gpuloader._kernels")
    header, kernel = (folder.joinpath(name).read_text(encoding="utf-8") for name in ("job.h", "gather.cu"))
    return kernel.replace('#include "job.h"', header)


@functools.cache
def kernel(device: torch.device) -> _runtime.Kernel:
    """The kernel, compiled and loaded for `device`."""
    return _runtime.Kernel(source(), "gpuloader_gather", device)


def run(gathers: Sequence[Gather], device: torch.device) -> None:
    """Queue the gathers on torch's current stream of `device`, without waiting for anything."""
    jobs = wire.pack(gathers)
    blocks, shares = _spread(gathers)
    message = jobs + shares
    if len(message) <= _INLINE_BYTES:
        args = _ARGS.pack(0, len(jobs) // wire.WORD, message)
    else:
        # torch's allocator reuses this memory only for work queued behind the launch.
        spilled = _runtime.send(np.frombuffer(bytearray(message), np.int64), device)
        args = _ARGS.pack(spilled.data_ptr(), len(jobs) // wire.WORD, b"")
    kernel(device).launch(blocks, _BLOCK, np.frombuffer(args, _ARGS_DTYPE))


def _spread(gathers: Sequence[Gather]) -> tuple[int, bytes]:
    """The number of blocks, and each gather's `Share` of them."""
    blocks = 0
    shares = []
    for form, _, windows, _, strides in gathers:
        steps = windows.width if strides[2] == 1 else 1
        runs = len(windows.start) * form.planes * windows.height * (windows.width // steps)
        size = form.dtype.itemsize
        # At worst, a run begins with the last element of a chunk.
        chunks = 1 + -(-(steps * form.inner - 1) * size // _CHUNK)
        lanes_log2 = min(((chunks - 1) // _CHUNKS_PER_LANE).bit_length(), _WARP_LOG2)
        tiles = -(-chunks // (_CHUNKS_PER_LANE << lanes_log2))
        blocks += -(-(runs * tiles << lanes_log2) // _BLOCK)
        shares.append(_SHARE.pack(blocks, tiles, lanes_log2))
    return blocks, b"".join(shares)
