"""What `__getitems__` returns: a list of samples that are not made unless something looks at them.

torch hands it to any `collate_fn`, and its default one would silently stack a ready-made batch. Tested by
tests/loader/test_resident.py.
"""

import functools
from collections.abc import Callable
from typing import Any

from gpuloader._errors import nearest_caller
from gpuloader._gather.gatherer import Gatherer
from gpuloader._types import Ints


def is_asked_through_a_wrapper() -> bool:
    """Whether a wrapper is forwarding an attribute. Given `__getitems__`, torch would bypass its `__getitem__`."""
    return nearest_caller()[0].f_code.co_name in ("__getattr__", "__getattribute__")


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
