"""Handing the `Crop`s at the head of a loader's transforms to the gather, which then reads only their windows."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from gpuloader._gather.shaping import Shaping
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


def cropped_fields(crops: Iterable[tuple[str | int, int]], schema: Schema) -> dict[str, int]:
    """Return windows by stored field, given them by output. Whatever a `Crop` will itself refuse is left out."""
    outputs = ((output_at(schema.tree, key), length) for key, length in crops)
    return {
        output.field: length
        for output, length in outputs
        if output is not None and output.kind == "array" and output.geometry.leader == output.field
    }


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
