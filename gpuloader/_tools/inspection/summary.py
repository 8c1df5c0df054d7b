"""What is usual in a scanned field, which samples are not, and the options that load the field."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from gpuloader import DataLoader, Field
from gpuloader._dtypes import short_name
from gpuloader._tools.inspection.scan import Arrays, FieldScan
from gpuloader._types import Ints

_BINS = 10
_FEW_SIZES = 3
_T = TypeVar("_T")

ADVICE = {
    "transposed": "Transpose these to match the others.",
    "other shape": "Correct these, or leave them out.",
    "other channels": "Most recordings have another number. Leave these out, or pass --channel 0 or --channel mean.",
    "not numbers": "Give these numbers as in the other samples, or leave them out.",
    "NaN or Inf": "Unless that is meant, compute these again: one can turn a loss into NaN.",
    "empty": "They load, with length 0. Unless that is meant, compute them again.",
    "float64": "It takes twice the memory of float32. The code below converts it.",
    "other dtype": "The code below converts all samples to one.",
    "silent": "None is louder than -60 dB. Unless that is meant, record these again or leave them out.",
    "clipped": "They stay at full scale for three samples or more, which distorts. Listen to a few.",
    "other rate": "The code below resamples all to the commonest rate.",
}
BLOCKING = ("transposed", "other shape", "other channels", "not numbers")
"""GPUDataset refuses a sample with one of these problems, whatever its options."""


class Facts(NamedTuple):
    """What the report says of a field of arrays. Shapes and lengths leave out the samples whose shape is suspect."""

    dtype: str
    storage_dtype: str
    smallest_shape: list[int]
    largest_shape: list[int]
    ragged_axes: tuple[int, ...]
    nbytes: int
    lengths: dict[str, Any] | None
    """Only a field with one ragged axis has these."""


def summarise(scan: FieldScan, batch_size: int, *, has_own_lengths: bool) -> tuple[Facts, dict[str, list[int]], Field]:
    """Return a field's facts, the samples that have each problem, and the options that load the field."""
    arrays = scan.arrays
    rank = _commonest(arrays, lambda each: each.shapes.shape[1])
    indices = np.concatenate([each.indices for each in arrays if each.shapes.shape[1] == rank])
    shapes = np.concatenate([each.shapes for each in arrays if each.shapes.shape[1] == rank])
    odd, transposed = (np.zeros(len(shapes), bool),) * 2 if scan.saved else _odd_shapes(shapes)
    if has_channels := scan.is_audio and rank == 2:
        odd, transposed = shapes[:, 0] != np.bincount(shapes[:, 0]).argmax(), np.zeros(len(shapes), bool)
    usual, (dtype, unlike) = shapes[~odd], _usual_dtype(arrays)
    axes, storage_dtype = scan.saved or (tuple(np.flatnonzero(np.ptp(usual, axis=0)).tolist()), dtype)
    axes = (1,) if has_channels else axes
    if scan.blanks and rank:
        axes = axes or (0,)
        blanks = np.tile(usual[0], (len(scan.blanks), 1))
        blanks[:, axes] = 0
        usual = np.concatenate([usual, blanks])

    other_rank = _indices(each for each in arrays if each.shapes.shape[1] != rank)
    found = scan.suspects | {
        "transposed": indices[transposed].tolist(),
        "other channels" if has_channels else "other shape": (
            indices[odd & ~transposed].tolist() + other_rank + ([] if rank else scan.blanks)
        ),
        "empty": indices[(shapes == 0).any(axis=1)].tolist() + scan.blanks,
        "float64": _indices(filter(_is_double_array, arrays)),
        "other dtype": _indices(each for each in unlike if not _is_double_array(each)),
    }
    common = _common_dtype(arrays) if unlike or found["float64"] else None
    options: dict[str, Any] = {"dtype": torch.float32 if common == torch.float64 and rank else common}
    if axes and not scan.saved:  # A saved dataset has settled both.
        options |= {"axis": axes[0] if len(axes) == 1 else axes[:2], "lengths": False if has_own_lengths else None}
    facts = Facts(
        dtype=short_name(dtype),
        storage_dtype=short_name(storage_dtype),
        smallest_shape=usual.min(axis=0).tolist(),
        largest_shape=usual.max(axis=0).tolist(),
        ragged_axes=axes,
        nbytes=sum(int(each.shapes.prod(axis=1).sum()) for each in arrays) * storage_dtype.itemsize,
        lengths=_lengths(usual[:, axes[0]], batch_size) if len(axes) == 1 else None,
    )
    return facts, {problem: sorted(set(found[problem])) for problem in ADVICE if found.get(problem)}, Field(**options)


