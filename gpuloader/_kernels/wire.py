"""Gathers as the bytes that the C and CUDA kernels read. job.h is the other side of this format."""

import enum
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import is_integer
from gpuloader._kernels.description import Form, Gather, Windows

WORD = 8
_COUNT = struct.Struct("=q")
_FORM = struct.Struct("=16s3q4i")
_PLACES = struct.Struct("=8i")
_JOB = struct.Struct(f"={_FORM.size}s2Q6q4xi{_PLACES.size}s")
_JOB_WORDS = _JOB.size // WORD


class Op(enum.IntEnum):
    """How a kernel turns a source element into an output element."""

    COPY = 0
    FILL = 1
    SIGNED = 2
    UNSIGNED = 3
    HALF = 4
    BFLOAT = 5


_TO_FLOAT32 = {torch.float16: Op.HALF, torch.bfloat16: Op.BFLOAT}


@functools.cache
def op_for(source: torch.dtype | None, target: torch.dtype) -> Op | None:
    """The kernels' way from one dtype to another, or None where the cast is left to torch."""
    if source is None:
        return Op.FILL
    if source == target:
        return Op.COPY
    if is_integer(source) and is_integer(target) and source.itemsize < target.itemsize:
        return Op.SIGNED if source.is_signed else Op.UNSIGNED
    return _TO_FLOAT32.get(source) if target == torch.float32 else None


@functools.lru_cache(maxsize=1024)
def _pack_form(form: Form) -> bytes:
    size = form.dtype.itemsize
    source_size = 0 if form.source_dtype is None else form.source_dtype.itemsize
    halves = 2 if size > WORD else 1  # complex128 travels as pairs of words.
    return _FORM.pack(
        form.pad * (16 // size),
        form.planes,
        form.inner * halves,
        form.unit,
        op_for(form.source_dtype, form.dtype),
        source_size // halves,
        size // halves,
        0,
    )


def pack(gathers: Sequence[Gather]) -> bytes:
    """A count, that many jobs, then the per-sample columns, once for all the jobs that share their windows."""
    jobs: list[bytes] = [_COUNT.pack(len(gathers))]
    columns: list[Any] = []
    free = 1 + len(gathers) * _JOB_WORDS
    placed: dict[Windows, bytes] = {}
    for form, sources, w, out, (sample, line, step) in gathers:
        count = len(w.start)
        if w not in placed:
            places = [0, 0, 0, 0, 0, 0, 0, 0]
            own = [w.start, w.length, w.extent, w.lead, w.rows, w.top, w.skip, w.position]
            plain = w.extent is w.lead is w.rows is w.top is w.skip is w.position is None
            for at in (0, 1) if plain else range(8):  # Most windows have no other column.
                if own[at] is not None:
                    columns.append(own[at])
                    places[at], free = free, free + count
            placed[w] = _PLACES.pack(*places)
        dst, src, bases = out.data_ptr(), sources[0].data_ptr() if sources else 0, 0
        if w.part is not None and sources:
            columns.append(np.fromiter([each.data_ptr() for each in sources], np.int64, len(sources))[w.part])
            bases, free = free, free + count
        jobs.append(
            _JOB.pack(_pack_form(form), dst, src, count, w.height, w.width, sample, line, step, bases, placed[w])
        )
    return b"".join(jobs + columns)
