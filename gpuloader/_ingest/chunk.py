"""A run of samples, copied out of the source as plain bytes. This is what a reading worker sends back."""

import array
import contextlib
import dataclasses
import enum
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._errors import BadSample
from gpuloader._ingest.exhaustion import check_room
from gpuloader._schema import leaves
from gpuloader._schema.structure import NONE_ADVICE, Node, UnreadableMapping, as_mapping, holds_arrays

NEVER = sys.maxsize
"""As `borrow_from`: no array is so large."""
_BLOCK_BYTES = 4 << 20
_LABEL_NAMES = {"path", "file", "filename", "file_name", "name", "key", "id", "uid", "utt", "utt_id"}
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,4}")


class _Null(enum.Enum):
    NULL = enum.auto()


NULL = _Null.NULL
"""In a table's row, stands for numbers that are null or have a null among them."""


@dataclasses.dataclass
class Piece:
    """Successive arrays of one field that share a dtype and a rank."""

    dtype: torch.dtype
    rank: int
    loose: bool
    data: bytearray = dataclasses.field(default_factory=bytearray)
    shapes: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("q"))
    indices: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("q"))
    borrowed: npt.NDArray[Any] | None = None
    """In place of `data`, one large array that is still the source's own."""

    def parts(self) -> Iterator["Piece"]:
        """Pieces with the elements in `data`, in order. One large array comes in blocks, so that no copy is large."""
        if self.borrowed is not None:
            count = _BLOCK_BYTES // self.borrowed.itemsize
            blocks: Any = np.nditer(self.borrowed, ["external_loop", "buffered"], order="C", buffersize=count)
        elif len(self.indices) == 1 and len(self.data) > _BLOCK_BYTES:
            whole = memoryview(self.data)
            blocks = (whole[start : start + _BLOCK_BYTES] for start in range(0, len(whole), _BLOCK_BYTES))
        else:
            yield self
            return
        for block in blocks:
            yield dataclasses.replace(self, data=bytearray(np.ascontiguousarray(block).data), borrowed=None)

    def equals(self, other: "Piece") -> bool:
        """Bit for bit. Only `other` may be borrowed."""
        if (self.dtype, self.rank, self.loose, self.shapes) != (other.dtype, other.rank, other.loose, other.shapes):
            return False
        start = 0
        for part in other.parts():
            if not self.data.startswith(part.data, start):
                return False
            start += len(part.data)
        return True

    def sizes(self) -> npt.NDArray[np.int64]:
        """How many elements each sample has."""
        return np.asarray(np.array(self.shapes, dtype=np.int64).reshape(len(self.indices), self.rank).prod(axis=1))

    def index_of(self, element: int) -> int:
        """The sample that an element of `data` belongs to."""
        return self.indices[int(np.searchsorted(self.sizes().cumsum(), element, side="right"))]


class UnexpectedContainer(leaves.BadValue):
    """There are arrays inside what the first sample made a single value."""


