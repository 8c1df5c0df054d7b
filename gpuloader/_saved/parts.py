"""Loading several files as the one dataset that reading all their samples together would have made."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpuloader import _folders
from gpuloader._errors import DataError, naming_samples
from gpuloader._field import Field, given
from gpuloader._ingest.converting import with_dtypes
from gpuloader._ingest.joining import Join, Member
from gpuloader._ingest.rates import common_rates
from gpuloader._ingest.table import running_sum
from gpuloader._saved.atomic import UNFINISHED
from gpuloader._saved.description import Part
from gpuloader._saved.file import Saved, SavedFile
from gpuloader._schema import declared
from gpuloader._schema.spec import RAGGED
from gpuloader._storage.column import Column, Objects, objects_of
from gpuloader._storage.scattered import JoinedObjects, Scattered, settled
from gpuloader._types import Ints

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
LISTING = "listing"
"""The key, among a part's facts of its source, for a digest of the source's files or rows in their order."""
_SAME_WAY = "Pack every part from the same source, with the same options."


def name_of(path: str, index: int, count: int) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}-{index:05}-of-{count:05}{suffix}"


def pattern_for(path: str, count: int | None = None) -> str:
    """Return a glob for the parts that were packed to `path`."""
    stem, suffix = map(glob.escape, os.path.splitext(path))
    return f"{stem}-*-of-{'*' if count is None else f'{count:05}'}{suffix}"


def matches(pattern: str) -> list[str]:
    """Return the finished files of a glob, with 2 before 10. A folder that exists is no pattern, whatever its name."""
    folder, name = os.path.split(pattern)
    pattern = os.path.join(glob.escape(folder), name) if os.path.isdir(folder) else pattern
    found = (path for path in _folders.matches(pattern) if not path.endswith(UNFINISHED))
    return sorted(found, key=lambda path: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path))


def open_saved(paths: Paths, fields: declared.Fields | None = None) -> Saved:
    """Open one file, the files of a glob, or a list of files. `fields` may say how unlike parts are to agree."""
    if not isinstance(paths, str | bytes | os.PathLike):
        if not (files := [SavedFile.open(os.fspath(path)) for path in paths]):
            raise DataError("the list of files to load is empty. Give at least one.")
        return SavedParts(files, fields or {})
    path = os.fsdecode(paths)
    if os.path.exists(path):
        return SavedFile.open(path)
    if files := list(map(SavedFile.open, matches(path))):
        files.sort(key=lambda file: file.description.part.number if file.description.part else 0)
        return SavedParts(files, fields or {})
    if matches(pattern_for(path)):
        raise DataError(f"{path}: there is no such file, but it has parts. Load {pattern_for(path)!r}.")
    return SavedFile.open(path)


class SavedParts(Saved):
    """Several saved files as one dataset. Only their offsets are joined, and the values stay in each file's map."""

    def __init__(self, files: Sequence[SavedFile], overrides: declared.Fields) -> None:
        _check_complete(files)
        self.path = files[0].path + f" and {len(files) - 1} more" * (len(files) > 1)
        self.origin = tuple(zip(*(file.origin for file in files), strict=True))
        self.nbytes = sum(file.nbytes for file in files)
        self._filled = [file for file in files if file.description.samples]  # An empty file has no fields.
        self._join = Join(list(map(_member, self._filled)))
        for file in self._filled[1:]:
            _check_options(self._filled[0], file)
        first, fields, self.columns = (self._filled or files)[0].description, {}, {}
        overrides = {declared.name_of(key, first.structure): field for key, field in overrides.items()}
        with naming_samples(self._join.label):
            for name in first.fields:
                self.columns[name], fields[name] = self._joined(name, overrides.get(name, Field()))
        self.description = first._replace(
            samples=self._join.firsts[-1],
            fields=fields,
            arrays={name: each.array_type for name, each in self.columns.items() if isinstance(each, Column)},
            part=None,
            sample_rates=common_rates(file.description.sample_rates for file in self._filled),
        )

    def _joined(self, name: str, override: Field) -> tuple[Column | Objects, Field]:
        """Return one field's column over all the parts, and its options."""
        columns: list[Any] = [file.columns[name] for file in self._filled]
        first, field = columns[0], self._filled[0].description.fields[name]
        if not any(isinstance(each, Column) for each in columns):
            return JoinedObjects(columns), field
        if all(isinstance(each, Column) and each.array_type == first.array_type for each in columns):
            offsets = None if first.offsets is None else _end_to_end([each.offsets for each in columns])
            sizes = None if first.sizes is None else np.concatenate([each.sizes for each in columns])
            return self._scattered(columns, dataclasses.replace(first, offsets=offsets, sizes=sizes)), field
        outline = self._join.outline(name, override)
        if outline.holds_objects:
            counts = zip(columns, np.diff(self._join.firsts).tolist(), strict=True)
            lists = [objects_of([[] for _ in range(n)]) if isinstance(each, Column) else each for each, n in counts]
            return JoinedObjects(lists), field
        shapes, ragged = outline.shapes_and_axes(is_sequence=any(RAGGED in each.shape for each in columns))
        storage = override.storage_dtype or field.storage_dtype
        starts = zip(columns, self._join.firsts, strict=False)
        columns = [with_dtypes(name, each, outline.dtype, storage, start) for each, start in starts]
        whole = Column.of(first.values, outline.dtype, shapes, ragged, None)
        axis = ragged[0] if outline.field.axis is None and ragged else outline.field.axis
        return self._scattered(columns, whole), dataclasses.replace(field, axis=axis)

    def _scattered(self, columns: Sequence[Column], whole: Column) -> Column:
        """Return `whole` with the values of `columns`, which stay where they are."""
        samples = [np.arange(file.description.samples + 1) for file in self._filled]
        bounds = _end_to_end([each.starts_at(own) for each, own in zip(columns, samples, strict=True)])
        addresses = np.concatenate([each.addresses_at(own[:-1]) for each, own in zip(columns, samples, strict=True)])
        values = settled(Scattered([each.values[:] for each in columns], addresses, bounds))
        checks = tuple(check for each in columns for check in each.checks)
        return Column(values, whole.dtype, whole.shape, whole.offsets, whole.sizes, checks=checks)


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


