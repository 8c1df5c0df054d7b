"""`SavedFile`: a file's columns, checked so that no gather can read outside them."""

import errno
import functools
import math
import os
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

from gpuloader._errors import DataError, naming
from gpuloader._saved import atomic, description, objects
from gpuloader._saved.container import Container, damaged
from gpuloader._schema.spec import RAGGED
from gpuloader._storage.column import Column, Objects
from gpuloader._types import Ints

_MAX_EMPTY_SIZE = 2**24
"""The largest count or size that may exceed the file's own size, as only those of empty arrays can."""
_MORE_OPEN_FILES = " Each loaded part stays open, so raise the limit with `ulimit -n`, or pack fewer parts."


class Saved:
    """A saved dataset: one file, or several parts."""

    path: str
    description: description.Description
    columns: dict[str, Column | Objects]
    origin: tuple[Any, ...]
    """The real path and the identity of the file, or a tuple of each for parts."""
    nbytes: int
    shard = False
    """Whether the dataset is being loaded with `shard=True`."""


class SavedFile(Saved):
    """One saved file. Opening it reads the header and the offsets; the values stay on the disk until they are used."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self.path = path
        self.container = Container(file)
        self.origin = os.path.realpath(path), self.container.identity
        self.nbytes = self.container.size
        self._largest = max(self.container.size, _MAX_EMPTY_SIZE)
        self.description = described = description.decode(self.container.description, self._largest)
        self.columns = {
            name: self._array(name, *described.arrays[name]) if name in described.arrays else self._objects(name)
            for name in described.fields
        }

    @classmethod
    def open(cls, path: str) -> "SavedFile":
        with naming(path):
            if not os.path.exists(path):
                raise DataError("there is no such file.")
            if not os.path.isfile(path):
                raise DataError("it is not a file. To read a folder of arrays, use gpuloader.sources.read.")
            atomic.refuse_unfinished(path)
            try:
                with open(path, "rb") as file:
                    return cls(file, path)
            except OSError as error:
                fix = _MORE_OPEN_FILES * (error.errno == errno.EMFILE)
                raise DataError(f"it cannot be read ({error.strerror}).{fix}") from None

    def _checks(self, name: str) -> tuple[Callable[[], None]]:
        return (functools.partial(_verify, self.path, self.container, f"{name}/values"),)

    def _array(self, name: str, dtype: torch.dtype, storage_dtype: torch.dtype, shape: tuple[int, ...]) -> Column:
        samples, ragged = self.description.samples, shape.count(RAGGED)
        offsets = sizes = None
        if ragged:
            offsets = self._index(f"{name}/offsets", samples + 1)
            self._check_offsets(name, offsets)
            if ragged == 2:
                sizes = self._index(f"{name}/sizes", 2 * samples).reshape(samples, 2)
                self._check_sizes(name, sizes, offsets)
        steps = samples if offsets is None else int(offsets[-1])
        values = self.container.tensor(f"{name}/values", storage_dtype, steps * abs(math.prod(shape)))
        return Column(values, dtype, shape, offsets, sizes, checks=self._checks(name))

    def _objects(self, name: str) -> Objects:
        samples, tensor = self.description.samples, self.container.tensor
        offsets = tensor(f"{name}/offsets", torch.int64, samples + 1).numpy()
        self._check_offsets(name, offsets)
        types = tensor(f"{name}/types", torch.uint8, samples).numpy()
        self.container.verify(f"{name}/offsets", offsets.data)
        self.container.verify(f"{name}/types", types.data)
        if types.max() > objects.JSON:
            raise damaged(f"field {name!r} has an object of no known type")
        values = tensor(f"{name}/values", torch.uint8, int(offsets[-1])).numpy()
        return objects.Decoder(values, offsets, types, self.path, name, self._checks(name))

    def _index(self, name: str, count: int) -> Ints:
        """Return a checked copy of offsets or sizes. The kernels trust them, and the file could change later."""
        index: Ints = self.container.tensor(name, torch.int64, count).numpy().copy()
        self.container.verify(name, index.data)
        return index

    def _check_offsets(self, name: str, offsets: Ints) -> None:
        if offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
            raise damaged(f"the offsets of field {name!r} do not rise from 0")
        if offsets[-1] > self._largest:
            raise damaged(f"the offsets of field {name!r} run past the end of the file")

    def _check_sizes(self, name: str, sizes: Ints, offsets: Ints) -> None:
        in_range = sizes.min() >= 0 and sizes.max() <= self._largest
        # In float64, which cannot wrap around, and is exact up to any offset that a file can have.
        if not in_range or (sizes.prod(axis=1, dtype=np.float64) != np.diff(offsets)).any():
            raise damaged(f"the sizes of field {name!r} do not match its offsets")


def _verify(path: str, container: Container, tensor: str) -> None:
    with naming(path):
        container.verify_tensors(tensor)
