"""Accelerate's dispatcher, which it uses for iterable datasets, slices every tensor of a batch on its first axis.

That cuts time-major and packed fields, so it is refused as `prepare` takes the loader apart. Tested by
tests/frameworks/test_hugging_face.py.
"""

from typing import Any

from gpuloader._compat.callers import callers
from gpuloader._compat.rebuilding import CollateFn
from gpuloader._errors import DataError
from gpuloader._schema.structure import BARE_NAME


class GuardedCollateFn:
    """A loader's `collate_fn` attribute. Reading it is the only sign that Accelerate gives."""

    def __set__(self, loader: Any, collate_fn: Any) -> None:
        vars(loader)["collate_fn"] = collate_fn

    def __get__(self, loader: Any, owner: type) -> Any:
        if loader is None:
            return self
        collate_fn = vars(loader)["collate_fn"]
        if isinstance(collate_fn, CollateFn):
            fields = collate_fn.collation.collator.fields
            if cut := [
                name for name, field in fields.items() if field.batch_first is False or field.layout == "packed"
            ]:
                _refuse_dispatch(cut)
        return collate_fn


def _refuse_dispatch(names: list[Any]) -> None:
    for frame in callers("prepare_data_loader"):
        if frame.f_locals.get("dispatch_batches"):
            if names == [BARE_NAME] and frame.f_locals.get("num_processes") == 1:
                return  # A batch that is one tensor is its own slice.
            raise DataError(
                f"field {names[0]!r} is time-major or packed, and Accelerate's dispatcher would cut it, since it "
                "slices each tensor on its first axis. Pass Accelerator(dataloader_config=DataLoaderConfiguration("
                "dispatch_batches=False)), or keep the field batch-first."
            )
