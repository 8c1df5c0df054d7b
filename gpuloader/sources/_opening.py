"""Opening one of the user's binary files, so that every failure is a `DataError` that names the file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import IO

from gpuloader._errors import DataError

COPY_AGAIN = "Copy or create the file again."
File = str | Callable[[], IO[bytes]]
"""A path, or a function that opens a seekable stream of one file's bytes."""

_LFS_POINTER = b"version https://git-lfs"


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
                if (head := stream.read(len(_LFS_POINTER))) == _LFS_POINTER:
                    raise DataError("it is a Git LFS pointer. Fetch the data with `git lfs pull`.") from None
                if not head:
                    raise DataError(f"it is empty. {COPY_AGAIN}") from None
                raise
    except DataError as error:
        raise DataError(f"{label}: {error}") from None
    except OSError as error:
        raise DataError(f"{label}: it cannot be opened or read ({error.strerror}).") from None
