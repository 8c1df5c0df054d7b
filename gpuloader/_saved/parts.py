"""Several files as one dataset. It is the dataset that reading all their samples together would have made."""

import collections
import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader import _folders
from gpuloader._errors import BadSample, DataError, naming, naming_samples
from gpuloader._field import Field, given
from gpuloader._ingest.axes import find_axes
from gpuloader._ingest.block import running_sum
from gpuloader._ingest.refitting import with_dtypes
from gpuloader._saved.atomic import UNFINISHED
from gpuloader._saved.description import Part
from gpuloader._saved.file import Saved, SavedFile
from gpuloader._schema import leaves
from gpuloader._schema.rates import common_rates
from gpuloader._schema.spec import RAGGED, ragged_axes
from gpuloader._storage.column import Column, Objects, objects_of
from gpuloader._storage.scattered import JoinedObjects, Scattered, settled
from gpuloader._types import Ints

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
LISTING = "listing"
"""Among a part's facts of its source, a digest of the files or rows in their order."""
_SAME_WAY = "Pack every part from the same source, with the same options."


def name_of(path: str, index: int, count: int) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}-{index:05}-of-{count:05}{suffix}"


def pattern_for(path: str, count: int | None = None) -> str:
    """A glob for the parts that were packed to `path`."""
    stem, suffix = map(glob.escape, os.path.splitext(path))
    return f"{stem}-*-of-{'*' if count is None else f'{count:05}'}{suffix}"


def matches(pattern: str) -> list[str]:
    """The finished files of a glob, with 2 before 10. A folder that exists is no pattern, whatever its name."""
    folder, name = os.path.split(pattern)
    pattern = os.path.join(glob.escape(folder), name) if os.path.isdir(folder) else pattern
    found = (path for path in _folders.matches(pattern) if not path.endswith(UNFINISHED))
    return sorted(found, key=lambda path: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path))


def open_saved(paths: Paths) -> Saved:
    """One file, the files of a glob, or a list of files."""
    if not isinstance(paths, str | bytes | os.PathLike):
        if not (files := [SavedFile.open(os.fspath(path)) for path in paths]):
            raise DataError("the list of files to load is empty. Give at least one.")
        return SavedParts(files)
    path = os.fsdecode(paths)
    if os.path.exists(path):
        return SavedFile.open(path)
    if files := list(map(SavedFile.open, matches(path))):
        return SavedParts(sorted(files, key=lambda file: file.description.part.number if file.description.part else 0))
    if matches(pattern_for(path)):
        raise DataError(f"{path}: there is no such file, but it has parts. Load {pattern_for(path)!r}.")
    return SavedFile.open(path)


class SavedParts(Saved):
    """Only offsets are joined. The values stay where they are, in each file's map."""

    def __init__(self, files: Sequence[SavedFile]) -> None:
        _check_complete(files)
        self.files, self.path = files, files[0].path + f" and {len(files) - 1} more" * (len(files) > 1)
        self.origin = tuple(zip(*(file.origin for file in files), strict=True))
        self.nbytes = sum(file.nbytes for file in files)
        filled = [file for file in files if file.description.samples]  # An empty one has no fields.
        for file in filled[1:]:
            _check_alike(filled[0], file)
        first, fields = (filled or files)[0].description, {}
        self.columns = {}
        for name in first.fields:
            self.columns[name], fields[name] = _joined(name, filled)
        self.description = first._replace(
            samples=sum(file.description.samples for file in files),
            fields=fields,
            arrays={name: each.array_type for name, each in self.columns.items() if isinstance(each, Column)},
            part=None,
            sample_rates=common_rates(file.description.sample_rates for file in filled),
        )

    def verify(self) -> None:
        for file in self.files:
            file.verify()