class FieldChunk:
    """One field's values, sorted into arrays, objects and blanks."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.objects: dict[int, Any] = {}
        # An empty list says nothing of its rank or dtype, and `torch.tensor([])` says float32 by accident.
        self.blanks: dict[int, torch.dtype | None] = {}
        self.origins: set[torch.device | None] = set()
        """The devices of its tensors, and None if it has other numbers."""
        self.requires_grad = False

    def add(self, index: int, value: Any, borrow_from: int = NEVER) -> int:
        """Copy a value in, or borrow it if it has at least `borrow_from` bytes. Returns its bytes."""
        found = leaves.as_array(value)
        if found is None:
            if value is NULL:
                raise leaves.BadValue("found a null among numbers. Fill it in, or leave out this row or this column.")
            if isinstance(value, list | tuple | Mapping) and holds_arrays(value):
                raise self._unexpected(value)
            self.objects[index] = value
            return 0
        bits, dtype, loose, requires_grad = found
        if requires_grad:
            self.requires_grad = True
        if bits.shape == (0,):
            self.blanks[index] = None if loose else dtype
            return 0
        self.origins.add(value.device if isinstance(value, torch.Tensor) else None)
        piece = self.pieces[-1] if self.pieces else None
        if piece is not None and loose and piece.loose and (piece.dtype, dtype) == (torch.float64, torch.int64):
            floats = bits.astype(np.float64)
            if (np.abs(floats) < leaves.EXACT_IN_FLOAT64).all():  # Saves a piece for each int among floats.
                bits, dtype = floats, torch.float64
        nbytes = bits.nbytes
        borrow = nbytes >= borrow_from
        if borrow or piece is None or (piece.dtype, piece.rank, piece.loose) != (dtype, bits.ndim, loose):
            piece = Piece(dtype, bits.ndim, loose)
            self.pieces.append(piece)
        if borrow:
            piece.borrowed = bits
        elif bits.flags.c_contiguous:
            piece.data += bits.data
        elif nbytes <= _BLOCK_BYTES:
            piece.data += bits.tobytes()
        else:
            check_room(nbytes)
            for part in dataclasses.replace(piece, borrowed=bits).parts():
                piece.data += part.data
        piece.shapes.extend(bits.shape)
        piece.indices.append(index)
        return nbytes

    def _unexpected(self, container: Any) -> UnexpectedContainer:
        found = f"found a {type(container).__name__} of arrays"
        if any(value is None for value in self.objects.values()):
            return UnexpectedContainer(f"{found}, but an earlier sample is None there. {NONE_ADVICE}")
        return UnexpectedContainer(
            f"{found}, where the first sample has no such container. "
            "Give all samples one structure; stack a varying number of arrays into one."
        )


class Chunk:
    """Each sample is copied as it is added, so a source may reuse its buffers.

    Arrays of `borrow_from` bytes or more are not. A chunk that has one must be used up before the source is read again.
    """

    def __init__(self, structure: Node, borrow_from: int = NEVER) -> None:
        self.structure, self.borrow_from = structure, borrow_from
        self.fields = {name: FieldChunk() for name in structure.leaf_names()}
        self.labels: list[object] = []
        """For each sample, the file or name to show in errors, or None."""
        self.nbytes = 0
        self._labelled_by: int | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, index: int, sample: Any) -> None:
        """Take the sample in. If it is refused, `labels` still ends with its label."""
        try:
            values = self.structure.flatten(sample, index, [])
        except BadSample:
            self.labels.append(label_in(sample))
            raise
        if not self.labels:
            slots = (slot for slot, name in enumerate(self.fields) if _is_label(name, values[slot]))
            self._labelled_by = next(slots, None)
        self.labels.append(None if self._labelled_by is None else values[self._labelled_by])
        for (name, field), value in zip(self.fields.items(), values, strict=True):
            try:
                self.nbytes += field.add(index, value, self.borrow_from)
            except leaves.BadValue as bad:
                raise BadSample(name, index, str(bad)) from bad

    def label(self, indices: range) -> None:
        """Count in samples whose values were put straight into `fields`."""
        objects = [field.objects for field in self.fields.values()]
        if not self.labels:
            slots = (slot for slot, name in enumerate(self.fields) if _is_label(name, objects[slot].get(indices.start)))
            self._labelled_by = next(slots, None)
        by = self._labelled_by
        self.labels += [None] * len(indices) if by is None else map(objects[by].get, indices)


def label_in(sample: Any) -> object:
    """The file or name among a sample's own items, or None."""
    with contextlib.suppress(UnreadableMapping):  # That may be the very error that the label is for.
        entries = enumerate(sample) if isinstance(sample, tuple) else (as_mapping(sample) or {}).items()
        return next((value for key, value in entries if _is_label(key, value)), None)
    return None


def _is_label(name: Any, value: Any) -> bool:
    if isinstance(value, str):
        return name in _LABEL_NAMES or (len(value) < 4096 and _FILE_NAME.fullmatch(value) is not None)
    return isinstance(value, os.PathLike)
