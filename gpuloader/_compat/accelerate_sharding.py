"""Accelerate's `prepare` deals a loader's batches out to the ranks itself, whoever has their samples.

Tested by tests/frameworks/test_sharding.py.
"""

from gpuloader._compat.callers import callers
from gpuloader._errors import DataError, warn

_WAY = "give the loader a DistributedSampler, call its set_epoch, and leave it out of prepare()"


def check_preparing(*, is_split: bool) -> None:
    """For a loader over data that was loaded with `shard=True`. It `is_split` if it has a `DistributedSampler`."""
    for frame in callers("prepare_data_loader"):
        if is_split:
            problem = "this loader has only its rank's share, which Accelerate would split again."
            raise DataError(f"{problem} With shard=True, {_WAY}.")
        if (frame.f_locals.get("num_processes") or 1) > 1:
            problem = "shard=True has no effect under Accelerate's prepare(), so every rank needs all the data."
            warn(f"{problem} To shard it, {_WAY}.")
