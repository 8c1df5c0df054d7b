"""Measuring a batch on the host: from sample indices to each sequence's windows and padded size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuloader._kernels import host
from gpuloader._kernels.description import ROWS, WIDTH, Inputs, Measures, Ragged, Windows, size_at
from gpuloader._types import Ints

LIMITS = 5
GIVEN_PIECES = -1
_NO_LIMITS = (0,) * LIMITS


def measurer(sequences: Sequence[Ragged], inputs: Inputs) -> Callable[..., Measures]:
    """Return a function that measures the batch of some `indices`, given optional `limits`, `draws` and `pieces`.

    The indices are contiguous and in range. `limits` has five numbers for each sequence, or 0s: its crop, the padded
    sizes of its two ragged axes, the fewest rows, and the size of cu_seqlens. A row takes several samples only if
    the last is set. `draws` has, for each cropped sequence, a random uint64 for each sample. A sequence whose crop is
    `GIVEN_PIECES` takes its windows from `pieces` instead, whose first line has their starts and second their lengths.
    """
    if host.BUILT:
        return functools.partial(host.extension.measure, _encoded(tuple(sequences)), host.addresses_of(inputs))
    offsets = [None, *(_offsets(inputs, each) for each in sequences[1:])]
    return functools.partial(_measure, sequences, offsets, np.array(inputs.firsts))


def _all_below(numbers: Ints, limit: int) -> bool:
    unsigned = numbers.view(np.uint64)  # Negative ones look huge, so one comparison covers both ends.
    return not len(numbers) or bool(unsigned.item(unsigned.argmax()) < limit)


all_below = host.extension.all_below if host.BUILT else _all_below
"""Return whether contiguous numbers are all in `[0, limit)`."""


def padded_length(length: Ints, crop: int | None, pad_to: int | None, multiple: int) -> Ints:
    """Return a batch's width for each `length` of its longest sample. `_padded` and measure.c must agree."""
    if fixed := pad_to or crop:
        length = np.full_like(length, fixed)
    return length if multiple == 1 else length + -length % multiple


@functools.lru_cache(maxsize=64)
def _encoded(sequences: tuple[Ragged, ...]) -> bytes:
    return np.array(sequences, np.int64).tobytes()


def _offsets(inputs: Inputs, sequence: Ragged) -> tuple[Ints, Ints, Ints | None]:
    """Return where every sample begins and ends in its own store, and its two sizes if it has two."""
    columns: Any = inputs.columns[sequence.column]

    def joined(arrays: list[Ints]) -> Ints:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    sizes = None if columns[0].sizes is None else joined([each.sizes for each in columns])
    return joined([each.offsets[:-1] for each in columns]), joined([each.offsets[1:] for each in columns]), sizes


def _measure(
    sequences: Sequence[Ragged],
    offsets: list[Any],
    firsts: Ints,
    indices: Ints,
    limits: Any = None,
    draws: bytes = b"",
    pieces: Any = None,
) -> Measures:
    """Measure a batch in numpy, as measure.c does where it was built."""
    count, numbers = len(indices), (np.frombuffer(draws, np.uint64) >> np.uint64(11)) / 2**53
    zeros = part = np.zeros(count, np.int64)
    ones, local = zeros + 1, indices
    if len(firsts) > 1:
        part = firsts.searchsorted(indices, side="right") - 1
        local = indices - firsts[part]
    unplaced = [zeros] * 4
    windows = [Windows(part, local, zeros, ones, ones, zeros, ones, zeros, zeros, *unplaced)]
    sizes = [0, 1, 1, count, count, count + 1, 0, 0]
    for number in range(1, len(sequences)):
        sequence, (begins, ends, two_sizes) = sequences[number], offsets[number]
        crop, tallest, width, fewest, bounds = _NO_LIMITS if limits is None else limits[number].tolist()
        start, skip = begins[indices], zeros
        if two_sizes is None:
            extent, rows, tallest = ends[indices] - start, ones, 1
        else:
            first, extent = two_sizes[indices].T
            rows, tallest = first * sequence.between, _padded(sequence, first, 0, tallest)
        span = length = extent
        if sequence.leader != number:
            leader = windows[sequence.leader]
            span, width = leader.length * sequence.rate, sizes[size_at(sequence.leader, WIDTH)] * sequence.rate
            skip = np.minimum(leader.skip * sequence.rate, extent)
            length = np.minimum(extent - skip, span)
        else:
            if crop == GIVEN_PIECES:
                skip = np.minimum(pieces[0], extent)
                span = length = np.minimum(pieces[1], extent - skip)
            elif crop:
                span = length = np.minimum(extent, crop)
                skip, numbers = (numbers[:count] * (extent - length + 1)).astype(np.int64), numbers[count:]
            width = _padded(sequence, length, crop, width)
        lead, top = (width - span, tallest * sequence.between - rows) if sequence.left else (zeros, zeros)
        totals, places, row_count = length.cumsum(), unplaced, count
        if sequence.in_rows and sequence.leader == number:
            places, row_count = _in_rows(length, width, fewest if bounds else count)
        elif sequence.in_rows:
            places = [leader.place * sequence.rate, leader.span * sequence.rate, zeros, zeros]
            row_count = sizes[size_at(sequence.leader, ROWS)]
        windows.append(Windows(part, start, skip, length, extent, lead, rows, top, totals - length, *places))
        sizes += [crop, tallest, width, totals.item(-1) if count else 0, row_count, bounds or 2 * count + 1]
        sizes += _pieces(windows[-1]) if sequence.in_rows else (0, 0)
    return tuple(sizes), b"", b"", windows


def places_in_rows(lengths: Ints, width: int, fewest: int) -> tuple[Ints, Ints, int]:
    """Return where a gather puts samples in rows, each sample's number in its row, and how many rows they take."""
    (places, _, segments, _), rows = _in_rows(lengths, width, fewest)
    return places, segments, rows


def _in_rows(lengths: Ints, width: int, fewest: int) -> tuple[list[Ints], int]:
    """Return each sample's place, span, segment and slot, and the number of rows."""
    count, ends, firsts = len(lengths), lengths.cumsum(), [0]
    begins = ends - lengths
    while firsts[-1] < count:
        fitting = int(ends.searchsorted(begins[firsts[-1]] + width, side="right"))
        firsts.append(max(min(fitting, count - fewest + len(firsts)), firsts[-1] + 1))
    rows, bounds = len(firsts) - 1, np.array(firsts)
    row = np.arange(rows).repeat(np.diff(bounds))
    place = row * width + begins - begins[bounds[row]]
    span = np.diff(place, append=rows * width)
    padded = span > lengths
    return [place, span, np.arange(count) - bounds[row] + 1, np.arange(count) + padded.cumsum() - padded + 1], rows


def _pieces(w: Windows) -> tuple[int, int]:
    """Return how many samples and paddings the rows have, and the longest of them."""
    padding = w.span - w.length
    return len(padding) + int((padding > 0).sum()), int(np.maximum(w.length, padding).max(initial=0))


def _padded(sequence: Ragged, lengths: Ints, crop: int, fixed: int) -> int:
    longest: int = lengths.item(lengths.argmax()) if len(lengths) else 0  # A quarter of max()'s cost.
    longest = max(longest, crop)
    return max(fixed, longest) if fixed else sequence.pad_to or longest + -longest % sequence.multiple
