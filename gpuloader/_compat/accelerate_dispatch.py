"""Accelerate's dispatcher, which it uses for iterable datasets, slices every tensor of a batch on its first axis.

That cuts time-major fields, packed fields and rows, so it is refused: by `prepare` if it takes our loader apart, and
otherwise when the dispatcher first calls our collate. Tested by tests/frameworks/test_hugging_face.py.
"""

from typing import Any

from gpuloader._compat import callers
from gpuloader._errors import DataError
from gpuloader._schema.structure import BARE_NAME

_FIX = "Pass Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"


def refuse_preparing(preparing: dict[str, Any], names: list[Any], *, in_rows: bool) -> None:
    """Raise if `prepare`, which has these variables, is making a dispatcher that would cut the batches."""
    if not preparing["dispatch_batches"] or preparing.get("slice_fn_for_dispatch") is not None:
        return
    if in_rows:
        raise DataError(
            "with row_length, a batch has more samples than rows, and Accelerate's dispatcher would cut it, since it "
            f"slices each tensor on its first axis. {_FIX}."
        )
    _refuse(names, preparing["num_processes"])


def refuse_fetching(names: list[Any]) -> None:
    """Raise if a dispatcher is starting a worker or waiting for a batch. A forked worker has it on its stack too."""
    dispatching = callers.DISPATCH.running()
    # A slice function of the user's may know the layout.
    if dispatching is not None and dispatching["self"].slice_fn in callers.SLICE_TENSORS.found():
        _refuse(names, dispatching["self"].state.num_processes)


def _refuse(names: list[Any], num_processes: int | None) -> None:
    if names and not (names == [BARE_NAME] and num_processes == 1):  # A batch that is one tensor is its own slice.
        raise DataError(
            f"field {names[0]!r} is time-major or packed, and Accelerate's dispatcher would cut it, since it "
            f"slices each tensor on its first axis. {_FIX}, or keep the field batch-first."
        )
