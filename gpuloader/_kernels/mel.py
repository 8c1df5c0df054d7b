"""The kernel stages that make log-mels, and the lookup arrays that they read. stage.h has their C form."""

import functools
import itertools
import struct
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._kernels.audio import Waves, entries_of
from gpuloader._kernels.recipe import Floats, Recipe, filters_of, window_of
from gpuloader._kernels.stages import FILTERS, FRAMES, LOG_MEL, WHISPER, Queue, Stage, constant, is_on_host
from gpuloader._types import Ints

_EDGES = ("zeros", "reflect", "mirror")
_EMPHASES = (None, "waveform", "frame")
_RECIPE = struct.Struct("=7Q12i4f")
_FRAMES_TO_A_BLOCK = 8
_RADICES, _LARGEST_FFT = (8, 5, 4, 3, 2), 1 << 14


def has_fft(n_fft: int, device: torch.device) -> bool:
    """Return whether the kernels can do an FFT. The host's takes multiples of 8 with no prime factor above 5."""
    return not is_on_host(device) or (n_fft % 8 == 0 and n_fft <= _LARGEST_FFT and bool(_radices(n_fft // 2)))


def log_mel(queue: Queue, waves: Waves, recipe: Recipe, out: torch.Tensor, counts: Ints, pad: float) -> None:
    """Write each wave's first `counts` frames, and `pad` after them. Whisper's scaling takes `pad` for silence."""
    device, samples, total, n_fft = out.device, len(counts), int(counts.sum()), recipe.n_fft
    on_host, width = is_on_host(device), out.shape[1 if recipe.time_first else 2]
    lookups, (_, starts, bins) = constant(_words, (recipe, on_host), device), _lookups(recipe, on_host)
    addresses = [0 if start is None else lookups.data_ptr() + 4 * start for start in starts]
    framing = recipe.win_length, recipe.hop_length, recipe.first, _EDGES.index(recipe.edges), recipe.extent
    sizes = n_fft, *framing, _EMPHASES.index(recipe.emphasis), bins, recipe.n_mels
    result = width, recipe.scaling != "whisper", recipe.time_first
    logarithm = -1 if recipe.under_root is None else recipe.under_root, recipe.floor, recipe.offset, pad

    def stage(kind: int, entries: bytes, blocks: int, nbytes: int, frames: torch.Tensor | None = None) -> Stage:
        address = 0 if frames is None else frames.data_ptr()
        header = _RECIPE.pack(*addresses, address, *sizes, *result, *logarithm)
        return Stage(kind, header, entries, blocks, nbytes, (waves, lookups, out, frames))

    outs = out.data_ptr() + np.arange(samples) * (out.nbytes // samples)
    entries = entries_of(*waves[:3], outs, counts, counts.cumsum() - counts).tobytes()
    if on_host:
        queue.add(stage(LOG_MEL, entries, 0, out.nbytes + 8 * total * n_fft), samples, device)
    else:
        spectra = None
        if total:
            frames = torch.empty(few_sizes(total), n_fft, dtype=torch.float32, device=device)
            spare = np.array([0, 0, 0, 0, len(frames) - total, total], np.int64).tobytes()  # A silent sample.
            blocks = -(-int(counts.max()) // _FRAMES_TO_A_BLOCK)
            queue.add(stage(FRAMES, entries + spare, blocks, 0, frames), samples + 1, device)
            queue.flush()
            spectra = torch.fft.rfft(frames).contiguous()
        queue.add(stage(FILTERS, entries, -(-width // _FRAMES_TO_A_BLOCK), 0, spectra), samples, device)
    if recipe.scaling == "whisper":
        queue.add(stage(WHISPER, entries, 1, out.nbytes), samples, device)


def few_sizes(frames: int) -> int:
    """Round a number of frames up to one of few, since cuFFT is slow to make a plan for each new number."""
    return frames + -frames % (1 << max(frames.bit_length() - 4, 6))


def _words(key: tuple[Recipe, bool]) -> npt.NDArray[np.int32]:
    return _lookups(*key)[0]


@functools.lru_cache(maxsize=64)
def _lookups(recipe: Recipe, on_host: bool) -> tuple[npt.NDArray[np.int32], list[int | None], int]:
    """Return the arrays that stage.h's `Recipe` points to as one, where each begins, and the bins that are read."""
    window = np.pad(window_of(recipe), (0, recipe.n_fft - recipe.win_length))
    bins, *filters = _sparse(filters_of(recipe)) if recipe.filters else (recipe.n_mels, np.empty(0), np.empty(0))
    fft = _fft_lookups(recipe.n_fft // 2) if on_host else [np.empty(0)] * 3
    parts = [window / 2 if on_host else window, *filters, *fft]  # The host's FFT comes out twice as large.
    words = [each.astype(np.float32 if each.dtype.kind == "f" else np.int32).view(np.int32).ravel() for each in parts]
    ends = itertools.accumulate(map(len, words))
    starts = [end - len(each) if len(each) else None for each, end in zip(words, ends, strict=True)]
    return np.concatenate(words), starts, bins


def _sparse(filters: Floats) -> tuple[int, Any, Any]:
    """Return the filters' number of bins, their weights without the zeros around them, and each one's `Band`."""
    covered = [np.flatnonzero(each) for each in filters.T]
    bands = np.array([(each[0], each[-1] + 1 - each[0]) if len(each) else (0, 0) for each in covered])
    weights = np.concatenate(
        [each[first : first + count] for each, (first, count) in zip(filters.T, bands, strict=True)]
    )
    return len(filters), weights, np.column_stack([bands, bands[:, 1].cumsum() - bands[:, 1]])


@functools.lru_cache(maxsize=64)
def _radices(points: int) -> tuple[int, ...]:
    """Return the passes of a complex FFT, or none if fft.h cannot do it."""
    radices = []
    for radix in _RADICES:
        while points % radix == 0 and (radix, points % 32) != (8, 16):  # Two of 4 cost less than one of 8 and one of 2.
            radices.append(radix)
            points //= radix
    return tuple(radices) if points == 1 else ()


def _fft_lookups(points: int) -> list[Any]:
    """Return the radices, each step's place, and the twiddles, as fft.h reads them."""
    places, turns = np.zeros(1, np.int64), []
    for radix in _radices(points):
        done = len(places)
        turns.append(np.outer(np.arange(1, done), np.arange(1, radix)).ravel() / (done * radix))
        places = (places[:, None] + done * np.arange(radix)).ravel()
    twiddles = np.exp(-2j * np.pi * np.concatenate([*turns, np.arange(points // 2 + 1) / (2 * points)]))
    return [np.array([*_radices(points), 0]), (8 * places[:, None] + [0, 4]).ravel(), twiddles.view(np.float64)]
