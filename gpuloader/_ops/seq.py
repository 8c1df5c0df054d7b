"""`Seq`: one ragged field of a batch, as one value. `SeqSpec` is what can be known of it in advance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from gpuloader._batch import Geometry
from gpuloader._errors import DataError
from gpuloader._gather.windows import ColumnWindows
from gpuloader._types import Ints


class SeqSpec(NamedTuple):
    name: str
    geometry: Geometry
    sample_rate: int | None
    longest: int
    """The length of the longest sample, or 0 if that is not known."""
    longest_sample: Callable[[], str]
    """Gives the words that name that sample in an error."""


class Seq(NamedTuple):
    """A field of floats with one ragged axis, and which of its steps are real."""

    values: torch.Tensor | ColumnWindows
    """Queued work may still have to write them."""
    lengths: Ints | torch.Tensor
    """A tensor if only torch operations may read them, as on a GPU. An op on waveforms always gets an array."""
    geometry: Geometry
    sample_rate: int | None = None
    starts: Ints | torch.Tensor | None = None
    """Where each sample begins on the time axis, if its length does not tell. Rows are counted end to end."""
    is_owned: bool = False
    """Whether the values may be overwritten: the gather or a kernel made them, and the user's code has not had them."""

    @property
    def width(self) -> int:
        """The size of the time axis."""
        return self.values.shape[self.geometry.time_axis or 0]

    @property
    def host_lengths(self) -> Ints:
        assert isinstance(self.lengths, np.ndarray)
        return self.lengths

    def host_starts(self) -> Ints | None:
        """Where each sample begins on the time axis, or None for 0s."""
        if self.starts is not None:
            assert isinstance(self.starts, np.ndarray)
            return self.starts
        if self.geometry.batch_axis is None:
            return np.asarray(self.host_lengths.cumsum() - self.host_lengths)
        return self.width - self.host_lengths if self.geometry.left else None

    def on_host(self, name: str) -> "Seq":
        """The same with its lengths in an array, and checked against its shape. For those on a GPU, the host waits."""
        seq = self._replace(
            lengths=_as_array(self.lengths), starts=None if self.starts is None else _as_array(self.starts)
        )
        lengths, geometry, shape = seq.host_lengths, self.geometry, list(self.values.shape)
        fits = lengths.ndim == 1 and lengths.min(initial=0) >= 0
        if fits and geometry.batch_axis is not None:
            fits = len(lengths) == shape[geometry.batch_axis] and (
                self.starts is None or len(self.starts) == len(lengths)
            )
        if fits and (starts := seq.host_starts()) is not None:
            room = self.width * (shape[0] if geometry.in_rows else 1)
            fits = starts.min(initial=0) >= 0 and (starts + lengths).max(initial=0) <= room
        if fits and not geometry.in_rows:
            fits = lengths.sum() == self.width if geometry.batch_axis is None else lengths.max(initial=0) <= self.width
        if not fits:
            raise DataError(
                f"field {name!r} has shape {shape}, which does not fit its lengths, "
                f"{np.array2string(lengths, threshold=8)}. A transform that changes one must change both."
            )
        return seq


def _as_array(numbers: Ints | torch.Tensor) -> Ints:
    return numbers if isinstance(numbers, np.ndarray) else numbers.detach().to("cpu", torch.int64).numpy().copy()
