"""Making tables from a source's own columns without a look at each sample, and reordering their samples."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader._errors import BadSample
from gpuloader._ingest import table
from gpuloader._ingest.table import Arrays, FieldCollector, Piece, Table, running_sum
from gpuloader._schema.structure import Node
from gpuloader._types import Ints

PASSES = 16
"""Shuffled rows are gathered in this many passes. More take less memory, but each visits every part again."""
_LONG = 512
"""Elements in a sample, from which copying it as a slice is quicker than indexing each one."""
_TEXT = {str, np.str_, bytes, type(None)}

Cells: TypeAlias = Piece | Callable[[int], Any]
"""One field in some rows: its numbers, a list of its values, or a function from a row's position to its value."""


@dataclasses.dataclass
class ByRows:
    """Stands for samples that columns cannot give, and that must be read one by one. That also words any error."""

    count: int


Tables: TypeAlias = Iterator[Table | ByRows]


def tables_from(tree: Any, count: int, structure: Node) -> Tables:
    """Yield `count` rows as tables. `tree` has the containers of a sample, with `Cells` in place of its values."""
    try:
        columns = dict(zip(structure.leaf_names(), structure.flatten(tree, 0, []), strict=True))
    except BadSample:
        columns = {}
    if not columns or any(isinstance(each, dict | tuple) for each in columns.values()):
        yield ByRows(count)
        return
    one_by_one = {name: fetch for name, each in columns.items() if (fetch := _fetcher(each)) is not None}
    start = 0
    while start < count:
        collectors = {name: FieldCollector(borrow=True) for name in one_by_one}
        stop, nbytes = start if one_by_one else count, 0
        try:
            while stop < count and nbytes < table.MAX_BYTES:
                nbytes += sum(collectors[name].add(fetch(stop)) for name, fetch in one_by_one.items())
                stop += 1
        except Exception:
            break
        pieces = (
            (name, collectors.pop(name).pieces() if name in one_by_one else [each[start:stop]])
            for name, each in columns.items()
        )
        yield Table(structure, stop - start, dict(pieces))
        start = stop
    if start < count:
        yield ByRows(count - start)


def _fetcher(cells: Cells) -> Callable[[int], Any] | None:
    """Return a function from a row's position to its value, or None if the cells are a piece as they are."""
    if isinstance(cells, list):
        return None if set(map(type, cells)) <= _TEXT else cells.__getitem__
    return None if isinstance(cells, Arrays) else cells


def reordered(tables: Iterable[Table | ByRows], order: Ints) -> Table | ByRows:
    """Return the samples of `tables`, counted end to end, in that order."""
    found: list[Any] = list(tables)
    if not all(isinstance(each, Table) for each in found):
        return ByRows(len(order))
    columns: dict[str, list[Piece]] = {}
    for name in found[0].columns:
        pieces = [piece for each in found for piece in each.columns[name]]
        forms = {isinstance(x, list) or (x.dtype, x.loose, x.origin, x.shapes.shape[1]) for x in pieces}
        if len(forms) > 1:
            return ByRows(len(order))
        if isinstance(pieces[0], list):
            columns[name] = [list(map(list(itertools.chain.from_iterable(pieces)).__getitem__, order.tolist()))]
            continue
        values = torch.from_numpy(np.concatenate([piece.flat() for piece in pieces]))
        shapes = np.concatenate([piece.shapes for piece in pieces])
        offsets = running_sum(shapes.prod(axis=1))
        values = gathered(values, offsets[order], offsets[order + 1])
        columns[name] = [dataclasses.replace(pieces[0], values=values.numpy(), shapes=shapes[order])]
    return Table(found[0].structure, len(order), columns)


def gathered(values: torch.Tensor, starts: Ints, stops: Ints) -> torch.Tensor:
    """Return these runs of flat `values` end to end, on their device. Runs that already lie so are not copied."""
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


def sorted_by_part(indices: Ints, firsts: Ints) -> tuple[list[tuple[int, Ints]], Ints]:
    """Sort `indices` into parts that lie end to end and begin at `firsts`.

    Returns each part that has any of the rows, with its own numbers for them, and the order that undoes the sorting.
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


def split(indices: Ints, size: int) -> list[Ints]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
