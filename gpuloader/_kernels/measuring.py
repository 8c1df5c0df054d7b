"""Measuring a batch: from sample indices to each sequence's windows and padded size. It never asks a device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuloader._kernels import host
from gpuloader._kernels.description import WIDTH, Inputs, Measures, Ragged, Windows, size_at
from gpuloader._types import Ints

_NO_LIMITS = (0, 0, 0)


def measurer(sequences: Sequence[Ragged], inputs: Inputs) -> Callable[..., Measures]:
    """A function of `indices`, which are contiguous and in range, and optionally of `limits` and `draws`.

    `limits` has a row for each sequence: its crop, then the padded sizes of its two ragged axes, or 0s. `draws` has a
    row for each cropped sequence, with a number in `[0, 1)` for each sample.
    """
    if host.BUILT:
        return functools.partial(host.extension.measure, _packed(tuple(sequences)), host.table_of(inputs))
    return functools.partial(_measure, sequences, [None, *(_offsets(inputs, each) for each in sequences[1:])], inputs)


def padded_length(length: Ints, crop: int | None, pad_to: int | None, multiple: int) -> Ints:
    """The width of a batch whose longest sample has each of these lengths. `_padded` and measure.c must agree."""
    if fixed := pad_to or crop:
        length = np.full_like(length, fixed)
    return length if multiple == 1 else length + -length % multiple


@functools.lru_cache(maxsize=64)
def _packed(sequences: tuple[Ragged, ...]) -> bytes:
    return np.array(sequences, np.int64).tobytes()


def _offsets(inputs: Inputs, sequence: Ragged) -> tuple[Ints, Ints, Ints | None]:
    """Where every sample begins and ends in its own store, and its two sizes if it has two."""
    columns: Any = inputs.columns[sequence.column]

    def joined(arrays: list[Ints]) -> Ints:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    sizes = None if columns[0].sizes is None else joined([each.sizes for each in columns])
    return joined([each.offsets[:-1] for each in columns]), joined([each.offsets[1:] for each in columns]), sizes


def _measure(
    sequences: Sequence[Ragged], offsets: list[Any], inputs: Inputs, indices: Ints, limits: Any = None, draws: Any = ()
) -> Measures:
    """What measure.c does, for where it was not built."""
    count, draws = len(indices), iter(draws)
    table = np.zeros(len(sequences) * (4 + count * len(Windows._fields)), np.int64)
    every = table[4 * len(sequences) :].reshape(len(sequences), count, len(Windows._fields))
    every[:, :, Windows._fields.index("rows")] = 1
    windows, sizes = [Windows._make(each.T) for each in every], [0, 1, 1, count]
    windows[0].start[:], windows[0].length[:], windows[0].extent[:] = indices, 1, 1
    if len(inputs.firsts) > 1:
        firsts = inputs.prepared.get("firsts")
        firsts = inputs.prepared["firsts"] = np.array(inputs.firsts) if firsts is None else firsts
        every[:, :, Windows._fields.index("part")] = part = firsts.searchsorted(indices, side="right") - 1
        windows[0].start[:] -= firsts[part]
    for number in range(1, len(sequences)):
        sequence, w, (begins, ends, two_sizes) = sequences[number], windows[number], offsets[number]
        crop, tallest, width = _NO_LIMITS if limits is None else limits[number].tolist()
        w.start[:] = start = begins.take(indices)
        w.extent[:] = span = extent = ends.take(indices) - start if two_sizes is None else two_sizes[indices, 1]
        if two_sizes is not None:
            w.rows[:] = two_sizes[indices, 0] * sequence.between
        tallest = 1 if two_sizes is None else _padded(sequence, two_sizes[indices, 0], 0, tallest)
        if sequence.leader != number:
            leader = windows[sequence.leader]
            span, width = leader.length * sequence.rate, sizes[size_at(sequence.leader, WIDTH)] * sequence.rate
            w.skip[:] = np.minimum(leader.skip * sequence.rate, extent)
            length = np.minimum(extent - w.skip, span)
        else:
            if crop:
                span = np.minimum(extent, crop)
                w.skip[:] = next(draws) * (extent - span + 1)
            length, width = span, _padded(sequence, span, crop, width)
        if sequence.left:
            w.lead[:], w.top[:] = width - span, tallest * sequence.between - w.rows
        w.length[:], w.position[1:] = length, (totals := length.cumsum())[:-1]
        sizes += [crop, tallest, width, totals.item(-1) if count else 0]
    return tuple(sizes), b"", b"", table


def _padded(sequence: Ragged, lengths: Ints, crop: int, fixed: int) -> int:
    longest: int = lengths.item(lengths.argmax()) if len(lengths) else 0  # A quarter of max()'s cost.
    longest = max(longest, crop)
    return max(fixed, longest) if fixed else sequence.pad_to or longest + -longest % sequence.multiple
