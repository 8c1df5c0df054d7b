"""The search for rows that waste little room. It sees only how many items there are of each length.

Its random numbers are fixed, so the lengths alone decide the rows. A row is closed only when no length that is left
fits it, which lets the gather find the rows again from a batch's indices.
"""

import array
import bisect
import collections
import itertools
import operator
from collections.abc import Iterator

import numpy as np

from gpuloader._types import Ints

_PAIRS_TRIED = 24
_WORTH_LESS_MIXING = 0.01
"""The fraction of rows that taking the longest first must save."""
_ITEMS_TO_A_COPY = 50_000
"""A row is used once for every so many items that are left, which bounds the work for a large corpus."""


def find_rows(lengths: list[int], counts: list[int], row_length: int, shares: int) -> tuple[Ints, Ints]:
    """Return each slot's position in `lengths`, row after row, and each row's number of slots.

    `lengths` fall, and `counts` says how many items have each. Random rows mix best. But where only a few items fit a
    row, random rows can use up the short items too soon, and taking the longest first does better.
    """
    to_a_copy = _ITEMS_TO_A_COPY if shares == 1 else max(_ITEMS_TO_A_COPY // (4 * shares), 100)
    mixed = _Search(lengths, counts, row_length, at_random=True).rows(to_a_copy)
    worth_it = len(mixed[1]) * (1 - _WORTH_LESS_MIXING)
    if sum(map(operator.mul, lengths, counts)) >= worth_it * row_length:
        return mixed
    greedy = _Search(lengths, counts, row_length, at_random=False).rows(to_a_copy)
    return greedy if len(greedy[1]) < worth_it else mixed


class _Search:
    """Makes rows that begin with the longest item left, take random items, and end with the one or two that fit best.

    Unless `at_random`, a row always takes the longest item that fits.
    """

    def __init__(self, lengths: list[int], counts: list[int], row_length: int, *, at_random: bool) -> None:
        self._row_length, self._lengths = row_length, lengths
        self._choose = self._mixing_choice if at_random else self._longest_within
        self._left = dict(zip(lengths, counts, strict=True))
        self._rising = lengths[::-1]
        """The lengths of which some are left."""
        self._count = sum(counts)
        self._random = self._random_lengths()

    def rows(self, items_to_a_copy: int) -> tuple[Ints, Ints]:
        numbers = {length: number for number, length in enumerate(self._lengths)}
        classes, sizes = array.array("H"), array.array("q")
        while self._rising:
            row, copies = self._row(), 1
            if (wanted := self._count // items_to_a_copy) > 1:
                uses = collections.Counter(row).items()
                copies = min(wanted, *(1 + self._left[length] // times for length, times in uses))
                for length, times in uses if copies > 1 else ():
                    self._take(length, times * (copies - 1))
            classes += array.array("H", map(numbers.__getitem__, row)) * copies
            sizes += array.array("q", [len(row)]) * copies
        return np.asarray(classes), np.asarray(sizes)

    def _row(self) -> list[int]:
        row = [self._take(self._rising[-1])]
        room = self._row_length - row[0]
        while self._rising and room >= self._rising[0]:
            row.append(self._take(self._choose(room)))
            room -= row[-1]
        return row

    def _mixing_choice(self, room: int) -> int:
        """Return a random length or, near a row's end, the length that fills `room` best, alone or with one more."""
        if room > 2 * self._rising[-1]:
            return next(self._random)
        best = self._longest_within(room)
        least = room - best
        for length in itertools.islice(self._random, _PAIRS_TRIED if least else 0):
            if length < room and (rest := room - length - self._longest_within(room - length)) < least:
                best, least = length, rest
                if not least:
                    break
        return best

    def _longest_within(self, room: int) -> int:
        at = bisect.bisect_right(self._rising, room)
        return self._rising[at - 1] if at else 0

    def _take(self, length: int, count: int = 1) -> int:
        self._left[length] -= count
        self._count -= count
        if not self._left[length]:
            del self._rising[bisect.bisect_left(self._rising, length)]
        return length

    def _random_lengths(self) -> Iterator[int]:
        """Yield the lengths of random items among those that are left."""
        generator = np.random.default_rng(0)
        while True:
            counts = np.array([self._left[length] for length in self._rising])
            drawn = generator.choice(self._rising, min(self._count + 64, 4096), p=counts / self._count)
            yield from filter(self._left.__getitem__, drawn.tolist())
