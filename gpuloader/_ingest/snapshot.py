"""Warning of what a source means, and one stored reading of it does not: gradients, epochs and hidden arrays."""

import collections
import contextlib
import gc
import types
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, StackDataset, Subset

from gpuloader._errors import warn
from gpuloader._ingest.chunk import Chunk

_OBJECTS_SEARCHED = 256
_SEARCHED_DEPTH = 6
_NOT_SEARCHED = (str, bytes, type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
"""Text holds nothing, and code leads to the whole program."""


class Losses:
    """Gathered over all the chunks, so that a dataset warns once of each kind."""

    def __init__(self) -> None:
        self._detached: dict[str, None] = {}
        self._opaque: dict[str, str] = {}

    def note(self, chunk: Chunk) -> None:
        for name, field in chunk.fields.items():
            if field.requires_grad:
                self._detached[name] = None
            objects = field.objects.values()
            lasts, firsts = (dict(zip(map(type, each), each, strict=True)) for each in (objects, [*objects][::-1]))
            for kind, example in (*lasts.items(), *firsts.items()):
                if name not in self._opaque and _hides_arrays(example):
                    self._opaque[name] = kind.__name__

    def warn(self) -> None:
        if self._detached:
            warn(
                f"The tensors in {_fields(list(map(repr, self._detached)))} require grad, but a GPUDataset stores "
                "detached copies, so no gradient will reach them. To learn them, keep them in the model and index "
                "them with the output 'sample_index'. If they are only data, call .detach() on them."
            )
        if self._opaque:
            found = _fields([f"{name!r} ({kind})" for name, kind in self._opaque.items()])
            warn(
                f"The objects in {found} hold arrays, but ride along in a list, so those arrays are not stored on "
                "the device, padded or batched. Put the arrays in a dict, a dataclass or a tuple."
            )


def warn_of_epochs(source: Any) -> None:
    if (found := _with_set_epoch(source, set())) is not None:
        warn(
            f"The source {type(found).__name__} has set_epoch, but a GPUDataset reads each sample once, so every "
            "epoch will have the same samples. Stream it with DataLoader(dataset, fields=...), or build a GPUDataset "
            "for each epoch. To accept the snapshot, pass allow_random=True."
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
    return found + [item for each in found if type(each) in (list, tuple) for item in each[:_OBJECTS_SEARCHED]]


def _hides_arrays(value: Any) -> bool:
    """Looks through what the object refers to, nearest first, and runs none of its code.

    A list of numbers counts only inside an instance. In plain lists of records, such as words' times, it is usual.
    """
    if issubclass(type(value), _NOT_SEARCHED):
        return False
    waiting, room = collections.deque([(value, 0, False)]), _OBJECTS_SEARCHED
    while waiting:
        each, depth, in_instance = waiting.popleft()
        kind = type(each)
        if issubclass(kind, torch.Tensor) or (issubclass(kind, np.ndarray) and each.dtype.kind in "biufc"):
            if each.ndim:
                return True
        elif in_instance and kind is list and each and {*map(type, each[:_OBJECTS_SEARCHED])} <= {int, float}:
            return True
        elif depth < _SEARCHED_DEPTH:
            inside = each.flat[:room] if issubclass(kind, np.ndarray) else gc.get_referents(each)
            inside = [item for item in inside[:room] if not issubclass(type(item), _NOT_SEARCHED)]
            waiting.extend((item, depth + 1, in_instance or kind not in (list, tuple, dict)) for item in inside)
            room -= len(inside)
    return False


def _fields(names: list[str]) -> str:
    return f"{'field' if len(names) == 1 else 'fields'} {', '.join(names)}"
