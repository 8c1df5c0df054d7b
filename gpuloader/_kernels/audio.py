"""The kernel stages that resample waveforms, mix noise into them and scale them. stage.h has their C form."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._kernels import host
from gpuloader._kernels.stages import GAIN, MIX, RESAMPLE, Queue, Stage
from gpuloader._types import Ints

LONGEST = 1 << 28
"""The most steps in a waveform. The CUDA kernels count steps in 32 bits, and a waveform may grow four times."""
_TILE, _USUAL_PERIOD, _STEPS_TO_A_THREAD = 16, 256, 4
_RESAMPLING = struct.Struct("=Qf4x")
FACTOR, PEAK, RMS = range(3)
"""What a level for `scale` is, as in stage.h."""


class Waves(NamedTuple):
    """Where a kernel finds each sample's real steps."""

    addresses: Ints
    lengths: Ints
    is_pcm: bool
    memory: Any
    """What the addresses point into."""


def entries_of(*members: Any) -> Ints:
    """Return a kernel stage's entries, as int64 `[samples, members]`. A member is an array, or one number for all."""
    entries = np.empty((len(members[0]), len(members)), np.int64)
    for at, member in enumerate(members):
        entries[:, at] = member
    return entries


def filter_weights(hop: int, period: int, reach: int, response: Callable[[Any], Any]) -> npt.NDArray[np.int32]:
    """Return stage.h's `Filter` that makes `period` steps of each `hop`. `response` weighs a step by its distance."""
    repeats = min(_TILE // math.gcd(period, _TILE), -(-_USUAL_PERIOD // period))  # So that few tiles are cut short.
    hop, period = hop * repeats, period * repeats
    taps = 2 * reach + -(-_TILE * hop // period)
    tiles = np.arange(0, period, _TILE)[:, None, None]
    steps = tiles * hop // period - reach + 1 + np.arange(taps)[:, None]
    weights = response(steps - (tiles + np.arange(_TILE)) * hop / period).astype(np.float32)
    return np.append(np.array([hop, period, reach, taps, *[0] * 12], np.int32), weights.view(np.int32))


def resample(
    queue: Queue,
    waves: Waves,
    out: torch.Tensor,
    places: tuple[Ints, Ints, Ints | int, Ints | int],
    pad: float | torch.Tensor,
    filters: Sequence[torch.Tensor | None] = (None,),
    chosen: Ints | int = 0,
) -> None:
    """Write each wave through the filter that is `chosen` for it, and its padding. A filter of None makes a copy.

    `places` has each result's first element in `out`, its length, and the padding before it and after it.
    """
    firsts, lengths, before, after = places
    header = _RESAMPLING.pack(pad.data_ptr(), 0) if isinstance(pad, torch.Tensor) else _RESAMPLING.pack(0, pad)
    addresses = np.array([0 if each is None else each.data_ptr() for each in filters])
    entries = entries_of(*waves[:3], out.data_ptr() + 4 * firsts, lengths, before, after, addresses[chosen])
    nbytes = out.nbytes * (4 if addresses.any() else 1)
    stage = Stage(RESAMPLE, header, entries.tobytes(), _blocks_for(lengths), nbytes, (waves, out, pad, filters))
    queue.add(stage, len(lengths), out.device)


def mix(queue: Queue, waves: Waves, chosen: Ints, noise: Waves, firsts: Ints, levels: Any) -> None:
    """Add each noise, looped from its step in `firsts`, to a `chosen` one of `waves`, which lie in a float32 tensor."""
    entries, lengths = np.zeros((len(waves.lengths), 7), np.int64), waves.lengths[chosen]
    entries[chosen] = entries_of(waves.addresses[chosen], lengths, *noise[:3], firsts, levels.view(np.int64))
    stage = Stage(MIX, b"", entries.tobytes(), 1, 8 * int(lengths.sum()), (waves, noise))
    queue.add(stage, len(entries), waves.memory.device)


def scale(queue: Queue, waves: Waves, level_is: int, levels: npt.NDArray[np.float64]) -> None:
    """Multiply each of `waves`, which lie in a float32 tensor, by its level, or so that its peak or RMS is that."""
    entries = entries_of(waves.addresses, waves.lengths, level_is, levels.view(np.int64))
    blocks = _blocks_for(waves.lengths) if level_is == FACTOR else 1
    stage = Stage(GAIN, b"", entries.tobytes(), blocks, 4 * int(waves.lengths.sum()), waves)
    queue.add(stage, len(entries), waves.memory.device)


def _blocks_for(lengths: Ints) -> int:
    return 1 + int(lengths.max()) // (_STEPS_TO_A_THREAD * host.extension.STAGE_THREADS)
