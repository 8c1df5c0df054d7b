"""What Accelerate's loaders would get wrong, and is therefore refused.

Its dispatcher, which it uses for iterable datasets, slices every tensor of a batch on its first axis. That cuts
time-major fields, packed fields and rows. Its `BatchSamplerShard` deals batches out to the ranks, whichever rank has
their samples. Tested by tests/frameworks/test_hugging_face.py and tests/frameworks/test_sharding.py.
"""

from typing import Any

from gpuloader._compat import callers
from gpuloader._errors import DataError, warn
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._schema.structure import BARE_NAME

RESUMING_ADVICE = (
    "Count epochs and batches yourself, and resume with prepared.set_epoch(epoch) and "
    "accelerator.skip_first_batches(prepared, batches), on as many processes and with the same batch size. To change "
    "those in mid-epoch, give the loader a seed and a DistributedSampler, and leave it out of prepare()."
)
_DISPATCH_ADVICE = "Pass Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"
_SHARDING_ADVICE = "give the loader a DistributedSampler, call its set_epoch, and leave it out of prepare()"


def check_new_dispatcher(preparing: dict[str, Any], not_batch_first: list[Any], *, in_rows: bool) -> None:
    """Raise if `prepare`, whose local variables are `preparing`, is making a dispatcher that would cut the batches."""
    if not preparing["dispatch_batches"] or preparing.get("slice_fn_for_dispatch") is not None:
        return
    if in_rows:
        raise DataError(
            "with row_length, a batch has more samples than rows, and Accelerate's dispatcher would cut it, since it "
            f"slices each tensor on its first axis. {_DISPATCH_ADVICE}."
        )
    _refuse_cutting(not_batch_first, preparing["num_processes"])


def check_running_dispatcher(not_batch_first: list[Any]) -> None:
    """Raise if a dispatcher that would cut these fields is starting a worker or waiting for a batch.

    A forked worker also has the dispatcher on its stack. A slice function of the user's may know the layout.
    """
    dispatching = callers.DISPATCH.running() if not_batch_first else None
    if dispatching is not None and dispatching["self"].slice_fn in callers.SLICE_TENSORS.found():
        _refuse_cutting(not_batch_first, dispatching["self"].state.num_processes)


def _refuse_cutting(names: list[Any], num_processes: int | None) -> None:
    if names and not (names == [BARE_NAME] and num_processes == 1):  # A batch that is one tensor is its own slice.
        raise DataError(
            f"field {names[0]!r} is time-major or packed, and Accelerate's dispatcher would cut it, since it "
            f"slices each tensor on its first axis. {_DISPATCH_ADVICE}, or keep the field batch-first."
        )


def check_sharded_data(preparing: dict[str, Any], *, is_split: bool) -> None:
    """Check `prepare` of a loader over data with `shard=True`. `is_split`: the loader has only its rank's share."""
    if is_split:
        problem = "this loader has only its rank's share, which Accelerate would split again."
        raise DataError(f"{problem} With shard=True, {_SHARDING_ADVICE}.")
    if (preparing["num_processes"] or 1) > 1:
        problem = "shard=True has no effect under Accelerate's prepare(), so every rank needs memory for all the data."
        warn(f"{problem} To shard it, {_SHARDING_ADVICE}.")


def multiple_to_deal(order: SeededOrder, dealing: dict[str, Any]) -> int:
    """Return what the number of batches must divide by, so that a `BatchSamplerShard` repeats none of them.

    `dealing` is the local variables of that class's constructor. The ranks also agree on the order's seed here.
    """
    ranks = int(dealing["num_processes"])
    if ranks > 1 and rank_of(order)[1] > 1:
        raise DataError(
            "this loader's DistributedSampler gives it only its rank's share, which Accelerate would split again. "
            "Pass shuffle= in place of the sampler, or leave the loader out of prepare()."
        )
    order.agree_on_seed(dealing["process_index"], ranks)
    # Weighted draws repeat samples anyway.
    evens = dealing["even_batches"] and order.planner is not None and order.weighted is None and not order.drop_last
    return ranks if evens else 1
