"""Gathers as the bytes that the C and CUDA kernels read. job.h is the other side of this format."""

import enum
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._dtypes import is_integer
from gpuloader._kernels.description import Form, Gather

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
    placed: dict[int, bytes] = {}
    for form, sources, w, out, strides in gathers:
        count = len(w.start)
        places = placed.get(id(w))
        if places is None:
            references = []
            for column in (w.start, w.length, w.extent, w.lead, w.rows, w.top, w.skip, w.position):
                if column is None:
                    references.append(0)
                else:
                    references.append(free)
                    columns.append(column)
                    free += count
            places = placed[id(w)] = _PLACES.pack(*references)
        source, bases = sources[0].data_ptr() if sources else 0, 0
        if w.part is not None and sources:
            columns.append(np.fromiter([each.data_ptr() for each in sources], np.int64, len(sources)).take(w.part))
            bases, free = free, free + count
        jobs.append(
            _JOB.pack(_pack_form(form), out.data_ptr(), source, count, w.height, w.width, *strides, bases, places)
        )
    return b"".join(jobs + columns)
