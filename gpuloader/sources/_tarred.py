"""The option `tars`: finding the files that a manifest names among the members of tars."""

import collections
import posixpath
import re
from collections.abc import Mapping, Sequence

from gpuloader.sources._archives import Archive, Member, members_of
from gpuloader.sources._cells import Manifest, excerpt
from gpuloader.sources._kinds import is_audio_file
from gpuloader.sources._opening import progress
from gpuloader.sources._rows import NO_MEMBER, Files

Found = tuple[int, Member]
"""A member, with the position of its tar."""

_LATER_SEGMENT = re.compile(r"-sub\d+\Z")
"""What NeMo adds to the name in a row, for each later segment of one member."""
_SHARD_NUMBER = re.compile(r"(\d+)\D*\Z")


def locate_members(
    manifest: Manifest, columns: Mapping[str, Files], archives: Sequence[Archive], root: str | None
) -> tuple[dict[str, list[Found]], dict[int, tuple[str, str]]]:
    """Return each cell's member by field, and the rows that name one which is missing, as `Rows.bad` has them."""
    names = {field: [_normal(f"{root or ''}/{cell}") for cell in files.names] for field, files in columns.items()}
    members = _Members(archives, min(name.count("/") for cells in names.values() for name in cells))
    shards = manifest.columns.get("shard_id")
    located: dict[str, list[Found]] = {field: [] for field in columns}
    bad = {}
    for field, cells in names.items():
        for row, name in enumerate(progress(cells, "Finding", "members")):
            found = members.named(name, shards and shards[row], is_segment=bool(columns[field].segments))
            if len(found) > 1:
                first, second = (f"{member.name!r} in {archives[at].path}" for at, member in found[:2])
                raise manifest.error(
                    row,
                    f"{excerpt(name[1:])} could be {first} or {second}. Give only the tars that belong to this "
                    "manifest, or pass the members' folder as root=.",
                )
            if not found:
                place = f"{manifest.path}, {manifest.unit} {manifest.lines[row]}: {name[1:][-500:]}"
                bad[row] = place, "none of the tars has this member. Check tars= and root=."
            located[field].append(found[0] if found else NO_MEMBER)
    return located, bad


def _normal(name: str) -> str:
    """Return a name with a slash before each of its parts, so that one name ends in another only at a folder."""
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))


class _Members:
    """The members of some tars, by the last `depth` parts of their names, less the suffix."""

    def __init__(self, archives: Sequence[Archive], depth: int) -> None:
        self._depth = depth
        self._by_ending: dict[str, list[Found]] = collections.defaultdict(list)
        for at, archive in enumerate(progress(archives, "Listing", "tars")):
            for member, _ in members_of(archive):
                self._by_ending[self._ending(posixpath.splitext(_normal(member.name))[0])].append((at, member))
        numbers = (_SHARD_NUMBER.search(posixpath.basename(archive.path)) for archive in archives)
        self._shards = [found and int(found[1]) for found in numbers]

    def _ending(self, stem: str) -> str:
        return "/".join(stem.split("/")[-self._depth :])

    def named(self, name: str, shard: object, *, is_segment: bool) -> list[Found]:
        """Return the members that `name` fits best, given the `shard_id` that NeMo's rows have."""
        whole, suffix = posixpath.splitext(name)
        for stem in [whole, _LATER_SEGMENT.sub("", whole)] if is_segment or shard is not None else [whole]:
            ranked = collections.defaultdict(list)
            for at, member in self._by_ending.get(self._ending(stem), ()):
                its_stem, its_suffix = posixpath.splitext(_normal(member.name))
                is_recoded = shard is not None and is_audio_file(name) and is_audio_file(member.name)
                if its_stem.endswith(stem) and ((same_kind := its_suffix.lower() == suffix.lower()) or is_recoded):
                    ranked[self._shards[at] == shard or shard is None, same_kind, its_stem == stem].append((at, member))
            if ranked:
                return ranked[max(ranked)]
        return []
