"""Loading one array file, with every failure a `DataError` that names it.

Every size that a file claims is checked before anything is allocated for it.
"""

import functools
import io
import math
import os
import pickle
import re
import zipfile
from collections.abc import Container, Mapping
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy_format

from gpuloader._errors import DataError
from gpuloader._ingest.exhaustion import NoRoom, bytes_refused
from gpuloader._ingest.table import MAX_BYTES
from gpuloader._schema.structure import MAX_DEPTH
from gpuloader.sources._archives import Window
from gpuloader.sources._opening import COPY_AGAIN, File, NotDamage, opened

_HEAD_BYTES = 10_012
"""The longest header that numpy accepts, with what comes before it."""
_SMALL_BYTES = 8 << 20
"""Up to this size an array is read in one call, which for an archive's member takes a second copy."""
_MAX_EXPANDED_BYTES = 2**28
"""The limit for a tensor that is larger than its file, as the result of `expand` can be."""
_GREATEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_REFUSED_GLOBAL = re.compile(r"(?:GLOBAL|Unsupported class) ([\w.]+)")
_PICKLE_ADVICE = "which only pickle can load. Pickle can run any code: if you trust the file, pass allow_pickle=True."
_SAVED_TWICE = "it holds several saves in a row, and only one would be loaded. Give each a file of its own."


def load_array(file: File, name: str, label: str, *, allow_pickle: bool, keys: Container[str] | None = None) -> Any:
    """Return the contents of an array file, on the CPU. The suffix of its `name` says which kind it is.

    With `keys`, the other arrays of an `.npz` archive are not read, and are None.
    """
    kind = name.lower().removesuffix(".gz").rpartition(".")[2]
    load: Any = _load_npy if kind == "npy" else functools.partial(_load_npz, keys=keys) if kind == "npz" else _load_pt
    with opened(file, label, buffering=0 if kind == "npy" else -1) as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        try:
            contents = load(stream, size, allow_pickle)
        except DataError:
            raise
        except Exception as error:  # Given damaged bytes, the parsers of zip, pickle and Python raise almost anything.
            # A damaged .pt file can ask torch for any amount, but a sound one asks for no more than it has.
            if isinstance(error, MemoryError) or 0 < (bytes_refused(error) or 0) <= size:
                wanted = f" {error}." if isinstance(error, MemoryError) and str(error) else ""
                raise NoRoom(f"{label}: there is no memory to load this file of {size:,} bytes.{wanted}") from error
            detail = str(error).partition("\n")[0][:200] or type(error).__name__
            raise DataError(f"it is truncated, damaged or not a .{kind} file ({detail}). {COPY_AGAIN}") from error
        if isinstance(contents, Mapping) and not contents:
            raise DataError(f"it holds no arrays. {COPY_AGAIN}")
        return contents


def load_raw(file: File, label: str, dtype: str | None) -> Any:
    """Return a file's bytes as they are, or as an array of `dtype`. A large array is mapped, as it may not fit."""
    with opened(file, label) as stream:
        if dtype is not None and isinstance(stream, Window) and stream.size >= MAX_BYTES:
            return stream.mapped().view(dtype)
        return stream.read() if dtype is None else np.frombuffer(bytearray(stream.read()), dtype)


def shape_of(file: File, label: str) -> tuple[int, ...]:
    """Return the shape in a `.npy` file's header."""
    with opened(file, label, buffering=0) as stream:
        try:
            return _header(stream)[2]
        except Exception as error:
            raise DataError(f"it is truncated, damaged or not a .npy file. {COPY_AGAIN}") from error


def _header(file: IO[bytes]) -> tuple[io.BytesIO, tuple[int, int], tuple[int, ...], bool, np.dtype[Any]]:
    """Return the bytes read of a `.npy` file, placed at the header's end, and its version, shape, order and dtype."""
    # numpy allocates whatever a file claims, for its header and for its data, before it reads anything.
    head = io.BytesIO(file.read(_HEAD_BYTES))
    version = npy_format.read_magic(head)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise DataError(f"it is in version {version[0]}.{version[1]} of the format. Save it again as a plain array.")
    # Version 3 is version 2 with its field names in UTF-8, which changes no size.
    read_header = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    return head, version, *read_header(head)


