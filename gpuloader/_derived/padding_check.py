"""Refusing a result of `map` that has no lengths, and so is stored whole, though its shape follows the padding."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo
from gpuloader._kernels.description import TALLEST, WIDTH, size_at
from gpuloader._schema.outputs import with_geometries
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Column, Columns
from gpuloader._types import Ints

Run: TypeAlias = Callable[[Schema, Ints], tuple[Mapping[str, Any], BatchInfo]]
"""Gives the function's results for some samples, which are padded as the schema says."""


class PaddingCheck:
    """Notices a result whose shape changes with the batch's padding. If that never varied, it tries another."""

    def __init__(self, schema: Schema, columns: Columns) -> None:
        self._schema, self._columns = schema, columns
        self._shapes: dict[str, list[int]] = {}
        self._widths: dict[str, set[tuple[int, ...]]] = {}
        self._batch_size = 0

    def note(self, whole: Mapping[str, Any], info: BatchInfo, indices: Ints) -> None:
        """Record the shapes in `whole`, which has the results of one batch that are not sequences."""
        self._batch_size = max(self._batch_size, len(indices))
        for name in (name for name in self._schema.measured if not self._schema.specs[name].packed):
            self._widths.setdefault(name, set()).add(self._widths_of(name, info))
        for name, value in whole.items():
            if getattr(value, "ndim", 0) > 1:
                self._compare(name, value)

    def finish(self, run: Run) -> None:
        for field, widths in self._widths.items() if self._shapes else ():
            column, (width, *others) = self._columns[field], widths
            assert isinstance(column, Column)
            lengths = column.lengths().reshape(-1, len(width))
            if others or (lengths >= width).all():
                continue
            values = self._trial(run, np.full(self._batch_size, lengths.sum(axis=1).argmin()), field, width)
            for name, shape in self._shapes.items():
                if hasattr(values.get(name), "shape"):
                    self._compare(name, values[name])
                elif any(
                    shape.count(size) > column.shape.count(size) * (len(shape) < len(column.shape)) for size in width
                ):
                    raise DataError(
                        f"field {name!r} has samples of shape {shape}, and {field!r} is padded to {width[-1]}. "
                        f"If it is padded too, fn must give '{name}_lengths' beside it. "
                        "To store each sample whole, give a list of them."
                    )

    def _trial(self, run: Run, indices: Ints, field: str, width: tuple[int, ...]) -> Mapping[str, Any]:
        """Return the results for a narrower batch, or nothing if the function takes no such batch.

        A wider batch is never tried, as an index beyond a model's table of positions would leave a GPU unusable.
        """
        common = {name: math.gcd(*min(widths)) for name, widths in self._widths.items()}
        halves = {name: size // 2 for name, size in common.items() if size and size % 2 == 0}
        own = {name: spec.pad_to_multiple for name, spec in self._schema.specs.items()}
        for multiples in ({}, own, halves) if max(own.values()) > 1 else ({}, halves):
            with contextlib.suppress(Exception):  # The function need not work for a batch that it was not meant for.
                values, info = run(_padded_to_multiples(self._schema, multiples), indices)
                if self._widths_of(field, info) != width:
                    return values
        return {}

    def _compare(self, name: str, value: Any) -> None:
        shape = list(value.shape[1:])
        if shape != self._shapes.setdefault(name, shape):
            raise DataError(
                f"field {name!r} has samples of shape {shape} in one batch and {self._shapes[name]} in another. "
                f"If it is padded, fn must give '{name}_lengths' beside it. "
                "To store each sample whole, give a list of them."
            )

    def _widths_of(self, name: str, info: BatchInfo) -> tuple[int, ...]:
        sizes = (TALLEST, WIDTH)[-len(self._schema.specs[name].axes) :]
        return tuple(info.measures[0][size_at(info.program.sequence_of[name], size)] for size in sizes)


def _padded_to_multiples(schema: Schema, multiples: Mapping[Any, int]) -> Schema:
    """Return the schema with these multiples, or else 1, in place of its `pad_to` and `pad_to_multiple`."""

    def options(name: Any) -> dict[str, Any]:
        is_free = name in schema.specs and schema.specs[name].aligned_with is None
        return {"pad_to": None, "pad_to_multiple": multiples.get(name, 1) if is_free else 1}

    specs = {name: dataclasses.replace(spec, **options(name)) for name, spec in schema.specs.items()}
    tree = with_geometries(schema.tree, lambda geometry: geometry._replace(**options(geometry.leader)))
    return dataclasses.replace(schema, specs=specs, tree=tree)
