"""What the paths of Parquet files say: the split that each belongs to, and the columns that only its folders hold."""

import collections
import glob
import os
import re
import urllib.parse
from collections.abc import Container, Iterator, Sequence

import pyarrow as pa

from gpuloader import _folders
from gpuloader._errors import DataError

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?:data)?(?:set)?(?![a-z])", re.I
)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def refuse_splits(folder: str, paths: Sequence[str]) -> None:
    """Raise `DataError` if the folder's files are named for several splits, as Hugging Face names them."""
    suffix = os.path.splitext(paths[0])[1]

    def whole(parts: Sequence[str]) -> str:
        return os.path.join(glob.escape(folder), *parts) + suffix

    for split_of in (_split_in_folders, _split_in_shard, _split_in_words):
        splits = collections.defaultdict(list)
        for path in paths:
            if split := split_of(os.path.relpath(path, folder).split(os.sep)):
                splits[split].append(os.path.normpath(path))
        if len(splits) > 1:
            exact = (
                pattern
                for split in sorted(splits, key=lambda name: ("train" not in name, -len(name)))
                for pattern in map(whole, _globs_for(os.path.relpath(splits[split][0], folder).split(os.sep)))
                if set(map(os.path.normpath, _folders.matches(pattern))) == set(splits[split])
            )
            one = next(exact, None)
            fix = f"Give the glob for one, as in read({one!r})" if one else "Move each into a folder, and read that"
            raise DataError(
                f"{folder}: it holds the splits {', '.join(sorted(splits))}, which would be joined. {fix}. "
                f"To join them, use read({whole(['**', '*'])!r})."
            )


def _split_in_folders(names: list[str]) -> str | None:
    found = (
        name for name in names[:-1] if name.lower().startswith("split=") or ("=" not in name and _SPLIT.search(name))
    )
    return next(found, "").removeprefix("split=")


def _split_in_shard(names: list[str]) -> str | None:
    return found[1] if (found := _SHARD.match(names[-1])) else None


def _split_in_words(names: list[str]) -> str | None:
    named = [*(name for name in names[:-1] if "=" not in name), names[-1]]
    return "+".join(sorted({word.lower() for name in named for word in _SPLIT.findall(name)}))


def _globs_for(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield globs, less the suffix, that take the file whose path has these parts, and may take its whole split."""
    *folders, file = names
    stem = os.path.splitext(file)[0]
    for depth, name in enumerate(folders):
        yield (*["**"][:depth], glob.escape(name), "**", "*")
    if shard := _SHARD.match(file):
        yield (*["**"][: len(folders)], f"{glob.escape(shard[1])}-*")
    for depth, name in enumerate([*folders, stem]):
        for found in _SPLIT.finditer(name):
            start = glob.escape(name[: found.end()])
            for pattern in (f"{start}*", f"*{found[1]}*", f"*{found[0]}"):
                yield (*["**"][:depth], pattern, *(["**", "*"] if depth < len(folders) else []))
    yield (*map(glob.escape, folders), "*")
    yield (*map(glob.escape, folders), glob.escape(stem))


def partitions(given: str, paths: Sequence[str], stored: Container[str]) -> pa.Table:
    """Return a row for each file, with a column for each folder such as `speaker=3` that is not `stored` in them.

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
