"""Refusing a source that means more than one stored reading of it can keep: gradients and epochs."""

import contextlib
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, StackDataset, Subset

from gpuloader._errors import DataError
from gpuloader._ingest.chunk import Chunk

_ITEMS_SEARCHED = 256


def refuse_gradients(chunk: Chunk) -> None:
    for name in (name for name, field in chunk.fields.items() if field.requires_grad):
        raise DataError(
            f"the tensors in field {name!r} require grad, but a GPUDataset stores copies, so no gradient would reach "
            "them. If they are only data, call .detach() on them. To learn them, keep them in the model and index "
            "them with the output 'sample_index'."
        )


def refuse_epochs(source: Any) -> None:
    if (found := _with_set_epoch(source, set())) is not None:
        raise DataError(
            f"the source {type(found).__name__} has set_epoch, but a GPUDataset reads each sample once, so every "
            "epoch would have the same samples. Stream it with DataLoader(dataset, fields=...). To accept the "
            "snapshot, as when you build a GPUDataset for each epoch, pass allow_random=True."
        )


def _with_set_epoch(source: Any, seen: set[int]) -> Any:
    """The source, or a dataset that it wraps, that has the method. None if there is none."""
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
    """Whether a Hugging Face stream, or one of the steps that it is made of, has a generator for an epoch to reseed."""
    inside = _attributes(step)
    steps = (each for each in inside if type(each).__module__ == "datasets.iterable_dataset")
    return np.random.Generator in map(type, inside) or any(map(_has_random_step, steps))


def _attributes(value: Any) -> list[Any]:
    """With the first items of each list or tuple among them."""
    try:
        found = list(vars(value).values())
    except Exception:  # It has slots, and its `__getattr__` may raise anything.
        return []
    return found + [item for each in found if type(each) in (list, tuple) for item in each[:_ITEMS_SEARCHED]]
