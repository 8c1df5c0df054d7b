"""Finding the ragged axes of a field from its samples' shapes."""

from collections.abc import Sequence

import numpy as np

from gpuloader._errors import BadSample, DataError
from gpuloader._field import Field
from gpuloader._types import Ints


def find_axes(
    name: str, shapes: Ints, indices: Sequence[int], field: Field, *, is_sequence: bool, infer: bool
) -> tuple[int, ...]:
    """Return the ragged axes in rising order. Raises `BadSample` for a sample whose shape does not fit the others.

    Args:
        shapes: `[N, rank]`, of the samples numbered `indices`.
        is_sequence: Whether the field must have a ragged axis even if all its samples are alike.
        infer: Whether these are all the samples there are, so that their shapes can settle the axis.
    """
    rank = shapes.shape[1]
    varying = tuple(axis for axis, sizes in enumerate(shapes.T) if np.count_nonzero(sizes != sizes[0]))
    if field.axis is not None:
        axes = declared_axes(name, field.axis, rank)
        if stray := [axis for axis in varying if axis not in axes]:
            raise _odd_sample(name, shapes, indices, stray[0], axes)
        return axes
    if len(varying) > 1:
        steadiest = max(varying, key=lambda axis: _commonest(shapes[:, axis])[1])
        raise _odd_sample(name, shapes, indices, steadiest, tuple(a for a in varying if a != steadiest))
    if is_sequence and rank == 1:
        return (0,)
    if is_sequence and rank == 0:
        raise DataError(
            f"field {name!r} is one number for each sample, so it cannot be padded or aligned with. "
            "Give it only device, dtype, storage_dtype and home."
        )
    if varying and not (infer or is_sequence):
        other = int((shapes != shapes[:1]).any(axis=1).argmax())
        raise DataError(
            f"field {name!r} has shape {shapes[0].tolist()} in sample {indices[0]} of this batch and "
            f"{shapes[other].tolist()} in sample {indices[other]}, but is not declared a sequence. "
            f"Pass fields={{{name!r}: Field(axis={varying[0]})}}."
        )
    if is_sequence and not varying:
        raise DataError(
            f"field {name!r} is a sequence, but every sample has shape {shapes[0].tolist()}, so its ragged "
            f"axis cannot be inferred. Say which it is, as in fields={{{name!r}: Field(axis=-1)}}."
        )
    return varying


def declared_axes(name: str, axis: int | tuple[int, int], rank: int) -> tuple[int, ...]:
    """Return `Field.axis` counted from the front, in rising order."""
    given = axis if isinstance(axis, tuple) else (axis,)
    axes = sorted({each % rank for each in given if -rank <= each < rank})
    if len(axes) != len(given):
        raise DataError(
            f"field {name!r} has axis={axis}, but its samples have {rank} axes. "
            "Count the axes of one sample, without the batch axis, and name each at most once."
        )
    return tuple(axes)


def _commonest(sizes: Ints) -> tuple[int, int]:
    """Return the most frequent size and its count. A tie goes to the size that came first."""
    values, firsts, counts = np.unique(sizes, return_index=True, return_counts=True)
    best = np.lexsort((firsts, -counts))[0]
    return int(values[best]), int(counts[best])


def _odd_sample(name: str, shapes: Ints, indices: Sequence[int], axis: int, ragged: tuple[int, ...]) -> BadSample:
    usual, _ = _commonest(shapes[:, axis])
    odd, normal = int((shapes[:, axis] != usual).argmax()), int((shapes[:, axis] == usual).argmax())
    found = shapes[odd].tolist()
    expected = ", ".join("*" if a in ragged else str(size) for a, size in enumerate(shapes[normal].tolist()))
    fix = "It looks transposed: transpose it" if usual in found else "Correct the sample"
    if len(ragged) == 1:
        fix += f", or pass Field(axis={tuple(sorted((axis, *ragged)))}) if both axes really vary"
    problem = f"found shape {found}, but expected [{expected}] as in sample {indices[normal]}. {fix}."
    return BadSample(name, int(indices[odd]), problem)
