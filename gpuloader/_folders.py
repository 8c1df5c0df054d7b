"""Searching folders through links, in a time that loops among the links cannot multiply."""

import collections
import glob
import os
import re
from collections.abc import Iterable, Iterator

_ANY_FOLDERS = re.compile(r"(?<![^/\\])\*\*(?:[/\\]+|\Z)")


def walk(tops: Iterable[str]) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield each folder in and under `tops`, with its entries that are neither folders nor hidden.

    A link to a folder that the search is inside is not followed. Any other folder comes by two routes at most,
    which is enough for the caller to see that its files repeat.
    """
    routes: dict[str, set[str]] = collections.defaultdict(set)
    waiting = collections.deque((top, frozenset[str]()) for top in tops)
    while waiting:
        folder, ancestors = waiting.popleft()
        real, route = os.path.realpath(folder), os.path.normpath(folder)
        if real in ancestors or route in routes[real] or len(routes[real]) == 2:
            continue
        routes[real].add(route)
        with os.scandir(folder or os.curdir) as scan:
            entries = sorted((entry for entry in scan if not entry.name.startswith(".")), key=lambda each: each.name)
        inside = ancestors | {real}
        waiting.extend((os.path.join(folder, entry.name), inside) for entry in entries if entry.is_dir())
        yield folder, [entry for entry in entries if not entry.is_dir()]


def matches(pattern: str) -> list[str]:
    """Return the paths that a glob matches. `glob` itself would follow `**` round every loop of links."""
    first, *others = _ANY_FOLDERS.split(pattern)
    found = glob.glob(first) if first else [""]
    for part in others:
        folders = [folder for folder, _ in walk(each for each in found if os.path.isdir(each or os.curdir))]
        is_last = not part and pattern.endswith("**")
        found = [path for each in folders for path in glob.glob(os.path.join(glob.escape(each), part or "*" * is_last))]
    return found
