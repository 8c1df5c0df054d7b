"""What `__getitems__` returns: a list of samples that are not made unless something looks at them.

torch hands that result to any `collate_fn`, and torch's default `collate_fn` would silently stack a finished batch.
Tested by tests/loader/test_resident.py and tests/loader/test_drop_in.py.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpuloader._compat.callers import FETCH_FROM_SUBSET, FETCH_SAMPLES, frames
from gpuloader._gather.gatherer import Gatherer
from gpuloader._types import Ints

_ASKING_MODULES = ("torch.utils.data._utils.fetch", "torch.utils.data.dataset")
_HOOKS = ("__getattr__", "__getattribute__", "__getitem__", "__getitems__")
"""The methods in which a wrapper of any class does its work."""


def is_asked_through_a_wrapper(dataset: Any) -> bool:
    """Tell whether a wrapper is passing on torch's request for `__getitems__`, as it passes on any attribute.

    If torch got the method, it would bypass the wrapper's `__getitem__`. However the wrapper forwards, torch then
    holds an object other than `dataset`. A wrapper that asks from its own `__getitems__` does so on purpose.
    """
    for frame in (frame for frame in frames() if frame.f_code.co_name in _HOOKS or frame.f_code is FETCH_SAMPLES):
        name, asking = frame.f_code.co_name, frame.f_locals
        if frame.f_globals.get("__name__") in _ASKING_MODULES:
            # Once torch has `data`, it is collating. Its `__getitem__` methods never ask.
            return name != "__getitem__" and "data" not in asking and asking["self"].dataset is not dataset
        if asking.get("self") is not dataset:
            return name.startswith("__getattr")
    return False


def samples_of_a_bypassed_wrapper() -> list[Any] | None:
    """Return the samples that torch should have fetched, if torch got our `__getitems__` from a wrapper after all.

    That happens if the wrapper copied the method earlier, or forwards to a `Subset`, which has its own. Only the
    dataset's `__getitems__` may call this function, which counts the frames.
    """
    frame: Any = sys._getframe(2)
    wrapper: Any = None
    while (frame.f_code is FETCH_SAMPLES or frame.f_code is FETCH_FROM_SUBSET) and "data" not in (
        asking := frame.f_locals
    ):
        holder = asking["self"]
        if not hasattr(type(holder.dataset), "__getitems__"):
            wrapper = holder.dataset
            is_subset = frame.f_code is FETCH_FROM_SUBSET
            indices = (
                [holder.indices[at] for at in asking["indices"]] if is_subset else asking["possibly_batched_index"]
            )
        frame = frame.f_back
    return None if wrapper is None else [wrapper[index] for index in indices]


class _Unmade:
    """A placeholder for a sample that is not made yet. Only C code that bypasses the list's methods can see it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Make the samples and call `function` again. `torch.stack(samples)` arrives here."""
        lists = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, LazySamples)]
        if not lists:
            return NotImplemented
        for samples in lists:
            samples.make()
        return function(*args, **(kwargs or {}))


class LazySamples(list[Any]):
    """A list that makes its samples at its first use. Until then, our collate can gather the batch from `gatherer`."""

    def __init__(self, gatherer: Gatherer, indices: Ints, get: Callable[[Ints], list[Any]]) -> None:
        super().__init__([_Unmade()] * len(indices))
        self.gatherer: Gatherer | None = gatherer
        self.indices = indices.copy()
        self._get = get

    def __new__(cls, *args: Any) -> Any:
        """Give a plain list to code that rebuilds a list as `type(samples)(items)`."""
        return list(*args) if len(args) < 2 else super().__new__(cls)

    def make(self) -> None:
        if self.gatherer is not None:
            list.__setitem__(self, slice(None), self._get(self.indices))
            self.gatherer = None

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def _making_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if isinstance(arg, LazySamples):
                arg.make()
        return method(*args, **kwargs)

    return wrapper


_BLIND = {"__new__", "__init__", "__len__", "__getattribute__", "__sizeof__", "__class_getitem__"}
for _name, _method in vars(list).items():
    if callable(_method) and _name not in _BLIND:
        setattr(LazySamples, _name, _making_first(_method))
