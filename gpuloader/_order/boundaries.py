"""Choosing the few padded lengths that waste the least, for `num_shapes`."""

from collections.abc import Callable

import numpy as np

from gpuloader._order.draw import Floats
from gpuloader._types import Ints


def best_boundaries(lengths: Ints, most: int, chances: Floats | None = None) -> Ints:
    """Return at most `most` rising lengths, such that rounding every length up to one of them adds the least in total.

    `chances`, which add up to 1, say how often each length comes. By default all come equally often.
    """
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) <= most:
        return values
    if chances is not None:  # As whole numbers, since the search compares costs exactly.
        counts = np.ceil(np.bincount(values.searchsorted(lengths), chances) * 2**24).astype(np.int64)
    before = np.concatenate([[0], counts.cumsum()])
    # cost[j] is the least padded total of the values up to j, using the boundaries so far, the last of them at j.
    cost, choices = before[1:] * values, []
    for _ in range(most - 1):
        cost, first = _add_boundary(np.concatenate([[0], cost]), values, before)
        choices.append(first)
    chosen = [len(values) - 1]
    for first in reversed(choices):
        if first[chosen[-1]] > 0:
            chosen.append(first[chosen[-1]] - 1)
    return values[chosen[::-1]]


def filling(boundaries: Ints, lengths: Ints, batch_size: Callable[[int], int]) -> Ints:
    """Return the boundaries that leave each a full batch, so that `drop_last` shuts no sample out for good."""
    below = [0, *np.bincount(boundaries.searchsorted(lengths), minlength=len(boundaries)).cumsum().tolist()]
    kept = [len(boundaries) - 1]
    for at in reversed(range(len(boundaries) - 1)):
        above = below[kept[-1] + 1] - below[at + 1]
        if above >= batch_size(int(boundaries[kept[-1]])) and below[at + 1] >= batch_size(int(boundaries[at])):
            kept.append(at)
    return boundaries[kept[::-1]]


def _add_boundary(below: Ints, values: Ints, before: Ints) -> tuple[Ints, Ints]:
    """Return for each j the cost and the best start i of a bucket that ends at j. The rest costs `below[i]`.

    The best i never falls as j rises. So the middle j of a range is solved first and narrows the search for both
    halves, and all ranges of one depth are solved together: n log n work in log n array operations.
    """
    cost, first = np.empty_like(values), np.empty_like(values)
    low = least = np.array([0])
    high = most = np.array([len(values) - 1])
    while len(low):
        middle = (low + high) // 2
        widths = np.minimum(most, middle) - least + 1
        starts = widths.cumsum() - widths
        i = np.arange(widths.sum()) + np.repeat(least - starts, widths)
        j = np.repeat(middle, widths)
        totals = below[i] + (before[j + 1] - before[i]) * values[j]
        cost[middle] = np.minimum.reduceat(totals, starts)
        first[middle] = best = np.minimum.reduceat(np.where(totals == cost[j], i, len(values)), starts)
        low, high = np.concatenate([low, middle + 1]), np.concatenate([middle - 1, high])
        least, most = np.concatenate([least, best]), np.concatenate([best, most])
        low, high, least, most = (each[low <= high] for each in (low, high, least, most))
    return cost, first
