"""`Op`, the base of the built-in transforms."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from gpuloader import _runtime
from gpuloader._field import Field
from gpuloader._gather.buffers import Recycler
from gpuloader._kernels.stages import Queue
from gpuloader._ops.context import running
from gpuloader._ops.run import run
from gpuloader._ops.seq import Seq, SeqSpec


class Op:
    """A built-in transform. A subclass says which field it takes, and turns that one `Seq` into another.

    Everything else is done here, alike in a loader and outside one: finding the field's real steps, moving aligned
    fields with it, and making its lengths, mask and so on again.
    """

    _field: str | int
    _axis: int | None = None
    """One sample's time axis, if the user gave it."""
    _out: str | None = None
    """The name of its result, if that is a new field."""
    _stored_as: Field | None = None
    """How a dataset would store that field and give the same batches."""
    _is_random: ClassVar[bool] = False
    _takes_waveforms: ClassVar[bool] = False
    """If so, it gets one channel with the lengths on the host, perhaps still in its column."""
    _changes_lengths: ClassVar[bool] = False

    def __call__(self, batch: Any) -> Any:
        return run([self], batch, running.get(), is_untouched=False)

    def __getstate__(self) -> dict[str, Any]:
        """What it has cached is made again."""
        cached = functools.cached_property
        return {
            key: value for key, value in vars(self).items() if not isinstance(getattr(type(self), key, None), cached)
        }

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        """Refuse a field that it cannot take, and describe the result.

        A loader asks when it is built, about its whole dataset. It is asked again about each batch.
        """
        return spec

    def _apply(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        """The result. `draws` is None unless the op is random. Kernels' work may be left in the `queue`."""
        raise NotImplementedError

    @functools.cached_property
    def _recycler(self) -> Recycler:
        return Recycler(torch.float32)

    def _empty(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """A float32 tensor for a result."""
        if device == _runtime.CPU:
            return self._recycler.empty(*shape)
        return torch.empty(shape, dtype=torch.float32, device=device)


def is_op(step: Any) -> bool:
    """A subclass with a `__call__` of its own is the user's transform."""
    return type(step).__call__ is Op.__call__
