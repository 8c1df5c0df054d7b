"""Setting a resuming `Trainer`'s counts of epochs and batches to what the loader has left.

The `Trainer` restores its count of batches from the checkpoint, and ends the epoch when that reaches the loader's
length. Validation, the last optimizer step and the epoch's schedulers all wait for that. With other ranks or another
batch size, the length is another, and the old count means nothing. And it counts an epoch that was stopped early as
whole, so it would skip the rest. Tested by tests/frameworks/test_elastic.py and test_resume.py.
"""

import sys
from typing import Any

from gpuloader._compat import callers
from gpuloader._errors import DataError, warn


def reopen_stopped_epoch(loop: Any, *, has_loaded: bool) -> None:
    """Make a fit loop go on with an epoch that `max_time`, `max_steps` or `should_stop` ended before its last batch.

    Args:
        has_loaded: Whether the loop has given the loaders their states already.
    """
    # If `estimated_stepping_batches` is read, the loaders are set up before the loop has its part of the checkpoint.
    if saved := loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop"):
        epochs, batches = saved["epoch_progress"], saved["epoch_loop.batch_progress"]
        states = saved["state_dict"].get("combined_loader")
    else:
        epochs, batches = loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress.state_dict()
        states = loop._combined_loader_states_to_load
    current, done = epochs["current"], batches["current"]
    was_stopped = not batches["is_last_batch"] and done["completed"] == done["processed"] > 0
    if not (
        was_stopped and current["ready"] == current["processed"] and _stay_in_step(loop) and (states or has_loaded)
    ):
        return
    try:
        if states:
            loop._combined_loader._load_state_dicts(states)
    except DataError:
        warn("the checkpoint's last epoch was stopped early, but the loader has changed, so the next epoch begins")
        return
    for stage in ("processed", "completed"):
        excess = current[stage] - (current["ready"] - 1)
        current[stage] -= excess
        epochs["total"][stage] -= excess
    if not saved:
        loop.epoch_progress.load_state_dict(epochs)
        loop.restarting = True
        loop._load_combined_loader_states()


def is_saving_a_failed_step() -> bool:
    """Tell whether a `Trainer` is writing a checkpoint because the step of its last batch raised an exception."""
    if (saving := callers.SAVE_LOOP.running()) is None or sys.exc_info()[1] is None:
        return False
    current = saving["self"].epoch_loop.batch_progress.current
    return bool(current.ready > current.processed) and _stay_in_step(saving["self"])


def _stay_in_step(loop: Any) -> bool:
    """Tell whether all of a fit loop's loaders have a state, and give a batch for each step."""
    loaders = loop._combined_loader.flattened
    gives_none = len(loaders) > 1 and loop._combined_loader._mode == "max_size"
    return not gives_none and all(hasattr(loader, "load_state_dict") for loader in loaders)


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
    is_open = (loop.restarted_mid_epoch or loop.restarted_on_epoch_end) and (is_resized or progress.current.processed)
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
