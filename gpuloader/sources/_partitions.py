"""What the paths of Parquet files say: the split that each belongs to, and the columns that only its folders hold."""

import collections
import glob
import os
import re
import urllib.parse
from collections.abc import Container, Iterable, Iterator, Sequence

import pyarrow as pa

from gpuloader._errors import DataError

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?:data)?(?:set)?(?![a-z])", re.I
)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def refuse_splits(folder: str, paths: Sequence[str]) -> None:
    """Raise `DataError` if the folder's files are named for several splits, as Hugging Face names them."""
    names = [os.path.relpath(path, folder).split(os.sep) for path in paths]
    suffix = os.path.splitext(paths[0])[1]

    def whole(parts: Sequence[str]) -> str:
        return os.path.join(glob.escape(folder), *parts) + suffix

    def refusal(splits: Iterable[str], one: str | None) -> DataError:
        fix = f"Give the glob for one, as in read({one!r})" if one else "Move each into a folder, and read that"
        return DataError(
            f"{folder}: it holds the splits {', '.join(sorted(splits))}, which would be joined. {fix}. "
            f"To join them, use read({whole(['**', '*'])!r})."
        )

    for split_of in (_split_in_folders, _split_in_shard):
        patterns = collections.defaultdict(set)
        for split, pattern in filter(None, map(split_of, names)):
            patterns[split].add(pattern)
        if len(patterns) > 1:
            # The longest name is the start of no other, so its glob takes nothing else.
            split = max(patterns, key=lambda name: (name.startswith("train"), len(name)))
            raise refusal(patterns, whole(max(patterns[split], key=lambda parts: len("".join(parts)))))

    groups = collections.defaultdict(list)
    for parts in names:
        named = [*(name for name in parts[:-1] if "=" not in name), parts[-1]]
        if words := {word.lower() for name in named for word in _SPLIT.findall(name)}:
            groups["+".join(sorted(words))].append(parts)
    if len(groups) > 1:
        for split in sorted(groups, key=lambda name: "train" not in name):
            for one in map(whole, _globs_for(groups[split][0])):
                found = [os.path.relpath(path, folder).split(os.sep) for path in glob.glob(one, recursive=True)]
                if sorted(found) == sorted(groups[split]):
                    raise refusal(groups, one)
        raise refusal(groups, None)


def _split_in_folders(names: list[str]) -> tuple[str, tuple[str, ...]] | None:
    """The split, and the parts of a glob for it, less the suffix."""
    for depth, name in enumerate(names[:-1]):
        if name.lower().startswith("split=") or ("=" not in name and _SPLIT.search(name)):
            return name.removeprefix("split="), (*["**"][:depth], glob.escape(name), "**", "*")
    return None


def _split_in_shard(names: list[str]) -> tuple[str, tuple[str, ...]] | None:
    found = _SHARD.match(names[-1])
    return found and (found[1], (*["**"][: len(names) - 1], f"{glob.escape(found[1])}-*"))


def _globs_for(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Globs, less the suffix, that take this file and may take the rest of its split."""
    *folders, file = names
    stem = os.path.splitext(file)[0]
    for depth, name in enumerate([*folders, stem]):
        for found in _SPLIT.finditer(name):
            start = glob.escape(name[: found.end()])
            for pattern in (f"{start}*", f"*{found[1]}*", f"*{found[0]}"):
                yield (*["**"][:depth], pattern, *(["**", "*"] if depth < len(folders) else []))
    yield (*map(glob.escape, folders), "*")
    yield (*map(glob.escape, folders), glob.escape(stem))


def partitions(given: str, paths: Sequence[str], stored: Container[str]) -> pa.Table:
    """A row for each file, with a column for each folder such as `speaker=3` that the files have not `stored`.

    Only folders below the path that was `given` count, or from a glob's first wildcard on.
    """
    top = given if os.path.exists(given) else os.path.dirname(re.split(r"[*?[]", given)[0])
    rows = []
    for path in paths:
        pairs = (name.partition("=") for name in os.path.relpath(path, top or os.curdir).split(os.sep)[:-1])
        row = {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, mark, value in pairs if key and mark}
        rows.append({key: None if value == _NULL else value for key, value in row.items() if key not in stored})
        if odd := sorted(rows[-1].keys() ^ rows[0].keys()):
            raise DataError(
                f"{path} and {paths[0]}: only one is in a folder that gives the column {odd[0]!r}. "
                "Move the other into one, or give a glob of the files that belong together."
            )
    columns = {}
    for key in rows[0]:
        texts = pa.array(cells := [row[key] for row in rows], pa.string())
        is_number = any(cells) and all(cell is None or _INTEGER.fullmatch(cell) for cell in cells)
        columns[key] = texts.cast(pa.int64()) if is_number else texts
    return pa.table(columns)
