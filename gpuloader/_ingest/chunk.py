"""A run of samples, copied out of the source as plain bytes. This is what a reading worker sends back."""

import array
import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpuloader._errors import BadSample
from gpuloader._schema import leaves
from gpuloader._schema.structure import Node, as_mapping, holds_arrays

_LABEL_NAMES = {"path", "file", "filename", "file_name", "name", "key", "id", "uid", "utt", "utt_id"}
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,4}")


@dataclasses.dataclass
class Piece:
    """Successive arrays of one field that share a dtype and a rank."""

    dtype: torch.dtype
    rank: int
    loose: bool
    data: bytearray = dataclasses.field(default_factory=bytearray)
    shapes: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("q"))
    indices: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("q"))

    def index_of(self, element: int) -> int:
        """The sample that an element of `data` belongs to."""
        sizes = np.array(self.shapes, dtype=np.int64).reshape(len(self.indices), self.rank).prod(axis=1)
        return self.indices[int(np.searchsorted(sizes.cumsum(), element, side="right"))]


class FieldChunk:
    """One field's values, sorted into arrays, objects and blanks."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.objects: dict[int, Any] = {}
        # An empty list says nothing of its rank or dtype, and `torch.tensor([])` says float32 by accident.
        self.blanks: dict[int, torch.dtype | None] = {}
        self.origins: set[torch.device | None] = set()
        """The devices of its tensors, and None if it has other numbers."""

    def add(self, index: int, value: Any) -> int:
        """Copy a value in, and return the bytes it took."""
        found = leaves.as_array(value)
        if found is None:
            if isinstance(value, list | tuple | Mapping) and holds_arrays(value):
                raise leaves.BadValue(
                    f"found a {type(value).__name__} of arrays, where the first sample has no such container. "
                    "Give all samples one structure; stack a varying number of arrays into one."
                )
            self.objects[index] = value
            return 0
        bits, dtype, loose = found
        if bits.shape == (0,):
            self.blanks[index] = None if loose else dtype
            return 0
        self.origins.add(value.device if isinstance(value, torch.Tensor) else None)
        piece = self.pieces[-1] if self.pieces else None
        if piece is not None and loose and piece.loose and (piece.dtype, dtype) == (torch.float64, torch.int64):
            floats = bits.astype(np.float64)
            if (np.abs(floats) < leaves.EXACT_IN_FLOAT64).all():  # Saves a piece for each int among floats.
                bits, dtype = floats, torch.float64
        if piece is None or (piece.dtype, piece.rank, piece.loose) != (dtype, bits.ndim, loose):
            piece = Piece(dtype, bits.ndim, loose)
            self.pieces.append(piece)
        piece.data += bits.data if bits.flags.c_contiguous else bits.tobytes()
        piece.shapes.extend(bits.shape)
        piece.indices.append(index)
        return bits.nbytes


class Chunk:
    """Each sample is copied as it is added, so a source may reuse its buffers."""

    def __init__(self, structure: Node) -> None:
        self.structure = structure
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
                self.nbytes += field.add(index, value)
            except leaves.BadValue as bad:
                raise BadSample(name, index, str(bad)) from None


def label_in(sample: Any) -> object:
    """The file or name among a sample's own items, or None."""
    entries = enumerate(sample) if isinstance(sample, tuple) else (as_mapping(sample) or {}).items()
    return next((value for key, value in entries if _is_label(key, value)), None)


def _is_label(name: Any, value: Any) -> bool:
    if isinstance(value, str):
        return name in _LABEL_NAMES or (len(value) < 4096 and _FILE_NAME.fullmatch(value) is not None)
    return isinstance(value, os.PathLike)
