"""The host executor: the C extension, if it was built when the package was installed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpuloader._kernels.description import Inputs, Job, Measures, Ragged, Run, encode_jobs
from gpuloader._storage.column import Column
from gpuloader._storage.scattered import Scattered

try:
    from gpuloader._kernels import _host as extension
except ImportError:
    BUILT = False
else:
    BUILT = True

PORTABLE = not (BUILT and extension.HAS_AVX2)
"""Whether the audio kernels run in the form that serves any processor."""

__all__ = ["BUILT", "PORTABLE", "Pending", "addresses_of", "extension", "for_jobs"]


class Pending(NamedTuple):
    """A gather that has not run. `inputs` keeps alive what `measures` points to."""

    measures: Measures
    jobs: bytes
    outs: list[torch.Tensor]
    inputs: Inputs

    def write(self) -> None:
        extension.gather(self.measures, self.jobs, self.outs, torch.get_num_threads())


def for_jobs(jobs: Sequence[Job], sequences: Sequence[Ragged], device: torch.device) -> Run:
    """Return a function that writes the jobs' outputs on torch's threads."""
    encoded, gather, threads = encode_jobs(jobs), extension.gather, torch.get_num_threads

    def run(inputs: Inputs, measures: Measures, outs: list[torch.Tensor], staging: Any) -> None:
        gather(measures, encoded, outs, threads())

    return run


def addresses_of(inputs: Inputs) -> bytes:
    """Return the columns' addresses, encoded for C. `inputs` keeps alive all that they point to."""
    addresses: bytes | None = inputs.prepared.get("addresses")
    if addresses is None:
        sources = [_source(column) for parts in inputs.columns for column in parts]
        addresses = inputs.prepared["addresses"] = inputs.encode(sources)
    return addresses


def _source(column: Column) -> tuple[int, ...]:
    address, offsets, sizes, addresses = extension.address, column.offsets, column.sizes, column.addresses
    if isinstance(column.values, Scattered):
        addresses = column.values.addresses
    return (
        column.values.data_ptr(),
        0 if offsets is None else address(offsets),
        0 if sizes is None else address(sizes),
        0 if addresses is None else address(addresses),
    )
