"""Refusing a folder or a glob whose files are named for several splits, such as train and test."""

import collections
import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from gpuloader import _folders
from gpuloader._errors import DataError
from gpuloader.sources._paths import files_at
from gpuloader.sources._shards import expanded

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?:data)?(?:set)?(?![a-z])", re.I
)
_MOST_SPLITS_TRIED = 8


def refuse_splits(given: str, paths: Sequence[str]) -> None:
    """Raise `DataError` if a folder or a wildcard spans files that are named for several splits.

    Braces say that splits are to be joined, so each path that they stand for is judged alone.
    """
    for pattern in itertools.filterfalse(os.path.isfile, expanded(given)):
        own = sorted(set(paths).intersection(files_at(pattern)))
        top = top_of(pattern) or os.curdir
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
        example = "{train,test}-*" + os.path.splitext(splits[order[0]][0])[1]
        return f"{one} To join them, give a glob for each in braces, as in {example!r}."
    return f"{one} To join them, use read({start + '{' + ','.join(globs) + '}'!r})."


def top_of(given: str) -> str:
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
