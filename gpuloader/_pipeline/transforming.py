"""Running a loader's transform: built-in transforms learn about the batch, and held fields stay held."""

import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuloader._batch import Batch, Traits, TupleBatch, batch_class, tensors_in, visit
from gpuloader._gather.request import BatchInfo, Request

running: contextvars.ContextVar[tuple[BatchInfo, Iterator[np.random.Generator]] | None]
running = contextvars.ContextVar("gpuloader_transform", default=None)
"""While a loader's transform runs: what is known of its batch, and a generator for each built-in that draws."""


def transformed(transform: Callable[[Any], Any], batch: Any, info: BatchInfo, request: Request) -> Any:
    held: dict[int, Any] = {}  # The tensors are kept, so that no new one takes an id of theirs.
    visit(lambda name, tensor, is_held: held.setdefault(id(tensor), tensor) if is_held else tensor, None, batch, False)
    before = batch._map(lambda name, value: value) if isinstance(batch, Batch | TupleBatch) else None
    token = running.set((info, map(request.generator, itertools.count(2 if request.shaping.crop else 1))))
    try:
        result = transform(batch)
    finally:
        running.reset(token)
    if result is None:
        raise TypeError(f"the transform {transform!r} returned None; it must return the batch")
    return _as_batch(result, before, held)


def _as_batch(result: Any, before: Any, held: dict[int, Any]) -> Any:
    """`result` in our containers. A value is held if its name or place was, or if it is a tensor that was."""
    traits = before._traits if isinstance(before, Batch | TupleBatch) else Traits()
    if isinstance(result, dict | Batch):
        items = dict(result.items())
    elif type(result) in (tuple, list) or isinstance(result, TupleBatch) or hasattr(result, "_asdict"):
        if hasattr(result, "to") and not isinstance(result, TupleBatch):  # Such as a PackedSequence.
            return result
        items = dict(zip(_names(result, before), result, strict=True))
    else:
        return result
    if isinstance(result, Batch | TupleBatch) and result._traits != Traits():
        traits = result._traits
    earlier = dict(before._items()) if isinstance(before, Batch | TupleBatch) else {}
    for key, value in items.items():
        was_batch = isinstance(earlier.get(key), Batch | TupleBatch)
        if isinstance(value, dict | tuple) and (was_batch or any(id(each) in held for each in tensors_in(value))):
            items[key] = _as_batch(value, earlier.get(key), held)
    names = traits.held | {key for key, value in items.items() if id(value) in held}
    if isinstance(result, dict | Batch):
        return batch_class(Batch, traits._replace(names=(), held=names))(items)
    return batch_class(TupleBatch, traits._replace(names=tuple(items), held=names))(items.values())


def _names(result: Any, before: Any) -> tuple[str, ...]:
    """Names for a tuple's places: those of the values it kept, else of the places they replaced."""
    if isinstance(result, TupleBatch):
        return result.keys()
    if hasattr(result, "_fields"):
        return tuple(result._fields)
    earlier = dict(before._items()) if isinstance(before, Batch | TupleBatch) else {}
    unclaimed = {id(value): str(key) for key, value in earlier.items()}
    kept = [unclaimed.pop(id(value), None) for value in result]
    places = before.keys() if isinstance(before, TupleBatch) and len(before) == len(result) else ()
    in_place = bool(places) and all(name in (None, place) for name, place in zip(kept, places, strict=True))
    if in_place:
        return tuple(places)
    return tuple(name if name and not name.isdecimal() else str(at) for at, name in enumerate(kept))
