"""What a built-in transform needs to know of a field in a batch: its axes, its real steps, and random numbers."""

from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._batch import Batch, Layout, TupleBatch
from gpuloader._errors import DataError
from gpuloader._gather.request import NO_INFO
from gpuloader._pipeline.transforming import running
from gpuloader._schema.outputs import layout_of
from gpuloader._schema.structure import BARE_NAME


def generator() -> np.random.Generator:
    """Inside a loader, a function of the batch's seed, epoch and position. Elsewhere, seeded by torch."""
    if (context := running.get()) is None:
        return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
    return next(context[1])


class SequenceField:
    """One sequence field, seen as `[B, T, ...]` if it is padded and as `[1, total, ...]` if it is packed."""

    def __init__(self, batch: Any, field: str | int, transform: str) -> None:
        self._batch = batch
        self._holder, self._key = _locate(batch, field)
        tensor = batch if self._holder is None else self._holder[self._key]
        name = self._key if isinstance(field, int) else field
        self._layout, lengths, lead = _measures(self._holder, self._key, str(name), transform)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise DataError(f"{transform} needs floats, but field {field!r} is {getattr(tensor, 'dtype', 'a list')}")

        self.packed = self._layout.batch_axis is None
        time_axis = self._layout.time_axis or 0
        self._axes = (0, time_axis + 1) if self._layout.batch_axis is None else (self._layout.batch_axis, time_axis)
        self.values = (tensor[None] if self.packed else tensor).movedim(self._axes, (0, 1))
        self.lengths = _runtime.move(lengths, tensor.device)
        """int64 `[B]`, on the field's device."""
        width = self.values.shape[1]
        self.step = torch.arange(width, device=tensor.device)[None]
        """Each step's number within its sample. Padding has numbers outside `[0, length)`."""
        if self.packed:
            self._owner = torch.repeat_interleave(self.lengths, output_size=width)
            self.step = self.step - self.spread(self.lengths.cumsum(0) - self.lengths)
        elif self._layout.left:
            self.step = self.step - self.spread(
                width - self.lengths if lead is None else _runtime.send(lead, tensor.device)
            )
        self.real = self.per_step((self.step >= 0) & (self.step < self.spread(self.lengths)))

    def spread(self, per_sample: torch.Tensor) -> torch.Tensor:
        """`[B, ...]` as a tensor that broadcasts against `[B, T, ...]`."""
        return per_sample[self._owner][None] if self.packed else per_sample[:, None]

    def per_step(self, flags: torch.Tensor) -> torch.Tensor:
        """`[B, T]` as a tensor that broadcasts against the values."""
        return flags[(..., *[None] * (self.values.ndim - 2))]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """`[B, ...]`: each sample's sum over its real steps."""
        if self.packed:
            return values.new_zeros((len(self.lengths), *values.shape[2:])).index_add_(0, self._owner, values[0])
        return torch.where(self.real, values, 0).sum(1)

    def replaced(self, values: torch.Tensor) -> Any:
        """A batch like the one given, which is left as it was, with these values in the field."""
        tensor = values.movedim((0, 1), self._axes)
        tensor = (tensor[0] if self.packed else tensor).contiguous()
        return tensor if self._holder is None else _with(self._batch, self._holder, self._key, tensor)


def _locate(batch: Any, field: str | int) -> tuple[Any, Any]:
    """The innermost container of the field, and its key there."""
    if isinstance(batch, torch.Tensor):
        return None, BARE_NAME
    if isinstance(batch, TupleBatch) and isinstance(field, int):
        return batch, batch.keys()[field]
    inside = batch._inside(field) if isinstance(batch, Batch | TupleBatch) and field not in batch.keys() else None  # noqa: SIM118
    return (batch, field) if inside is None else _locate(*inside)


def _measures(holder: Any, key: Any, name: str, transform: str) -> tuple[Layout, torch.Tensor, Any]:
    """The field's layout, lengths and left padding. Lengths in the batch win, as a transform may have changed them."""
    layout = holder._traits.layout(key) if isinstance(holder, Batch | TupleBatch) else Layout()
    info = NO_INFO if (context := running.get()) is None else context[0]
    windows, spec = info.windows.get(name), info.specs.get(name)
    if layout.time_axis is None and spec is not None:
        layout = layout_of(spec)
    if layout.time_axis is None:
        raise DataError(
            f"{transform} needs {name!r} to be a sequence with one ragged axis, in a batch that gpuloader collated. "
            f"Pass fields={{{name!r}: Field(axis=...)}}, and no collate_fn."
        )
    lead = windows.lead if windows is not None and layout.lengths is False else None
    if layout.lengths and layout.lengths in holder.keys():  # noqa: SIM118
        return layout, holder[layout.lengths], lead
    if windows is None or windows.length is None:
        fix = "" if layout.lengths is False else f", or add '{name}_lengths' to the outputs"
        raise DataError(
            f"{transform} cannot tell which steps of {name!r} are real; run it as the loader's transform{fix}"
        )
    return layout, torch.from_numpy(windows.length), lead


def _with(batch: Any, holder: Any, key: Any, tensor: torch.Tensor) -> Any:
    if not isinstance(batch, Batch | TupleBatch):
        return {**batch, key: tensor} if batch is holder else batch
    return batch._map(
        lambda name, value: tensor if batch is holder and name == key else _with(value, holder, key, tensor)
    )
