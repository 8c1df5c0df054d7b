"""Lhotse's cuts, whose recordings are files or, in a Shar folder, members of the tar beside each file of cuts."""

import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from gpuloader._errors import DataError
from gpuloader.sources import _json
from gpuloader.sources._archives import Archive, Member, members_of
from gpuloader.sources._audio import WHOLE, Segment
from gpuloader.sources._cells import BadLine, excerpt
from gpuloader.sources._manifests import numbered_lines
from gpuloader.sources._opening import progress
from gpuloader.sources._options import Options
from gpuloader.sources._paths import NOT_A_PATH, checked, no_such_file
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._splits import refuse_splits

_TYPES = ("MonoCut", "MultiCut", "Cut", "MixedCut", "PaddingCut")
_SHAR_CUTS = re.compile(r"cuts(\.\d+)?\.jsonl(?:\.gz)?")
_SHAR_TAR = re.compile(r"recording(\.\d+)?\.tar")
_FILLED_SECONDS = 0.5
_LARGEST = 768_000
"""The limit for a rate in Hz, and for a time in seconds, where it is over eight days."""
_SAVE_AUDIO = "Have Lhotse write the audio out first, with CutSet.save_audios."


def rows_in(path: str, files: Sequence[str], options: Options) -> Rows | None:
    """Return the cuts of a Shar folder, or of JSON Lines files that start with a cut. Return None for other files."""
    tars = {each for each in files if _SHAR_TAR.fullmatch(os.path.basename(each))}
    if tars:
        files = [each for each in files if _SHAR_CUTS.fullmatch(os.path.basename(each))]
    elif os.path.isdir(path) or not all(each.lower().endswith((".jsonl", ".jsonl.gz")) for each in files):
        return None
    if not files or not _starts_with_a_cut(min(files), options):
        return None
    files = checked(path, files)
    options.refuse(path, "Lhotse's cuts", "names", "delimiter", "files", "segment", "tars")
    if alone := tars.difference(map(_tar_beside, files)):
        raise DataError(f"{min(alone)}: the file of cuts with its number is missing. Copy the folder again.")
    refuse_splits(path, files)
    listing = _Listing(options)
    for file in progress(files, "Listing", "files"):
        listing.add(file)
    return listing.rows(files[0] if len(files) == 1 else None)


def _starts_with_a_cut(path: str, options: Options) -> bool:
    try:
        record = _json.decode(next(numbered_lines(path, options.encoding), (1, ""))[1], 1, "")
    except BadLine:
        return False
    is_typed = isinstance(record, dict) and record.get("type") in _TYPES
    return is_typed and any(key in record for key in ("supervisions", "tracks", "feat_value"))


def _tar_beside(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, _SHAR_CUTS.sub(r"recording\1.tar", name))


class _Listing:
    """The cuts so far, as a list for each part of a row."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.fields: dict[str, list[Any]] = {"id": [], "text": [], "speaker": [], "language": []}
        self.archives: list[Archive] = []
        self.members: list[tuple[int, Member]] = []
        self.segments: list[Segment] = []
        self.seconds: list[float] = []
        self.lines: list[int] = []
        self.bad: dict[int, tuple[str, str]] = {}
        self.rate = options.sample_rate
        self.is_file = functools.lru_cache(1024)(os.path.isfile)

    def add(self, path: str) -> None:
        members = None
        for number, line in progress(numbered_lines(path, self.options.encoding), "Listing", "cuts"):
            place = f"{path}, line {number}"
            try:
                cut = _json.decode(line, number, "Write one cut on each line.")
                place += f", cut {excerpt(cut['id'])}"
                source = self._add_cut(cut)
                if source is None:
                    self.bad[len(self.lines)] = place, "it has no recording, and features are not read. Give it one."
                elif source["type"] == "file":
                    name = os.path.join(self.options.root or "", source["source"])
                    self.members[-1] = -1, Member(name, 0, 0)
                    if not self.is_file(name):
                        self.bad[len(self.lines)] = f"{place}: {name[-500:]}", no_such_file(self.options.root)
                else:
                    members = members or self._recordings_in(_tar_beside(path))
                    self.members[-1] = self._member_for(cut["id"], members)
                    if _is_whole(self.segments[-1], cut, source):
                        self.segments[-1] = WHOLE
            except BadLine as bad:
                raise DataError(f"{path}, {bad}") from None
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                problem = f"it lacks {error}" if type(error) is KeyError else str(error)[:200]
                raise DataError(f"{place}: it is not a cut as Lhotse writes them ({problem}). Correct it.") from None
            self.lines.append(number)
        if members is not None and (extra := next(members, None)):
            raise DataError(f"{path}: it has no cut for {extra.name!r} in {self.archives[-1].path}. Copy both again.")

    def _add_cut(self, cut: dict[str, Any]) -> dict[str, Any] | None:
        """Add a cut's row, but for where its bytes are. Return the source that has its audio, if there is one."""
        if cut["type"] not in _TYPES[:3]:
            raise DataError(f"it is a {excerpt(cut['type'])}, and only MonoCut and MultiCut are read. {_SAVE_AUDIO}")
        for name, value in {"id": cut["id"], **_supervised(cut.get("supervisions") or [])}.items():
            self.fields[name].append(value)
        source, segment = None, WHOLE
        if (recording := cut.get("recording")) is not None:
            rate = round(_number(recording, "sampling_rate", least=1))
            if self.options.sample_rate is None and rate != (first := self.rate or rate):
                raise DataError(f"its rate is {rate} Hz, but earlier cuts have {first}. Pass sample_rate= to resample.")
            start, count = (math.floor(round(_number(cut, key) * rate, 8) + 0.5) for key in ("start", "duration"))
            self.rate = self.rate or rate
            source, channel = _source_of(recording, cut["channel"], self.options)
            # In seconds, since Opus may decode at another rate than the one that the cut counts in.
            segment = Segment(start / rate, count / rate, channel=channel, fill=_FILLED_SECONDS)
        self.members.append((-1, Member("", 0, 0)))
        self.segments.append(segment)
        self.seconds.append(segment.duration or 0.0)
        return source

    def _recordings_in(self, path: str) -> Iterator[Member]:
        """Return the members of a Shar tar that hold audio. Each is followed by a member that describes it."""
        self.archives.append(Archive.tar_at(path))
        members = [member for member, _ in members_of(self.archives[-1])]
        return (member for member in members[::2] if not member.name.endswith(".nodata"))

    def _member_for(self, cut: str, members: Iterator[Member]) -> tuple[int, Member]:
        member = next(members, None)
        if member is None or member.name.rpartition(".")[0] != cut:
            found = "no more recordings" if member is None else f"{member.name!r} in its place"
            raise DataError(f"{self.archives[-1].path} has {found}. Cuts and their tar must be written together.")
        return len(self.archives) - 1, member

    def rows(self, manifest: str | None) -> Rows:
        if not self.archives:
            audio = Files("audio", [member.name for _, member in self.members], self.segments)
        elif any(segment != WHOLE for segment in self.segments):
            audio = Files.in_archives("audio", self.archives, self.members, segments=self.segments)
        else:
            audio = Files.in_archives("audio", self.archives, self.members, seconds=self.seconds)
        fields = {name: cells for name, cells in self.fields.items() if any(cell is not None for cell in cells)}
        columns = {"id": fields.pop("id", self.fields["id"]), "audio": audio, **fields}
        bad = self.bad if self.options.wants("audio") else {}
        return Rows(columns, manifest, self.lines if manifest else (), bad=bad, sample_rate=self.rate)  # type: ignore[arg-type]


