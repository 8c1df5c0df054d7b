"""Kaldi's data folders: `wav.scp` and the files beside it, joined by id."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuloader._errors import DataError
from gpuloader.sources._archives import Archive, Member
from gpuloader.sources._audio import WHOLE, Segment, rate_and_length
from gpuloader.sources._cells import excerpt
from gpuloader.sources._manifests import numbered_lines
from gpuloader.sources._opening import COPY_AGAIN, opened, progress
from gpuloader.sources._options import Options
from gpuloader.sources._paths import NOT_A_PATH, no_such_file
from gpuloader.sources._rows import NO_MEMBER, Files, Rows

_FIELDS = {"text": "text", "speaker": "utt2spk", "language": "utt2lang"}
_LINE = re.compile(r"\s*(\S*)\s*(.*)", re.A | re.S)
_SEGMENT = re.compile(r"(\S+)\s+(\S+)\s+(\S+)(?:\s+(\d{1,4}))?", re.A)
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})", re.A)
_OVERSHOOT_SECONDS = 0.5
_TO_THE_END = -1
_FIX_FOLDER = "Make the files agree, as Kaldi's utils/fix_data_dir.sh does."


class _Listing(NamedTuple):
    """One of the folder's files: for each id, the number of its line and the rest of that line."""

    path: str
    entries: dict[str, tuple[int, str]]

    def place(self, key: str) -> str:
        return f"{self.path}, line {self.entries[key][0]}"


def rows_in(path: str, files: Sequence[str], options: Options) -> Rows | None:
    """Return a row for each utterance of a folder that has a `wav.scp`, or None for any other path."""
    if not os.path.lexists(os.path.join(path, "wav.scp")):
        return None
    options.refuse(path, "Kaldi folders", "names", "delimiter", "files", "segment", "tars")
    present = {field: name for field, name in _FIELDS.items() if os.path.lexists(os.path.join(path, name))}
    options.check_columns(path, ["id", "audio", *present])
    wanted = ("wav.scp", "segments", *(name for field, name in present.items() if options.wants(field)))
    names = [name for name in wanted if os.path.lexists(os.path.join(path, name))]
    listings = {name: _read_listing(os.path.join(path, name), options.encoding) for name in names}
    recordings, utterances = (
        _Recordings(listings["wav.scp"], options.root),
        listings.get("segments", listings["wav.scp"]),
    )
    if not utterances.entries:
        raise DataError(f"{utterances.path}: it has no lines. Give it a line for each utterance.")
    fields = {field: listings[name] for field, name in _FIELDS.items() if name in listings}
    ids = list(dict.fromkeys(key for listing in (utterances, *fields.values()) for key in listing.entries))
    members, segments, bad = [], [], {}
    for row, key in enumerate(progress(ids, "Finding", "utterances")):
        member, segment = NO_MEMBER, WHOLE
        times = _times(utterances, key) if "segments" in listings and key in utterances.entries else None
        try:
            if lacking := next((each for each in (utterances, *fields.values()) if key not in each.entries), None):
                raise DataError(f"{lacking.path} has no line for it. {_FIX_FOLDER}")
            if options.wants("audio"):
                member = recordings.member(key if times is None else times[0])
                segment = WHOLE if times is None else recordings.segment(*times)
        except DataError as error:
            listing = next(each for each in (utterances, *fields.values()) if key in each.entries)
            bad[row] = f"{listing.place(key)}, utterance {excerpt(key)}", str(error)
        members.append(member)
        segments.append(segment)
    columns: dict[str, Any] = {
        "id": ids,
        "audio": recordings.column(members, segments if "segments" in listings else ()),
    }
    columns |= {field: [listing.entries.get(key, (0, ""))[1] for key in ids] for field, listing in fields.items()}
    lines = [utterances.entries.get(key, (0, ""))[0] for key in ids]
    return Rows(columns, utterances.path, lines, bad=bad, watched=list(recordings.missing))


def _read_listing(path: str, encoding: str | None) -> _Listing:
    listing = _Listing(path, {})
    for number, line in numbered_lines(path, encoding):
        key, rest = _LINE.findall(line.rstrip(" \t"))[0]
        if key in listing.entries:
            first = listing.entries[key][0]
            raise DataError(f"{path}, line {number}: the id {excerpt(key)} is on line {first} too. Keep one.")
        listing.entries[key] = number, rest
    return listing


