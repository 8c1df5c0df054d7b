"""`Op`, the base of the built-in transforms."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from gpuloader import _runtime
from gpuloader._batch import Geometry
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.buffers import Recycler
from gpuloader._gather.shaping import Rows
from gpuloader._kernels.stages import Queue
from gpuloader._ops import padding, waves
from gpuloader._ops.contents import Contents
from gpuloader._ops.context import running
from gpuloader._ops.run import run
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._types import Ints


class Window(NamedTuple):
    """A crop for the gather to do."""

    length: int
    place: float | None
    """How far into a sample's spare steps the window begins, from 0 to below 1. None is at random."""
    is_all: bool
    """Whether that leaves the op nothing to do."""


class Op:
    """A built-in transform. A subclass names a `field`, and `_apply` turns that field's `Seq` into another:

        @dataclasses.dataclass(frozen=True)
        class Negate(Op):
            field: str | int = "audio"

            def _apply(self, seq: Seq, draws: Any) -> Seq:
                return seq._replace(values=-seq.tensor)

    That class works on every layout, in a loader and outside one, and leaves the padding as it was. A subclass that
    does more says so with the attributes below, and in `_plan`.
    """

    field: str | int
    axis: int | None = None
    """One sample's time axis, if the user gave it."""
    _is_random = False
    """Whether the op gets `draws`."""
    _changes_lengths: ClassVar[bool] = False
    """Whether the result has lengths of its own. Its mask and so on are then made again, and aligned fields follow."""
    _takes_waveforms: ClassVar[bool] = False
    """Whether the field must have one channel. `_apply` then gets float32 `[B, T]`."""
    _takes_any_layout: ClassVar[bool] = False
    """Whether `_apply` takes the field as it lies, unless in rows, so that lengths on a GPU can stay there."""
    _reads_padding: ClassVar[bool] = True
    """Whether `_apply` needs zeros in the padding. If not, it may get the batch's own tensor, and must not write it."""
    _makes_batch: ClassVar[bool] = False
    """Whether the op is a `BatchOp`."""
    _only_moves_steps: ClassVar[bool] = False
    """Whether the op only picks steps. It then takes any dtype, and every aligned field and copy follows."""
    _as_window: Window | None = None
    """The crop that a loader's gather does in the op's place, if the op is first in the list."""
    _out: str | None = None
    """The result's name, if it is a new field. `_plan` and `_apply` then give it a geometry of its own."""
    _mask: str | None = None
    """The name of a mask to add for that new field."""
    _stored_as: Field | None = None
    """How a dataset would store that new field, so as to give the same batches."""

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        """Return what the result will be, or raise a `DataError` for a field that the op cannot take.

        A loader asks about its whole dataset when it is built, and then about each batch.
        """
        return spec

    def _apply(self, seq: Seq, draws: Any) -> Seq:
        """Return the result, made by torch operations. What it holds beyond each sample's length is ignored.

        Args:
            seq: The field as `[B, T, ...]`, padded on the right with zeros, with its lengths in an array.
            draws: For a random op, `draws.generator()` returns a numpy generator that the loader's seed fixes.
        """
        raise NotImplementedError

    # ---- Subclasses get the rest ----

    def __call__(self, batch: Any) -> Any:
        return run([self], batch, running.get(), is_untouched=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached properties out of a pickle."""
        cached = functools.cached_property
        return {
            key: value for key, value in vars(self).items() if not isinstance(getattr(type(self), key, None), cached)
        }

    def _require(self, is_valid: Any, argument: str, wanted: str, found: Any) -> None:
        """Refuse one of the constructor's arguments, unless it `is_valid`."""
        if not is_valid:
            raise DataError(f"{type(self).__name__}: {argument} must be {wanted}; found {found!r}")

    def _range(self, argument: str, value: Any, example: str) -> tuple[float, float]:
        """Return the two ends of an argument that is a range or one number, and refuse anything else."""
        ends = tuple(value) if isinstance(value, Sequence) else (value, value)
        is_range = len(ends) == 2 and all(isinstance(each, numbers.Real) and math.isfinite(each) for each in ends)
        self._require(is_range and ends[0] <= ends[1], argument, f"a number, or a range such as {example}", value)
        return float(ends[0]), float(ends[1])

    def _run(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        """Return the result for a field of any layout."""
        seq = waves.written(seq, queue, self._empty)
        queue.flush()
        if self._takes_any_layout and not seq.geometry.in_rows:
            return self._apply(seq._replace(is_owned=False), draws)
        plain = padding.padded(seq, with_zeros=self._reads_padding)
        if self._takes_waveforms:
            with torch.autocast(seq.values.device.type, enabled=False):
                result = self._apply(plain._replace(values=plain.tensor.flatten(1).float()), draws)
        else:
            result = self._apply(plain, draws)
        if self._out is not None:
            return result
        if self._changes_lengths:
            return padding.restored(result, seq, self._width(seq, result.host_lengths), self._starts(seq))
        assert result.lengths is seq.lengths, "set _changes_lengths to return new lengths"
        return padding.restored(result, seq)

    def _starts(self, seq: Seq) -> Ints | None:
        """Return the `starts` of a result with new lengths."""
        return None

    def _width(self, seq: Seq, lengths: Ints) -> int:
        """Return the size of the time axis for new `lengths`. If the old size was one of few, so is the new one."""
        geometry, longest = seq.geometry, int(lengths.max(initial=0))
        if geometry.is_packed:
            return int(lengths.sum())
        if geometry.pad_to is not None:
            return geometry.pad_to
        if geometry.few_widths:
            longest = max(longest, self._plan(SeqSpec("", geometry, None, seq.width, str)).longest)
        return longest + -longest % geometry.pad_to_multiple

    @functools.cached_property
    def _recycler(self) -> Recycler:
        return Recycler(torch.float32)

    def _empty(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Return a float32 tensor for a kernel to write."""
        if device == _runtime.CPU:
            return self._recycler.empty(*shape)
        return torch.empty(shape, dtype=torch.float32, device=device)


class BatchOp(Op):
    """An op that reads several sequences and makes a new batch of them, in place of `_plan` and `_apply`."""

    _makes_batch = True

    def _inputs(self, contents: Contents, read: Callable[[str, Geometry], Seq]) -> dict[str, Seq]:
        """Return the sequences that `_batch` needs, or raise a `DataError` for a batch that the op cannot take.

        A loader first asks when it is built, about a batch without data whose one sample is the dataset's longest.
        """
        raise NotImplementedError

    def _batch(self, seqs: dict[str, Seq], rows: Rows | None) -> Any:
        """Return the new batch. `rows` is what the loader planned, if it has `row_length`."""
        raise NotImplementedError


def is_op(step: Any) -> bool:
    """Return whether a transform is a built-in one. A subclass with a `__call__` of its own is the user's."""
    return type(step).__call__ is Op.__call__
