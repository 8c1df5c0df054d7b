"""Running a loader's transforms: built-in ones learn about the batch, and held fields stay held."""

import contextvars
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from gpuloader._batch import Batch, Layout, Traits, TupleBatch, batch_class, tensors_in, visit
from gpuloader._errors import warn
from gpuloader._field import Field
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Shaping
from gpuloader._schema.outputs import replacement_warning, with_methods
from gpuloader._types import Ints

warn_once = functools.cache(warn)


class Seen(NamedTuple):
    """A sequence as a built-in transform found or left it. The batch may not hold its lengths, or not on the host."""

    name: str
    tensor: weakref.ref[torch.Tensor]
    shape: torch.Size
    layout: Layout
    lengths: Ints
    field: Field | None = None
    """For one that the transform made, how a dataset would store it and give the same batches."""


@dataclasses.dataclass(slots=True)
class Context:
    """What built-in transforms can learn while a loader runs them on one batch."""

    info: BatchInfo | None
    """None if the batch was not gathered."""
    shaping: Shaping
    generators: Iterator[np.random.Generator]
    seen: list[Seen]
    held: dict[int, Any]
    """Held tensors by id. They are kept, so that no new one takes an id of theirs."""

    def latest(self, name: str, tensor: Any) -> Seen | None:
        """Of this very tensor, since a user's transform may make several views of a batch. Else of its name."""
        named = [each for each in reversed(self.seen) if each.name == name]
        return next((each for each in named if each.tensor() is tensor), named[0] if named else None)


running: contextvars.ContextVar[Context | None] = contextvars.ContextVar("gpuloader_transform", default=None)


class BuiltInTransform:
    """Those that follow each other in a loader's list are applied together, and so can be fused and work in place."""

    _writes_pending: ClassVar[bool] = False
    """Whether, as a loader's first transform, it carries out `BatchInfo.pending`."""

    def __call__(self, batch: Any) -> Any:
        return self._apply_all([self], batch, False)

    @staticmethod
    def _apply_all(steps: Sequence[Any], batch: Any, owned: bool) -> Any:
        """If the batch is `owned`, it comes from a gather, and only built-in transforms have seen it."""
        for step in steps:
            batch = step._apply(batch, owned)
        return batch

    def _apply(self, batch: Any, owned: bool) -> Any:
        raise NotImplementedError


def rng() -> np.random.Generator:
    """A numpy generator for your own transform. Each call gives a new one.

    Inside a loader's transform it follows from the seed, the epoch, the batch's position and the rank, so a resumed
    run draws the same numbers. Elsewhere it is seeded from torch's random state.
    """
    if (context := running.get()) is not None:
        return next(context.generators)
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))


def context_of(info: BatchInfo | None, request: Request) -> Context:
    generators = map(request.generator, itertools.count(2 if request.shaping.crop else 1))
    return Context(info, request.shaping, generators, [], {})


def transformed(steps: Sequence[Callable[[Any], Any]], batch: Any, context: Context) -> Any:
    token = running.set(context)
    try:
        before, seen_by_user = None, False
        for together, group in itertools.groupby(steps, _applied_by):
            if together is not None:
                batch = together(list(group), batch, context.info is not None and not seen_by_user)
                continue
            if not seen_by_user:
                before, seen_by_user = _snapshot(batch, context.held), True
            for step in group:
                if (batch := step(batch)) is None:
                    raise TypeError(f"the transform {step!r} returned None; it must return the batch")
    finally:
        running.reset(token)
    return _as_batch(batch, before, context.held) if seen_by_user else batch


def writes_the_batch(step: Any) -> bool:
    return _applied_by(step) is not None and bool(step._writes_pending)


def _applied_by(step: Any) -> Any:
    """A subclass with a `__call__` of its own is the user's transform."""
    return step._apply_all if type(step).__call__ is BuiltInTransform.__call__ else None


def _snapshot(batch: Any, held: dict[int, Any]) -> Any:
    """The batch as it is now. Its held tensors are added to `held`."""
    visit(lambda name, tensor, is_held: held.setdefault(id(tensor), tensor) if is_held else tensor, None, batch, False)
    return batch._map(lambda name, value: value) if isinstance(batch, Batch | TupleBatch) else None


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
    if (message := replacement_warning(result, "transform")) is not None:
        warn_once(message)
    if not isinstance(result, Batch | TupleBatch):
        traits = traits._replace(namedtuple=with_methods(type(result)))
    elif result._traits != Traits():
        traits = result._traits._replace(held=result._traits.held | (traits.held & set(result.keys())))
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
