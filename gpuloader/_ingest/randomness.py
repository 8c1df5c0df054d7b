"""Noticing a source that is random or changes with the epoch, and hiding our reading from the user's generators."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, Dataset, StackDataset

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._ingest.columns import inside
from gpuloader._ingest.table import Arrays
from gpuloader._random_states import GLOBAL, restore, states_of

_ITEMS_SEARCHED = 256
ADVICE = (
    "A GPUDataset reads each sample once, so random augmentation would be frozen. Move it to "
    "DataLoader(transform=...), or stream the dataset with DataLoader(dataset, fields=...). "
    "To accept the snapshot, pass allow_random=True."
)


def state() -> tuple[Any, ...]:
    """Return a value that changes with the global generators: Python's, numpy's, and torch's on the CPU and GPUs."""
    return states_of(GLOBAL), [each.tolist() for each in _runtime.random_states()]


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the global generators back as they were when the block ends."""
    hosts, gpus = states_of(GLOBAL), _runtime.random_states()
    try:
        yield
    finally:
        restore(GLOBAL, hosts)
        _runtime.set_random_states(gpus)


def digest(value: Any) -> Any:
    """Return what two readings of a piece must have in common: its numbers and its text, but no other object."""
    if isinstance(value, Arrays):
        checksum = functools.reduce(lambda crc, block: zlib.crc32(block.data, crc), value.blocks(), 0)
        return value.dtype, value.loose, value.shapes.tolist(), checksum
    if isinstance(value, list):
        return [*map(digest, value)]
    return value if isinstance(value, str | bytes | os.PathLike) else None


def refuse_epochs(source: Any) -> None:
    if (found := _with_set_epoch(source, set())) is not None:
        raise DataError(
            f"the source {type(found).__name__} has set_epoch, but a GPUDataset reads each sample once, so every "
            "epoch would have the same samples. Stream it with DataLoader(dataset, fields=...). To accept the "
            "snapshot, as when you build a GPUDataset for each epoch, pass allow_random=True."
        )


def _with_set_epoch(source: Any, seen: set[int]) -> Any:
    """Return the source, or a dataset that it wraps, if that has `set_epoch`. Otherwise return None."""
    if id(source) in seen:
        return None
    seen.add(id(source))
    with contextlib.suppress(Exception):  # A `__getattr__` may raise anything for a name that it lacks.
        if callable(source.set_epoch):
            # Every Hugging Face stream has the method, whether or not anything in it is random.
            is_stream = source.set_epoch.__module__ == "datasets.iterable_dataset"
            return source if not is_stream or _has_random_step(source) else None
    return next((found for part in _wrapped(source) if (found := _with_set_epoch(part, seen)) is not None), None)


def _wrapped(source: Any) -> Any:
    if isinstance(source, ChainDataset | StackDataset):
        return source.datasets.values() if isinstance(source.datasets, dict) else source.datasets
    return inside(source) or [each for each in _attributes(source) if issubclass(type(each), Dataset)]


def _has_random_step(step: Any) -> bool:
    """Tell whether a Hugging Face stream, or one of its steps, has a generator for an epoch to reseed."""
    held = _attributes(step)
    steps = (each for each in held if type(each).__module__ == "datasets.iterable_dataset")
    return np.random.Generator in map(type, held) or any(map(_has_random_step, steps))


def _attributes(value: Any) -> list[Any]:
    """Return the attributes of `value`, and the first items of each list or tuple among them."""
    try:
        found = list(vars(value).values())
    except Exception:  # It has slots, and its `__getattr__` may raise anything.
        return []
    return found + [item for each in found if type(each) in (list, tuple) for item in each[:_ITEMS_SEARCHED]]
