"""Turning `--dtype`, `--storage-dtype` and `--axis` into a `Field` for each of a source's fields."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from gpuloader import DataError, Field
from gpuloader._dtypes import is_pcm
from gpuloader._errors import BadSample, unknown_name
from gpuloader._schema import casts, leaves, structure
from gpuloader._tools.cli.options import FIELDS


def fields_of(source: Any, arguments: argparse.Namespace, part: range | None = None) -> dict[str, Field]:
    """Return the fields that the flags ask for. Sample 0 tells which arrays a flag that names no field is for.

    A ragged array that comes with its own `<name>_lengths` adds none. All parts must get the same fields, so a
    `part` goes by its own first sample only if no flag depends on that.
    """
    given = {option: flag.value_in(arguments) or [] for option, flag in FIELDS.items()}
    unnamed = any(field is None for each in given.values() for field, _ in each)
    first = part[0] if part and not unnamed else 0
    while part and first < part[0] and source._options.skip_bad and _is_bad(source, source._row(first)):
        first += 1  # It belongs to another part, which leaves it out.
    sample = source[first]
    tree = structure.infer(sample)
    values = dict(zip(tree.leaf_names(), tree.flatten(sample, 0, []), strict=True))
    arrays = {name: dtype for name, value in values.items() if (dtype := _dtype_of_array(value))}
    options: dict[str, dict[str, Any]] = {name: {} for name in values}
    for option, each in given.items():
        for field, value in sorted(each, key=lambda pair: pair[0] is not None):
            if field is not None and field not in values:
                raise argparse.ArgumentError(None, f"{FIELDS[option].name}: {unknown_name('field', field, values)}")
            for name in _suited(option, value, arrays) if field is None else [field]:
                options[name][option] = value
        arrays = {name: options[name].get("dtype", dtype) for name, dtype in arrays.items()}
    for name in (name for name in arrays if f"{name}_lengths" in values):
        # Only a ragged array may be given `lengths`, since that option would make a sequence of a padded one.
        if "axis" in options[name]:
            options[name]["lengths"] = False
        elif shapes := _two_shapes(source, tree, name):
            options[name]["lengths"] = False
            axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if sizes[0] != sizes[1]]
            if part and len(axes) == 1 and len(shapes[0]) == len(shapes[1]):  # A part's samples may be equally long.
                options[name]["axis"] = axes[0]
    return {name: Field(**each) for name, each in options.items() if each}


def _is_bad(source: Any, row: int) -> bool:
    return bool(source._check(range(row, row + 1)).skipped)


def _two_shapes(source: Any, tree: structure.Node, name: str) -> list[tuple[int, ...]]:
    """Read samples until two have different shapes in this field, and return those, or nothing if none do."""
    position, shapes = list(tree.leaf_names()).index(name), set()
    for index in range(len(source)):
        with contextlib.suppress(DataError, leaves.BadValue, BadSample):  # Reading reports it, with the sample's name.
            if (found := leaves.as_array(tree.flatten(source[index], index, [])[position])) is not None:
                shapes.add(tuple(found.bits.shape))
        if len(shapes) > 1:
            return list(shapes)
    return []


def _dtype_of_array(value: Any) -> torch.dtype | None:
    """Return an array's dtype. A single number counts as no array, since it is small and may need every bit."""
    try:
        found = leaves.as_array(value)
    except leaves.BadValue:  # Reading reports it, with the sample's name.
        return None
    return found.dtype if found is not None and found.bits.ndim else None


def _suited(option: str, value: Any, arrays: Mapping[str, torch.dtype]) -> list[str]:
    """Return the arrays that a flag is for if it names no field, or raise `DataError` if there are none."""

    def suits(dtype: torch.dtype) -> bool:
        if option == "dtype":
            return _kind(dtype) == _kind(value)
        return option == "axis" or casts.is_narrower(value, dtype)

    if suited := [name for name, dtype in arrays.items() if suits(dtype)]:
        return suited
    found = ", ".join(f"{name!r} is {dtype}" for name, dtype in arrays.items()) or "there are none"
    fix = "Choose another, or name a field."
    if option == "storage_dtype" and any(is_pcm(value, dtype) for dtype in arrays.values()):
        fix = "To store floats as 16-bit audio, name the field: --storage-dtype FIELD=int16."
    raise DataError(f"{FIELDS[option].name} {value} suits none of the arrays: {found}. {fix}")


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool
