"""What the paths of Parquet files say: the split that each belongs to, and the columns that only its folders hold."""

import collections
import glob
import itertools
import os
import re
import urllib.parse
from collections.abc import Container, Iterator, Mapping, Sequence

import pyarrow as pa

from gpuloader import _folders
from gpuloader._errors import DataError
from gpuloader.sources._paths import files_at
from gpuloader.sources._shards import expanded

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?:data)?(?:set)?(?![a-z])", re.I
)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_MOST_SPLITS_TRIED = 8
_NULL = "__HIVE_DEFAULT_PARTITION__"


def refuse_splits(given: str, paths: Sequence[str]) -> None:
    """Raise `DataError` if a folder or a wildcard spans files that are named for several splits.

    Braces say that splits are to be joined, so each path that they stand for is judged alone.
    """
    patterns = expanded(given)
    for pattern in itertools.filterfalse(os.path.isfile, patterns):
        own = paths if len(patterns) == 1 else sorted(set(paths).intersection(files_at(pattern)))
        top = _top_of(pattern) or os.curdir
        # A glob that names a split, such as train*, may take all its subsets, such as train.100 and train.360.
        is_named = pattern != top and _SPLIT.search(os.path.relpath(pattern, top))
        for split_of in (_split_in_words,) if is_named else (_split_in_folders, _split_in_shard, _split_in_words):
            splits = collections.defaultdict(list)
            for path in own:
                if split := split_of(os.path.relpath(path, top).split(os.sep)):
                    splits[split].append(os.path.normpath(path))
            if len(splits) > 1:
                problem = f"it holds the splits {', '.join(sorted(splits))}, which would be joined."
                raise DataError(f"{pattern}: {problem} {_advice_for(top, splits)}")


def _advice_for(top: str, splits: Mapping[str, Sequence[str]]) -> str:
    """Say how to read one split and how to join all, with globs that were tried."""
    start = os.path.join(glob.escape(top), "")

    def exact(paths: Sequence[str]) -> str | None:
        suffix, names = os.path.splitext(paths[0])[1], os.path.relpath(paths[0], top).split(os.sep)
        globs = (os.path.join(*parts) + suffix for parts in _globs_for(names))
        return next(
            (each for each in globs if {*map(os.path.normpath, _folders.matches(start + each))} == {*paths}), None
        )

    order = sorted(splits, key=lambda name: ("train" not in name, -len(name)))
    globs = list(filter(None, (exact(splits[split]) for split in order[:_MOST_SPLITS_TRIED])))
    one = f"Give the glob for one, as in read({start + globs[0]!r})." if globs else "Give a glob that takes only one."
    if len(globs) < len(splits):
        return f"{one} To join them, give a glob for each in braces, as in '{{train,test}}-*.parquet'."
    return f"{one} To join them, use read({start + '{' + ','.join(globs) + '}'!r})."


def _top_of(given: str) -> str:
    """Return a path that exists as it is, or else the folder in which a glob's first wildcard applies."""
    return given if os.path.exists(given) else os.path.dirname(re.split(r"[*?[]", given)[0])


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
    top, rows = _top_of(given), []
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
