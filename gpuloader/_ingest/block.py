"""A run of samples held as columns, and its way into the chunks that reading them one by one would give."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._errors import BadSample
from gpuloader._ingest.chunk import Chunk, FieldChunk, Piece
from gpuloader._schema.structure import Node
from gpuloader._types import Ints

BLOCK_ROWS = 4096
BLOCK_BYTES = 4 << 20
PASSES = 16
"""Shuffled rows are gathered a share at a time. More shares take less memory, but each visits every part again."""
_LONG = 512
"""Elements in a sample, from which copying it as a slice is quicker than indexing each one."""
_TEXT = {str, np.str_, bytes, type(None)}


class Kind(NamedTuple):
    """What a field's values would be in a row."""

    dtype: torch.dtype
    bits: np.dtype[Any]
    """numpy's name for it, or an integer of its size."""
    loose: bool = False
    origin: torch.device | None = None


class Arrays:
    """One field's numbers, end to end. They may be the source's own memory, and are cast as they enter a chunk."""

    def __init__(self, values: npt.NDArray[Any], shapes: Ints, kind: Kind, blank: npt.NDArray[np.bool_]) -> None:
        """`shapes` is `[N, rank]`, and `blank` marks the samples that are an empty list, whatever the rank."""
        self.values, self.shapes, self.kind, self.blank = values, shapes, kind, blank
        self.offsets = running_sum(shapes.prod(axis=1))

    def add_to(self, field: FieldChunk, start: int, stop: int, first: int) -> None:
        """Add rows `start` to `stop`, as the samples numbered from `first`."""
        indices, shapes = np.arange(first, first + stop - start, dtype=np.int64), self.shapes[start:stop]
        dtype, bits, loose, origin = self.kind
        if (blank := self.blank[start:stop]).any():
            field.blanks.update(dict.fromkeys(indices[blank].tolist(), None if loose else dtype))
            indices, shapes = indices[~blank], shapes[~blank]
        if not len(indices):
            return
        field.origins.add(origin)
        form = dtype, shapes.shape[1], loose
        if not field.pieces or (field.pieces[-1].dtype, field.pieces[-1].rank, field.pieces[-1].loose) != form:
            field.pieces.append(Piece(*form))
        piece = field.pieces[-1]
        with np.errstate(over="ignore", invalid="ignore"):  # torch, which casts rows, is silent too.
            piece.data += np.ascontiguousarray(self.values[self.offsets[start] : self.offsets[stop]], bits).data
        piece.shapes.frombytes(shapes.tobytes())
        piece.indices.frombytes(indices.tobytes())


class Values:
    """One field's values as a row has them. Those that cost much, like decoded audio, come from a function."""

    def __init__(self, values: list[Any] | Callable[[int], Any]) -> None:
        self.is_lazy = not isinstance(values, list)
        self.at: Callable[[int], Any] = values.__getitem__ if isinstance(values, list) else values
        self.text = values if isinstance(values, list) and set(map(type, values)) <= _TEXT else None
        """The values, if none of them needs a look."""


Cells: TypeAlias = Arrays | Values


@dataclasses.dataclass
class Block:
    count: int
    columns: Sequence[Cells] | None = None
    """For each leaf of the structure. None if these samples must be read as rows."""

    def __post_init__(self) -> None:
        arrays = (each for each in self.columns or () if isinstance(each, Arrays))
        self._bytes = sum((each.offsets * each.kind.bits.itemsize for each in arrays), np.zeros(self.count + 1, "i8"))

    @classmethod
    def of(cls, count: int, tree: Any, structure: Node) -> "Block":
        """`tree` is like a sample, with cells for leaves. If it is unlike the first sample, the rows will tell how."""
        try:
            columns = structure.flatten(tree, 0, [])
        except BadSample:
            return cls(count)
        return cls(count, columns if all(isinstance(each, Cells) for each in columns) else None)

    @property
    def reads_rows(self) -> bool:
        return self.columns is None or any(isinstance(each, Values) and each.is_lazy for each in self.columns)

    def fill(self, chunk: Chunk, start: int, first: int, limits: tuple[int, int]) -> int:
        """Add rows from `start`, numbered from `first`, until the chunk is full. Returns how many.

        It ends at the very row that `Chunk.add` would reach `limits` with: samples, and bytes. So of several bad
        samples the same one is met first. Raises `BadRow` for a value that cannot be read or added.
        """
        assert self.columns is not None
        full = self._bytes[start] + limits[1] - chunk.nbytes
        stop = min(self.count, start + limits[0] - len(chunk), int(self._bytes.searchsorted(full)))
        pairs = list(zip(chunk.fields.values(), self.columns, strict=True))
        singly = [(field, each.at) for field, each in pairs if isinstance(each, Values) and each.text is None]
        added = 0
        for row in range(start, stop) if singly else ():
            try:
                for field, at in singly:
                    added += field.add(first + row - start, at(row), chunk.borrow_from)
            except Exception as error:
                self._finish(chunk, start, row, first)
                raise BadRow(first + row - start, error) from None
            if self._bytes[row + 1] + added >= full:
                stop = row + 1
                break
        self._finish(chunk, start, stop, first)
        chunk.nbytes += added + int(self._bytes[stop] - self._bytes[start])
        return stop - start

    def _finish(self, chunk: Chunk, start: int, stop: int, first: int) -> None:
        """Add the columns that go in whole, and the labels."""
        indices = range(first, first + stop - start)
        for field, each in zip(chunk.fields.values(), self.columns or (), strict=True):
            if isinstance(each, Arrays):
                each.add_to(field, start, stop, first)
            elif each.text is not None:
                field.objects.update(zip(indices, each.text[start:stop], strict=True))
        chunk.label(indices)


