"""A list of samples as a small store, so that the one engine pads it too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader._errors import BadSample
from gpuloader._field import Field
from gpuloader._store import declared, leaves
from gpuloader._store.axes import find_axes
from gpuloader._store.builder import ColumnBuilder
from gpuloader._store.chunk import FieldChunk
from gpuloader._store.column import Column, Objects
from gpuloader._store.spec import Spec
from gpuloader._store.structure import Node


def columns_of(
    samples: Sequence[Any], structure: Node, fields: Mapping[str, Field], like: Mapping[str, Spec]
) -> dict[str, Column | Objects]:
    """One batch cannot reveal a sequence, so `fields` must declare them. `like` has earlier batches' specs."""
    sequences = declared.sequences(fields)
    rows = [structure.flatten(sample, index, []) for index, sample in enumerate(samples)]
    return {
        name: _column(name, values, field, name in sequences, like.get(name))
        for (name, field), values in zip(fields.items(), zip(*rows, strict=True), strict=True)
    }


def _column(name: str, values: Sequence[Any], field: Field, is_sequence: bool, like: Spec | None) -> Column | Objects:
    if _are_like_tensors(values, field):  # These are joined where they are, with no trip to the host.
        shapes = np.array([value.shape for value in values], dtype=np.int64)
        axes = find_axes(name, shapes, range(len(values)), field, is_sequence=is_sequence, infer=False)
        flat = torch.cat([value.reshape(-1) for value in values]).detach().resolve_conj().resolve_neg()
        return Column.of(flat, flat.dtype, shapes, axes, flat.device)
    chunk = FieldChunk()
    for index, value in enumerate(values):
        try:
            chunk.add(index, value)
        except leaves.BadValue as bad:
            raise BadSample(name, index, str(bad)) from None
    builder = ColumnBuilder(name, field)
    builder.append(chunk, len(values))
    return builder.finish(is_sequence=is_sequence, infer=False, like=like)


def _are_like_tensors(values: Sequence[Any], field: Field) -> bool:
    if not all(isinstance(value, torch.Tensor) for value in values):
        return False
    (dtype, _, _, layout), *others = {(value.dtype, value.device, value.ndim, value.layout) for value in values}
    return not others and layout == torch.strided and field.dtype in (None, dtype) and any(map(torch.numel, values))
