"""Noticing a source that draws random numbers, and hiding our reading from the caller's generators."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._ingest.chunk import Chunk, FieldChunk

ADVICE = (
    "A GPUDataset reads each sample once, so random augmentation would be frozen. Move it to "
    "DataLoader(transform=...), or stream the dataset with DataLoader(dataset, fields=...). "
    "To accept the snapshot, pass allow_random=True."
)


class RandomState:
    """The global generators of Python, numpy and torch, as they are now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = torch.get_rng_state()
        self._gpus = _runtime.random_states()

    def moved(self) -> bool:
        now = RandomState()
        return not (
            self._python == now._python
            and _same(self._numpy, now._numpy)
            and all(map(torch.equal, [self._torch, *self._gpus], [now._torch, *now._gpus]))
        )

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        _runtime.set_random_states(self._gpus)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


def changed_field(first: Chunk, second: Chunk) -> str | None:
    """A field that differs between two readings of a sample."""
    return next((name for name, field in first.fields.items() if _differs(field, second.fields[name])), None)


def _differs(first: FieldChunk, second: FieldChunk) -> bool:
    if first.pieces != second.pieces or first.blanks != second.blanks:
        return True
    return [*map(_comparable, first.objects.values())] != [*map(_comparable, second.objects.values())]


def _comparable(value: Any) -> Any:
    """Text, or None for an object whose equality says nothing of randomness."""
    if isinstance(value, list):
        return [*map(_comparable, value)]
    return value if isinstance(value, str | bytes | os.PathLike) else None


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(value, second[key]) for key, value in first.items())
    return bool(np.array_equal(first, second))
