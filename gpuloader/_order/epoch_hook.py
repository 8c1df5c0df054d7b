"""Noticing calls of a sampler's `set_epoch`, even those that leave its `epoch` as it was."""

import weakref
from collections.abc import Callable
from typing import Any


class EpochHook:
    """Takes the place of `set_epoch` on one sampler. The hook's references are weak, so it keeps no dataset alive."""

    counted: int | None = None
    """The epoch that a loader gave the sampler by its own count, until someone sets an epoch."""
    _taker: Callable[[], Callable[[int], bool] | None] | None = None

    def __init__(self, sampler: Any) -> None:
        self._sampler = weakref.ref(sampler)

    @classmethod
    def of(cls, sampler: Any) -> "EpochHook | None":
        hook = getattr(sampler, "set_epoch", None)
        return hook if isinstance(hook, cls) else None

    @classmethod
    def put_on(cls, sampler: Any) -> "EpochHook | None":
        """Return the sampler's hook, made if need be, or None if the sampler has no `set_epoch` or takes no hook."""
        takes_one = hasattr(sampler, "__dict__") and hasattr(sampler, "__weakref__")
        if takes_one and callable(getattr(type(sampler), "set_epoch", None)):
            vars(sampler).setdefault("set_epoch", cls(sampler))
        return cls.of(sampler)

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        taker = self._taker and self._taker()
        return None if taker is not None and taker(epoch) else self.pass_on(epoch, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochHook, (self._sampler(),), {"counted": self.counted}

    def offer_to(self, method: Callable[[int], bool]) -> None:
        """Offer each call first to a bound `method`, which returns whether it took the call."""
        self._taker = weakref.WeakMethod(method)

    def pass_on(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        self.counted, sampler = None, self._sampler()
        return type(sampler).set_epoch(sampler, epoch, *args, **kwargs)  # type: ignore[union-attr]
