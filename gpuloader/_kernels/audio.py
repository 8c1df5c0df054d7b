"""The stages that resample, mix noise and make log-mels. stage.h is their other side."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._kernels import host
from gpuloader._kernels.stages import (
    FILTERS,
    FRAMES,
    LOG_MEL,
    MIX,
    RESAMPLE,
    WHISPER,
    Queue,
    Stage,
    constant,
    is_on_host,
)
from gpuloader._types import Ints

LONGEST = 1 << 28
"""The most steps in a waveform. The CUDA kernels count them in 32 bits, and it may be played four times as long."""
_EDGES = ("zeros", "reflect", "mirror")
_EMPHASES = (None, "waveform", "frame")

_TILE, _USUAL_PERIOD = 16, 256
_RESAMPLING, _RECIPE = struct.Struct("=Qf4x"), struct.Struct("=7Q12i4f")
_STEPS_TO_A_THREAD, _FRAMES_TO_A_BLOCK = 4, 8
_RADICES, _LARGEST_FFT = (8, 5, 4, 3, 2), 1 << 14


class Waves(NamedTuple):
    """Where a kernel finds each sample's real steps."""

    addresses: Ints
    lengths: Ints
    is_pcm: bool
    memory: Any
    """What the addresses point into."""


def _rows(*columns: Any) -> bytes:
    """Each column is an array, or one number for all."""
    rows = np.empty((len(columns[0]), len(columns)), np.int64)
    for at, column in enumerate(columns):
        rows[:, at] = column
    return rows.tobytes()


# ---- Resampling and mixing ----


def filter_table(hop: int, period: int, reach: int, response: Callable[[Any], Any]) -> npt.NDArray[np.int32]:
    """A `Filter` that makes `period` steps of each `hop`. `response` is the weight of a step at a given distance."""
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
    """Write each wave, through the filter that is `chosen` for it, and its padding. With no filter it is copied.

    `places` has each result's first element in `out`, its length, and the padding before it and after it.
    """
    firsts, lengths, before, after = places
    header = _RESAMPLING.pack(pad.data_ptr(), 0) if isinstance(pad, torch.Tensor) else _RESAMPLING.pack(0, pad)
    addresses = np.array([0 if each is None else each.data_ptr() for each in filters])
    rows = _rows(*waves[:3], out.data_ptr() + 4 * firsts, lengths, before, after, addresses[chosen])
    blocks = 1 + int(lengths.max()) // (_STEPS_TO_A_THREAD * host.extension.STAGE_THREADS)
    nbytes = out.nbytes * (4 if addresses.any() else 1)
    queue.add(Stage(RESAMPLE, header, rows, blocks, nbytes, (waves, out, pad, filters)), len(lengths), out.device)


def mix(
    queue: Queue, waves: Waves, device: torch.device, chosen: Ints, noise: Waves, firsts: Ints, levels: Any
) -> None:
    """Add each noise, looped from its step in `firsts`, to a `chosen` one of `waves`, which are float32."""
    rows = np.zeros((len(waves.lengths), 7), np.int64)
    columns = waves.addresses[chosen], waves.lengths[chosen], *noise[:3], firsts, levels.view(np.int64)
    rows[chosen] = np.frombuffer(_rows(*columns), np.int64).reshape(-1, 7)
    queue.add(Stage(MIX, b"", rows.tobytes(), 1, 8 * int(columns[1].sum()), (waves, noise)), len(rows), device)


# ---- Log-mels ----


@dataclasses.dataclass(frozen=True, eq=False)
class Spectrum:
    """How to make log-mels. `Recipe` in stage.h explains the numbers."""

    window: npt.NDArray[np.float64]
    """`[n_fft]`."""
    filters: npt.NDArray[np.float64]
    """`[bins, n_mels]`."""
    size: int
    hop: int
    first: int
    edges: str
    extent: int
    emphasis: str | None
    under_root: float | None
    floor: float
    offset: float
    time_first: bool
    as_whisper: bool


