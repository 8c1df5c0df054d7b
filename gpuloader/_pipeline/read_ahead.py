"""Asking the operating system for a mapped file's pages before the batches need them, until the file is in memory."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.view import View
from gpuloader._kernels.description import Windows, windows_of
from gpuloader._order.plan import Order
from gpuloader._order.sampled import SamplerOrder, is_default
from gpuloader._order.seeded import SeededOrder
from gpuloader._schema.spec import Spec
from gpuloader._storage import pages
from gpuloader._storage.pages import Spans
from gpuloader._types import Ints

_MOST_BATCHES, _MOST_BYTES = 32, 32 << 20
"""How far ahead to ask. Asking further would only risk losing the pages again before they are used."""
_BETWEEN_LOOKS = 16
"""Batches between two looks at whether the file is still in memory."""

SpansOf: TypeAlias = Callable[[Any, int], list[Spans]]
"""A function from an entry of the epoch, and its position, to the memory that the batch will read."""


def is_foreseeable(order: Order) -> bool:
    """Tell whether a whole epoch is drawn at its first batch, so that looking at later batches changes nothing."""
    if isinstance(order, SeededOrder) and order.is_planned:
        return True
    if isinstance(order, SamplerOrder) and type(order.given) is not BatchSampler:
        return False
    drawn_at_once = (DistributedSampler, SubsetRandomSampler, WeightedRandomSampler)
    return is_default(order.sampler) or type(order.sampler) in drawn_at_once


class ReadAhead:
    """Asks for the pages of a loader's coming batches, until asking reads nothing. Asking costs a small gather."""

    def __init__(self) -> None:
        self._patience = self._left = 4
        """How many successive batches must be in memory for the asking to stop, and how many of those are left."""
        self._waits = 0

    def over(self, entries: Iterator[Any], first: int, foreseeable: int, spans_of: SpansOf) -> Iterator[Any]:
        """Return `entries`, which begin at position `first`. Those before position `foreseeable` may be taken early."""
        positions = itertools.count(max(first, foreseeable))

        def in_its_turn(entry: Any) -> Any:
            position = next(positions)
            if self._left or (position % _BETWEEN_LOOKS == 0 and self._wakes()):
                self._ask(entry, position, spans_of)
            return entry

        early = itertools.chain.from_iterable(self._runs(entries, first, foreseeable, spans_of))
        return itertools.chain(early, map(in_its_turn, entries))

    def _runs(self, entries: Iterator[Any], first: int, stop: int, spans_of: SpansOf) -> Iterator[Any]:
        """Yield the entries in runs. With the file in memory, runs are long and cost no Python for each batch."""
        asked: collections.deque[tuple[Any, int]] = collections.deque()
        position, nbytes = first, 0
        while position < stop or asked:
            # The depth grows with the epoch, so that little is read in vain for a user who takes only a few batches.
            depth = min(_MOST_BATCHES, 1 + (position - first) // 4)
            if self._left and position < stop and len(asked) < depth and (len(asked) < 2 or nbytes < _MOST_BYTES):
                if (entry := next(entries, None)) is None:
                    stop = position
                    continue
                asked.append((entry, self._ask(entry, position, spans_of)))
                position, nbytes = position + 1, nbytes + asked[-1][1]
            elif asked:
                nbytes -= asked[0][1]
                yield asked.popleft()[:1]
            elif not self._wakes():
                yield itertools.islice(entries, min(_BETWEEN_LOOKS, stop - position))
                position += _BETWEEN_LOOKS

    def _ask(self, entry: Any, position: int, spans_of: SpansOf) -> int:
        spans, reads = [], pages.reads()
        with contextlib.suppress(IndexError, TypeError, ValueError, RuntimeError):  # The batch raises it in its turn.
            spans = spans_of(entry, position)
        pages.ask_for(spans)
        self._left = self._patience if pages.reads() != reads else self._left - 1
        if not self._left:
            self._waits = pages.waits()
        return sum(int(sizes.sum()) for _, sizes in spans)

    def _wakes(self) -> bool:
        """Start asking again if a batch has waited for a page, and return whether the asking goes on.

        After each wrong stop it takes longer to stop again, since some file systems count no reads.
        """
        if pages.waits() != self._waits:
            self._left = self._patience = min(2 * self._patience, 1024)
        return bool(self._left)


def spans_in(view: View, gatherer: Gatherer | None, request: Request, indices: Any, position: int) -> list[Spans]:
    """Return the memory that a batch will read: whole samples, or with a `gatherer` only its outputs' windows."""
    if not isinstance(indices, Sized):
        return []  # Looking at an iterator would use it up.
    (indices, request), rows = request.for_batch(indices), request.shaping.rows
    cut = {*request.shaping.crop, *([rows.field] if rows and request.pieces else [])}
    indices, windows = view.locate(indices), dict[str, Windows]()
    if len(indices) > 1 and (np.diff(indices) == 1).all() and not cut:
        return []  # The operating system sees a run coming, and reads it in larger pieces than it can be asked for.
    names = set(view.schema.fields)
    if gatherer is not None:
        names &= {each.field for each in view.schema.delivered if each.kind in ("array", "objects")}
    # Making a gatherer ready raises the error of a refused write, only once, and that is for the batch to do.
    if gatherer is not None and cut:
        if any(store.pending for store in view.stores):
            return []
        program, bound = gatherer.ready()
        program, bound = program.for_request(bound, request)
        indices, measures, *_ = program.shaped(bound, indices, request.at(position))
        specs = {name: spec for name, spec in program.schema.specs.items() if name in names}
        cropped = (name for name, spec in specs.items() if (spec.aligned_with or name) in cut)
        windows = {name: windows_of(measures, program.sequence_of[name]) for name in cropped}
    spans, first = [], 0
    for store in view.stores:
        places = np.flatnonzero((first <= indices) & (indices < first + store.count))
        for name in names & store.mapped if len(places) else ():
            whole = pages.spans_of(store.arrays.get(name, store.objects.get(name)), indices[places] - first)
            spans += (
                [_windows(whole[0][0], windows[name], places, view.schema.specs[name])] if name in windows else whole
            )
        first += store.count
    return spans


def _windows(addresses: Ints, windows: Windows, places: Ints, spec: Spec) -> Spans:
    """Return the spans of the windows' steps, in each plane of the samples at `addresses`."""
    planes, _, step = map(math.prod, spec.fixed_axes)
    step *= spec.storage_dtype.itemsize
    steps = windows.skip[places, None] + np.arange(planes) * windows.extent[places, None]
    return (addresses[:, None] + steps * step).ravel(), (windows.length[places] * step).repeat(planes)
