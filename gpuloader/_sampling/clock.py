"""Which epoch it is: what `set_epoch` said, on the loader or on its sampler, or else a count."""

import warnings
from typing import Any

from torch.utils.data import DistributedSampler


class _Counted(int):
    """An epoch that we put on a sampler. Any `set_epoch` there replaces it with a plain int, and so is seen."""


class Clock:
    def __init__(self, sampler: Any, *, drives_sampler: bool) -> None:
        """Unless `drives_sampler`, a sampler's epoch changes only when it is told to, as in torch."""
        self._sampler, self._drives_sampler = sampler, drives_sampler
        self._has_epoch = isinstance(sampler, DistributedSampler)
        self._told: int | None = None
        self._count = 0
        self._resumed = 0
        if self._has_epoch and sampler.epoch == 0:
            sampler.epoch = _Counted(0)

    def set_epoch(self, epoch: int) -> None:
        self._told = epoch
        self._pass_on(epoch)

    def told(self) -> int | None:
        """The epoch that was last set, if any was."""
        if self._has_epoch and not isinstance(self._sampler.epoch, _Counted):
            return int(self._sampler.epoch)
        return self._told

    def upcoming(self) -> int:
        told = self.told()
        return self._count if told is None else told

    def prepare(self) -> int:
        """The upcoming epoch, which a sampler that we drive is now set to."""
        if self._drives_sampler and self.told() is None:
            self._pass_on(_Counted(self._count))
        return self.upcoming()

    def tick(self) -> None:
        """The upcoming epoch has begun."""
        resumed, self._resumed = self._resumed, 0
        if self.upcoming() < resumed:
            warnings.warn(
                f"The loaded state is in epoch {resumed}, but the epoch was then set to {self.upcoming()}, so the "
                "state is not used. Carry on from state['epoch']; under Fabric, give the loader a seed.",
                stacklevel=5,
            )
        if self._drives_sampler or not self._has_epoch:
            self._count = self.upcoming() + 1

    def resume(self, epoch: int) -> None:
        """Count on from `epoch`, until told otherwise."""
        self._told, self._count, self._resumed = None, epoch, epoch
        self._pass_on(_Counted(epoch))

    def _pass_on(self, epoch: int) -> None:
        if callable(getattr(self._sampler, "set_epoch", None)):
            self._sampler.set_epoch(epoch)
