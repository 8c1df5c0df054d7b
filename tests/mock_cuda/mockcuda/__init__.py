"""What tests can ask of the mock CUDA runtime. It can be imported only under `scripts/mock-cuda`."""

import collections
import contextlib
import ctypes
from typing import NamedTuple

library = ctypes.CDLL("libcuda.so.1")
library.mock_counts.restype = library.mock_take_launches.restype = ctypes.c_char_p
library.mock_set.restype = library.mock_pinned_bytes.restype = ctypes.c_size_t


class Launch(NamedTuple):
    device: int
    stream: int
    blocks: int


def counts():
    """Calls, copies and bytes since the process began."""
    pairs = (line.split("=") for line in library.mock_counts().decode().splitlines())
    return collections.Counter({name: int(count) for name, count in pairs})


@contextlib.contextmanager
def counting():
    """Yields a Counter, which is filled on leaving."""
    before, during = counts(), collections.Counter()
    yield during
    during.update(counts() - before)


def take_launches():
    """The launches of gpuloader's kernels since this was last called."""
    return [Launch(*map(int, line.split())) for line in library.mock_take_launches().splitlines()]


def pinned_bytes():
    return library.mock_pinned_bytes()


@contextlib.contextmanager
def setting(name, value):
    """Change `lag`, `device_mb` or `pinned_mb` for a while."""
    before = library.mock_set(name.encode(), ctypes.c_size_t(value))
    try:
        yield
    finally:
        library.mock_set(name.encode(), ctypes.c_size_t(before))


@contextlib.contextmanager
def ignoring(call):
    """Make a runtime call do nothing, to show that it is needed. Ignored, "illegal accesses" are only counted."""
    library.mock_ignore(call.encode(), True)
    try:
        yield
    finally:
        library.mock_ignore(call.encode(), False)
