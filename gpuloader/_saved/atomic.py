"""Replacing a file so that, whatever happens, its name holds all of the old contents or all of the new."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import IO

from gpuloader._errors import DataError

UNFINISHED = ".gpuloader-unfinished"


def refuse_unfinished(path: str) -> None:
    if path.endswith(UNFINISHED):
        raise DataError("it was left by a save that did not finish. Delete it, and save again.")


def check_target(path: str, *, overwrite: bool) -> None:
    """Raise the `OSError` for a path that cannot be written now, and not after all the work."""
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist; create that first", path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(errno.EINVAL, "it is a folder or a device; give the name of a file", path)
    if os.path.exists(path) and not overwrite:
        raise FileExistsError(errno.EEXIST, "it exists already", path)


@contextlib.contextmanager
def replacing(path: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yield a new file, which takes the place and the permissions of `path` once the block has succeeded."""
    check_target(path, overwrite=overwrite)
    target = os.path.realpath(path)  # A link stays one, and what it points to is replaced.
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f"{name[:40]}.{secrets.token_hex(4)}{UNFINISHED}")
    try:
        with blaming(path):
            with open(draft, "xb+") as file:
                with contextlib.suppress(OSError):  # There may be no old file, or no permissions on this volume.
                    shutil.copymode(target, draft)
                yield file
                sync(file)
            check_target(path, overwrite=overwrite)
            os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(draft)
        raise
    _sync_folder(folder)


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Make each `OSError` name `path`, in place of a temporary file or of nothing."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from None


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: str) -> None:
    """Make the rename durable. Windows and some network file systems offer no way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