def has_fft(n_fft: int, device: torch.device) -> bool:
    """The host's takes multiples of 8 with no prime factor above 5. A GPU has torch's."""
    return not is_on_host(device) or (n_fft % 8 == 0 and n_fft <= _LARGEST_FFT and bool(_radices(n_fft // 2)))


def log_mel(queue: Queue, waves: Waves, spectrum: Spectrum, out: torch.Tensor, counts: Ints, pad: float) -> None:
    """Write each wave's first `counts` frames, and `pad` after them. Whisper's scaling takes that for silence."""
    device, samples, total, n_fft = out.device, len(counts), int(counts.sum()), len(spectrum.window)
    on_host, width = is_on_host(device), out.shape[1 if spectrum.time_first else 2]
    table = constant(_table, (spectrum, on_host), device)
    addresses = [table.data_ptr() + 4 * start for start in _tables(spectrum, on_host)[1]]
    framing = spectrum.size, spectrum.hop, spectrum.first, _EDGES.index(spectrum.edges), spectrum.extent
    sizes = n_fft, *framing, _EMPHASES.index(spectrum.emphasis), *spectrum.filters.shape
    result = width, not spectrum.as_whisper, spectrum.time_first
    logarithm = -1 if spectrum.under_root is None else spectrum.under_root, spectrum.floor, spectrum.offset, pad

    def stage(kind: int, rows: bytes, blocks: int, nbytes: int, frames: torch.Tensor | None = None) -> Stage:
        address = 0 if frames is None else frames.data_ptr()
        header = _RECIPE.pack(*addresses, address, *sizes, *result, *logarithm)
        return Stage(kind, header, rows, blocks, nbytes, (waves, table, out, frames))

    outs = out.data_ptr() + np.arange(samples) * (out.nbytes // samples)
    rows = _rows(*waves[:3], outs, counts, counts.cumsum() - counts)
    if on_host:
        queue.add(stage(LOG_MEL, rows, 0, out.nbytes + 8 * total * n_fft), samples, device)
    else:
        spectra = None
        if total:
            frames = torch.empty(few_sizes(total), n_fft, dtype=torch.float32, device=device)
            spare = np.array([0, 0, 0, 0, len(frames) - total, total], np.int64).tobytes()  # A silent sample.
            blocks = -(-int(counts.max()) // _FRAMES_TO_A_BLOCK)
            queue.add(stage(FRAMES, rows + spare, blocks, 0, frames), samples + 1, device)
            queue.flush()
            spectra = torch.fft.rfft(frames).contiguous()
        queue.add(stage(FILTERS, rows, -(-width // _FRAMES_TO_A_BLOCK), 0, spectra), samples, device)
    if spectrum.as_whisper:
        queue.add(stage(WHISPER, rows, 1, out.nbytes), samples, device)


def few_sizes(frames: int) -> int:
    """cuFFT makes a plan for each number of frames, slowly, so that is rounded up to one of few."""
    return frames + -frames % (1 << max(frames.bit_length() - 4, 6))


def _table(key: tuple[Spectrum, bool]) -> npt.NDArray[np.int32]:
    return _tables(*key)[0]


@functools.lru_cache(maxsize=64)
def _tables(spectrum: Spectrum, on_host: bool) -> tuple[npt.NDArray[np.int32], list[int]]:
    """What a `Recipe` points to as one array, and where each part begins in that."""
    window, filters = spectrum.window, spectrum.filters
    covered = [np.flatnonzero(each) for each in filters.T]
    bands = np.array([(each[0], each[-1] + 1 - each[0]) if len(each) else (0, 0) for each in covered])
    weights = np.concatenate(
        [each[first : first + count] for each, (first, count) in zip(filters.T, bands, strict=True)]
    )
    bands = np.column_stack([bands, bands[:, 1].cumsum() - bands[:, 1]])
    fft = _fft_tables(len(window) // 2) if on_host else [np.empty(0)] * 3
    parts = [window / 2 if on_host else window, weights, bands, *fft]  # The host's FFT comes out twice as large.
    words = [each.astype(np.float32 if each.dtype.kind == "f" else np.int32).view(np.int32).ravel() for each in parts]
    return np.concatenate(words), np.cumsum([0, *map(len, words[:-1])]).tolist()


@functools.lru_cache(maxsize=64)
def _radices(points: int) -> tuple[int, ...]:
    """The passes of a complex FFT, or none if fft.h cannot do it."""
    radices = []
    for radix in _RADICES:
        while points % radix == 0 and (radix, points % 32) != (8, 16):  # Two of 4 cost less than one of 8 and one of 2.
            radices.append(radix)
            points //= radix
    return tuple(radices) if points == 1 else ()


def _fft_tables(points: int) -> list[Any]:
    """The radices, each step's place, and the twiddles, as fft.h reads them."""
    places, turns = np.zeros(1, np.int64), []
    for radix in _radices(points):
        done = len(places)
        turns.append(np.outer(np.arange(1, done), np.arange(1, radix)).ravel() / (done * radix))
        places = (places[:, None] + done * np.arange(radix)).ravel()
    twiddles = np.exp(-2j * np.pi * np.concatenate([*turns, np.arange(points // 2 + 1) / (2 * points)]))
    return [np.array([*_radices(points), 0]), (8 * places[:, None] + [0, 4]).ravel(), twiddles.view(np.float64)]
