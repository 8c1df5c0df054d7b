"""Warning of what a source means, and one stored reading of it does not: gradients, epochs and hidden arrays."""

import collections
import contextlib
import gc
import types
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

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
            for kind, example in dict(zip(map(type, objects), objects, strict=True)).items():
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
    if (found := _with_set_epoch(source)) is not None:
        warn(
            f"The source {type(found).__name__} has set_epoch, but a GPUDataset reads each sample once, so every "
            "epoch will have the same samples. Stream it with DataLoader(dataset, fields=...), or build a GPUDataset "
            "for each epoch. To accept the snapshot, pass allow_random=True."
        )


def _with_set_epoch(source: Any) -> Any:
    """The source, or a dataset inside torch's wrappers, that has the method. None if there is none."""
    with contextlib.suppress(Exception):  # A `__getattr__` may raise anything for a name that it lacks.
        if callable(source.set_epoch):
            return source
    parts: Any = ()
    if isinstance(source, Subset):
        parts = [source.dataset]
    elif isinstance(source, ConcatDataset | ChainDataset | StackDataset):
        parts = source.datasets.values() if isinstance(source.datasets, dict) else source.datasets
    return next((found for found in map(_with_set_epoch, parts) if found is not None), None)


def _hides_arrays(value: Any) -> bool:
    """Looks through what the object refers to, nearest first, and runs none of its code."""
    if issubclass(type(value), _NOT_SEARCHED):
        return False
    waiting, room = collections.deque([(value, 0)]), _OBJECTS_SEARCHED
    while waiting:
        each, depth = waiting.popleft()
        kind = type(each)
        if issubclass(kind, torch.Tensor) or (issubclass(kind, np.ndarray) and each.dtype.kind in "biufc"):
            if each.ndim:
                return True
        elif depth < _SEARCHED_DEPTH:
            inside = each.flat[:room] if issubclass(kind, np.ndarray) else gc.get_referents(each)
            inside = [item for item in inside[:room] if not issubclass(type(item), _NOT_SEARCHED)]
            waiting.extend((item, depth + 1) for item in inside)
            room -= len(inside)
    return False


def _fields(names: list[str]) -> str:
    return f"{'field' if len(names) == 1 else 'fields'} {', '.join(names)}"
