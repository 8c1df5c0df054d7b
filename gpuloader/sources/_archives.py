"""Files that hold many samples' bytes, such as tars: listing a tar's members, and reading one member by its offset.

Nothing is unpacked to the disk, and a member's name is never used as a path.
"""

import contextlib
import functools
import gzip
import io
import os
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from gpuloader._errors import DataError, naming
from gpuloader.sources._opening import COPY_AGAIN, MAX_EXPANSION, NotDamage, most_expanded, opened, progress

_MAX_HEADER_BYTES = 1 << 20
"""The limit for a member's long name or other extended header."""
_BLOCK_BYTES = 1 << 16
_MOST_PADDING_BYTES = 4 << 20
_OPEN_STREAMS = 8
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


class Archive(NamedTuple):
    """A file as it was when it was listed. Offsets into it hold only while its size and its time are the same."""

    path: str
    size: int
    mtime_ns: int
    is_gzipped: bool = False

    @classmethod
    def at(cls, path: str, *, is_gzipped: bool = False) -> "Archive":
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns, is_gzipped)

    @classmethod
    def tar_at(cls, path: str) -> "Archive":
        """Describe a tar. Its first bytes say whether it is gzipped, since WebDataset names either kind `.tar`."""
        with opened(path, path) as file:
            return cls.at(path, is_gzipped=file.read(2) == b"\x1f\x8b")


class Member(NamedTuple):
    """`size` bytes at `offset` of an archive, counted after decompression."""

    name: str
    offset: int
    size: int


def members_of(archive: Archive) -> Iterator[tuple[Member, Callable[[], bytes]]]:
    """Yield a tar's regular files, each with a function that reads it and is valid until the next is asked for.

    Raises `DataError` if the tar is cut or garbled. `tarfile` alone would mostly just list fewer members.
    """
    with opened(archive.path, archive.path) as stored:
        file: Any = gzip.GzipFile(fileobj=stored) if archive.is_gzipped else stored
        place, headers = "at its start", _Headers(file)
        try:
            with tarfile.open(fileobj=headers, mode="r:") as tar:  # type: ignore[call-overload]
                # Opening has read any first member. In an empty tar, Python 3.10's `next` seeks to byte -1.
                for info in progress(iter(tar.next, None) if tar.members else (), "Listing", "members"):
                    tar.members.clear()
                    headers.taken = 0
                    place = f"after its member {info.name!r}"
                    _check_member(archive, info)
                    if info.isreg():
                        member = Member(info.name, info.offset_data, info.size)
                        yield member, functools.partial(_read_listed, archive, file, member)
                file.seek(tar.offset)
            _check_end(archive, file, place)
        except DataError:
            raise
        except (tarfile.TarError, ValueError, RecursionError, *_GZIP_ERRORS) as error:
            raise DataError(f"it is cut, garbled or not a tar, {place} ({error}). {COPY_AGAIN}") from None


