"""`Seq`, one ragged field of a batch as one value, and `SeqSpec`, what is known of such a field in advance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from gpuloader._batch import Geometry
from gpuloader._errors import DataError
from gpuloader._gather.windows import ColumnWindows
from gpuloader._types import Ints


class SeqSpec(NamedTuple):
    """A sequence field without its values, for a whole dataset or for one batch."""

    name: str
    geometry: Geometry
    sample_rate: int | None
    longest: int
    """The length of the longest sample, or 0 if that is not known."""
    longest_sample: Callable[[], str]
    """Returns the words that name the longest sample in an error."""


class Seq(NamedTuple):
    """A batch's field with one ragged axis, and which of its steps are real."""

    values: torch.Tensor | ColumnWindows
    """Queued kernel stages may still have to write the values."""
    lengths: Ints | torch.Tensor
    """An array, unless the op has `_takes_any_layout` and only torch operations may read the lengths."""
    geometry: Geometry
    sample_rate: int | None = None
    starts: Ints | torch.Tensor | None = None
    """Where each sample begins on the time axis, if its length does not tell. Rows are counted end to end."""
    is_owned: bool = False
    """Whether the values may be overwritten: the gather or a kernel made them, and the user's code has not had them."""
    leader: "Seq | None" = None
    """Set while an op works on a field that follows another: that other field, as it was before the op."""

    @property
    def tensor(self) -> torch.Tensor:
        """The values, where they are known to have left their column."""
        assert isinstance(self.values, torch.Tensor)
        return self.values

    @property
    def width(self) -> int:
        """The size of the time axis."""
        return self.values.shape[self.geometry.time_axis or 0]

    @property
    def host_lengths(self) -> Ints:
        """The lengths, where they are known to be an array."""
        assert isinstance(self.lengths, np.ndarray)
        return self.lengths

    def host_starts(self) -> Ints | None:
        """Return where each sample begins on the time axis, or None if all begin at 0."""
        if self.starts is not None:
            assert isinstance(self.starts, np.ndarray)
            return self.starts
        if self.geometry.batch_axis is None:
            return np.asarray(self.host_lengths.cumsum() - self.host_lengths)
        return self.width - self.host_lengths if self.geometry.left else None

    def flat_starts(self) -> Ints:
        """Return where each sample begins when the batch's steps are laid end to end, padding included."""
        starts = self.host_starts()
        if self.geometry.batch_axis is None:
            assert starts is not None
            return starts
        before = np.arange(len(self.lengths)) * self.width
        return before if starts is None else before + starts

    def on_host(self, name: str) -> "Seq":
        """Return the sequence with its lengths in an array, checked against its shape. A GPU's lengths cost a wait."""
        seq = self._replace(
            lengths=_as_array(self.lengths), starts=None if self.starts is None else _as_array(self.starts)
        )
        if not seq._fits():
            raise DataError(
                f"field {name!r} has shape {list(self.values.shape)}, which does not fit its lengths, "
                f"{np.array2string(seq.host_lengths, threshold=8)}. A transform that changes one must change both."
            )
        return seq

    def _fits(self) -> bool:
        lengths, geometry, shape = self.host_lengths, self.geometry, self.values.shape
        if lengths.ndim != 1 or lengths.min(initial=0) < 0:
            return False
        if geometry.is_packed:
            return bool(lengths.sum() == self.width)
        if geometry.batch_axis is not None and len(lengths) != shape[geometry.batch_axis]:
            return False
        if self.starts is not None and len(self.starts) != len(lengths):
            return False
        starts, room = self.host_starts(), self.width * (shape[0] if geometry.in_rows else 1)
        if starts is None:
            return bool(lengths.max(initial=0) <= room)
        return bool(starts.min(initial=0) >= 0 and (starts + lengths).max(initial=0) <= room)


def _as_array(numbers: Ints | torch.Tensor) -> Ints:
    return numbers if isinstance(numbers, np.ndarray) else numbers.detach().to("cpu", torch.int64).numpy().copy()
