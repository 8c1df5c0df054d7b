"""`Table`: successive samples of a source as named columns, in which form every source reaches the builders."""

import array
import contextlib
import dataclasses
import enum
import itertools
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._dtypes import from_numpy
from gpuloader._errors import BadSample
from gpuloader._schema import leaves
from gpuloader._schema.structure import NONE_ADVICE, Node, UnreadableMapping, as_mapping, holds_arrays
from gpuloader._storage.column import Column, Columns
from gpuloader._types import Ints

MAX_SAMPLES = 4096
MAX_BYTES = 4 << 20
"""A table ends once it has this many samples or bytes, so that reading needs little memory beside the result."""
UNKNOWN = -1
"""A size that an empty list does not tell. Among arrays of three axes, its shape is `[0, UNKNOWN, UNKNOWN]`."""
_NUMPY = {from_numpy(dtype): dtype for dtype in map(np.dtype, "?bhiqBHIQefdFD")}
_LABEL_NAMES = {"path", "file", "filename", "file_name", "name", "key", "id", "uid", "utt", "utt_id"}
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,4}")


class _Null(enum.Enum):
    NULL = enum.auto()


NULL = _Null.NULL
"""Stands in a row of Arrow or pandas for numbers that are null, or that have a null among them."""


@dataclasses.dataclass
class Arrays:
    """One field's numbers in successive samples that have one dtype and one number of axes."""

    values: npt.NDArray[Any]
    """The elements in C order. They may be the source's own memory, with any strides and in another dtype."""
    shapes: Ints
    """`[samples, axes]`."""
    dtype: torch.dtype
    loose: bool = False
    """Whether they are Python's numbers, which have no dtype of their own."""
    origin: torch.device | None = None
    """The device, if they are tensors."""

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, samples: slice) -> "Arrays":
        start, stop, _ = samples.indices(len(self))
        if stop - start == len(self):
            return self
        begin, end = running_sum(self.sizes())[[start, stop]]
        return dataclasses.replace(self, values=self.values[begin:end], shapes=self.shapes[samples])

    def sizes(self) -> Ints:
        """Return how many elements each sample has."""
        return np.asarray(self.shapes.prod(axis=1))

    def flat(self) -> npt.NDArray[Any]:
        """Return the elements in `dtype`, flat and contiguous. Integers stand in for a dtype that numpy lacks."""
        return _flat(self.values, self.dtype)

    def blocks(self) -> Iterator[npt.NDArray[Any]]:
        """Yield the elements as `flat` has them, but in blocks, so that no copy is large."""
        count = MAX_BYTES // self.dtype.itemsize + 1
        if self.values.flags.c_contiguous:
            blocks: Any = (self.values.reshape(-1)[at : at + count] for at in range(0, self.values.size, count))
        else:
            blocks = np.nditer(self.values, ["external_loop", "buffered"], order="C", buffersize=count)
        for block in blocks:
            yield _flat(block, self.dtype)
            if self.values.size > count:
                _release_pages(self.values)

    def tensors(self) -> Iterator[torch.Tensor]:
        """Yield the `blocks` as tensors."""
        return (torch.frombuffer(np.require(block, None, ["W", "A"]), dtype=self.dtype) for block in self.blocks())


Piece: TypeAlias = Arrays | list[Any]
"""One field's values in successive samples that are alike: numbers, or a list of objects."""


@dataclasses.dataclass
class Table:
    """Named columns with the same number of samples. A column has several pieces if its samples are not all alike."""

    structure: Node
    count: int
    columns: dict[str, list[Piece]]

    @property
    def nbytes(self) -> int:
        pieces = itertools.chain.from_iterable(self.columns.values())
        return sum(each.values.size * each.dtype.itemsize for each in pieces if isinstance(each, Arrays))

    def labels(self) -> list[object]:
        """Return each sample's file or name, to show in errors, or None."""
        texts = ((name, pieces[0]) for name, pieces in self.columns.items() if pieces and isinstance(pieces[0], list))
        found: Any = next((piece for name, piece in texts if _is_label(name, piece[0])), [])
        return [*found, *[None] * (self.count - len(found))]


class UnexpectedContainer(leaves.BadValue):
    """A value has arrays inside it, where the first sample has a single value."""


