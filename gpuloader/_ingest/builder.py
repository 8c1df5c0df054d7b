"""`ColumnBuilder`: stores one field's pieces end to end, in the dtype that they agree on."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import to_bytes
from gpuloader._errors import BadSample
from gpuloader._field import Field, array_options
from gpuloader._ingest import table
from gpuloader._ingest.buffer import Buffer
from gpuloader._ingest.converting import converted, with_dtypes
from gpuloader._ingest.table import Arrays, FieldCollector, Piece
from gpuloader._ingest.unify import Evidence, Outline
from gpuloader._schema import casts, leaves
from gpuloader._schema.spec import RAGGED, ArrayType
from gpuloader._storage.column import Column, Objects, objects_of


class ColumnBuilder:
    """Grows one field's column piece by piece, and raises `BadSample` for a value that does not belong in it.

    The numbers go to `buffer`, which is by default in memory.
    """

    def __init__(self, name: str, field: Field, buffer: Buffer | None = None) -> None:
        self._name, self._field, self._outline = name, field, Outline(name, field)
        self._data = Buffer() if buffer is None else buffer
        self._objects: list[Any] = []
        self._origins: set[torch.device | None] = set()

    @property
    def nbytes(self) -> int:
        return len(self._data)

    @property
    def guessed(self) -> list[str]:
        """What further samples could overturn: the "axis", the "dtype", and the shape of empty sequences, "blanks"."""
        has_empty = table.is_empty_sequence(self._outline.raw_shapes()).any()
        guesses = {"axis": self._field.axis is None, "dtype": self._outline.is_loose, "blanks": has_empty}
        return [what for what, is_guess in guesses.items() if is_guess]

    def append(self, pieces: Iterable[Piece]) -> None:
        """Store the field's values for the next samples."""
        for piece in pieces:
            first, dtype = self._outline.count, self._outline.dtype
            self._outline.add(piece)
            if self._data and self._outline.dtype != dtype:
                self._promote()
            if not isinstance(piece, Arrays):
                self._fill_with_empty_lists(first)
                self._objects += piece
            elif piece.values.size:
                self._append_numbers(piece, first)

    def append_values(self, values: Iterable[Any]) -> None:
        """Store one value for each of the next samples. A tensor that requires grad is stored without its graph."""
        collector = FieldCollector(refuse_grad=False)
        for index, value in enumerate(values, self._outline.count):
            try:
                collector.add(value)
            except leaves.BadValue as bad:
                raise BadSample(self._name, index, str(bad)) from None
        self.append(collector.pieces())

    def finish(self, *, is_sequence: bool, infer: bool, like: ArrayType | None = None) -> Column | Objects:
        """Return the column.

        Args:
            is_sequence: Whether the field must have a ragged axis even if all its samples are alike.
            infer: Whether these are all the samples there are, so that their shapes can settle the axis.
            like: The field's type in other samples, which settles what Python's numbers and empty lists leave open.
        """
        outline, field = self._outline, self._field
        if outline.holds_objects:
            return self._finish_objects(is_sequence)
        is_empty = outline.example.evidence <= Evidence.EMPTY_ARRAY
        if is_empty and like is not None and RAGGED in like.shape:
            shapes = np.tile(np.maximum(like.shape, 0), (outline.count, 1))
            outline = Outline(self._name, field)
            outline.add(Arrays(np.empty(0), shapes, like.dtype))
        dtype = outline.dtype
        if like is not None and field.dtype is None:
            keeps_fractions = like.dtype.is_floating_point or not dtype.is_floating_point
            dtype = like.dtype if is_empty or (outline.is_loose and keeps_fractions) else dtype
        casts.check_storage(self._name, field.storage_dtype, dtype)
        shapes, axes = outline.shapes_and_axes(is_sequence=is_sequence, infer=infer)
        values = self._data.values(field.storage_dtype or outline.dtype)
        origin = self._origins.pop() if len(self._origins) == 1 else None
        column = Column.of(values, outline.dtype, shapes, axes, origin)
        return column if dtype == column.dtype else with_dtypes(self._name, column, dtype, field.storage_dtype)

    def _append_numbers(self, piece: Arrays, first: int) -> None:
        dtype = self._outline.dtype
        storage = self._field.storage_dtype or dtype
        if not (self._outline.is_loose and dtype == torch.int64):  # Floats may yet join Python's ints.
            casts.check_storage(self._name, storage, dtype)
        if (nbytes := piece.values.size * storage.itemsize) > table.MAX_BYTES * len(piece):
            self._data.expect(nbytes)
        self._origins.add(piece.origin)
        if piece.dtype == dtype == storage:
            for block in piece.blocks():
                self._data.append(block.view(np.uint8).data)
        else:
            for stored in converted(self._name, piece.tensors, dtype, storage, piece.sizes, first):
                self._data.append(to_bytes(stored))

    def _promote(self) -> None:
        """Turn the Python ints stored so far into floats. That is done in place, as they may not fit in memory."""
        storage = self._field.storage_dtype or torch.float64
        if storage not in (torch.float64, torch.int16):  # They were stored as narrow floats from the start.
            return
        integers = self._data.values(self._field.storage_dtype or torch.int64)
        intact = integers.clone() if storage == torch.int16 else integers  # The check for clipping reads them twice.
        blocks = functools.partial(intact.split, table.MAX_BYTES // 8 + 1)
        floats = converted(self._name, blocks, torch.float64, storage, lambda: self._outline.raw_shapes().prod(axis=1))
        for place, block in zip(integers.view(storage).split(table.MAX_BYTES // 8 + 1), floats, strict=True):
            place.copy_(block)

    def _fill_with_empty_lists(self, count: int) -> None:
        """Catch up to `count` samples. Empty lists come as pieces of numbers, and are the only ones to join objects."""
        self._objects += [[] for _ in range(count - len(self._objects))]

    def _finish_objects(self, is_sequence: bool) -> Objects:
        if (options := array_options(self._field)) or is_sequence:
            example = self._outline.example
            problem = f"found {example.description}, which can only ride along in a list."
            fix = f"Make it an array of numbers, or drop {', '.join(options) or 'the alignment with it'}."
            raise BadSample(self._name, example.sample, f"{problem} {fix}")
        self._fill_with_empty_lists(self._outline.count)
        return objects_of(self._objects)
