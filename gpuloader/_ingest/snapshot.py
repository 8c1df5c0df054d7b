"""Refusing a source whose samples are meant to change with the epoch, since a dataset reads each only once."""

import contextlib
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, StackDataset, Subset

from gpuloader._errors import DataError

_ITEMS_SEARCHED = 256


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
    if isinstance(source, Subset):
        return [source.dataset]
    if isinstance(source, ConcatDataset | ChainDataset | StackDataset):
        return source.datasets.values() if isinstance(source.datasets, dict) else source.datasets
    return [each for each in _attributes(source) if issubclass(type(each), Dataset)]


def _has_random_step(step: Any) -> bool:
    """Tell whether a Hugging Face stream, or one of its steps, has a generator for an epoch to reseed."""
    inside = _attributes(step)
    steps = (each for each in inside if type(each).__module__ == "datasets.iterable_dataset")
    return np.random.Generator in map(type, inside) or any(map(_has_random_step, steps))


def _attributes(value: Any) -> list[Any]:
    """Return the attributes of `value`, and the first items of each list or tuple among them."""
    try:
        found = list(vars(value).values())
    except Exception:  # It has slots, and its `__getattr__` may raise anything.
        return []
    return found + [item for each in found if type(each) in (list, tuple) for item in each[:_ITEMS_SEARCHED]]
