"""Handing the `Crop`s at the head of a loader's transforms to the gather, which then reads only their windows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpuloader._gather.shaping import Shaping
from gpuloader._ops.op import Op
from gpuloader._pipeline.transforming import leading_ops
from gpuloader._schema import declared
from gpuloader._schema.outputs import Outputs, by_batch_name, output_at
from gpuloader._schema.schema import Schema


def with_leading_crops(
    shaping: Shaping, transforms: tuple[Any, ...], schema: Schema | None, outputs: Outputs | None
) -> tuple[Shaping, tuple[Any, ...]]:
    """Return the shaping with those crops, and the transforms that are left. A stream has `outputs`, and no schema."""
    crop, places, unfinished, taken = dict(shaping.crop), {}, [], 0
    for op in leading_ops(transforms):
        if (window := op._as_window) is None or (field := _field_behind(op.field, schema, outputs)) is None:
            break
        # The gather crops a field once. In a stream, a position may stand for any name.
        if any(key == field or (type(key) is not type(field) and _may_be(key, field, schema)) for key in crop):
            break
        crop[field], taken = window.length, taken + 1
        if window.place is not None:
            places[field] = window.place
        if not window.is_all:
            unfinished.append(op)
    return dataclasses.replace(shaping, crop=crop, places=places), (*unfinished, *transforms[taken:])


def crops_among(ops: Sequence[Op], schema: Schema) -> dict[str, int]:
    """Return the window of each stored field that one of the ops crops."""
    windows = {_field_behind(op.field, schema, None): op._as_window.length for op in ops if op._as_window}
    return {field: length for field, length in windows.items() if isinstance(field, str)}


def _field_behind(key: str | int, schema: Schema | None, outputs: Outputs | None) -> str | int | None:
    """Return the field that a batch holds under a name or position, or None if that cannot be told."""
    if schema is not None:
        output = output_at(schema.tree, key)
        return output.field if output is not None and output.kind == "array" else None
    if outputs is None:
        return key
    names = by_batch_name(outputs)
    return names.get(declared.name_at(key, tuple(names)))


def _may_be(key: Any, field: Any, schema: Schema | None) -> bool:
    return schema is None or declared.leaf_named(key, schema.structure) == field
