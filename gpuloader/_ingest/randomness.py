"""Noticing a source that draws random numbers, and hiding our reading from the caller's generators."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._ingest.chunk import Chunk, Piece

ADVICE = (
    "A GPUDataset reads each sample once, so random augmentation would be frozen. Move it to "
    "DataLoader(transform=...), or stream the dataset with DataLoader(dataset, fields=...). "
    "To accept the snapshot, pass allow_random=True."
)


def state() -> tuple[Any, ...]:
    """Of the global generators: Python's, numpy's, and torch's on the CPU and on each GPU."""
    return random.getstate(), np.random.get_state(legacy=False), [torch.get_rng_state(), *_runtime.random_states()]


def moved_since(before: tuple[Any, ...]) -> bool:
    python, numpy, torches = state()
    return not (python == before[0] and _same(numpy, before[1]) and all(map(torch.equal, torches, before[2])))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    python, numpy, (cpu, *gpus) = state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        _runtime.set_random_states(gpus)


def changed_field(first: Chunk, second: Chunk) -> str | None:
    """A field that differs between two readings of a sample. Only the second may have borrowed its arrays."""
    for name, one in first.fields.items():
        other = second.fields[name]
        texts = [_comparable(list(each.objects.values())) for each in (one, other)]
        same = len(one.pieces) == len(other.pieces) and all(map(Piece.equals, one.pieces, other.pieces))
        if not same or one.blanks != other.blanks or texts[0] != texts[1]:
            return name
    return None


def _comparable(value: Any) -> Any:
    """Text, or None for an object whose equality says nothing of randomness."""
    if isinstance(value, list):
        return [*map(_comparable, value)]
    return value if isinstance(value, str | bytes | os.PathLike) else None


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(value, second[key]) for key, value in first.items())
    return bool(np.array_equal(first, second))