class FieldCollector:
    """Turns one field's values into pieces. Each value is copied as it comes, so a source may reuse its buffers.

    With `borrow`, an array of `MAX_BYTES` or more is not copied, and must be stored before the source is read again.
    """

    _objects: list[Any] | None
    """The open piece, if it is of objects. One of numbers is in `_data` and `_shapes`, and is described by `_form`."""

    def __init__(self, *, borrow: bool = False, refuse_grad: bool = True) -> None:
        self._borrow, self._refuse_grad = borrow, refuse_grad
        self._pieces: list[Piece] = []
        self._open(None, None)

    def add(self, value: Any) -> int:
        """Add the next sample's value, and return the bytes of its numbers. Raises `BadValue`."""
        if (found := leaves.as_array(value)) is None:
            self._add_object(value)
            return 0
        bits, dtype, loose, requires_grad = found
        if requires_grad and self._refuse_grad:
            raise leaves.BadValue(
                "its tensors require grad, but a GPUDataset stores copies, so no gradient would reach them. If they "
                "are only data, call .detach() on them. To learn them, keep them in the model and index them with "
                "the output 'sample_index'."
            )
        form = dtype, loose, value.device if isinstance(value, torch.Tensor) else None, bits.ndim
        if form != self._form:
            if bits.shape == (0,) and self._add_empty(loose):
                return 0
            is_among_floats = dtype == torch.int64 and self._form == (torch.float64, True, None, bits.ndim) and loose
            if is_among_floats and (np.abs(floats := bits.astype(np.float64)) < leaves.EXACT_IN_FLOAT64).all():
                bits = floats
            else:
                self._close()
                self._open(form, bits.dtype)
        if bits.nbytes >= MAX_BYTES:
            form = self._form
            self._close()
            shapes = np.array([bits.shape], np.int64)
            self._pieces.append(Arrays(bits if self._borrow else np.array(bits, order="C"), shapes, *form[:3]))
        else:
            self._data += bits.data if bits.flags.c_contiguous else bits.tobytes()
            self._shapes.extend(bits.shape)
            self._count += 1
        return bits.nbytes

    def pieces(self) -> list[Piece]:
        self._close()
        return self._pieces

    def _add_object(self, value: Any) -> None:
        if value is NULL:
            raise leaves.BadValue("found a null among numbers. Fill it in, or leave out this row or this column.")
        if isinstance(value, list | tuple | Mapping) and holds_arrays(value):
            found = f"found a {type(value).__name__} of arrays"
            if any(each is None for piece in self._pieces if isinstance(piece, list) for each in piece):
                raise UnexpectedContainer(f"{found}, but an earlier sample is None there. {NONE_ADVICE}")
            raise UnexpectedContainer(
                f"{found}, where the first sample has no such container. "
                "Give all samples one structure; stack a varying number of arrays into one."
            )
        if self._objects is None:
            self._close()
            self._objects = []
            self._pieces.append(self._objects)
        self._objects.append(value)

    def _add_empty(self, is_list: bool) -> bool:
        """Add an empty sequence to the open piece if `unify` would let it join, which keeps the pieces few."""
        if self._objects is not None and is_list:
            self._objects.append([])
        elif self._data and (rank := self._form[-1]):
            self._shapes.extend(empty_shape(rank))
            self._count += 1
        else:
            return False
        return True

    def _open(self, form: Any, bits: Any) -> None:
        self._form, self._bits = form, bits
        self._data, self._shapes, self._count = bytearray(), array.array("q"), 0
        self._objects = None

    def _close(self) -> None:
        if self._count:
            shapes = np.array(self._shapes, np.int64).reshape(self._count, self._form[-1])
            self._pieces.append(Arrays(np.frombuffer(self._data, self._bits), shapes, *self._form[:3]))
        self._open(None, None)


class TableCollector:
    """Turns samples of one structure into a table. `borrow` is as for `FieldCollector`."""

    def __init__(self, structure: Node, borrow: bool = False) -> None:
        self._structure = structure
        self._fields = {name: FieldCollector(borrow=borrow) for name in structure.leaf_names()}
        self._count = self._nbytes = 0

    @property
    def is_full(self) -> bool:
        return self._nbytes >= MAX_BYTES or self._count >= MAX_SAMPLES

    def add(self, index: int, sample: Any) -> None:
        """Add sample `index`. After a `BadSample`, the table has only some of that sample's fields."""
        self._count += 1
        for (name, field), value in zip(self._fields.items(), self._structure.flatten(sample, index, []), strict=True):
            try:
                self._nbytes += field.add(value)
            except leaves.BadValue as bad:
                raise BadSample(name, index, str(bad)) from bad

    def table(self) -> Table:
        return Table(self._structure, self._count, {name: field.pieces() for name, field in self._fields.items()})


def empty_shape(rank: int) -> list[int]:
    """Return the shape that marks an empty sequence among arrays of `rank` axes."""
    return [0] + [UNKNOWN] * (rank - 1)


def is_empty_sequence(shapes: Ints) -> npt.NDArray[np.bool_]:
    """Tell for each of `shapes` whether it is an `empty_shape`."""
    return np.asarray((shapes == (0 if shapes.shape[1] == 1 else UNKNOWN)).any(axis=1))


def running_sum(sizes: Ints) -> Ints:
    """Return the running sum of `sizes` from zero, which is one longer than `sizes`."""
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def label_in(sample: Any) -> object:
    """Return the file or name among a sample's own items, or None."""
    with contextlib.suppress(UnreadableMapping):  # That may be the very error that the label is for.
        entries = enumerate(sample) if isinstance(sample, tuple) else (as_mapping(sample) or {}).items()
        return next((value for key, value in entries if _is_label(key, value)), None)
    return None


def labeller(columns: Columns) -> Callable[[int], object]:
    """Return a function from the index of a stored sample to its file or name, for an error."""
    return lambda index: label_in({name: each[index] for name, each in columns.items() if not isinstance(each, Column)})


def _release_pages(values: Any) -> None:
    """If an array is a read-only map of a file, stop the pages read so far from counting as the process's memory."""
    while isinstance(values, np.ndarray):
        values = values.base
    if isinstance(values, mmap.mmap) and memoryview(values).readonly and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):  # Locked pages cannot be released.
            values.madvise(mmap.MADV_DONTNEED)


def _flat(values: npt.NDArray[Any], dtype: torch.dtype) -> npt.NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):  # torch, which casts a row's values, is silent too.
        return np.ascontiguousarray(values, _NUMPY.get(dtype)).reshape(-1)


def _is_label(name: Any, value: Any) -> bool:
    if isinstance(value, str):
        return name in _LABEL_NAMES or (len(value) < 4096 and _FILE_NAME.fullmatch(value) is not None)
    return isinstance(value, os.PathLike)
