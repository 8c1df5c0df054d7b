"""The host executor: the C extension, if it was built when the package was installed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._kernels.description import Inputs, Job, Measures, Ragged, Run, pack_jobs
from gpuloader._storage.column import Column, Scattered

try:
    from gpuloader._kernels import _host as extension
except ImportError:
    BUILT = False
else:
    BUILT = True

__all__ = ["BUILT", "extension", "prepare", "table_of"]


def prepare(jobs: Sequence[Job], sequences: Sequence[Ragged], device: torch.device) -> Run:
    packed, gather, threads = pack_jobs(jobs), extension.gather, torch.get_num_threads

    def run(inputs: Inputs, measures: Measures, outs: list[torch.Tensor], staging: Any) -> None:
        gather(measures, packed, outs, threads())

    return run


def table_of(inputs: Inputs) -> bytes:
    """The columns' addresses. `inputs` keeps alive all that they point to."""
    table: bytes | None = inputs.prepared.get("table")
    if table is None:
        sources = [_source(column, inputs) for parts in inputs.columns for column in parts]
        table = inputs.prepared["table"] = inputs.pack(sources)
    return table


def _source(column: Column, inputs: Inputs) -> tuple[int, ...]:
    address, samples = extension.address, 0
    if type(column) is Scattered:
        addresses = np.fromiter(map(torch.Tensor.data_ptr, column.samples), np.uint64, len(column.samples))
        samples = address(inputs.prepared.setdefault(id(column), addresses))
    offsets, sizes = column.offsets, column.sizes
    return (
        column.values.data_ptr(),
        0 if offsets is None else address(offsets),
        0 if sizes is None else address(sizes),
        samples,
    )
