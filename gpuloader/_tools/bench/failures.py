"""Telling a loader's crash, which fails the benchmark, from a limit of the loader or the machine, which is a note."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence

import torch

from gpuloader._errors import DataError
from gpuloader._text import size

SHARED_MEMORY = "/dev/shm"


@contextlib.contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """A dead worker shows as a RuntimeError, or as the end of its connection if it died while sending a batch."""
    try:
        yield
    except (RuntimeError, EOFError, ConnectionError, FileNotFoundError) as error:
        reasons = ": ".join(last_line(each) for each in (error, error.__cause__) if each is not None)
        raise DataError(f"the benchmark has no result, as the loader {name!r} crashed: {reasons}") from error


def is_a_limit(error: RuntimeError) -> bool:
    """Whether a peer refused the corpus, or torch lacks an operation for its dtype, or the GPU lacks room for it."""
    return isinstance(error, NotImplementedError | torch.cuda.OutOfMemoryError) or "not implemented for '" in str(error)


def shared_memory_shortage(workers: int, sizes: Sequence[int]) -> str | None:
    """Why these workers cannot hand over batches of these sizes, if they cannot.

    A worker that runs out is killed, or hangs, so it is worked out beforehand. Each makes two batches ahead, and the
    loop holds up to two more.
    """
    try:
        free = shutil.disk_usage(SHARED_MEMORY).free
    except OSError:  # Only Linux has this limit.
        return None
    needed = sum(sorted(sizes)[-2 * workers - 2 :]) if workers else 0
    return f"they need {size(needed)} of shared memory, and {SHARED_MEMORY} has {size(free)}" if needed > free else None


def last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
