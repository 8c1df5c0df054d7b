"""From a field's tally to what is usual in it, and the samples that are not."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._dtypes import short_name
from gpuloader._field import Field
from gpuloader._tools.inspect.census import Run, Tally
from gpuloader._types import Ints

_FEW_SIZES = 3


class Problem(NamedTuple):
    name: str
    advice: str
    blocking: bool = False
    """Whether GPUDataset refuses such a sample, whatever its options."""


NOT_FINITE = Problem("NaN or Inf", "Unless that is meant, compute these again: one can turn a loss into NaN.")
EMPTY = Problem("empty", "They load, with length 0. Unless that is meant, compute them again.")
FLOAT64 = Problem("float64", "It takes twice the memory of float32. The code below converts it.")
OTHER_DTYPE = Problem("other dtype", "The code below converts all samples to one.")
TRANSPOSED = Problem("transposed", "Transpose these to match the others.", blocking=True)
OTHER_SHAPE = Problem("other shape", "Correct these, or leave them out.", blocking=True)
NOT_NUMBERS = Problem("not numbers", "Give these numbers as in the other samples, or leave them out.", blocking=True)


@dataclasses.dataclass
class Findings:
    """Of one array field."""

    dtype: torch.dtype
    storage_dtype: torch.dtype
    shapes: Ints
    """Of the samples whose shape is not suspect."""
    axes: tuple[int, ...]
    elements: int
    suspects: dict[Problem, list[int]]
    field: Field
    """The options that load it."""

    @property
    def nbytes(self) -> int:
        """Of the values, as the files have them."""
        return self.elements * self.storage_dtype.itemsize


def of(tally: Tally) -> Findings | None:
    """None for a field of objects."""
    runs = tally.runs
    if not runs:
        return None
    rank = _commonest_rank(runs)
    ranked = [run for run in runs if run.shapes.shape[1] == rank]
    indices, shapes = np.concatenate([run.indices for run in ranked]), np.concatenate([run.shapes for run in ranked])
    odd, transposed = _odd_shapes(shapes) if tally.axes is None else (np.zeros(len(shapes), bool),) * 2
    usual = shapes[~odd]
    axes = tally.axes if tally.axes is not None else tuple(np.flatnonzero(np.ptp(usual, axis=0)).tolist())
    if tally.blanks and rank:
        axes = axes or (0,)
        blanks = np.tile(usual[0], (len(tally.blanks), 1))
        blanks[:, axes] = 0
        usual = np.concatenate([usual, blanks])

    dtype, unlike = _usual_dtype(runs)
    doubles = [run for run in runs if _is_double_array(run)]
    other_rank = _indices([run for run in runs if run.shapes.shape[1] != rank])
    suspects = {
        TRANSPOSED: indices[transposed].tolist(),
        OTHER_SHAPE: indices[odd & ~transposed].tolist() + other_rank + ([] if rank else tally.blanks),
        NOT_NUMBERS: tally.objects,
        NOT_FINITE: tally.not_finite,
        EMPTY: indices[(shapes == 0).any(axis=1)].tolist() + tally.blanks,
        FLOAT64: _indices(doubles),
        OTHER_DTYPE: _indices([run for run in unlike if not _is_double_array(run)]),
    }
    common = _common_dtype(runs) if unlike or doubles else None
    return Findings(
        dtype=dtype,
        storage_dtype=tally.storage_dtype or dtype,
        shapes=usual,
        axes=axes,
        elements=sum(int(run.shapes.prod(axis=1).sum()) for run in runs),
        suspects={problem: sorted(set(found)) for problem, found in suspects.items() if found},
        field=Field(
            dtype=torch.float32 if common == torch.float64 and rank else common, axis=_axis_option(axes, tally)
        ),
    )


def _axis_option(axes: tuple[int, ...], tally: Tally) -> int | tuple[int, int] | None:
    if not axes or tally.axes is not None:
        return None
    return axes[0] if len(axes) == 1 else (axes[0], axes[1])


def _indices(runs: list[Run]) -> list[int]:
    return [index for run in runs for index in run.indices.tolist()]


def _is_double_array(run: Run) -> bool:
    """A single number is small, and may need every bit."""
    return run.dtype == torch.float64 and not run.loose and run.shapes.shape[1] > 0


def _common_dtype(runs: list[Run]) -> torch.dtype:
    """One with the range of them all. By numpy's rules, since torch does not promote uint16."""
    dtypes = {run.dtype for run in runs}
    names = [
        "complex64"
        if each == torch.complex32
        else "float32"
        if each.is_floating_point and each.itemsize < 4
        else short_name(each)
        for each in dtypes
    ]
    common: torch.dtype = getattr(torch, np.result_type(*names).name)
    if common.is_floating_point and not any(each.is_floating_point for each in dtypes):
        return torch.int64  # No integer holds both uint64 and a sign. Loading refuses a value that does not fit.
    return common


def _widest(runs: list[Run]) -> torch.dtype:
    dtypes = (run.dtype for run in runs)
    return max(dtypes, key=lambda each: (each.is_complex, each.is_floating_point, each.itemsize, each != torch.bool))


def _commonest_rank(runs: list[Run]) -> int:
    counts: collections.Counter[int] = collections.Counter()
    for run in runs:
        counts[run.shapes.shape[1]] += len(run.indices)
    return counts.most_common(1)[0][0]


def _usual_dtype(runs: list[Run]) -> tuple[torch.dtype, list[Run]]:
    """The dtype of most samples, and the runs that cannot join them as they are."""
    if all(run.loose for run in runs):  # Python's ints join its floats.
        return _widest(runs), []
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for run in runs:
        counts[run.dtype] += len(run.indices)
    dtype = counts.most_common(1)[0][0]
    return dtype, [run for run in runs if run.dtype != dtype]


def _odd_shapes(shapes: Ints) -> tuple[npt.NDArray[np.bool_], npt.NDArray[np.bool_]]:
    """Which samples differ from most on an axis that is not ragged, and which of those a transpose would mend.

    One axis is taken to be ragged, or two if at least half of the samples would otherwise be odd for no reason.
    A second axis with only a few sizes, each of them repeated, rather shows that kinds of files were mixed.
    """
    count, rank = shapes.shape
    transposed = np.zeros(count, bool)
    if rank < 2:
        return transposed, transposed
    frequencies = [collections.Counter(sizes.tolist()).most_common(1)[0] for sizes in shapes.T]
    ragged, *fixed = sorted(range(rank), key=lambda axis: frequencies[axis][1])

    def differ(candidates: Ints, axes: list[int]) -> npt.NDArray[np.bool_]:
        return np.asarray((candidates[:, axes] != [frequencies[axis][0] for axis in axes]).any(axis=1))

    odd = differ(shapes, fixed)
    for axis in fixed:
        swapped = shapes.copy()
        swapped[:, [ragged, axis]] = shapes[:, [axis, ragged]]
        transposed |= odd & ~differ(swapped, fixed)
    sizes = len(np.unique(shapes[:, fixed[0]]))
    grouped = sizes <= min(_FEW_SIZES, count // 2) and sizes < len(np.unique(shapes[:, ragged]))
    if (2 * np.count_nonzero(odd & ~transposed) >= count and not grouped) or odd.all():
        odd, transposed = differ(shapes, fixed[1:]), np.zeros(count, bool)
    if odd.all():  # The usual sizes never meet in one sample, so the first has to serve.
        odd = np.asarray((shapes[:, fixed[1:]] != shapes[0, fixed[1:]]).any(axis=1))
    return odd, transposed
