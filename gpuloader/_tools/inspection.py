"""What `gpuloader inspect` finds out: it scans every sample, then sums up what is usual in each field and what is not.

A scan keeps only each array's shape, its dtype and whether it is finite. Unlike building a dataset, it refuses no
array, so that all the odd ones can be reported together.
"""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from gpuloader._dtypes import from_bytes, short_name
from gpuloader._field import Field
from gpuloader._ingest.chunk import FieldChunk
from gpuloader._ingest.reader import Reader
from gpuloader._order.buckets import Buckets, Limits
from gpuloader._order.plan import Share
from gpuloader._saved.file import Saved
from gpuloader._schema.spec import ragged_axes
from gpuloader._storage.column import Column
from gpuloader._storage.scattered import Values
from gpuloader._types import Ints

_ELEMENTS_AT_ONCE = 1 << 22
_BINS = 10
_FEW_SIZES = 3
_T = TypeVar("_T")
FileOf = Callable[[str, int], str | None]
"""From a field and a sample's index to the file that the value came from."""


ADVICE = {
    "transposed": "Transpose these to match the others.",
    "other shape": "Correct these, or leave them out.",
    "not numbers": "Give these numbers as in the other samples, or leave them out.",
    "NaN or Inf": "Unless that is meant, compute these again: one can turn a loss into NaN.",
    "empty": "They load, with length 0. Unless that is meant, compute them again.",
    "float64": "It takes twice the memory of float32. The code below converts it.",
    "other dtype": "The code below converts all samples to one.",
    "silent": "None is louder than -60 dB. Unless that is meant, record these again or leave them out.",
    "clipped": "They stay at full scale for three samples or more, which distorts. Listen to a few.",
    "other rate": "The code below resamples all to the commonest rate.",
}
BLOCKING = ("transposed", "other shape", "not numbers")
"""GPUDataset refuses a sample with one of these problems, whatever its options."""


class Group(NamedTuple):
    """Samples of one field that share a dtype and a rank."""

    dtype: torch.dtype
    from_python_numbers: bool
    indices: Ints
    shapes: Ints


