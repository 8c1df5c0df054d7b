"""Accelerate's `prepare` deals a loader's batches out to the ranks itself, whoever has their samples.

Tested by tests/frameworks/test_sharding.py and tests/frameworks/test_hugging_face.py.
"""

from typing import Any

from gpuloader._errors import DataError, warn
from gpuloader._order.seeded import SeededOrder, rank_of

_WAY = "give the loader a DistributedSampler, call its set_epoch, and leave it out of prepare()"


def check_preparing(preparing: dict[str, Any], *, is_split: bool) -> None:
    """For a loader over data that was loaded with `shard=True`. It `is_split` if it has a `DistributedSampler`."""
    if is_split:
        problem = "this loader has only its rank's share, which Accelerate would split again."
        raise DataError(f"{problem} With shard=True, {_WAY}.")
    if (preparing["num_processes"] or 1) > 1:
        problem = "shard=True has no effect under Accelerate's prepare(), so every rank needs memory for all the data."
        warn(f"{problem} To shard it, {_WAY}.")


def multiple_to_deal(order: SeededOrder, sharding: dict[str, Any]) -> int:
    """What the number of batches must divide by, or else a `BatchSamplerShard` with these variables repeats some."""
    ranks = int(sharding["num_processes"])
    if ranks > 1 and rank_of(order)[1] > 1:
        raise DataError(
            "this loader's DistributedSampler gives it only its rank's share, which Accelerate would split again. "
            "Pass shuffle= in place of the sampler, or leave the loader out of prepare()."
        )
    order.agree_on_seed(sharding["process_index"], ranks)
    # Weighted draws repeat samples anyway.
    evens = sharding["even_batches"] and order.planner is not None and order.weighted is None and not order.drop_last
    return ranks if evens else 1
