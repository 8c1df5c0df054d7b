"""Making the schema of finished columns, with the checks that need every sample's length."""

from collections.abc import Mapping

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import BadSample
from gpuloader._field import Field
from gpuloader._schema import labels
from gpuloader._schema import twins as twins_
from gpuloader._schema.outputs import Outputs, check_names
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import ALIGNMENT_SLACK, RAGGED, Spec, default_targets
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, Columns


def schema_of(
    structure: Node,
    fields: Mapping[str, Field],
    columns: Columns,
    outputs: Outputs | None,
    device: torch.device | None,
    like: Schema | None = None,
    twins: twins_.Twins | None = None,
) -> Schema:
    """Return the schema of `columns`. Raises `BadSample` for a sample that does not fit the fields.

    Fields that `like` has go to the devices they go to there, wherever these columns came from.
    `twins` must be given if the columns do not hold all the samples.
    """
    arrays = {name: column for name, column in columns.items() if isinstance(column, Column)}
    for name in arrays:
        for named in (fields[name].device, fields[name].lengths_device):
            if named not in (None, "same"):
                _runtime.existing_device(named, f"field {name!r}")
    targets = default_targets({name: column.origin for name, column in arrays.items()}, device)
    if like is not None:
        targets.update({name: spec.target for name, spec in like.specs.items()})
    types = {name: column.array_type for name, column in arrays.items()}
    if twins is None:
        twins = twins_in(fields, arrays)
    else:
        twins = twins_.among(twins, [name for name, each in types.items() if each.shape.count(RAGGED) == 1])
    schema = Schema.of(structure, fields, types, targets, outputs, device, twins)
    check_lengths(schema.specs, arrays)
    labels.check(schema.tree, fields, schema.specs)
    twins_.check_sides(twins, fields)
    check_names(schema.tree)
    return schema


def twins_in(fields: Mapping[str, Field], columns: Columns) -> twins_.Twins:
    arrays = ((name, column) for name, column in columns.items() if isinstance(column, Column))
    offsets = {name: each.offsets for name, each in arrays if each.offsets is not None and each.sizes is None}
    return twins_.find(fields, {name: offsets[name] for name in fields if name in offsets})


def check_lengths(specs: Mapping[str, Spec], columns: Mapping[str, Column]) -> None:
    """Raise `BadSample` if a sample would have to be cut to fit `pad_to` or its alignment."""
    for name, spec in specs.items():
        if spec.pad_to is not None:
            lengths = columns[name].lengths()
            longest = lengths if lengths.ndim == 1 else lengths.max(axis=1)
            if longest.max() > spec.pad_to:
                index = int((longest > spec.pad_to).argmax())
                raise BadSample(
                    name,
                    index,
                    f"its length {longest[index]} exceeds pad_to={spec.pad_to}. "
                    f"Raise pad_to to {longest.max()}, or shorten the sample.",
                )
        if spec.aligned_with is not None:
            _check_alignment(name, spec, columns[name], columns[spec.aligned_with])


def _check_alignment(name: str, spec: Spec, column: Column, leader: Column) -> None:
    if spec.rate == 1 and np.asarray(column.offsets).tobytes() == np.asarray(leader.offsets).tobytes():
        return
    lengths, steps = column.lengths(), leader.lengths()
    slack = 0 if spec.rate == 1 else ALIGNMENT_SLACK * spec.rate
    apart = np.abs(lengths - steps * spec.rate) > slack
    if apart.any():
        index = int(apart.argmax())
        expected = f"{steps[index] * spec.rate}" + (f" give or take {slack}" if slack else "")
        raise BadSample(
            name,
            index,
            f"its length is {lengths[index]}, but {spec.aligned_with!r} has {steps[index]} steps, so at "
            f"rate={spec.rate} it should be {expected}. Correct the sample or the rate, or drop aligned_with.",
        )
