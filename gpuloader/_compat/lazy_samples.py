"""What `__getitems__` returns: a list of samples that are not made unless something looks at them.

torch hands it to any `collate_fn`, and its default one would silently stack a ready-made batch. Tested by
tests/loader/test_resident.py.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from gpuloader._compat.callers import frames
from gpuloader._gather.gatherer import Gatherer
from gpuloader._types import Ints

_ASKING_MODULES = ("torch.utils.data._utils.fetch", "torch.utils.data.dataset")
_HOOKS = ("__getattr__", "__getattribute__", "__getitem__", "__getitems__")
"""A wrapper of any class does its work in these."""
_FETCH, _SUBSET = _MapDatasetFetcher.fetch.__code__, Subset.__getitems__.__code__


def is_asked_through_a_wrapper(dataset: Any) -> bool:
    """Whether a wrapper is passing on a request for the dataset's `__getitems__`, as it does for any attribute.

    Given that, torch would bypass the wrapper's `__getitem__`. However the wrapper forwards, torch then holds an
    object other than the dataset. A wrapper that asks from a hook of its own means to.
    """
    for frame in (frame for frame in frames() if frame.f_code.co_name in _HOOKS or frame.f_code is _FETCH):
        name, asking = frame.f_code.co_name, frame.f_locals
        if frame.f_globals.get("__name__") in _ASKING_MODULES:
            # With `data` it is collating, and `__getitem__` never asks.
            return name != "__getitem__" and "data" not in asking and asking["self"].dataset is not dataset
        if asking.get("self") is not dataset:
            return name.startswith("__getattr")
    return False


def samples_of_a_bypassed_wrapper() -> list[Any] | None:
    """Called by the hook: the samples that torch should have fetched, if it got the hook from a wrapper after all.

    It does from one that copied the hook earlier, and from one that forwards to a `Subset`, which has its own.
    """
    frame: Any = sys._getframe(2)
    wrapper: Any = None
    while (frame.f_code is _FETCH or frame.f_code is _SUBSET) and "data" not in (asking := frame.f_locals):
        holder = asking["self"]
        if not hasattr(type(holder.dataset), "__getitems__"):
            wrapper = holder.dataset
            is_subset = frame.f_code is _SUBSET
            indices = (
                [holder.indices[at] for at in asking["indices"]] if is_subset else asking["possibly_batched_index"]
            )
        frame = frame.f_back
    return None if wrapper is None else [wrapper[index] for index in indices]


class _Unmade:
    """Stands in the list for each sample, where only C code that bypasses the list's methods can see it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.stack(samples)` lands here: make the samples, and let it try again."""
        lists = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, LazySamples)]
        if not lists:
            return NotImplemented
        for samples in lists:
            samples.make()
        return function(*args, **(kwargs or {}))


class LazySamples(list[Any]):
    """While `gatherer` is set, our collate can gather straight from it. Any use makes this an ordinary list."""

    def __init__(self, gatherer: Gatherer, indices: Ints, get: Callable[[Ints], list[Any]]) -> None:
        super().__init__([_Unmade()] * len(indices))
        self.gatherer: Gatherer | None = gatherer
        self.indices = indices.copy()
        self._get = get

    def __new__(cls, *args: Any) -> Any:
        """Code that rebuilds a list as `type(samples)(items)` gets a plain one."""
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