def _times(segments: _Listing, key: str) -> tuple[str, float, float, int | None]:
    """Return a segment's recording, its start and its end in seconds, and its channel."""
    found = _SEGMENT.fullmatch(rest := segments.entries[key][1])
    try:
        if found and 0 <= (start := float(found[2])) < 1e9 and (start < (end := float(found[3])) < 1e9 or end == -1):
            return found[1], start, end, None if found[4] is None else int(found[4])
    except ValueError:
        pass
    raise DataError(
        f"{segments.place(key)}: found {excerpt(rest)} after the id. Give the recording, the start and a later end in "
        "seconds (or -1), and perhaps a channel, as in `utt1 rec1 0.5 2.75`."
    )


class _Recordings:
    """The entries of `wav.scp`. Its methods raise `DataError` for a recording that makes its utterances bad."""

    def __init__(self, listing: _Listing, root: str | None) -> None:
        for key, (_, entry) in listing.entries.items():
            if entry == "-" or "|" in (entry[:1], entry[-1:]) or NOT_A_PATH.match(entry):
                raise DataError(
                    f"{listing.place(key)}: {excerpt(entry)} is not a file, and no command is run and no address is "
                    "fetched. Write the audio out, as Kaldi's wav-copy does, and list those files."
                )
        self._listing, self._root = listing, root
        self.missing: dict[str, None] = {}
        """The paths at which a recording or its archive was looked for in vain, in order."""
        self._archives: list[Archive] = []
        self._positions: dict[str, int] = {}
        self._members: dict[str, tuple[int, Member]] = {}
        self._headers: dict[str, tuple[int, int]] = {}

    def member(self, key: str) -> tuple[int, Member]:
        if key not in self._listing.entries:
            raise DataError(f"{self._listing.path} has no line for its recording {excerpt(key)}. {_FIX_FOLDER}")
        if key not in self._members:
            self._members[key] = self._located(key, os.path.join(self._root or "", self._listing.entries[key][1]))
        return self._members[key]

    def _located(self, key: str, path: str) -> tuple[int, Member]:
        if os.path.isfile(path):
            return -1, Member(path, 0, 0)
        if not (found := _IN_ARCHIVE.fullmatch(path)) or not os.path.isfile(found[1]):
            self.missing[found[1] if found else path] = None
            raise DataError(f"{excerpt(path)}: {no_such_file(self._root)}")
        if (at := self._positions.setdefault(found[1], len(self._archives))) == len(self._archives):
            self._archives.append(Archive.at(found[1]))
        with opened(found[1], path) as file:
            offset = file.seek(int(found[2]))
            size = 8 + int.from_bytes((head := file.read(8))[4:], "little")
            if head[:4] != b"RIFF" or offset + size > self._archives[at].size:
                raise DataError(f"no whole WAV file starts at this offset. {COPY_AGAIN}")
        return at, Member(f"{key}.wav", offset, size)

    def segment(self, key: str, start: float, end: float, channel: int | None) -> Segment:
        """Return the samples that Kaldi's extract-segments would take."""
        if key not in self._headers:
            files = self.column([self._members[key]], ())
            self._headers[key] = rate_and_length(files.file(0, partly=True), files.label(0))
        rate, length = self._headers[key]
        first, stop = (math.floor(seconds * rate + 0.5) for seconds in (start, end))
        stop = length if end == _TO_THE_END else min(stop, length)
        if stop <= first or end > length / rate + _OVERSHOOT_SECONDS:
            raise DataError(
                f"the segment from {start:.10g} s to {end:.10g} s is empty, or runs past the end of the recording, at "
                f"{length / rate:.10g} s. Correct its times."
            )
        return Segment(first / rate, (stop - first) / rate, channel=channel)

    def column(self, members: Sequence[tuple[int, Member]], segments: Sequence[Segment]) -> Files:
        if self._archives:
            return Files.in_archives("audio", self._archives, members, segments=segments)
        return Files("audio", [member.name for _, member in members], segments)
