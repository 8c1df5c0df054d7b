"""For the torch forms: a batch's waveforms as runs of one flat tensor, and cutting them into frames."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._kernels import stages
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.seq import Seq
from gpuloader._types import Ints

_T = TypeVar("_T")
_CACHED_ELEMENTS = 1 << 19
"""On a CPU, frames are worked on in blocks of this size, which stay in the cache from one operation to the next."""

Edges: TypeAlias = Literal["zeros", "reflect", "mirror"]
"""What lies beyond a waveform's ends. To reflect `abc` gives `cb|abc|ba`, and to mirror it `ba|abc|cb`."""


class Framing(NamedTuple):
    """Frame `t` is the `size` steps from `first + t * hop`."""

    size: int
    hop: int
    first: int
    edges: Edges = "zeros"
    extent: int | None = None
    """If set, each waveform is first filled out to this length with zeros."""


class Waveforms(NamedTuple):
    """Waveform `b` is the `lengths[b]` values from `starts[b]`. What lies between them is never used."""

    values: torch.Tensor
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, seq: Seq, queue: Queue, empty: waves.Empty) -> "Waveforms":
        """In float32. For a contiguous float32 field that is not time-major, nothing is copied."""
        tensor = waves.written(seq, queue, empty).values
        assert isinstance(tensor, torch.Tensor)
        queue.flush()
        return cls(waves.flattened(tensor, seq).contiguous(), waves.flat_starts(seq), seq.host_lengths)

    def chosen(self, rows: Ints) -> "Waveforms":
        return Waveforms(self.values, self.starts[rows], self.lengths[rows])

    def frames(self, framing: Framing, counts: Ints, places: Ints) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each waveform's first `counts[b]` frames, in blocks `[frames, size]` that are the caller's to overwrite.

        With each block come the frames' numbers, which count from `places[b]`. Off the CPU there are two blocks: the
        frames that lie inside their waveform, and the few that cross an end.
        """
        size, device = framing.size, self.values.device
        owner = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
        begin = framing.first + number * framing.hop
        table = np.stack([places[owner] + number, self.starts[owner], begin, self.lengths[owner]])
        inside = (begin >= 0) & (begin + size <= table[3])
        at_once = max(1, _CACHED_ELEMENTS // size if self.values.is_cpu else len(owner))
        if inside.any():
            windows = self.values.unfold(0, size, 1)
            interior = _runtime.send(np.stack([table[0, inside], (table[1] + begin)[inside]]), device)
            for numbers, begins in interior.split(at_once, 1):
                yield windows.index_select(0, begins), numbers
        if not inside.all():
            for numbers, *crossing in _runtime.send(np.ascontiguousarray(table[:, ~inside]), device).split(at_once, 1):
                yield self._across_an_end(framing, *(each[:, None] for each in crossing)), numbers

    def _across_an_end(
        self, framing: Framing, start: torch.Tensor, begin: torch.Tensor, length: torch.Tensor
    ) -> torch.Tensor:
        steps = begin + torch.arange(framing.size, device=begin.device)
        if framing.edges != "zeros":  # A very short waveform is reflected more than once.
            extent = length if framing.extent is None else torch.full_like(length, framing.extent)
            repeats = int(framing.edges == "mirror")
            period = (2 * (extent - 1 + repeats)).clamp_(min=1)
            steps = steps.remainder_(period)
            steps = torch.minimum(steps, period - repeats - steps)
        outside = (steps < 0) | (steps >= length)
        return self.values.take(steps.add_(start).masked_fill_(outside, 0)).masked_fill_(outside, 0)

    def padded(self, width: int, pad: Any, leads: Ints | int = 0) -> torch.Tensor:
        """`[B, width]`, with each waveform `leads[b]` steps in. `pad` is a number, or a tensor of one."""
        device, values, begins = self.values.device, self.values, self.starts - leads
        before, after = -begins.min(initial=0), begins.max(initial=0) + width - len(values)
        if before > 0 or after > 0:
            values, begins = torch.nn.functional.pad(values, (before, max(after, 0))), begins + before
        table = np.stack(np.broadcast_arrays(begins, width - leads - self.lengths, width - leads))
        rows, after_end, after_lead = _runtime.send(table, device)
        # Copying windows on one step from true to false costs a quarter of comparing each position.
        before_all_but = (torch.arange(2 * width, device=device) < width).unfold(0, width, 1)
        real = before_all_but.index_select(0, after_end)
        if np.any(leads):
            real ^= before_all_but.index_select(0, after_lead)
        return torch.where(real, values.unfold(0, width, 1).index_select(0, rows), pad)

    def steps(self) -> torch.Tensor:
        """Where each real step is in `values`, one waveform after another."""
        lengths, total = self.lengths, int(self.lengths.sum())
        shifts, counts = _runtime.send(np.stack([self.starts - lengths.cumsum() + lengths, lengths]), self.device)
        return torch.arange(total, device=self.device).add_(shifts.repeat_interleave(counts, output_size=total))

    @property
    def device(self) -> torch.device:
        return self.values.device


def constant(make: Callable[[_T], Any], key: _T, device: torch.device) -> torch.Tensor:
    """The array that `make(key)` gives, in float32 on `device`."""
    return stages.constant(_in_float32, (make, key), device)


def _in_float32(call: tuple[Callable[[Any], Any], Any]) -> Any:
    return np.ascontiguousarray(call[0](call[1]), np.float32)
