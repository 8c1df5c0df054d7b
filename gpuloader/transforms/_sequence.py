"""Finding a sequence field in a batch, with its layout and its real steps."""

from typing import Any

import torch

from gpuloader._batch import Batch, Layout, TupleBatch
from gpuloader._errors import DataError
from gpuloader._kernels.description import windows_of
from gpuloader._pipeline.transforming import batch_info
from gpuloader._schema.outputs import layout_of
from gpuloader._schema.structure import BARE_NAME
from gpuloader._types import Ints


class SequenceField:
    """A field of floats with one ragged axis. `lead` is each sample's left padding, if its length does not tell."""

    def __init__(self, batch: Any, field: str | int, transform: str, as_gathered: bool) -> None:
        self._batch = batch
        self._holder, self._key = _locate(batch, field)
        tensor = batch if self._holder is None else self._holder[self._key]
        self.name = str(self._key if isinstance(field, int) else field)
        self.layout, self.lengths, self.lead = _measures(self._holder, self._key, self.name, transform, as_gathered)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise DataError(f"{transform} needs floats, but field {field!r} is {getattr(tensor, 'dtype', 'a list')}")
        self.tensor = tensor
        self.step_shape = tuple(size for axis, size in enumerate(tensor.shape) if axis not in self.layout[:2])

    def replaced(self, tensor: torch.Tensor) -> Any:
        """A batch like the one given, which is left as it was, with this tensor as the field."""
        return tensor if self._holder is None else _with(self._batch, self._holder, self._key, tensor)


def _locate(batch: Any, field: str | int) -> tuple[Any, Any]:
    """The innermost container of the field, and its key there."""
    if isinstance(batch, torch.Tensor):
        return None, BARE_NAME
    if isinstance(batch, TupleBatch) and isinstance(field, int):
        return batch, batch.keys()[field]
    inside = batch._inside(field) if isinstance(batch, Batch | TupleBatch) and field not in batch.keys() else None  # noqa: SIM118
    return (batch, field) if inside is None else _locate(*inside)


def _measures(
    holder: Any, key: Any, name: str, transform: str, as_gathered: bool
) -> tuple[Layout, torch.Tensor | Ints, Ints | None]:
    """The field's layout, lengths and left padding. Lengths in the batch win, as a transform may have changed them."""
    layout = holder._traits.layout(key) if isinstance(holder, Batch | TupleBatch) else Layout()
    info = batch_info()
    if layout.time_axis is None and info is not None and name in info.program.schema.specs:
        layout = layout_of(info.program.schema.specs[name])
    if layout.time_axis is None:
        raise DataError(
            f"{transform} needs {name!r} to be a sequence with one ragged axis, in a batch that gpuloader collated. "
            f"Give the dataset fields={{{name!r}: Field(axis=...)}}, and use no collate_fn. Outside a loader, pass the "
            "batch itself, and not a dict or a tensor taken from it."
        )
    in_batch = holder[layout.lengths] if layout.lengths and layout.lengths in holder.keys() else None  # noqa: SIM118
    # Until the user's code has had the batch, its lengths are those measured. They may be on a GPU, or not written yet.
    if in_batch is not None and not as_gathered:
        return layout, in_batch, None
    if info is None or name not in info.program.schema.measured:
        fix = "" if layout.lengths is False else f", or add '{name}_lengths' to the outputs"
        raise DataError(
            f"{transform} cannot tell which steps of {name!r} are real; run it as the loader's transform{fix}"
        )
    windows = windows_of(info.measures, info.program.sequence_of[name])
    return layout, windows.length.copy(), windows.lead if layout.lengths is False else None


def _with(batch: Any, holder: Any, key: Any, tensor: torch.Tensor) -> Any:
    if not isinstance(batch, Batch | TupleBatch):
        return {**batch, key: tensor} if batch is holder else batch
    return batch._map(
        lambda name, value: tensor if batch is holder and name == key else _with(value, holder, key, tensor)
    )