class _Headers:
    """A tar's stream for `tarfile`, which would allocate whatever an extended header claims."""

    taken = 0
    """The bytes that were read for the next member. Some releases of Python read a large header in parts."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        self.taken += size
        if size < 0 or self.taken > _MAX_HEADER_BYTES:
            raise tarfile.HeaderError(f"a header claims more than the limit of {_MAX_HEADER_BYTES:,} bytes")
        return self._file.read(size)


def _check_member(archive: Archive, info: tarfile.TarInfo) -> None:
    if info.issparse():
        raise DataError(f"its member {info.name!r} is sparse. Make the tar again without --sparse.")
    claim, end = f"its member {info.name!r} claims {info.size:,} bytes", info.offset_data + info.size
    if info.size < 0 or (end > archive.size and not archive.is_gzipped):
        raise DataError(f"{claim}, but {archive.size - info.offset_data:,} follow. It is cut or garbled. {COPY_AGAIN}")
    if end > most_expanded(archive.size):
        raise DataError(
            f"{claim}, so the tar would expand to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If it is whole, decompress it first, as with `gunzip`."
        )


def _check_end(archive: Archive, file: IO[bytes], place: str) -> None:
    """Refuse a tar unless blocks of zeros, and nothing else, follow its last member."""
    zeros = 0
    while block := file.read(_BLOCK_BYTES):
        if block.count(0) < len(block) or (zeros := zeros + len(block)) > most_expanded(archive.size):
            raise DataError(
                f"it is cut or garbled {place}, or several tars were joined there, so members would be left out. "
                f"{COPY_AGAIN} Give tars that were joined as separate files."
            )
    if zeros < tarfile.BLOCKSIZE:
        raise DataError(f"it is cut {place}: the blocks that end a tar are missing. {COPY_AGAIN}")
    # Two blocks end a tar, and padding fills its last record. A record of an unusual size is a power of two.
    size = file.tell()
    if zeros - 2 * tarfile.BLOCKSIZE > max(tarfile.RECORDSIZE, min(size & -size, _MOST_PADDING_BYTES)):
        raise DataError(
            f"it has {zeros:,} zero bytes {place}, too many for the end of a tar, as when a download stopped early. "
            f"{COPY_AGAIN} If it is whole, write it with tar's usual blocking factor."
        )


def _read_listed(archive: Archive, file: IO[bytes], member: Member) -> bytes:
    with naming(archive.path):
        return _read_member(file, member)


def _read_member(file: IO[bytes], member: Member) -> bytes:
    """Return a member's bytes, decompressed if its own name ends in `.gz`."""
    try:
        file.seek(member.offset)
        if len(data := file.read(member.size)) < member.size:
            raise EOFError("it ends early")
        if member.name.lower().endswith(".gz"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most_expanded(member.size) + 1)
            if len(data) > most_expanded(member.size):
                raise DataError(
                    f"the member {member.name!r} expands to more than {MAX_EXPANSION} times its size, which is the "
                    "limit. Store it without gzip."
                )
    except _GZIP_ERRORS as error:
        raise DataError(f"the member {member.name!r} is cut or garbled ({error}). {COPY_AGAIN}") from None
    return data


class Span(NamedTuple):
    """A `File` that opens one member. Only a gzipped archive stays open afterwards."""

    folder: str
    archive: Archive
    member: Member
    partly: bool
    """Whether little of the member will be read, so that it is not worth reading whole."""
    reader: int
    """Tells apart the columns of a gzipped archive, each of which goes through it at its own pace."""

    def __call__(self) -> IO[bytes]:
        path = os.path.join(self.folder, self.archive.path)
        if self.archive.is_gzipped:
            self._check_unchanged(os.stat(path))
            return io.BytesIO(
                _in_order(path, self.archive, self.reader, os.getpid(), threading.get_ident())(self.member)
            )
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            self._check_unchanged(os.fstat(file.fileno()))
            if not self.partly or self.member.name.lower().endswith(".gz"):
                return io.BytesIO(_read_member(file, self.member))
            stack.pop_all()
            return Window(file, self.member)  # type: ignore[return-value]

    def _check_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.archive.size, self.archive.mtime_ns):
            raise NotDamage("the file has changed since it was listed. Call read again, which also renews an index.")


@functools.lru_cache(_OPEN_STREAMS)
def _in_order(path: str, *_owner: object) -> Callable[[Member], bytes]:
    """Return a reader that goes on from the last member of a gzipped tar. Going back starts it again."""
    return functools.lru_cache(1)(functools.partial(_read_member, gzip.GzipFile(path)))  # type: ignore[arg-type]


class Window(io.RawIOBase):
    """One member of an open archive, as a stream of its own."""

    def __init__(self, file: io.BufferedReader, member: Member) -> None:
        self._file, self._start, self._stop = file, member.offset, member.offset + member.size
        self.size = member.size
        file.seek(self._start)

    def mapped(self) -> np.ndarray:
        """Return the member's bytes as a read-only array, whose pages are read only when they are used."""
        return np.asarray(np.memmap(self._file, np.uint8, "r", self._start, self.size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer).cast("B")[: max(self._stop - self._file.tell(), 0)])

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(min(max(origin + offset, self._start), 2**62)) - self._start

    def close(self) -> None:
        self._file.close()
        super().close()
