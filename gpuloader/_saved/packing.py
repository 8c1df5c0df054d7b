"""Packing a source into a saved dataset, without ever holding all its arrays in memory."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import torch
from tqdm.auto import tqdm

from gpuloader._field import Field
from gpuloader._ingest import reading
from gpuloader._ingest.buffer import Buffer
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._runtime import CPU
from gpuloader._saved import atomic, saving
from gpuloader._saved.container import BLOCK_BYTES
from gpuloader._saved.description import Part
from gpuloader._schema.declared import Fields
from gpuloader._schema.spec import ArrayType
from gpuloader._storage.column import Column, Objects
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT


def pack(
    source: Any,
    path: str,
    fields: Fields,
    *,
    overwrite: bool,
    num_workers: int = 0,
    progress: bool | None = None,
    part: Part | None = None,
) -> None:
    """Write the very file that `GPUDataset(source, fields).save(path)` would.

    A field's place in the file is unknown until all are read, so each waits in a temporary file of its own.
    If `source` is a `part`, the file also says what was guessed from its samples alone.
    """
    atomic.check_target(path, overwrite=overwrite)
    spools: dict[str, _Spool] = {}
    builders: dict[str, ColumnBuilder] = {}
    with contextlib.ExitStack() as stack:

        def new_builder(name: str, field: Field) -> ColumnBuilder:
            spools[name] = stack.enter_context(contextlib.closing(_Spool(path)))
            builders[name] = (ColumnBuilder if part is None else _PartBuilder)(name, field, spools[name])
            return builders[name]

        stored = reading.read(
            source,
            fields,
            names=None,
            outputs=None,
            device=CPU,
            num_workers=num_workers,
            progress=progress,
            allow_random=True,
            memory_limit=DEFAULT_MEMORY_LIMIT,
            new_builder=new_builder,
        )
        part = part and part._replace(guessed={name: builders[name].guessed for name in stored.store.arrays})
        builders.clear()
        total, hidden = sum(map(len, spools.values())), None if progress is None else not progress
        with tqdm(total=total, desc="Writing", unit="B", unit_scale=True, disable=hidden, leave=False) as bar:

            def blocks_of(name: str) -> Iterator[bytes]:
                for block in spools[name].blocks():
                    yield block
                    bar.update(len(block))

            saving.save(stored, path, overwrite=overwrite, blocks_of=blocks_of, part=part)


class _PartBuilder(ColumnBuilder):
    """Builds a part's column. Python's ints that are to be stored as floats are taken to be among floats."""

    def finish(self, *, is_sequence: bool, infer: bool, like: ArrayType | None = None) -> Column | Objects:
        storage_dtype = self._field.storage_dtype
        if storage_dtype is not None and storage_dtype.is_floating_point and "dtype" in self.guessed:
            like = ArrayType(torch.float64, storage_dtype, ())
        return super().finish(is_sequence=is_sequence, infer=infer, like=like)


class _Spool(Buffer):
    """A buffer in a nameless file, which vanishes with the process. It lies beside `path`, as /tmp may be in memory."""

    def __init__(self, path: str) -> None:
        self._path, self._size = path, 0
        with atomic.blaming(path):
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path)))  # noqa: SIM115

    def expect(self, nbytes: int) -> None:
        """Accept any number of bytes, since a file needs no memory."""

    def append(self, data: memoryview) -> None:
        with atomic.blaming(self._path):
            self._size += self._file.write(data)
            self._file.flush()

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        if not self._size:
            return torch.empty(0, dtype=dtype, device="cpu")
        return torch.frombuffer(mmap.mmap(self._file.fileno(), self._size), dtype=dtype)

    def blocks(self) -> Iterator[bytes]:
        """Yield the file's bytes. They are read and not mapped, as mapped pages count as the process's memory."""
        self._file.seek(0)
        return iter(lambda: self._file.read(BLOCK_BYTES), b"")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, closing tries the failed write again.
            self._file.close()