def _check_options(first: SavedFile, second: SavedFile) -> None:
    def unlike(difference: str) -> DataError:
        return DataError(f"{first.path} and {second.path} are unlike: {difference}. {_SAME_WAY}")

    ours, theirs = first.description, second.description
    if (ours.structure.kind, ours.fields.keys()) != (theirs.structure.kind, theirs.fields.keys()):
        one_has, other_has = (f"a {each.structure.kind} of the fields {list(each.fields)}" for each in (ours, theirs))
        raise unlike(f"one has {one_has}, and the other {other_has}")
    if ours.outputs != theirs.outputs:
        raise unlike(f"one has the outputs {ours.outputs} and the other {theirs.outputs}")
    for name in ours.fields:
        one, other = given(ours.fields[name]), given(theirs.fields[name])
        for option in sorted((one | other).keys() - {"axis"}):
            values = one.get(option), other.get(option)
            if values[0] != values[1] and repr(values[0]) != repr(values[1]):  # NaN is not equal to itself.
                raise unlike(f"field {name!r} has {option}={values[0]} in one and {values[1]} in the other")


def _member(file: SavedFile) -> Member:
    saved = file.description
    guessed = saved.part.guessed if saved.part else {}
    return Member(saved.structure, saved.fields, file.columns, saved.samples, file.path, guessed)


def _end_to_end(offsets: Sequence[Ints]) -> Ints:
    return running_sum(np.concatenate([np.diff(each) for each in offsets]))
