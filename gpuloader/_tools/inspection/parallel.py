"""Recognising parallel folders, such as FastSpeech2's mel/, pitch/ and duration/: each is one field of every sample."""

import collections
import os
import re
from typing import Any

import numpy as np

from gpuloader import DataError
from gpuloader._schema import leaves
from gpuloader.sources._paths import listing
from gpuloader.sources._source import Source

_PROBES = 16


def parallel_folders(source: object) -> dict[str, str]:
    """Return each field's folder, or nothing unless the source is array files in parallel folders.

    Speakers' folders may have matching file names too, so the folders must also hold different kinds of arrays.
    """
    if not (isinstance(source, Source) and source._paths):
        return {}
    paths = source._paths
    top = os.path.commonpath(paths)
    members: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for index, path in enumerate(paths):
        name, _, rest = os.path.normpath(path)[len(top) :].lstrip(os.sep).partition(os.sep)
        if rest:  # A file beside the folders, such as stats.npy, belongs to no sample.
            members[name][index] = rest
    if len(members) < 2:
        return {}
    # File names may differ by the field's name, as in LJSpeech-mel-001.npy and LJSpeech-pitch-001.npy.
    field = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, members))})(?![^\W_])")
    keys = {name: {field.sub("", rest): index for index, rest in each.items()} for name, each in members.items()}
    every = {key: index for each in keys.values() for key, index in each.items()}
    if 2 * len(set(every).intersection(*keys.values())) <= len(every):
        return {}
    kinds = {_kind(source, list(each)) for each in members.values()}
    if None in kinds or len(kinds) == 1:
        return {}
    folders = {name: os.path.join(top, name) for name in members}
    missing = [
        f"in {folders[name]}, the match of {paths[every[key]]}"
        for name in keys
        for key in every
        if key not in keys[name]
    ]
    if missing:
        raise DataError(
            f"the folders {list(folders)} are fields of the same samples, but {listing(missing)}\n"
            "Make them, or read a manifest of the complete samples, with a template in files= for each folder."
        )
    return folders if len({tuple(each) for each in keys.values()}) == 1 else {}


def _kind(source: Source, indices: list[int]) -> tuple[Any, ...] | None:
    """Return what a folder's arrays have in common: axes, being floats, and fixed sizes. None if they differ."""
    try:
        arrays = [leaves.as_array(source[index].get("data")) for index in indices[:: -(-len(indices) // _PROBES)]]
    except leaves.BadValue:  # The scan reports it, with the sample's name.
        return None
    kinds = {each and (each.bits.ndim, each.dtype.is_floating_point) for each in arrays}
    if len(kinds) > 1 or None in kinds:
        return None
    shapes = np.array([each.bits.shape for each in arrays if each])
    is_fixed = np.ptp(shapes, axis=0) == 0
    return *kinds, *(() if is_fixed.all() else sorted(shapes[0, is_fixed].tolist()))
