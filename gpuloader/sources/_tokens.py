"""Token streams: `.bin` files that are bare, that have llm.c's header, or that a Megatron `.idx` describes."""

import os
import struct
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from gpuloader._errors import DataError
from gpuloader._saved.container import is_saved_dataset
from gpuloader._types import Ints
from gpuloader.sources._archives import Archive
from gpuloader.sources._index import is_index, without_indexes
from gpuloader.sources._opening import COPY_AGAIN, LFS_POINTER, opened, progress
from gpuloader.sources._options import Options
from gpuloader.sources._paths import checked
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._splits import refuse_splits
from gpuloader.sources._values import Values, blank

_LLM_C = struct.Struct("<3i1012x")
_LLM_C_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
"""By the header's magic number and version."""
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"), 1))
_BLOCK_BYTES = 4 << 20


class _Stream(NamedTuple):
    """One file's samples, with their offsets and sizes in bytes."""

    archive: Archive
    dtype: str
    offsets: Ints
    sizes: Ints


def rows_in(path: str, files: Sequence[str], options: Options) -> Rows | None:
    """Return the samples of `.bin` and `.idx` files, or None if there are files of another kind."""
    is_meant = options.dtype is not None or options.separator is not None
    is_tokens = bool(files) and all(each.endswith((".bin", ".idx")) for each in files)
    if not (is_tokens or is_meant) or (os.path.isfile(path) and is_saved_dataset(path)):
        return None
    if not is_tokens or os.path.isdir(path):  # A folder would join train.bin and val.bin.
        raise DataError(
            f"{path}: give token streams, which dtype= and separator= are for, as one .bin or .idx file, or as a glob "
            "of one split's files, such as 'data/train*.bin'."
        )
    unused = ("root", "names", "delimiter", "encoding", "files", "sample_rate", "channel", "segment", "audio", "tars")
    options.refuse(path, "token streams", *unused)
    refuse_splits(path, files)
    stems = dict.fromkeys(each[:-4] for each in checked(path, files))
    streams = [
        _megatron(stem, options) if _has_idx(stem) else _bare(f"{stem}.bin", options)
        for stem in progress(stems, "Listing", "files")
    ]
    dtype = options.dtype or streams[0].dtype
    if odd := next((each for each in streams if each.dtype != dtype), None):
        other = "dtype= says" if options.dtype else f"{streams[0].archive.path} has"
        raise DataError(f"{odd.archive.path}: its tokens are {odd.dtype}, but {other} {dtype}. Leave one of them out.")
    counts = [len(each.sizes) for each in streams]
    column = Files(
        "raw",
        blank(sum(counts)),
        dtype=np.dtype(dtype).newbyteorder("<").str,
        archives=[each.archive for each in streams],
        archive=Values(np.repeat(np.arange(len(streams), dtype=np.int32), counts)),
        offset=Values(np.concatenate([each.offsets for each in streams])),
        size=Values(np.concatenate([each.sizes for each in streams])),
    )
    watched = without_indexes((f"{stem}.idx" for stem in stems), options.index) if options.index else ()
    return Rows({"tokens": column}, watched=watched)


def _has_idx(stem: str) -> bool:
    """Tell whether a `.bin` file has a `.idx` beside it, other than one that the option `index` made."""
    return os.path.lexists(path := f"{stem}.idx") and not is_index(path)


def _bare(path: str, options: Options) -> _Stream:
    archive = Archive.at(path)
    with opened(path, path) as file:
        magic, version, count = _LLM_C.unpack((head := file.read(_LLM_C.size)).ljust(_LLM_C.size, b"\0"))
        has_header = any(magic == each for each, _ in _LLM_C_TYPES)
        dtype, start = (_LLM_C_TYPES.get((magic, version)), _LLM_C.size) if has_header else (options.dtype, 0)
        if dtype is None and has_header:
            raise DataError(f"it has version {version} of llm.c's header, which is not read. {COPY_AGAIN}")
        if dtype is None or head.startswith(LFS_POINTER):
            raise DataError("nothing in a bare stream gives the tokens' type. Pass it, as in dtype='uint16' for GPT-2.")
        width, size = np.dtype(dtype).itemsize, archive.size - start
        if has_header and size != count * width:
            raise DataError(f"its header counts {count:,} tokens, but {max(size, 0):,} bytes follow. {COPY_AGAIN}")
        if size % width or not size:
            raise DataError(f"its {size:,} bytes are not one or more tokens of {dtype}. Check dtype=. {COPY_AGAIN}")
        bounds = np.array([start, archive.size])
        if options.separator is not None:
            found = _offsets_of(options.separator, file, dtype, bounds)
            bounds = np.union1d(bounds, found if has_header else found + width)  # llm.c's separators go before.
    return _Stream(archive, dtype, bounds[:-1], np.diff(bounds))


def _offsets_of(token: int, file: IO[bytes], dtype: str, bounds: Ints) -> Ints:
    """Return the offset in bytes of each `token` between two offsets."""
    kind, found = np.dtype(dtype).newbyteorder("<"), []
    file.seek(bounds[0])
    for start in progress(range(bounds[0], bounds[1], _BLOCK_BYTES), "Splitting", "blocks"):
        found.append(start + kind.itemsize * np.flatnonzero(np.frombuffer(file.read(_BLOCK_BYTES), kind) == token))
    if not any(map(len, found)):
        raise DataError(f"none of its tokens, read as {dtype}, is {token}. Check separator= and dtype=.")
    return np.concatenate(found)


def _megatron(stem: str, options: Options) -> _Stream:
    path, archive = f"{stem}.idx", Archive.at(f"{stem}.bin")
    with opened(path, path) as file:
        magic, version, code, count, bounds = _MEGATRON.unpack(file.read(_MEGATRON.size).ljust(_MEGATRON.size, b"\0"))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise DataError(f"it is not version 1 of Megatron's index. Move it away to read {archive.path} alone.")
        if options.separator is not None:
            raise DataError("it says where each sample ends, so leave separator= out.")
        # A byte for each sequence's mode may follow, and nothing announces that.
        if not count or os.path.getsize(path) - _MEGATRON.size - 12 * count - 8 * bounds not in (0, count):
            raise DataError(f"it is empty, or its size does not fit the {count:,} sequences it counts. {COPY_AGAIN}")
        dtype = _MEGATRON_TYPES[code]
        sizes = np.frombuffer(file.read(4 * count), "<i4").astype(np.int64) * np.dtype(dtype).itemsize
        offsets = np.frombuffer(file.read(8 * count), "<i8")
        if min(sizes.min(), offsets.min()) < 0 or (archive.size - offsets - sizes).min() != 0:
            raise DataError(f"its sequences do not end where {archive.path} does. One is cut or changed. {COPY_AGAIN}")
    return _Stream(archive, dtype, offsets, sizes)
