"""Accelerate's dispatcher, which it uses for iterable datasets, slices every tensor of a batch on its first axis.

That cuts time-major and packed fields, so it is refused as `prepare` takes our loader apart. If the dispatcher calls
our collate in some other way, it only warns, since the caller may yet change the layout.
Tested by tests/frameworks/test_hugging_face.py.
"""

import sys
from typing import Any

from gpuloader._compat.callers import callers
from gpuloader._errors import DataError, warn
from gpuloader._schema.structure import BARE_NAME


def refuse_preparing(names: list[Any]) -> None:
    """Raise if Accelerate is making a dispatcher, which would cut the fields of these names."""
    for frame in callers("prepare_data_loader"):
        if frame.f_locals.get("dispatch_batches") and (problem := _problem(names, frame.f_locals.get("num_processes"))):
            raise DataError(problem)


def warn_of_fetching(names: list[Any]) -> None:
    """Warn if a dispatcher is waiting for this batch. A forked worker has it on its stack too."""
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return
    for frame in callers("__iter__"):
        if frame.f_code is module.DataLoaderDispatcher.__iter__.__code__:
            dispatcher = frame.f_locals["self"]
            stock = dispatcher.slice_fn is module.slice_tensors  # One of the user's may know the layout.
            if stock and (problem := _problem(names, dispatcher.state.num_processes)):
                warn(problem)


def _problem(names: list[Any], num_processes: int | None) -> str | None:
    if names == [BARE_NAME] and num_processes == 1:
        return None  # A batch that is one tensor is its own slice.
    return (
        f"field {names[0]!r} is time-major or packed, and Accelerate's dispatcher would cut it, since it "
        "slices each tensor on its first axis. Pass Accelerator(dataloader_config=DataLoaderConfiguration("
        "dispatch_batches=False)), or keep the field batch-first."
    )
