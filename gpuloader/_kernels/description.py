"""The description of a gather, which all three executors carry out. job.h and host.h have its C form.

A `Job` says what is fixed for an output, `Inputs` where the samples are, and `Measures` which part of each is read.

A stored sample is `planes` planes of `rows` lines of `extent` steps, and a step is `inner` elements in a row. A mel
`[80, T]` is 80 planes of one line; `[T, 80]` is one line whose steps hold 80 elements; only a field with two ragged
axes has several lines to a plane. For sample `b`, plane `p`, `r < height` and `t < width`, counting in steps:

    row, step = r - top[b], t - lead[b]
    real = 0 <= row < rows[b] and 0 <= step < length[b]
    source_at = start[b] * unit + (p * rows[b] + row) * extent[b] + skip[b] + step
    out[b, p, r, t] = values[part[b]][source_at] if real else pad

A time-major output has `t` first. A packed one is `out[p, position[b] + step]`, and has only the real steps.

In rows, a sample begins `place[b]` steps into the rows laid end to end, and writes `span[b]` steps: its own, and the
padding after it if it ends its row. It is number `segment[b]` in that row, and ends at `cu_seqlens[slot[b]]`.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from gpuloader._dtypes import is_integer
from gpuloader._storage.column import Column
from gpuloader._types import Ints

_OPS = ("copy", "signed", "unsigned", "half", "bfloat", "pcm", "mask", "lengths", "cu_seqlens", "positions", "segments")
_LAYOUTS = ("batch_first", "time_major", "packed", "rows")
_TO_FLOAT32 = {torch.float16: "half", torch.bfloat16: "bfloat", torch.int16: "pcm"}
_JOB = struct.Struct("=16s9q")


class Ragged(NamedTuple):
    """How one sequence is measured. Number 0 stands for every field that is no sequence."""

    column: int = 0
    leader: int = 0
    """The number of the sequence that this one is aligned with, or else its own."""
    rate: int = 1
    between: int = 1
    """The rows to each step of the first of two ragged axes."""
    left: bool = False
    pad_to: int = 0
    multiple: int = 1
    in_rows: bool = False
    """Whether the samples are given places in rows: one to a row, unless the limits allow several."""


class Job(NamedTuple):
    """One output tensor, which an executor writes in full."""

    kind: str
    """`"array"` for a field, or what describes one: mask, lengths, cu_seqlens, positions or segments."""
    dtype: torch.dtype
    source_dtype: torch.dtype
    pad: bytes
    """The padding, as one element of `dtype`."""
    layout: str
    column: int
    sequence: int
    planes: int = 1
    inner: int = 1
    unit: int = 1
    """The steps that each count of `Windows.start` stands for."""

    @property
    def op(self) -> str | None:
        """The kernels' way to make an output element, or None where the cast is left to torch."""
        source, target = self.source_dtype, self.dtype
        if self.kind != "array" or source == target:
            return "copy" if self.kind == "array" else self.kind
        if is_integer(source) and is_integer(target) and source.itemsize < target.itemsize:
            return "signed" if source.is_signed else "unsigned"
        return _TO_FLOAT32.get(source) if target == torch.float32 else None


class Inputs:
    """The array columns of one or more stores, whose samples are numbered one store after another."""

    def __init__(self, columns: Sequence[Sequence[Column]], counts: Sequence[int]) -> None:
        """Take each field's column in each store, and each store's number of samples."""
        self.columns = columns
        self.firsts = [0, *itertools.accumulate(counts[:-1])]
        self.prepared: dict[Any, Any] = {}
        """What executors have worked out from the columns once, such as their addresses."""

    def encode(self, sources: Iterable[Iterable[int]]) -> bytes:
        """Return host.h's `Inputs`, given the four addresses of each column's `Source`."""
        words = [len(self.firsts), *self.firsts, *itertools.chain.from_iterable(sources)]
        return _words(len(words)).pack(*words)


class Windows(NamedTuple):
    """The parts of one sequence that a batch reads, as `[B]` arrays. The module's docstring defines them."""

    part: Ints
    start: Ints
    skip: Ints
    length: Ints
    extent: Ints
    lead: Ints
    rows: Ints
    top: Ints
    position: Ints
    place: Ints
    span: Ints
    segment: Ints
    slot: Ints


_WINDOW_WORDS, _LENGTH_WORD = len(Windows._fields), Windows._fields.index("length")

Measures: TypeAlias = tuple[tuple[int, ...], bytes, bytes, bytes | list[Windows]]
"""A measured batch. First come the sizes of each sequence: see `size_at`. The rest is for `windows_of`, and for C."""
CROP, TALLEST, WIDTH, TOTAL, ROWS, BOUNDS, PIECES, LONGEST = range(8)

Run: TypeAlias = Callable[[Inputs, Measures, list[torch.Tensor], Any], None]
"""An executor's function that writes one output for each of its jobs. The last argument is a `Staging`, or None."""


def size_at(sequence: int, size: int) -> int:
    """Return where one of a sequence's sizes is among those of a measured batch.

    Sequence 0's `TOTAL` is the number of samples, and its `BOUNDS` is one more.
    In rows, `BOUNDS` is the size of cu_seqlens, `PIECES` counts samples and paddings, and `LONGEST` is the longest one.
    """
    return 8 * sequence + size


def windows_of(measures: Measures, sequence: int) -> Windows:
    sizes, _, _, windows = measures
    if isinstance(windows, list):  # Measured in numpy.
        return windows[sequence]
    words = sizes[TOTAL] * _WINDOW_WORDS
    flat = np.frombuffer(windows, np.int64, words, 8 * (len(sizes) + sequence * words))
    return Windows._make(flat.reshape(-1, _WINDOW_WORDS).T)


def lengths_of(measures: Measures, sequence: int) -> Ints:
    """Return a copy of `windows_of(measures, sequence).length`, at a third of the cost."""
    sizes, _, _, windows = measures
    if isinstance(windows, list) or not sizes[TOTAL]:
        return windows_of(measures, sequence).length.copy()
    first = len(sizes) + sequence * sizes[TOTAL] * _WINDOW_WORDS + _LENGTH_WORD
    return np.ndarray(sizes[TOTAL], np.int64, windows, 8 * first, (8 * _WINDOW_WORDS,)).copy()


def encode_jobs(jobs: Sequence[Job]) -> bytes:
    """Return the jobs as an array of job.h's `Job`."""
    return b"".join(map(_encoded, jobs))


def _encoded(job: Job) -> bytes:
    kinds = _OPS.index(job.op), _LAYOUTS.index(job.layout)
    itemsizes = job.source_dtype.itemsize if job.kind == "array" else 0, job.dtype.itemsize
    pad = job.pad * (16 // len(job.pad))
    return _JOB.pack(pad, *kinds, job.column, job.sequence, job.planes, job.inner, job.unit, *itemsizes)


@functools.lru_cache(maxsize=64)
def _words(count: int) -> struct.Struct:
    return struct.Struct(f"={count}Q")