def _number(record: dict[str, Any], key: str, least: int = 0) -> float:
    if type(value := record[key]) not in (int, float) or not least <= value <= _LARGEST:
        raise DataError(f"its {key!r} is {excerpt(value)}. Give it as a number from {least} to {_LARGEST:,}.")
    return float(value)


def _is_whole(segment: Segment, cut: dict[str, Any], source: dict[str, Any]) -> bool:
    """Tell whether a cut takes all of its Shar member, as it does unless it was trimmed after the tar was written."""
    recording, channels = cut["recording"], cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    seconds = recording["num_samples"] / recording["sampling_rate"]
    return (segment.offset, segment.duration, channels) == (0, seconds, source["channels"])


def _supervised(supervisions: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a cut's text, and the speaker and the language if all its supervisions agree on them."""
    texts = []
    for each in sorted(supervisions, key=lambda each: each["start"]):
        if (text := each.get("text")) is None:
            text = ((each.get("custom") or {}).get("texts") or [None])[0]  # LibriHeavy's text as the book has it.
        texts += [] if text is None else [text]
    found = {name: {each.get(name) for each in supervisions} - {None} for name in ("speaker", "language")}
    agreed = {name: values.pop() if len(values) == 1 else None for name, values in found.items()}
    return {"text": " ".join(texts) if texts else None, **agreed}


def _source_of(recording: dict[str, Any], channels: Any, options: Options) -> tuple[dict[str, Any], int | None]:
    """Return the source that has a cut's channels, and the channel to take from its file, or None for the option's."""
    if transforms := recording.get("transforms"):
        raise DataError(
            f"its recording has the transforms {excerpt([each['name'] for each in transforms])}, which are not "
            f"applied. Read the cuts from before them, and use sample_rate= or gpuloader.transforms. Or: {_SAVE_AUDIO}"
        )
    channels = channels if isinstance(channels, list) else [channels]
    if isinstance(options.channel, int):
        if options.channel >= len(channels):
            raise DataError(f"it has no channel {options.channel}, counted from 0. Pass a lower channel=.")
        channels = [channels[options.channel]]
    source = next((each for each in recording["sources"] if channels[0] in each["channels"]), None)
    if source is None:
        raise ValueError(f"no source has its channel {excerpt(channels[0])}")
    if source["type"] not in ("file", "shar") or NOT_A_PATH.match(source["source"]):
        raise DataError(
            f"its source is the {excerpt(source['type'])} {excerpt(source['source'])}, but no command is run and no "
            f"address is fetched. {_SAVE_AUDIO}"
        )
    if len(channels) > 1 and sorted(channels) != sorted(source["channels"]):
        raise DataError(f"its channels {excerpt(channels)} are not those of one file. Pass channel=0 for the first.")
    is_picked = isinstance(options.channel, int) or len(channels) < len(source["channels"])
    return source, source["channels"].index(channels[0]) if is_picked else None
