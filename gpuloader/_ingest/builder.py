"""Growing one field's column chunk by chunk, and refusing the values that don't belong in it."""

import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import from_bytes, short_name, to_bytes, wider
from gpuloader._errors import BadSample
from gpuloader._field import Field, array_options
from gpuloader._ingest.axes import find_axes
from gpuloader._ingest.buffer import Buffer
from gpuloader._ingest.chunk import FieldChunk, Piece
from gpuloader._schema import casts, leaves
from gpuloader._schema.spec import RAGGED, ArrayType
from gpuloader._storage.column import Column, Objects, objects_of
from gpuloader._types import Ints

_PROMOTED_AT_ONCE = 1 << 20


class ColumnBuilder:
    """The values go to `buffer`, which is by default in memory."""

    def __init__(self, name: str, field: Field, buffer: Buffer | None = None) -> None:
        self._name, self._field = name, field
        self._data = Buffer() if buffer is None else buffer
        self._shapes = array.array("q")
        self._indices = array.array("q")
        self._objects: list[Any] = []
        self._blanks: dict[int, torch.dtype | None] = {}
        self._origins: set[torch.device | None] = set()
        self._first_object: int | None = None
        self._first_array: int | None = None
        self._rank = 1
        # Of the source. Arrays with no elements set it only until one with elements comes.
        self._dtype: torch.dtype | None = None
        self._dtype_from = 0
        self._loose = False
        self._count = 0
        self._clipped = 0

    @property
    def nbytes(self) -> int:
        return len(self._data)

    @property
    def guessed(self) -> list[str]:
        """What further samples could overturn: the axis, the dtype of Python's numbers, and the shape of blanks."""
        is_loose = self._loose or (self._dtype is None and not any(self._blanks.values()))
        guesses = {"axis": self._field.axis is None, "dtype": self._field.dtype is None and is_loose}
        return [what for what, is_guess in {**guesses, "blanks": self._blanks}.items() if is_guess]

    def append(self, chunk: FieldChunk, count: int) -> None:
        """Take in the field's values for the next `count` samples."""
        self._origins |= chunk.origins
        self._blanks.update(chunk.blanks)
        if chunk.objects and self._first_object is None:
            self._first_object = next(iter(chunk.objects))
        self._objects.extend(chunk.objects.values())
        if chunk.pieces and self._first_array is None:
            self._first_array, self._rank = chunk.pieces[0].indices[0], chunk.pieces[0].rank
        if self._first_object is not None and self._first_array is not None:
            raise self._mixture(self._first_object, self._first_array)
        for piece in chunk.pieces:
            self._append_piece(piece)
        self._count += count

    def finish(self, *, is_sequence: bool, infer: bool, like: ArrayType | None = None) -> Column | Objects:
        """The column. `like` supplies the dtype and shape that Python numbers and empty lists leave open."""
        if self._first_object is not None:
            return self._finish_objects(self._first_object, is_sequence)
        if like is not None and self._loose:
            self._follow(like.dtype)
        hints = (self._dtype, like.dtype if like else None, *self._blanks.values())
        dtype = self._field.dtype or next((hint for hint in hints if hint is not None), torch.int64)
        casts.check_storage(self._name, self._field.storage_dtype, dtype)

        shapes = np.array(self._shapes, dtype=np.int64).reshape(len(self._indices), self._rank)
        if self._blanks:
            shapes = self._with_blanks(shapes, like)
        axes = find_axes(self._name, shapes, range(self._count), self._field, is_sequence=is_sequence, infer=infer)
        values = self._data.values(self._field.storage_dtype or dtype)
        return Column.of(values, dtype, shapes, axes, self._origins.pop() if len(self._origins) == 1 else None)

    def _append_piece(self, piece: Piece) -> None:
        if piece.rank != self._rank:
            found = f"found shape {list(piece.shapes[: piece.rank])}, with {piece.rank} axes"
            problem = f"{found}, but sample {self._first_array} has {self._rank}."
            raise BadSample(self._name, piece.indices[0], f"{problem} Squeeze or unsqueeze so that all samples agree.")
        if piece.borrowed is not None:
            stored = self._field.storage_dtype or self._field.dtype or piece.dtype
            self._data.expect(piece.borrowed.size * stored.itemsize)
        if piece.data or piece.borrowed is not None:
            for part in piece.parts():
                self._data.append(to_bytes(self._in_storage_dtype(part)))
            if self._clipped:
                self._check_clipping(piece, (from_bytes(part.data, part.dtype).real for part in piece.parts()))
        elif self._dtype is None:
            self._dtype = piece.dtype
        self._shapes.extend(piece.shapes)
        self._indices.extend(piece.indices)

    def _in_storage_dtype(self, piece: Piece) -> torch.Tensor:
        values = self._in_field_dtype(piece)
        if self._field.storage_dtype is None:
            return values
        if not (self._loose and values.dtype == torch.int64):  # Floats may yet join these.
            casts.check_storage(self._name, self._field.storage_dtype, values.dtype)
        return self._to_storage(values, self._field.storage_dtype, piece.index_of)

    def _to_storage(self, values: torch.Tensor, storage: torch.dtype, sample_at: Callable[[int], int]) -> torch.Tensor:
        stored, clipped = casts.to_storage(values, storage, self._name, sample_at)
        self._clipped += clipped
        return stored

    def _check_clipping(self, piece: Piece, blocks: Iterable[torch.Tensor]) -> None:
        self._clipped = 0
        casts.check_clipping(self._name, blocks, piece.sizes(), np.array(piece.indices))

    def _in_field_dtype(self, piece: Piece) -> torch.Tensor:
        values = from_bytes(piece.data, piece.dtype)
        if self._field.dtype is not None:
            if (piece.dtype, self._field.dtype) == (torch.int64, torch.float64):
                self._check_exact(piece, values)
            return casts.cast(values, self._field.dtype, self._name, "dtype", piece.index_of)
        if not self._data:
            self._dtype, self._dtype_from, self._loose = piece.dtype, piece.index_of(0), piece.loose
        pair = (self._dtype, piece.dtype)
        if pair == (torch.int64, torch.float64) and self._loose:
            self._promote()
        elif pair == (torch.float64, torch.int64) and piece.loose:
            self._check_exact(piece, values)
            values = values.double()
        elif piece.dtype != self._dtype:
            assert self._dtype is not None
            problem = f"found {short_name(piece.dtype)}, but sample {self._dtype_from} is {short_name(self._dtype)}."
            fix = f"Convert it, or convert them all with Field(dtype={wider(self._dtype, piece.dtype)})."
            raise BadSample(self._name, piece.index_of(0), f"{problem} {fix}")
        self._loose = self._loose and piece.loose
        return values

    def _promote(self) -> None:
        """Turn the Python ints stored so far into float64, now that floats have joined them."""
        self._dtype = torch.float64
        if self._field.storage_dtype not in (None, torch.int16) or not self._data:
            return
        values, stored = self._data.values(self._field.storage_dtype or torch.int64), self._stored()
        if values.dtype == torch.int16 and values.abs().max() == casts.LOUDEST:  # Beyond it is another error.
            self._check_clipping(stored, values.split(_PROMOTED_AT_ONCE))
        for start in range(0, len(values), _PROMOTED_AT_ONCE):  # In place, as they may not fit in memory.
            block = values[start : start + _PROMOTED_AT_ONCE]

            def sample_at(position: int, start: int = start) -> int:
                return stored.index_of(start + position)

            if block.dtype == torch.int16:
                block.copy_(self._to_storage(block.double(), torch.int16, sample_at))
            else:
                self._check_exact(stored, block, start)
                block.view(torch.float64).copy_(block.double())

    def _follow(self, dtype: torch.dtype) -> None:
        """Give Python numbers, which have no dtype of their own, the one that the field has elsewhere."""
        if self._dtype == torch.int64 and dtype == torch.float64:
            self._promote()
        elif self._dtype not in (None, dtype) and self._field.storage_dtype is None:
            assert self._dtype is not None
            if dtype.is_floating_point or not self._dtype.is_floating_point:
                values = casts.cast(self._data.values(self._dtype), dtype, self._name, "dtype", self._stored().index_of)
                self._data, self._dtype = Buffer(), dtype
                self._data.append(to_bytes(values))

    def _stored(self) -> Piece:
        """The samples so far, without their values, to tell which of them an element belongs to."""
        return Piece(self._dtype or torch.int64, self._rank, self._loose, shapes=self._shapes, indices=self._indices)

    def _check_exact(self, piece: Piece, integers: torch.Tensor, start: int = 0) -> None:
        floats = integers.double()
        inexact = (floats >= 2.0**63) | (floats.long() != integers)
        if inexact.any():
            position = int(inexact.byte().argmax())
            problem = leaves.inexact_in_float64(int(integers[position]))
            raise BadSample(self._name, piece.index_of(start + position), problem)

    def _with_blanks(self, shapes: Ints, like: ArrayType | None) -> Ints:
        """Every sample's shape: a blank has the others' sizes, and no steps."""
        if self._first_array is None:
            blank = [0] if like is None or RAGGED not in like.shape else [max(size, 0) for size in like.shape]
            return np.tile(np.array(blank, dtype=np.int64), (self._count, 1))
        if self._rank == 0:
            problem = f"found an empty sequence, but sample {self._first_array} is one number. Give it a number."
            raise BadSample(self._name, next(iter(self._blanks)), problem)
        field = self._field if self._field.axis is not None or np.ptp(shapes, axis=0).any() else Field(axis=0)
        axes = find_axes(self._name, shapes, self._indices, field, is_sequence=True, infer=True)
        complete = np.tile(shapes[0], (self._count, 1))
        complete[:, axes] = 0
        complete[np.array(self._indices)] = shapes
        return complete

    def _finish_objects(self, first: int, is_sequence: bool) -> Objects:
        options = array_options(self._field)
        if options or is_sequence:
            problem = f"found {leaves.describe(self._objects[0])}, which can only ride along in a list."
            fix = f"Make it an array of numbers, or drop {', '.join(options) or 'the alignment with it'}."
            raise BadSample(self._name, first, f"{problem} {fix}")
        for index, dtype in self._blanks.items():
            if dtype is not None:
                raise self._mixture(first, index)
        rest = iter(self._objects)
        return objects_of([[] if index in self._blanks else next(rest) for index in range(self._count)])

    def _mixture(self, first_object: int, first_array: int) -> BadSample:
        problem = (
            f"found {leaves.describe(self._objects[0])}, but sample {first_array} has numbers there. Give every sample "
            "numbers (an empty array, if it is a sequence with nothing in it), or leave this sample out."
        )
        return BadSample(self._name, first_object, problem)
