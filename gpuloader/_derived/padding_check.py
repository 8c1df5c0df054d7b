"""Refusing a result of `map` that has no lengths, and so is stored whole, though its shape follows the padding."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo
from gpuloader._kernels.description import TALLEST, WIDTH, size_at
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column, Columns
from gpuloader._types import Ints


class PaddingCheck:
    """Batches of different padded lengths give such a result away. If all had one length, a trial batch is made."""

    def __init__(self, schema: Schema, columns: Columns) -> None:
        self._schema, self._columns = schema, columns
        self._shapes: dict[str, list[int]] = {}
        self._widths: dict[str, set[tuple[int, ...]]] = {}
        self._batch_size = 0

    def note(self, whole: Mapping[str, Any], info: BatchInfo, indices: Ints) -> None:
        """`whole` has the results of one batch that are no sequences."""
        self._batch_size = max(self._batch_size, len(indices))
        for name in (name for name in self._schema.measured if not self._schema.specs[name].packed):
            self._widths.setdefault(name, set()).add(self._widths_of(name, info))
        for name, value in whole.items():
            if getattr(value, "ndim", 0) > 1:
                self._compare(name, value)

    def finish(self, run: Callable[[Ints], tuple[Mapping[str, Any], BatchInfo]]) -> None:
        """`run` gives the results for some samples."""
        for field, widths in self._widths.items() if self._shapes else ():
            column, (width, *others) = self._columns[field], widths
            assert isinstance(column, Column)
            lengths = column.lengths().reshape(-1, len(width))
            if others or (lengths >= width).all():
                continue
            values: Mapping[str, Any] = {}
            trial_width = width
            if self._schema.specs[self._schema.specs[field].aligned_with or field].pad_to is None:
                with contextlib.suppress(
                    Exception
                ):  # The function need not work for a batch that it was not meant for.
                    values, info = run(np.full(self._batch_size, lengths.sum(axis=1).argmin()))
                    trial_width = self._widths_of(field, info)
            for name, shape in self._shapes.items():
                if trial_width != width and hasattr(values.get(name), "shape"):
                    self._compare(name, values[name])
                elif any(
                    shape.count(size) > column.shape.count(size) * (len(shape) < len(column.shape)) for size in width
                ):
                    raise DataError(
                        f"field {name!r} has samples of shape {shape}, and {field!r} is padded to {width[-1]}. "
                        f"If it is padded too, fn must give '{name}_lengths' beside it. "
                        "To store each row whole, give a list of them."
                    )

    def _compare(self, name: str, value: Any) -> None:
        shape = list(value.shape[1:])
        if shape != self._shapes.setdefault(name, shape):
            raise DataError(
                f"field {name!r} has samples of shape {shape} in one batch and {self._shapes[name]} in another. "
                f"If it is padded, fn must give '{name}_lengths' beside it."
            )

    def _widths_of(self, name: str, info: BatchInfo) -> tuple[int, ...]:
        sizes = (TALLEST, WIDTH)[-len(self._schema.specs[name].axes) :]
        return tuple(info.measures[0][size_at(info.program.sequence_of[name], size)] for size in sizes)
