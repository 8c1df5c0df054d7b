"""WebDataset's tar shards. A sample is a run of members whose names agree up to the first dot of their last part."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuloader._errors import DataError
from gpuloader.sources import _json
from gpuloader.sources._archives import Archive, Member, members_of
from gpuloader.sources._cells import BadLine, excerpt
from gpuloader.sources._kinds import is_array_file, is_audio_file, is_parquet_file, is_tar_file
from gpuloader.sources._opening import progress
from gpuloader.sources._options import Options
from gpuloader.sources._rows import Files, Kind, Rows
from gpuloader.sources._splits import refuse_splits
from gpuloader.sources._values import Values, compact, joined

_NAME = re.compile(r"(?!__[^/]*__(?:/|$))(?P<key>(?:.*/)?[^./]+)\.(?P<extension>[^/]+)", re.S)
"""Matches the members that belong to a sample: not hidden, not WebDataset's own `__notes__`, and with an extension."""
_SUFFIX = re.compile(r"\.(?:tar|tar\.gz|tgz)\Z", re.I)
_OTHER_COMPRESSION = re.compile(r"\.(?:tar\.(?:xz|bz2|zstd?|lz4|lzma)|txz|tbz2?)\Z", re.I)
_TEXT, _JSON = ("txt", "text", "transcript"), ("json", "jsn")
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_MAX_EXTENSIONS = 256
_MAX_COLUMNS = 1024
_ID, _PLACE = ("", "id"), ("names", "offset", "size")

_Key = tuple[str, str | None]
"""Names a column while shards are listed: its members' field, and a JSON key or one of `_PLACE`, or None."""


def rows_in(path: str, files: Sequence[str], options: Options) -> Rows | None:
    """Return the samples of the tars among `files`, or None if there are as many files of a kind that is read alone."""
    tars, unread = list(filter(is_tar_file, files)), list(filter(_OTHER_COMPRESSION.search, files))
    if len(tars) + len(unread) <= sum(
        is_array_file(each) or is_audio_file(each) or is_parquet_file(each) for each in files
    ):
        return None
    options.refuse(path, "tar shards", "root", "names", "delimiter", "encoding", "files", "segment", "tars")
    _check_shards(tars, unread)
    refuse_splits(path, tars)
    listing = _Listing(options)
    for tar in progress(tars, "Listing", "tars"):
        listing.add(Archive.tar_at(tar))
    if not listing.counts.total():
        raise DataError(f"{path}: no member is named as a sample's are, such as 0001.flac. Give WebDataset shards.")
    rows = listing.rows()
    options.check_columns(path, [*rows.columns, *sorted(listing.left_out)], ["audio"] * ("audio" in listing.left_out))
    if options.audio and not rows.files("audio"):
        raise DataError(
            f"{path}: the samples have {[*rows.columns]}, but no recording. Leave the options for audio out."
        )
    return rows


def _check_shards(tars: Sequence[str], unread: Sequence[str]) -> None:
    """Refuse a shard that would come twice, as a tar and gzipped, or not at all, for its compression."""
    seen: dict[str, str] = {}
    for tar in tars:
        if (first := seen.setdefault(_SUFFIX.sub("", tar), tar)) != tar:
            problem = f"{first} and {tar} look like one shard, whose samples would come twice."
            raise DataError(f"{problem} Give a glob that takes only one, such as '*.tar', or rename one.")
    if other := next((each for each in unread if _OTHER_COMPRESSION.sub("", each) not in seen), None):
        raise DataError(f"{other}: only plain and gzipped tars are read. Decompress it, or give a glob without it.")


