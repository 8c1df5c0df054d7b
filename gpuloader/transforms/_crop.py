"""`Crop`."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._field import MAX_STEPS, is_integral
from gpuloader._kernels import audio
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.op import Window
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._types import Ints

_PLACES = {"random": None, "start": 0.0, "center": 0.5 - 2**-50, "end": 1 - 2**-50}
"""A window begins at its place times one more than the sample's spare steps, rounded down, as in the gather."""


@dataclasses.dataclass(frozen=True)
class Crop(KernelOp):
    """Takes a window of each sample, of any dtype. Aligned fields, and copies of the field, get the matching window.

    First in a loader's transforms, it is the loader's `crop=`: only the window is read, and `max_tokens` counts that.

    Args:
        field: The field's name or position.
        length: The steps in the window. The batch is padded to that length.
        where: Where the window lies in a longer sample: `"random"`, `"start"`, `"center"` or `"end"`.
        short: What a shorter sample gets. With `"pad"` it keeps its length. With `"loop"` it is repeated from its
            start until it fills the window, unless it is empty.
    """

    _changes_lengths = _only_moves_steps = True

    field: str | int
    length: int
    _: dataclasses.KW_ONLY
    where: Literal["random", "start", "center", "end"] = "random"
    short: Literal["pad", "loop"] = "pad"

    def __post_init__(self) -> None:
        self._require(isinstance(self.field, str | int), "field", "a name or a position", self.field)
        is_length = is_integral(self.length) and 0 < self.length <= MAX_STEPS
        self._require(is_length, "length", f"from 1 to {MAX_STEPS:,} steps", self.length)
        self._require(self.where in tuple(_PLACES), "where", "'random', 'start', 'center' or 'end'", self.where)
        self._require(self.short in ("pad", "loop"), "short", "'pad' or 'loop'", self.short)
        object.__setattr__(self, "length", int(self.length))

    @functools.cached_property
    def _is_random(self) -> bool:  # type: ignore[override]
        return self.where == "random"

    @functools.cached_property
    def _as_window(self) -> Window:  # type: ignore[override]
        return Window(self.length, _PLACES[self.where], is_all=self.short == "pad")

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        window = self.length * spec.geometry.rate
        longest = window if self.short == "loop" else min(spec.longest, window)
        return spec._replace(longest=longest, geometry=spec.geometry._replace(few_widths=True))

    def _windows(self, seq: Seq, draws: Any) -> tuple[Ints, Ints, Ints]:
        """Return each window's first step, the steps after which it repeats, and its length."""
        rate, extents, place = seq.geometry.rate, _leader_of(seq).host_lengths, _PLACES[self.where]
        spans = np.minimum(extents, self.length)
        places = draws.generator().random(len(spans)) if place is None else place
        skips = np.minimum((places * (extents - spans + 1)).astype(np.int64) * rate, seq.host_lengths)
        lengths = np.minimum(seq.host_lengths - skips, spans * rate)
        if self.short == "loop":
            lengths = np.where((spans < self.length) & (spans > 0), self.length * rate, lengths)
        return skips, np.maximum(spans * rate, 1), lengths

    def _width(self, seq: Seq, lengths: Ints) -> int:
        padded_as = _leader_of(seq).geometry
        width = padded_as.pad_to or self.length + -self.length % padded_as.pad_to_multiple
        return int(lengths.sum()) if seq.geometry.is_packed else width * seq.geometry.rate

    def _starts(self, seq: Seq) -> Ints | None:
        if not (seq.geometry.left and seq.geometry.rate > 1):
            return None
        extents = _leader_of(seq).host_lengths
        spans = self.length * (extents > 0) if self.short == "loop" else np.minimum(extents, self.length)
        return self._width(seq, extents) - spans * seq.geometry.rate

    def _run(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        seq, dtype = seq._replace(geometry=seq.geometry._replace(few_widths=True)), seq.values.dtype
        if dtype not in (torch.uint16, torch.uint32, torch.uint64):
            return super()._run(seq, draws, queue)
        queue.flush()  # torch cannot index these dtypes.
        result = super()._run(seq._replace(values=seq.tensor.long()), draws, queue)
        return result._replace(values=result.tensor.to(dtype))

    def _suits_kernel(self, seq: Seq) -> bool:
        """Return whether the field is float32 waveforms, and nothing has to loop, so that a kernel can copy them."""
        geometry, loops = seq.geometry, self.short == "loop" and (_leader_of(seq).host_lengths < self.length).any()
        is_waveform = math.prod(geometry.step_shape or ()) == 1 and geometry.batch_axis != 1
        fits = seq.values.dtype == torch.float32 and max(seq.width, self.length * geometry.rate) < audio.LONGEST
        return is_waveform and fits and not loops and super()._suits_kernel(seq)

    def _enqueue(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        (skips, _, lengths), shape = self._windows(seq, draws), list(seq.values.shape)
        shape[seq.geometry.time_axis or 0] = self._width(seq, lengths)
        values = self._empty(shape, seq.values.device)
        result = Seq(values, lengths, seq.geometry, seq.sample_rate, self._starts(seq), is_owned=True)
        waves.resample(seq, result, queue, skips=skips)
        return result

    def _apply(self, seq: Seq, draws: Any) -> Seq:
        skips, periods, lengths = self._windows(seq, draws)
        values, rate = seq.tensor, seq.geometry.rate
        if rate > 1 or not seq.width:  # Where a looped field stops short of its leader, it reads this silent step.
            values = torch.cat([values, values.new_zeros((len(values), 1, *values.shape[2:]))], 1)
        firsts, repeats = _runtime.send(np.stack([skips, periods]), values.device)[:, :, None]
        steps = torch.arange(self.length * rate, device=values.device)
        steps = (firsts + (steps % repeats if self.short == "loop" else steps)).clamp_(max=values.shape[1] - 1)
        steps = steps[(..., *[None] * (values.ndim - 2))].expand(-1, -1, *values.shape[2:])
        return seq._replace(values=values.gather(1, steps), lengths=lengths)


def _leader_of(seq: Seq) -> Seq:
    """Return the field whose lengths decide the windows. At a rate of 1, a field's own lengths are its leader's."""
    return seq.leader if seq.leader is not None and seq.geometry.rate > 1 else seq
