"""Noticing a source that draws random numbers, and hiding our reading from the caller's generators."""

import contextlib
import functools
import os
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._ingest.table import Arrays

ADVICE = (
    "A GPUDataset reads each sample once, so random augmentation would be frozen. Move it to "
    "DataLoader(transform=...), or stream the dataset with DataLoader(dataset, fields=...). "
    "To accept the snapshot, pass allow_random=True."
)


def state() -> tuple[Any, ...]:
    """Return the states of the global generators: Python's, numpy's, and torch's on the CPU and on each GPU."""
    return random.getstate(), np.random.get_state(legacy=False), [torch.get_rng_state(), *_runtime.random_states()]


def moved_since(before: tuple[Any, ...]) -> bool:
    python, numpy, torches = state()
    return not (python == before[0] and _same(numpy, before[1]) and all(map(torch.equal, torches, before[2])))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the global generators back as they were when the block ends."""
    python, numpy, (cpu, *gpus) = state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        _runtime.set_random_states(gpus)


def digest(value: Any) -> Any:
    """Return what two readings of a piece must have in common: its numbers and its text, but no other object."""
    if isinstance(value, Arrays):
        checksum = functools.reduce(lambda crc, block: zlib.crc32(block.data, crc), value.blocks(), 0)
        return value.dtype, value.loose, value.shapes.tolist(), checksum
    if isinstance(value, list):
        return [*map(digest, value)]
    return value if isinstance(value, str | bytes | os.PathLike) else None


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(value, second[key]) for key, value in first.items())
    return bool(np.array_equal(first, second))