@dataclasses.dataclass
class FieldScan:
    """What the samples hold in one field. The lists are of samples' indices."""

    groups: list[Group] = dataclasses.field(default_factory=list)
    not_finite: list[int] = dataclasses.field(default_factory=list)
    blanks: list[int] = dataclasses.field(default_factory=list)
    """Empty lists, which have no rank of their own."""
    objects: list[int] = dataclasses.field(default_factory=list)
    kept: list[Any] = dataclasses.field(default_factory=list)
    """The objects themselves, if they were asked for."""
    audio_problems: dict[str, list[int]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    axes: tuple[int, ...] | None = None
    """Known only for a saved dataset, as is the next."""
    storage_dtype: torch.dtype | None = None

    def add(self, chunk: FieldChunk) -> None:
        self.blanks += chunk.blanks
        self.objects += chunk.objects
        for piece in chunk.pieces:
            indices = np.array(piece.indices, np.int64)
            shapes = np.array(piece.shapes, np.int64).reshape(len(indices), piece.rank)
            self.groups.append(Group(piece.dtype, piece.loose, indices, shapes))
            ends = shapes.prod(axis=1).cumsum()
            for elements in _not_finite(from_bytes(piece.data, piece.dtype)):
                self.not_finite += indices[np.unique(ends.searchsorted(elements, side="right"))].tolist()


class Lengths(NamedTuple):
    shortest: int
    median: int
    longest: int
    histogram: list[tuple[int, int, int]]
    """Each bin's first length, last length and number of samples."""
    padding_shuffled: float
    """The share of an epoch's padded steps that are padding."""
    padding_by_length: float


class FieldSummary(NamedTuple):
    """Of a field of arrays. Shapes and lengths leave out the samples whose shape is suspect."""

    dtype: str
    storage_dtype: str
    smallest_shape: list[int]
    largest_shape: list[int]
    ragged_axes: tuple[int, ...]
    nbytes: int
    """Of the values, as the files have them."""
    lengths: Lengths | None
    """For one ragged axis."""
    suspects: dict[str, list[int]]
    """The samples that have each problem."""
    options: Field
    """Those that load it."""


def scan_source(source: Any, num_workers: int, keep: str | None = None) -> tuple[int, dict[str, FieldScan], FileOf]:
    """The number of samples, what each field holds, and a way to find a sample's file. It keeps one field's objects."""
    fields: dict[str, FieldScan] = collections.defaultdict(FieldScan)
    labels: list[object] = []
    paths: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    with Reader(source, None, num_workers, progress=None, probe=False).chunks() as chunks:
        for chunk in chunks:
            labels += chunk.labels
            for name, field in chunk.fields.items():
                fields[name].add(field)
                if name == keep:
                    fields[name].kept += field.objects.values()
                if name.endswith("_path"):
                    paths[name].update(field.objects)
    return len(labels), fields, functools.partial(_file_of, paths, labels.__getitem__)


def scan_file(file: Saved) -> tuple[int, dict[str, FieldScan], FileOf]:
    count, columns = file.description.samples, file.columns.items()
    fields = {name: _scan_column(each, count) if isinstance(each, Column) else FieldScan() for name, each in columns}
    paths = {name: each for name, each in columns if name.endswith("_path") and not isinstance(each, Column)}
    return count, fields, functools.partial(_file_of, paths, file.label)


def _file_of(paths: Mapping[str, Any], label: Callable[[int], object], field: str, index: int) -> str | None:
    """A column's files are in the field `<column>_path`. An archive's fields are named `<column>.<name>`."""
    for name, files in paths.items():
        if f"{field}.".startswith(f"{name.removesuffix('_path')}."):
            with contextlib.suppress(KeyError):
                if isinstance(path := files[index], str | os.PathLike):
                    return str(path)
    return None if (found := label(index)) is None else str(found)


def _scan_column(column: Column, count: int) -> FieldScan:
    narrowed = column.values.dtype != column.dtype
    # A file does not say which fields were Python numbers, but those that are one number mostly were.
    group = Group(column.dtype, narrowed or not column.shape, np.arange(count), column.shapes(count))
    scan = FieldScan([group], axes=ragged_axes(column.shape), storage_dtype=column.values.dtype)
    for elements in _not_finite(column.values):
        scan.not_finite += np.unique(column.samples_at(elements)).tolist()
    return scan


def _not_finite(values: Values) -> Iterable[Ints]:
    """The positions of NaN and Inf, a block at a time."""
    if not (values.dtype.is_floating_point or values.dtype.is_complex):
        return
    for start in range(0, len(values), _ELEMENTS_AT_ONCE):
        block = values[start : start + _ELEMENTS_AT_ONCE]
        finite = (block.float() if block.dtype.itemsize == 1 else block).isfinite().numpy()
        if not finite.all():
            yield start + np.flatnonzero(~finite)


def summarise(scan: FieldScan, batch_size: int, *, has_own_lengths: bool) -> FieldSummary:
    groups = scan.groups
    rank = _commonest(groups, lambda group: group.shapes.shape[1])
    ranked = [group for group in groups if group.shapes.shape[1] == rank]
    indices, shapes = (
        np.concatenate([group.indices for group in ranked]),
        np.concatenate([group.shapes for group in ranked]),
    )
    odd, transposed = _odd_shapes(shapes) if scan.axes is None else (np.zeros(len(shapes), bool),) * 2
    usual = shapes[~odd]
    axes = scan.axes if scan.axes is not None else tuple(np.flatnonzero(np.ptp(usual, axis=0)).tolist())
    if scan.blanks and rank:
        axes = axes or (0,)
        blanks = np.tile(usual[0], (len(scan.blanks), 1))
        blanks[:, axes] = 0
        usual = np.concatenate([usual, blanks])

    dtype, unlike = _usual_dtype(groups)
    doubles = [group for group in groups if _is_double_array(group)]
    other_rank = _indices([group for group in groups if group.shapes.shape[1] != rank])
    suspects = {
        "transposed": indices[transposed].tolist(),
        "other shape": indices[odd & ~transposed].tolist() + other_rank + ([] if rank else scan.blanks),
        "not numbers": scan.objects,
        "NaN or Inf": scan.not_finite,
        "empty": indices[(shapes == 0).any(axis=1)].tolist() + scan.blanks,
        "float64": _indices(doubles),
        "other dtype": _indices([group for group in unlike if not _is_double_array(group)]),
        **dict(sorted(scan.audio_problems.items(), reverse=True)),
    }
    common = _common_dtype(groups) if unlike or doubles else None
    storage_dtype = scan.storage_dtype or dtype
    options = Field(dtype=torch.float32 if common == torch.float64 and rank else common)
    if axes and scan.axes is None:  # A saved dataset has settled both.
        axis = axes[0] if len(axes) == 1 else (axes[0], axes[1])
        options = dataclasses.replace(options, axis=axis, lengths=False if has_own_lengths else None)
    return FieldSummary(
        dtype=short_name(dtype),
        storage_dtype=short_name(storage_dtype),
        smallest_shape=usual.min(axis=0).tolist(),
        largest_shape=usual.max(axis=0).tolist(),
        ragged_axes=axes,
        nbytes=sum(int(group.shapes.prod(axis=1).sum()) for group in groups) * storage_dtype.itemsize,
        lengths=_lengths(usual[:, axes[0]], batch_size) if len(axes) == 1 else None,
        suspects={problem: sorted(set(found)) for problem, found in suspects.items() if found},
        options=options,
    )


def _lengths(lengths: Ints, batch_size: int) -> Lengths:
    def padding(batches: Iterable[Ints]) -> float:
        padded = sum(len(batch) * int(lengths[batch].max()) for batch in batches)
        return 1 - int(lengths.sum()) / padded if padded else 0.0

    generator = np.random.default_rng(0)
    shuffled = np.split(generator.permutation(len(lengths)), range(batch_size, len(lengths), batch_size))
    buckets = Buckets(lengths, Limits(None, batch_size), Share(shuffle=True), drop_last=False, exact=False)
    shortest, median, longest = np.sort(lengths)[[0, (len(lengths) - 1) // 2, -1]].tolist()
    width = -(-(longest - shortest + 1) // _BINS)
    bins = zip(range(shortest, longest + 1, width), np.bincount((lengths - shortest) // width).tolist(), strict=True)
    histogram = [(first, min(first + width - 1, longest), samples) for first, samples in bins]
    return Lengths(shortest, median, longest, histogram, padding(shuffled), padding(buckets.plan(generator).batches()))


def _indices(groups: list[Group]) -> list[int]:
    return [index for group in groups for index in group.indices.tolist()]


def _is_double_array(group: Group) -> bool:
    """A single number is small, and may need every bit."""
    return group.dtype == torch.float64 and not group.from_python_numbers and group.shapes.shape[1] > 0


def _common_dtype(groups: list[Group]) -> torch.dtype:
    """One with the range of them all. By numpy's rules, since torch does not promote uint16."""
    dtypes = {group.dtype for group in groups}
    in_numpy = {each: "float32" for each in dtypes if each.is_floating_point and each.itemsize < 4}
    in_numpy[torch.complex32] = "complex64"
    names = [in_numpy.get(each, short_name(each)) for each in dtypes]
    common: torch.dtype = getattr(torch, np.result_type(*names).name)
    if common.is_floating_point and not any(each.is_floating_point for each in dtypes):
        return torch.int64  # No integer holds both uint64 and a sign. Loading refuses a value that does not fit.
    return common


def _commonest(groups: list[Group], key: Callable[[Group], _T]) -> _T:
    counts: collections.Counter[_T] = collections.Counter()
    for group in groups:
        counts[key(group)] += len(group.indices)
    return counts.most_common(1)[0][0]


def _usual_dtype(groups: list[Group]) -> tuple[torch.dtype, list[Group]]:
    """The dtype of most samples, and the groups that cannot join them as they are."""
    if all(group.from_python_numbers for group in groups):  # Python's ints join its floats.
        dtypes = (group.dtype for group in groups)
        return max(dtypes, key=lambda one: (one.is_complex, one.is_floating_point, one.itemsize, one != torch.bool)), []
    dtype = _commonest(groups, lambda group: group.dtype)
    return dtype, [group for group in groups if group.dtype != dtype]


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