class _Listing:
    """The samples of the shards so far. Only one shard's are ever Python objects."""

    def __init__(self, options: Options) -> None:
        self.audio, self.columns, self.wants = options.audio, options.columns, options.wants
        self.left_out: set[str] = set()
        """Some of the fields that the option `columns` leaves out, for an error to offer."""
        self.archives: list[Archive] = []
        self.shards: list[dict[_Key, Values]] = []
        self.kinds: dict[str, Kind] = {}
        self.counts = collections.Counter[frozenset[str]]()
        """How many samples have each set of fields."""
        self.sets: list[Values] = []
        """For each shard, the position of each sample's set in `counts`."""
        self.bad: dict[int, tuple[str, str]] = {}

    def add(self, archive: Archive) -> None:
        samples: list[dict[_Key, Any]] = []
        sets, first = [], self.counts.total()
        for key, found in _samples(archive):
            sample: dict[_Key, Any] = {_ID: key}
            fields = self._fields(found)
            for field, (member, data) in fields.items():
                try:
                    sample |= self._cells(field, member, data)
                except ValueError as error:
                    self.bad[first + len(samples)] = f"{archive.path}, member {member.name!r}", str(error)
            samples.append(sample)
            sets.append(frozenset(fields))
            self.counts[sets[-1]] += 1
            if len(self.counts) > _MAX_EXTENSIONS:
                raise DataError(
                    f"{archive.path}: the samples up to {key!r} have over {_MAX_EXTENSIONS} sets of extensions. An "
                    "extension starts at the first dot of a name, so write the shards with no dot in their keys."
                )
        if samples:
            keys = dict.fromkeys(key for sample in samples for key in sample)
            if len(keys) > _MAX_COLUMNS:
                raise DataError(
                    f"{archive.path}: its samples have over {_MAX_COLUMNS:,} JSON keys and extensions between them. "
                    "Each is a field of every sample, so nest JSON keys that vary under one key, and put no dot in ids."
                )
            self.shards.append(
                {key: compact([sample.get(key, self._blank(key)) for sample in samples]) for key in keys}
            )
            positions = {each: at for at, each in enumerate(self.counts)}
            self.sets.append(compact([positions[each] for each in sets]))
            self.archives.append(archive)

    def _blank(self, key: _Key) -> Any:
        """Return the cell of a sample that lacks a key or a member."""
        return None if key[0] not in self.kinds else "" if key[1] == "names" else 0

    def _fields(self, found: dict[str, tuple[Member, bytes | None]]) -> dict[str, tuple[Member, bytes | None]]:
        """Name a sample's members. A lone recording that is to be decoded is `audio`, whatever its format."""
        recordings = [extension for extension in found if self.audio and is_audio_file(f".{extension}")]
        fields = {"audio" if [extension] == recordings else extension: each for extension, each in found.items()}
        has_keys = self.columns is None or not {*self.columns} <= {"id", *fields}
        return {
            name: each
            for name, each in fields.items()
            if (has_keys and name.rpartition(".")[2] in _JSON) or self._keeps(name)
        }

    def _keeps(self, *names: str) -> bool:
        """Tell whether a field that will have one of these names is wanted."""
        if not (is_wanted := any(map(self.wants, names))) and len(self.left_out) < _MAX_COLUMNS:
            self.left_out.add(names[0])
        return is_wanted

    def _cells(self, field: str, member: Member, data: bytes | None) -> dict[_Key, Any]:
        """Return a member's cells: its value, its JSON keys or its place. Raises `ValueError` for a bad value."""
        if data is None:
            name = member.name.lower().removesuffix(".gz")
            self.kinds[field] = (
                "audio" if self.audio and is_audio_file(name) else "array" if is_array_file(name) else "raw"
            )
            return {(field, part): value for part, value in zip(_PLACE, member, strict=True)}
        suffix = field.rpartition(".")[2]
        try:
            text = data.decode("utf-8-sig")
            value = text if suffix in _TEXT else int(text) if suffix in _INTEGERS else _json.decode(text, 1, "")
        except (ValueError, BadLine) as error:
            raise ValueError(f"it is not valid as .{suffix} ({str(error)[:200].strip()}). Write it again.") from None
        if type(value) is not dict:
            return {(field, None): value}
        return {(field, key): item for key, item in value.items() if self._keeps(key, f"{field}_{key}")}

    def _joined(self, key: _Key) -> Values:
        """Take one column out of every shard, so that the columns are never all held twice."""
        shards = zip(self.shards, self.sets, strict=True)
        return joined(
            [shard.pop(key) if key in shard else compact([self._blank(key)] * len(sets)) for shard, sets in shards]
        )

    def rows(self) -> Rows:
        """Return the table, with the fields that at least half of the samples have. Any other sample is bad."""
        total, sizes = self.counts.total(), [len(each) for each in self.sets]
        held = collections.Counter[str]()
        for fields, count in self.counts.items():
            held.update(dict.fromkeys(fields, count))
        usual = {field for field, count in held.items() if 2 * count >= total}
        keys = dict.fromkeys(key for shard in self.shards for key in shard if key == _ID or key[0] in usual)
        cells = {key: self._joined(key) for key in keys}
        archive = Values(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))
        sets = joined(self.sets).values
        for position, fields in enumerate(self.counts):
            for row in np.flatnonzero(sets == position).tolist() if fields != usual else ():
                self.bad[row] = (
                    f"{self.archives[archive[row]].path}, sample {cells[_ID][row]!r}",
                    _unlike(fields, usual),
                )

        columns: dict[str, Sequence[Any] | Files] = {"id": cells.pop(_ID)}
        for (field, key), column in cells.items():
            if field in self.kinds:
                place: dict[str, Any] = {part: cells[field, part] for part in _PLACE}
                columns[field] = Files(self.kinds[field], archives=self.archives, archive=archive, **place)
            elif key != "id" or not all(a == b for a, b in zip(column, columns["id"], strict=True)):  # type: ignore[arg-type]
                name = field if key is None else key
                is_taken = name in columns or (key is not None and (name in usual - {field} or not self.wants(name)))
                columns[f"{field}_{name}" if is_taken else name] = column
        return Rows(columns, bad=self.bad)


def _samples(archive: Archive) -> Iterator[tuple[str, dict[str, tuple[Member, bytes | None]]]]:
    """Yield each sample's key and its members by extension. Those that hold a value come with their bytes."""

    def named() -> Iterator[tuple[str, str, Member, bytes | None]]:
        for member, read in members_of(archive):
            if match := _NAME.fullmatch(member.name):
                extension = match["extension"].lower().removesuffix(".gz")
                is_value = extension.rpartition(".")[2] in (*_TEXT, *_JSON, *_INTEGERS)
                yield match["key"], extension, member, read() if is_value else None

    for key, run in itertools.groupby(named(), lambda each: each[0]):
        found = {}
        for _, extension, member, data in run:
            if extension in found:
                problem = f"the sample {key!r} has a second member {member.name!r}."
                raise DataError(f"{archive.path}: {problem} Write the shard with a key of its own for each sample.")
            found[extension] = member, data
        yield key, found


def _unlike(fields: frozenset[str], usual: set[str]) -> str:
    if missing := sorted(usual - fields):
        return (
            f"it has no member for {missing[0]!r}, only for {excerpt(sorted(fields))}. A sample's members must lie "
            "next to each other, as `tar --sort=name` puts them, and its key must have no dot."
        )
    return f"it has a member for {min(fields - usual)!r}, which most samples lack. Give all the same members."
