"""Following the seed and the epoch of Hugging Face's `Trainer`.

It gives the loader of an overridden `get_train_dataloader` no seed. To resume, it wraps the batch sampler so deeply
that its own `set_epoch` is lost, and epoch 0's order would come again. Tested by tests/frameworks/test_hf_trainer.py.
"""

import dataclasses
from typing import Any

from gpuloader._compat import callers
from gpuloader._errors import DataError
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder, share_of
from gpuloader._pipeline.options import Options


def with_seed(options: Options) -> Options:
    """Return the options with the `Trainer`'s seed, if they have none and a `Trainer` is asking for its loader."""
    training = callers.TRAIN.running()
    if training is None or "train_dataloader" in training or options.seed is not None:
        return options
    return dataclasses.replace(options, seed=_seed_of(training["args"]))


def follow(batch_sampler: Any, order: SeededOrder, options: Options, *, is_dealt: bool) -> int | None:
    """Return the epoch of the `Trainer` that trains on a batch sampler, or None if none does.

    The order takes the `Trainer`'s seed if it has none. `is_dealt` says that Accelerate splits the batches.
    """
    training = callers.TRAIN.running() or {}
    if not _wraps(training.get("train_dataloader"), batch_sampler) or "epoch" not in training:
        return None
    trainer, args = training["self"], training["args"]
    if options.reuse_buffers:
        raise DataError(
            "reuse_buffers=True cannot serve Hugging Face's Trainer: it takes all the batches of a step before it uses "
            "the first, and each would overwrite the one before. Drop reuse_buffers."
        )
    # Ranks that hold parts of one model rightly take the same batches.
    ranks = trainer.get_total_train_batch_size(args) // (trainer._train_batch_size * args.gradient_accumulation_steps)
    is_unsplit = order.weighted is not None or (share_of(order.sampler) and not hasattr(order.sampler, "rank"))
    if ranks > 1 and is_unsplit and not is_dealt:
        raise DataError(
            f"nothing splits this loader's batches among the Trainer's {ranks} processes. Have get_train_dataloader "
            "return self.accelerator.prepare(loader). If each process has a dataset of its own, say so with "
            "sampler=DistributedSampler(data, num_replicas=1, rank=0)."
        )
    if isinstance(seed := order.seed, DefaultSeed) and seed.source != "state":  # The loader is older than `train()`.
        seed.value, seed.is_agreed = _seed_of(args), True
    return int(training["epoch"])


def refuse_gathering(batch_sampler: Any, options: Options, step_size: int) -> None:
    """Refuse batches by length whose sizes may differ between ranks, if the `Trainer` would gather predictions.

    `step_size` is the batch size times the number of ranks.
    """
    evaluation = callers.EVALUATE.running() or {}
    if not _wraps(evaluation.get("dataloader"), batch_sampler) or evaluation["prediction_loss_only"]:
        return
    if options.given(("max_tokens", "num_shapes", "row_length")) or len(evaluation["dataloader"].dataset) % step_size:
        raise DataError(
            "on several processes, the Trainer can gather predictions only from batches of one size, and batches by "
            "length or in rows may differ. For compute_metrics and predict, give the evaluation loader a plain "
            "batch_size, with no row_length, max_tokens, bucket_by or num_shapes."
        )


def _wraps(wrapper: Any, batch_sampler: Any) -> bool:
    while wrapper is not None and wrapper is not batch_sampler:
        wrapper = getattr(wrapper, "batch_sampler", None)
    return wrapper is not None


def _seed_of(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)