class BadRow(Exception):
    """A sample failed in a column. Reading it as a row gives the error its proper words."""

    def __init__(self, index: int, error: Exception) -> None:
        self.index, self.error = index, error


def interleaved(blocks: list[Block], order: Ints) -> Block:
    """The rows of `blocks`, counted end to end, in that order."""
    columns: list[Cells] = []
    if any(block.columns is None for block in blocks):
        return Block(len(order))
    firsts = running_sum(np.array([block.count for block in blocks]))
    for parts in zip(*(block.columns or () for block in blocks), strict=True):
        if all(isinstance(part, Values) for part in parts):
            columns.append(_interleaved_values(parts, firsts, order))
        elif all(isinstance(part, Arrays) for part in parts) and len({(p.kind, p.shapes.shape[1]) for p in parts}) == 1:
            columns.append(_interleaved_arrays(parts, order))
        else:
            return Block(len(order))
    return Block(len(order), columns)


def _interleaved_values(parts: Sequence[Values], firsts: Ints, order: Ints) -> Values:
    owners = firsts.searchsorted(order, side="right") - 1
    places = list(zip(owners.tolist(), (order - firsts[owners]).tolist(), strict=True))
    if any(part.is_lazy for part in parts):
        return Values(lambda row: parts[places[row][0]].at(places[row][1]))
    return Values([parts[owner].at(row) for owner, row in places])


def _interleaved_arrays(parts: Sequence[Arrays], order: Ints) -> Arrays:
    kind = parts[0].kind
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.concatenate([part.values for part in parts], dtype=kind.bits, casting="unsafe")
    shapes, blank = np.concatenate([part.shapes for part in parts]), np.concatenate([part.blank for part in parts])
    offsets = running_sum(shapes.prod(axis=1))
    values = gathered(torch.from_numpy(values), offsets[order], offsets[order + 1]).numpy()
    return Arrays(values, shapes[order], kind, blank[order])


def gathered(values: torch.Tensor, starts: Ints, stops: Ints) -> torch.Tensor:
    """These runs of flat `values`, end to end on their device. Runs that already are so are not copied."""
    if np.array_equal(starts[1:], stops[:-1]):
        return values[int(starts[0]) : int(stops[-1])]
    sizes = stops - starts
    offsets = running_sum(sizes)
    if offsets[-1] >= _LONG * len(sizes):
        return torch.cat([values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])
    positions = np.repeat(starts - offsets[:-1], sizes)
    positions += np.arange(len(positions))
    elements = values.view(torch.uint8).view(-1, values.itemsize)  # Not every dtype can be indexed.
    return elements.index_select(0, torch.from_numpy(positions).to(values.device)).view(-1).view(values.dtype)


def running_sum(sizes: Ints) -> Ints:
    """From zero, so one longer than `sizes`."""
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def grouped(indices: Ints, firsts: Ints) -> tuple[list[tuple[int, Ints]], Ints]:
    """Sort rows of parts that lie end to end, from `firsts` on, by part.

    Returns each part that has any with its own numbers for them, and the order that undoes the sorting.
    """
    order = indices.argsort()
    rising, undo = indices[order], np.empty_like(order)
    undo[order] = np.arange(len(order))
    cuts = rising.searchsorted(firsts)
    rising -= firsts[:-1].repeat(np.diff(cuts))
    runs = enumerate(itertools.pairwise(cuts.tolist()))
    return [(part, rising[start:stop]) for part, (start, stop) in runs if start < stop], undo


def is_one_run(indices: Ints) -> bool:
    return bool(indices[-1] - indices[0] == len(indices) - 1 and (indices[1:] > indices[:-1]).all())


def shares(indices: Ints, size: int) -> list[Ints]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
