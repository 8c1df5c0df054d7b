"""Padding labels with the value that losses ignore, since 0 is a class and a pad token is a token."""

import dataclasses
from collections.abc import Mapping

from gpuloader._dtypes import is_integer, short_name
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._schema import casts
from gpuloader._schema.outputs import Output, Tree, walk, with_leaves
from gpuloader._schema.spec import Spec

IGNORED = -100
"""The default `ignore_index` of torch's and Hugging Face's losses."""


def padded(tree: Tree, fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> tuple[Tree, dict[str, Spec]]:
    """Return the tree and specs with labels padded with `IGNORED`. Unsigned labels are left for `check` to refuse."""
    specs, padded_labels = dict(specs), dict[Output, Output]()
    for name, (labels, others) in _labels(tree, fields, specs).items():
        if (bits := casts.element(IGNORED, specs[name].dtype)) is None:
            continue
        if not others:
            specs[name] = dataclasses.replace(specs[name], pad_value=bits)
        for output in labels:
            geometry = output.geometry._replace(pad_value=repr(IGNORED)) if output.geometry.field else output.geometry
            padded_labels[output] = dataclasses.replace(output, geometry=geometry, pad_value=bits if others else None)
    if padded_labels:
        tree = with_leaves(tree, lambda output: padded_labels.get(output, output))
    return tree, specs


def check(tree: Tree, fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> None:
    """Refuse labels whose dtype cannot hold `IGNORED`."""
    for name, (_, others) in _labels(tree, fields, specs).items():
        spec = specs[name]
        if not spec.dtype.is_signed:
            narrow = f", storage_dtype={spec.storage_dtype}" * (spec.storage_dtype.itemsize < 8)
            raise DataError(
                f"field {name!r} is delivered as labels, which are padded with {IGNORED}, but {short_name(spec.dtype)} "
                f"cannot hold that. Pass fields={{{name!r}: Field(dtype=torch.int64{narrow})}}"
                + ("." if others else ", or give it the pad_value that your loss ignores.")
            )


def _labels(
    tree: Tree, fields: Mapping[str, Field], specs: Mapping[str, Spec]
) -> dict[str, tuple[list[Output], list[Output]]]:
    """Return, for each field that needs `IGNORED`, its outputs that are labels and its other copies."""
    found, arrays = {}, [output for output in walk(tree) if output.kind == "array"]
    for name, spec in specs.items():
        if not spec.axes or spec.packed or not is_integer(spec.dtype):
            continue
        copies = [output for output in arrays if output.field == name]
        labels = [output for output in copies if _is_named_labels(output.name)] or copies * _is_named_labels(name)
        others = [output for output in copies if output not in labels]
        # The pad_value of a field of tokens is for the tokens, not for their copy.
        if labels and (fields[name].pad_value is None or (others and not _is_named_labels(name))):
            found[name] = labels, others
    return found


def _is_named_labels(name: str) -> bool:
    return name.rpartition(".")[2] == "labels"