def _check_complete(files: Sequence[SavedFile]) -> None:
    first, seen = files[0], dict[object, SavedFile]()
    for file in files:
        part, usual = file.description.part, first.description.part
        if (ours := _whole_of(usual)) != (theirs := _whole_of(part)):
            raise DataError(
                f"{first.path} and {file.path} are not parts of one dataset: one is {ours}, and the other {theirs}. "
                f"{_SAME_WAY} To join datasets, load each and use torch.utils.data.ConcatDataset."
            )
        if part and usual and part.source.get(LISTING) != usual.source.get(LISTING):
            raise DataError(
                f"{first.path} and {file.path} were packed from different listings, so samples may be missing or "
                "come twice. The source's files or rows changed between them, or the options did. Pack every part "
                "again with --force, from the same source and with the same options."
            )
        if (twin := seen.setdefault(file.origin[0] if part is None else part.number, file)) is not file:
            what = "the same file" if part is None else f"both part {part.number}/{part.parts}"
            raise DataError(f"{twin.path} and {file.path} are {what}. Give each part once.")
    if (part := first.description.part) is not None and len(files) < part.parts:
        missing = [index for index in range(part.parts) if index not in seen]
        listed = ", ".join(map(str, missing[:10])) + f" and {len(missing) - 10} more" * (len(missing) > 10)
        raise DataError(
            f"{first.path} is one of {part.parts} parts, and these are missing: {listed}. Give them too, or make them, "
            f"as with `gpuloader pack --part {missing[0]}/{part.parts}`. One path that is not in a list loads alone."
        )


def _whole_of(part: Part | None) -> str:
    if part is None:
        return "a whole dataset"
    facts = ", ".join(f"{name}={fact!r}" for name, fact in part.source.items() if name != LISTING)
    return f"one of {part.parts} parts of a source with {facts}"


def _unlike(first: SavedFile, second: SavedFile, difference: str, fix: str = _SAME_WAY) -> DataError:
    return DataError(f"{first.path} and {second.path} are unlike: {difference}. {fix}")


def _check_alike(first: SavedFile, second: SavedFile) -> None:
    ours, theirs = first.description, second.description
    if ours.fields.keys() != theirs.fields.keys():
        raise _unlike(first, second, f"one has the fields {list(ours.fields)} and the other {list(theirs.fields)}")
    if ours.structure.kind != theirs.structure.kind:
        raise _unlike(first, second, f"one's samples are a {ours.structure.kind}, and not the other's")
    if ours.outputs != theirs.outputs:
        raise _unlike(first, second, f"one has the outputs {ours.outputs} and the other {theirs.outputs}")
    for name in ours.fields:
        one, other = given(ours.fields[name]), given(theirs.fields[name])
        for option in sorted((one | other).keys() - {"axis"}):
            values = one.get(option), other.get(option)
            if values[0] != values[1] and repr(values[0]) != repr(values[1]):  # NaN is not equal to itself.
                raise _unlike(
                    first, second, f"field {name!r} has {option}={values[0]} in one and {values[1]} in the other"
                )


def _guessed(file: SavedFile, name: str, what: str) -> bool:
    return file.description.part is not None and what in file.description.part.guessed.get(name, ())


def _is_blank(column: Any) -> bool:
    """Whether every sample is an empty sequence, which has no rank of its own."""
    return isinstance(column, Column) and len(column.shape) == 1 and not len(column.values)


def _joined(name: str, files: Sequence[SavedFile]) -> tuple[Column | Objects, Field]:
    holders = [file for file in files if not isinstance(file.columns[name], Column)]
    if holders:
        objects = [_as_objects(name, file, holders[0]) for file in files]
        return JoinedObjects(objects), holders[0].description.fields[name]
    columns = _in_one_dtype(name, files)
    (shape, offsets, sizes), field = _index_of(name, files, columns)
    bounds = [
        each.starts_at(np.arange(file.description.samples + 1)) for each, file in zip(columns, files, strict=True)
    ]
    addresses = [each.addresses_at(np.arange(len(ends) - 1)) for each, ends in zip(columns, bounds, strict=True)]
    values = Scattered([each.values[:] for each in columns], np.concatenate(addresses), _end_to_end(bounds))
    checks = tuple(check for each in columns for check in each.checks)
    return Column(settled(values), columns[0].dtype, shape, offsets, sizes, checks=checks), field


def _as_objects(name: str, file: SavedFile, holder: SavedFile) -> Objects:
    if not isinstance(column := file.columns[name], Column):
        return column
    if _is_blank(column) and _guessed(file, name, "dtype"):
        return objects_of([[] for _ in range(file.description.samples)])
    raise _unlike(file, holder, f"field {name!r} holds numbers in one and objects in the other", "Correct the samples.")


