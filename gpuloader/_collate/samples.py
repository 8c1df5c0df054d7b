"""What `__getitems__` returns: a list of samples that are not made unless something looks at them."""

import functools
from collections.abc import Callable
from typing import Any

from gpuloader._collate.view import View
from gpuloader._types import Ints


class _Unmade:
    """Stands in the list for each sample, where only C code that bypasses the list's methods can see it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.stack(samples)` lands here: make the samples, and let it try again."""
        lists = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Samples)]
        if not lists:
            return NotImplemented
        for samples in lists:
            samples.make()
        return function(*args, **(kwargs or {}))


class Samples(list[Any]):
    """While `view` is set, our collate can gather straight from it. Any use makes this an ordinary list."""

    def __init__(self, view: View, indices: Ints, get: Callable[[int], Any]) -> None:
        super().__init__([_Unmade()] * len(indices))
        self.view: View | None = view
        self.indices = indices.copy()
        self._get = get

    def __new__(cls, *args: Any) -> Any:
        """Code that rebuilds a list as `type(samples)(items)` gets a plain one."""
        return list(*args) if len(args) < 2 else super().__new__(cls)

    def make(self) -> None:
        if self.view is not None:
            self.view.engine()
            list.__setitem__(self, slice(None), [self._get(index) for index in self.indices.tolist()])
            self.view = None

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def _making_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if isinstance(arg, Samples):
                arg.make()
        return method(*args, **kwargs)

    return wrapper


_BLIND = {"__new__", "__init__", "__len__", "__getattribute__", "__sizeof__", "__class_getitem__"}
for _name, _method in vars(list).items():
    if callable(_method) and _name not in _BLIND:
        setattr(Samples, _name, _making_first(_method))
