"""Opening the user's files: every failure is a `DataError` that names the file, and long work shows progress."""

import contextlib
import contextvars
import errno
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

from tqdm.auto import tqdm

from gpuloader._errors import DataError

COPY_AGAIN = "Copy or create the file again."
File = str | Callable[[], IO[bytes]]
"""A path, or a function that opens a seekable stream of one file's bytes."""

MAX_EXPANSION = 200
"""The limit for gzipped input. Real manifests expand 3 to 30 times, and gzip can reach 1,032."""

hides_progress = contextvars.ContextVar[bool | None]("hides_progress", default=None)
"""Whether bars are hidden. With None, they show on a terminal."""

_FREE_EXPANSION_BYTES = 32 << 20
_QUIET_SECONDS = 2
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)
LFS_POINTER = b"version https://git-lfs"
_T = TypeVar("_T")


class NotDamage(DataError):
    """The file may well be sound, and the fix is in how it is read. So `skip_bad` does not leave it out."""


def most_expanded(size: int) -> int:
    """Return the most bytes that `size` gzipped bytes may expand to."""
    return max(_FREE_EXPANSION_BYTES, MAX_EXPANSION * size)


def progress(items: Iterable[_T], action: str, unit: str, total: int | None = None) -> Iterator[_T]:
    """Yield the items, with a bar on a terminal once they have taken a while.

    The bar is not even made before that, since tqdm starts a thread and fixes multiprocessing's start method.
    """
    rest, late = iter(items), time.monotonic() + _QUIET_SECONDS
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() >= late:
            total = total or operator.length_hint(items) or None
            yield from tqdm(
                rest, action, total, initial=done, unit=f" {unit}", disable=hides_progress.get(), leave=False
            )


@contextlib.contextmanager
def opened(file: File, label: str, buffering: int = -1) -> Iterator[IO[bytes]]:
    """Give the file's bytes as a stream, and put `label` before each error from the block.

    No library is ever given a name: libsndfile takes "-" for standard input, and pyarrow takes some for addresses.
    """
    try:
        with open(file, "rb", buffering) if isinstance(file, str) else file() as stream:
            try:
                yield stream
            except DataError:
                stream.seek(0)
                if (head := stream.read(len(LFS_POINTER))) == LFS_POINTER:
                    raise DataError("it is a Git LFS pointer. Fetch the data with `git lfs pull`.") from None
                if not head:
                    raise DataError(f"it is empty. {COPY_AGAIN}") from None
                raise
    except DataError as error:
        raise type(error)(f"{label}: {error}") from None
    except OSError as error:
        # A lack of rights or of file handles, or a disk's failure, may pass, and may strike one rank and not another.
        kind = DataError if error.errno in (None, *_NO_SUCH_FILE) else NotDamage
        raise kind(f"{label}: it cannot be opened or read ({error.strerror}).") from None