def _lengths(lengths: Ints, batch_size: int) -> dict[str, Any]:
    def padding(**options: Any) -> float:
        """Return the fraction of an epoch's steps that is padding, in the batches that a loader really makes."""
        samples: Any = range(len(lengths))
        batches: Any = DataLoader(samples, batch_size, shuffle=True, seed=0, device="cpu", **options).batch_sampler
        padded = sum(len(batch) * int(lengths[batch].max()) for batch in batches)
        return 1 - int(lengths.sum()) / padded if padded else 0.0

    shortest, median, longest = np.sort(lengths)[[0, (len(lengths) - 1) // 2, -1]].tolist()
    width = -(-(longest - shortest + 1) // _BINS)
    bins = zip(range(shortest, longest + 1, width), np.bincount((lengths - shortest) // width).tolist(), strict=True)
    return {
        "shortest": shortest,
        "median": median,
        "longest": longest,
        "histogram": [{"first": at, "last": min(at + width - 1, longest), "samples": count} for at, count in bins],
        "padding_shuffled": padding(),
        "padding_by_length": padding(bucket_by=lengths),
    }


def _indices(arrays: Iterable[Arrays]) -> list[int]:
    return [index for each in arrays for index in each.indices.tolist()]


def _is_double_array(each: Arrays) -> bool:
    """Tell whether these are float64 arrays. A single number does not count: it is small, and may need every bit."""
    return each.dtype == torch.float64 and not each.from_python_numbers and each.shapes.shape[1] > 0


def _common_dtype(arrays: list[Arrays]) -> torch.dtype:
    """Return a dtype with the range of all these arrays, by numpy's rules, since torch does not promote uint16."""
    dtypes = {each.dtype for each in arrays}
    in_numpy = {each: "float32" for each in dtypes if each.is_floating_point and each.itemsize < 4}
    in_numpy[torch.complex32] = "complex64"
    names = [in_numpy.get(each, short_name(each)) for each in dtypes]
    common: torch.dtype = getattr(torch, np.result_type(*names).name)
    if common.is_floating_point and not any(each.is_floating_point for each in dtypes):
        return torch.int64  # No integer holds both uint64 and a sign. Loading refuses a value that does not fit.
    return common


def _commonest(arrays: list[Arrays], key: Callable[[Arrays], _T]) -> _T:
    counts: collections.Counter[_T] = collections.Counter()
    for each in arrays:
        counts[key(each)] += len(each.indices)
    return counts.most_common(1)[0][0]


def _usual_dtype(arrays: list[Arrays]) -> tuple[torch.dtype, list[Arrays]]:
    """Return the dtype of most samples, and the arrays that cannot join those samples as they are."""
    if all(each.from_python_numbers for each in arrays):  # Python's ints join its floats.
        dtypes = (each.dtype for each in arrays)
        return max(dtypes, key=lambda one: (one.is_complex, one.is_floating_point, one.itemsize, one != torch.bool)), []
    dtype = _commonest(arrays, lambda each: each.dtype)
    return dtype, [each for each in arrays if each.dtype != dtype]


def _odd_shapes(shapes: Ints) -> tuple[npt.NDArray[np.bool_], npt.NDArray[np.bool_]]:
    """Find the samples that differ from most on an axis that is not ragged, and those that a transpose would mend.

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
    is_mixed = sizes <= min(_FEW_SIZES, count // 2) and sizes < len(np.unique(shapes[:, ragged]))
    if (2 * np.count_nonzero(odd & ~transposed) >= count and not is_mixed) or odd.all():
        odd, transposed = differ(shapes, fixed[1:]), np.zeros(count, bool)
    if odd.all():  # The usual sizes never meet in one sample, so the first has to serve.
        odd = np.asarray((shapes[:, fixed[1:]] != shapes[0, fixed[1:]]).any(axis=1))
    return odd, transposed
