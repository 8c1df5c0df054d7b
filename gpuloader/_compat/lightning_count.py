"""Setting a resuming `Trainer`'s count of its epoch's batches to what the loader has left.

The `Trainer` restores that count from the checkpoint, and ends the epoch when the count reaches the loader's length.
Validation, the last optimizer step and the epoch's schedulers all wait for that. With other ranks or another batch
size, the length is another, and the old count means nothing. Tested by tests/frameworks/test_elastic.py.
"""

from typing import Any

from gpuloader._compat import callers
from gpuloader._errors import DataError


def batches_done(loop: Any) -> int:
    """Return how many batches of its epoch a fit loop takes to be done. If its last was done, that is all of them."""
    progress = loop.epoch_loop.batch_progress
    if not loop.restarting:
        return 0
    return int(loop.max_batches if progress.is_last_batch else progress.current.processed)


def can_recount(loop: Any, length: int | None, *, is_resized: bool) -> bool:
    """Tell whether a fit loop is resuming, and counts the batches of a loader that has this length.

    Raises:
        DataError: The epoch `is_resized`, and this Lightning does not tell where its checkpoint was written.
    """
    if loop is None or not loop.restarting or length is None or not isinstance(loop.max_batches, int):
        return False
    if not hasattr(loop, "restarted_mid_epoch"):
        if is_resized:
            raise DataError(
                "the checkpoint is from mid-epoch, with other ranks or another batch size, which Lightning's Trainer "
                "can follow from version 2.5 on. Upgrade Lightning, or resume with the settings as they were."
            )
        return False
    sets_the_pace = length == loop.max_batches or len(loop._combined_loader.flattened) == 1
    return sets_the_pace and callers.PREFETCHER.is_type_of(loop._data_fetcher)


def go_on(loop: Any, left: int) -> None:
    """Make a resuming fit loop end its epoch after `left` more batches."""
    _set_count(loop, loop.max_batches - left, is_last=False)


def end_epoch(loop: Any, *, is_resized: bool) -> None:
    """Make a resuming fit loop whose loader has finished an epoch give the loader's next epoch all its batches.

    An epoch that `is_resized` may have had batches to go at the checkpoint, and have none with the present settings.
    """
    epoch_loop, progress = loop.epoch_loop, loop.epoch_loop.batch_progress
    is_early = is_resized and not progress.is_last_batch
    is_open = (loop.restarted_mid_epoch or loop.restarted_on_epoch_end) and (is_resized or progress.current.ready)
    if not is_open or (progress.is_last_batch and epoch_loop.restarted_on_train_batch_end):
        _set_count(loop, 0, is_last=False)  # The loop has gone on to its next epoch.
        return
    if epoch_loop.restarted_on_train_batch_end:  # In that stage, the loop would take a full count for a new epoch.
        progress.increment_completed()
        epoch_loop.update_restart_stage()
    _set_count(loop, loop.max_batches, is_last=True)
    loop._data_fetcher.done = True  # Or the loop would take one batch more.
    if is_early and loop.restarted_mid_epoch:
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        validation = epoch_loop.val_loop  # The loop validates before any batch only if it was validating.
        validation.batch_progress.reset_on_run()
        validation._restart_stage = "restarted_mid_evaluation"


def _set_count(loop: Any, count: int, *, is_last: bool) -> None:
    progress = loop.epoch_loop.batch_progress
    completed = count - loop.epoch_loop.restarted_on_train_batch_end  # The loop then adds one.
    progress.current.load_state_dict({"ready": count, "started": count, "processed": count, "completed": completed})
    progress.is_last_batch = is_last
