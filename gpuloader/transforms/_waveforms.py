"""A batch's waveforms as runs of one flat tensor, whatever their layout, and cutting them into frames."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._types import Ints
from gpuloader.transforms._sequence import SequenceField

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
    def of(cls, field: SequenceField, transform: str) -> "Waveforms":
        """In float32. For a contiguous float32 field that is not time-major, nothing is copied."""
        if math.prod(field.step_shape) != 1:
            raise DataError(
                f"{transform} needs one channel, but each step of field {field.name!r} has shape "
                f"{list(field.step_shape)}. Name a waveform, and pick or mix its channels when it is read."
            )
        field.refuse_capture()
        tensor, lengths, batch_axis = field.tensor, field.host_lengths(), field.layout.batch_axis
        if batch_axis is None:
            return cls(tensor.reshape(-1).float(), lengths.cumsum() - lengths, lengths)
        width = tensor.shape[field.layout.time_axis or 0]
        starts = np.arange(len(lengths)) * width + _leads(field, lengths, width, field.lead)
        return cls(tensor.movedim(batch_axis, 0).reshape(-1).float(), starts, lengths)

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

    def laid_out(self, like: SequenceField, width: int, pad: Any, lead: Ints | None = None) -> torch.Tensor:
        """In the field's own layout and dtype. A packed one has no use for `width` and `pad`."""
        layout, lengths = like.layout, self.lengths
        shape = list(like.tensor.shape)
        if layout.batch_axis is None:
            shape[layout.time_axis or 0] = total = int(lengths.sum())
            shifts, counts = _runtime.send(np.stack([self.starts - lengths.cumsum() + lengths, lengths]), self.device)
            steps = shifts.repeat_interleave(counts, output_size=total) + torch.arange(total, device=self.device)
            rows = self.values.index_select(0, steps)
        else:
            shape[layout.time_axis or 0] = width
            rows = self.padded(width, pad, _leads(like, lengths, width, lead)).movedim(0, layout.batch_axis)
        return rows.contiguous().view(shape).to(like.tensor.dtype)

    @property
    def device(self) -> torch.device:
        return self.values.device


def _leads(field: SequenceField, lengths: Ints, width: int, lead: Ints | None) -> Ints | int:
    return 0 if not field.layout.left else width - lengths if lead is None else lead


def constant(make: Callable[[_T], Any], key: _T, device: torch.device) -> torch.Tensor:
    """The array that `make(key)` gives, in float32 on `device`. Each stream has its own copy, and so need not wait."""
    return _constant(make, key, device, _runtime.stream_reader(device)() if _runtime.is_cuda(device) else 0)


@functools.lru_cache(maxsize=256)
def _constant(make: Callable[[Any], Any], key: Any, device: torch.device, stream: int) -> torch.Tensor:
    with torch.inference_mode(False):  # It may serve a later call that needs gradients.
        return _runtime.send(np.ascontiguousarray(make(key), np.float32), device)
