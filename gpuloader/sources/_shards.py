"""The paths that `path` and `tars` stand for, where either is a list or a brace pattern."""

import itertools
import math
import os
import re
from collections.abc import Sequence

from gpuloader._errors import DataError
from gpuloader.sources._kinds import is_tar_file
from gpuloader.sources._paths import NOT_A_PATH, checked, files_at, listing

_MOST_PATHS = 1_000_000
_NEMO_RANGE = re.compile(r"(?:_OP_|[(\[<])(\d+\.\.\d+)(?:_CL_|[)\]>])")
_BRACES = re.compile(r"\{[^{}]*(?:,|\.\.)")


def files_in(given: Sequence[str]) -> list[str]:
    """Return the files of some paths, folders, globs and brace patterns. Tars keep the order of the paths."""
    paths = [path for each in given for path in expanded(each)]
    absent = [path for path in paths if not os.path.exists(path)]
    if remote := next(filter(NOT_A_PATH.match, absent), None):
        raise DataError(f"{remote}: no command is run and no address is fetched. Give the files' paths on the disk.")
    missing = [path for path in absent if not any(mark in path for mark in "*?[")]
    if missing and len(paths) == 1:
        raise DataError(f"{paths[0]}: there is no such file or folder.")
    if missing:
        raise DataError(f"{given[0]}: {listing(missing)}\nCorrect the list or the pattern.")
    files, tars = [], {}
    for path in paths:
        found = [path] if os.path.isfile(path) else files_at(path)
        if not found and len(paths) > 1:
            raise DataError(f"{path}: it stands for no file. Correct it, or leave it out.")
        files += [each for each in found if not is_tar_file(each)]
        for tar in checked(path, filter(is_tar_file, found)):
            if (name := os.path.abspath(tar)) in tars:
                raise DataError(f"{tar}: it is given twice, so its samples would come twice. Give it once.")
            tars[name] = tar
    return [*tars.values(), *files]


def expanded(pattern: str) -> list[str]:
    """Return the paths in a pattern as WebDataset and NeMo write them. A path that exists is taken as written."""
    if os.path.exists(pattern):
        return [pattern]
    if "::" in pattern and not NOT_A_PATH.match(pattern):
        return [path for each in pattern.split("::") for path in expanded(each)]
    if not _BRACES.search(braced := _NEMO_RANGE.sub(r"{\1}", pattern)):
        return [pattern]
    import braceexpand  # Only here, so that a checkout runs where nothing could be installed.

    # braceexpand holds every choice at once, so their number is bounded first.
    ranges = [abs(int(last[:19]) - int(first[:19])) + 1 for first, last in re.findall(r"(\d+)\.\.(-?\d+)", braced)]
    try:
        if math.prod(ranges) <= _MOST_PATHS:
            paths = list(itertools.islice(braceexpand.braceexpand(braced, escape=False), _MOST_PATHS + 1))
            if len(paths) <= _MOST_PATHS:
                return paths
    except ValueError:
        raise DataError(f"{pattern}: its braces are not in pairs. Write a range as in {{000..127}}.") from None
    raise DataError(f"{pattern}: it stands for more than {_MOST_PATHS:,} paths, which is the limit. Give a glob.")