def _load_npy(file: IO[bytes], size: int, allow_pickle: bool) -> Any:
    """Return the array in the `size` bytes of `file`. Text comes back as `str`, and a pickled object as itself."""
    head, version, shape, fortran, dtype = _header(file)
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise DataError(f"its header describes no possible array ({dtype}, shape {list(shape)}). {COPY_AGAIN}")
    if dtype.hasobject and not allow_pickle:
        raise NotDamage(f"it holds Python objects, {_PICKLE_ADVICE}")
    claimed, present = math.prod(shape) * dtype.itemsize, size - head.tell()
    if claimed != present and not dtype.hasobject:
        cause = f"It is truncated. {COPY_AGAIN}" if claimed > present else "Save one array to each file."
        raise DataError(
            f"its header describes {claimed:,} bytes ({dtype}, shape {list(shape)}), but {present:,} follow. {cause}"
        )
    if version == (3, 0) or dtype.hasobject or size > _SMALL_BYTES:
        file.seek(0)
        array = np.load(file, allow_pickle=allow_pickle)
    else:  # `np.load` would parse the header again, which doubles the time that a small file takes.
        data = np.empty(claimed, np.uint8)
        if (begun := head.readinto(data.data)) < claimed and begun + file.readinto(data[begun:]) < claimed:  # type: ignore[attr-defined]
            raise DataError(f"it ends before its data does. {COPY_AGAIN}")
        array = data.view(dtype).reshape(shape, order="F" if fortran else "C")
    if array.dtype.kind == "U":
        return array.tolist() if array.size else []  # With no elements, a shape could claim any number of empty lists.
    return array.item() if array.dtype.hasobject and array.ndim == 0 else array


def _one_archive(file: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip file, and refuse one that is the last of several."""
    archive = zipfile.ZipFile(file)
    if min((member.header_offset for member in archive.infolist()), default=0) > 0:
        raise DataError(_SAVED_TWICE)
    return archive


def _load_npz(file: IO[bytes], size: int, allow_pickle: bool, keys: Container[str] | None) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    with _one_archive(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise DataError(f"it holds two arrays named {name!r}. Save it again with one.")
            if keys is not None and name not in keys:
                arrays[name] = None
                continue
            if member.compress_type not in _GREATEST_RATIO:
                raise DataError(f"{name!r} has a compression that numpy never writes. Save it again with np.savez.")
            if member.file_size > min(member.compress_size, size) * _GREATEST_RATIO[member.compress_type]:
                raise DataError(f"{name!r} claims {member.file_size:,} bytes, more than it can hold. {COPY_AGAIN}")
            with archive.open(member) as stream:
                try:
                    arrays[name] = _load_npy(stream, member.file_size, allow_pickle)
                except DataError as error:
                    raise type(error)(f"in {name!r}, {error}") from None
    return arrays


def _load_pt(file: IO[bytes], size: int, allow_pickle: bool) -> Any:
    is_archive = file.read(4) == b"PK\3\4"
    if is_archive:
        # A zip64 file's last 98 bytes say where they start. If they are further on, Python 3.14 calls it corrupt.
        start, end = file.seek(max(size - 98, 0)), file.read()
        if end[:4] + end[56:60] != b"PK\6\6PK\6\7":
            _one_archive(file).close()
        elif int.from_bytes(end[64:72], "little") < start:
            raise DataError(_SAVED_TWICE)
    file.seek(0)
    try:
        contents = torch.load(file, map_location="cpu", weights_only=not allow_pickle, mmap=False)
    except pickle.UnpicklingError as error:  # torch's message is a page long, and gives options that we don't have.
        if allow_pickle:
            raise
        if error.__context__ is not None and bytes_refused(error.__context__):  # torch 2.4 wraps every error.
            raise error.__context__ from None
        refused = _REFUSED_GLOBAL.search(str(error))
        cause = f"it holds a {refused[1]}," if refused else "it is damaged, or holds data"
        raise (NotDamage if refused else DataError)(f"{cause} {_PICKLE_ADVICE}") from None
    if not is_archive and file.read(1) == pickle.PROTO:
        raise DataError(_SAVED_TWICE)
    for tensor in (leaf for leaf in leaves(contents) if isinstance(leaf, torch.Tensor)):
        claimed = tensor.numel() * tensor.element_size()
        if tensor.layout == torch.strided and claimed > max(size, _MAX_EXPANDED_BYTES):
            raise DataError(
                f"a tensor claims {claimed:,} bytes, but the file has {size:,}. "
                f"{COPY_AGAIN} If the tensor was expanded, save tensor.contiguous()."
            )
    return contents


def leaves(contents: Any) -> list[Any]:
    """Return the values inside nested containers. Raises `DataError` if they are nested too deep."""
    found, level = [], [contents]
    for _ in range(MAX_DEPTH + 1):
        # Each container once a level, because they may be shared or hold themselves.
        containers = {id(value): value for value in level if isinstance(value, Mapping | list | tuple)}
        found += [value for value in level if id(value) not in containers]
        if not containers:
            return found
        inside = (each.values() if isinstance(each, Mapping) else each for each in containers.values())
        level = [item for items in inside for item in items]
    raise DataError(f"its contents are nested more than {MAX_DEPTH} deep. Flatten them.")