def _in_one_dtype(name: str, files: Sequence[SavedFile]) -> list[Column]:
    """Python's ints give way to float64, and a part with no values to any other."""
    columns: dict[SavedFile, Any] = {file: file.columns[name] for file in files}

    def firmness(file: SavedFile) -> tuple[bool, bool]:
        is_loose = _guessed(file, name, "dtype") and (columns[file].dtype == torch.int64 or _is_blank(columns[file]))
        return bool(len(columns[file].values)), not is_loose

    leader = max(files, key=firmness)
    dtype, storage_dtype, _ = columns[leader].array_type
    for file, column in columns.items():
        if column.array_type[:2] == (dtype, storage_dtype):
            continue
        if len(column.values) and (firmness(file)[1] or dtype != torch.float64):
            difference = f"field {name!r} is {dtype} in one and {column.dtype} in the other"
            raise _unlike(leader, file, difference, f"Pack every part with one dtype: --dtype {name}=DTYPE.")
        with naming(file.path), naming_samples(file.label):
            if len(column.values):
                _check_exact(name, column)
            columns[file] = with_dtypes(name, column, Field(dtype=dtype, storage_dtype=storage_dtype))
    return list(columns.values())


def _check_exact(name: str, column: Column) -> None:
    integers = column.values[:].numpy()
    for position in (
        np.flatnonzero((integers > 2**53) | (integers < -(2**53))).tolist() if integers.itemsize == 8 else ()
    ):
        if float(number := int(integers[position])) != number:
            raise BadSample(name, int(column.samples_at(position)), leaves.inexact_in_float64(number))


def _index_of(
    name: str, files: Sequence[SavedFile], columns: Sequence[Column]
) -> tuple[tuple[tuple[int, ...], Ints | None, Ints | None], Field]:
    """The shape, offsets and sizes of all the samples, and the field with the axis that they vary on."""
    fields, first = [file.description.fields[name] for file in files], columns[0]
    if all(each.shape == first.shape for each in columns):
        offsets: Any = [each.offsets for each in columns]
        sizes: Any = [each.sizes for each in columns]
        offsets = None if first.offsets is None else _end_to_end(offsets)
        return (first.shape, offsets, None if first.sizes is None else np.concatenate(sizes)), fields[0]

    # Their shapes may vary on an axis that no part, or not every part, could see.
    declared = (each for each, file in zip(fields, files, strict=True) if not _guessed(file, name, "axis"))
    field = next((each for each in declared if each.axis is not None), dataclasses.replace(fields[0], axis=None))
    shapes, real = _shapes_in(name, files, columns)
    firsts, indices = running_sum(np.array([file.description.samples for file in files])), np.flatnonzero(real)

    def label(index: int) -> str:
        part = int(firsts.searchsorted(index, side="right")) - 1
        return ", ".join(
            map(str, filter(None, [files[part].label(index - int(firsts[part])), f"in {files[part].path}"]))
        )

    with naming_samples(label):
        axes = (
            find_axes(name, shapes[real], indices.tolist(), field, is_sequence=False, infer=True) if real.any() else ()
        )
    axes = axes or next((ragged_axes(each.shape) for each in columns if RAGGED in each.shape), (0,))
    shapes[~real] = [0 if axis in axes else size for axis, size in enumerate(shapes[real.argmax()].tolist())]
    whole = Column.of(first.values, first.dtype, shapes, axes, None)
    field = dataclasses.replace(field, axis=axes[0]) if field.axis is None else field
    return (whole.shape, whole.offsets, whole.sizes), field


def _shapes_in(name: str, files: Sequence[SavedFile], columns: Sequence[Column]) -> tuple[Ints, Any]:
    """Every sample's shape, and whether that is its own. An empty list was given one that suited its part."""
    ranks = collections.defaultdict(list)
    for file, column in zip(files, columns, strict=True):
        ranks[None if _is_blank(column) else len(column.shape)].append(file)
    rank, *others = [each for each in ranks if each is not None] or [1]
    if others or (rank == 0 and None in ranks):
        other = others[0] if others else None
        difference = (
            f"the samples of field {name!r} have {rank} axes in one and {1 if other is None else other} in the other"
        )
        raise _unlike(ranks[rank][0], ranks[other][0], difference, "Correct the samples.")
    shapes, real = [], []
    for file, column in zip(files, columns, strict=True):
        count, is_blank = file.description.samples, _is_blank(column)
        shapes.append(np.zeros((count, rank), np.int64) if is_blank else column.shapes(count))
        real.append(shapes[-1].all(axis=1) | (not is_blank and not _guessed(file, name, "blanks")))
    return np.concatenate(shapes), np.concatenate(real)


def _end_to_end(offsets: Sequence[Ints]) -> Ints:
    return running_sum(np.concatenate([np.diff(each) for each in offsets]))
