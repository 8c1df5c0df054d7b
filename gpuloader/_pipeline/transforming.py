"""Running a loader's transforms: neighbouring built-in transforms run together, and held fields stay held."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gpuloader._batch import Batch, Traits, TupleBatch, batch_class, tensors_in, visit
from gpuloader._ops.context import Context, running
from gpuloader._ops.op import Op, is_op
from gpuloader._ops.run import run
from gpuloader._schema.outputs import borrowed_class, check_namedtuple


def steps_of(transform: Any) -> tuple[Any, ...]:
    """Return the callables that were given as `transform`, in their order."""
    if isinstance(transform, list | tuple) and not callable(transform):
        return tuple(transform)
    return () if transform is None else (transform,)


def leading_ops(steps: Sequence[Any]) -> list[Op]:
    """Return the built-in transforms that come before any of the user's."""
    return list(itertools.takewhile(is_op, steps))


def transformed(steps: Sequence[Callable[[Any], Any]], batch: Any, context: Context) -> Any:
    """Return `batch` after all the `steps`. A dict or tuple that a user's step returns becomes a batch again."""
    token = running.set(context)
    try:
        seen_by_user = False
        for are_ops, group in itertools.groupby(steps, is_op):
            if are_ops:
                batch = run(list(group), batch, context, is_untouched=context.info is not None and not seen_by_user)  # type: ignore[arg-type]
                continue
            if not seen_by_user:
                context.delivered, seen_by_user = _snapshot(batch, context.held), True
            for step in group:
                if (batch := step(batch)) is None:
                    raise TypeError(f"the transform {step!r} returned None; it must return the batch")
    finally:
        running.reset(token)
    return _as_batch(batch, context.delivered, context.held) if seen_by_user else batch


def _snapshot(batch: Any, held: dict[int, Any]) -> Any:
    """Return a shallow copy of `batch`, and add the batch's held tensors to `held`."""
    visit(lambda name, tensor, is_held: held.setdefault(id(tensor), tensor) if is_held else tensor, None, batch, False)
    return batch._map(lambda name, value: value) if isinstance(batch, Batch | TupleBatch) else batch


def _as_batch(result: Any, before: Any, held: dict[int, Any]) -> Any:
    """Return `result` as a `Batch` or `TupleBatch`. A value is held if its name, place or tensor was held `before`."""
    traits = before._traits if isinstance(before, Batch | TupleBatch) else Traits()
    if isinstance(result, dict | Batch):
        items = dict(result.items())
    elif type(result) in (tuple, list) or isinstance(result, TupleBatch) or hasattr(result, "_asdict"):
        if hasattr(result, "to") and not isinstance(result, TupleBatch):  # Such as a PackedSequence.
            return result
        items = dict(zip(_names(result, before), result, strict=True))
    else:
        return result
    if not isinstance(result, Batch | TupleBatch):
        traits = traits._replace(namedtuple=borrowed_class(result, "transform"))
        check_namedtuple(traits.namedtuple, "Rename it.")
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
    """Return names for a tuple's places: those that its values had `before`, or else those of the places there."""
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
