"""Loading one array file, with every failure a `DataError` that names it.

Every size that a file claims is checked before anything is allocated for it.
"""

import math
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy_format

from gpuloader._errors import DataError
from gpuloader._ingest.exhaustion import NoRoom, bytes_refused
from gpuloader._schema.structure import MAX_DEPTH

_MAX_HEADER_BYTES = 10_000
_SMALL_BYTES = 8 << 20
"""Up to this size an array is read in one call, which for an archive's member takes a second copy."""
_MAX_EXPANDED_BYTES = 2**28
"""For a tensor that is larger than its file, as the result of `expand` can be."""
_GREATEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
LFS_POINTER = b"version https://git-lfs"
_REFUSED_GLOBAL = re.compile(r"(?:GLOBAL|Unsupported class) ([\w.]+)")
_PICKLE_ADVICE = "which only pickle can load. Pickle can run any code: if you trust the file, pass allow_pickle=True."
_DAMAGE_ADVICE = "Copy or create the file again."
_SAVED_TWICE = "it holds several saves in a row, and only one would be loaded. Give each a file of its own."


def load_file(path: str, *, folder: str, allow_pickle: bool) -> Any:
    """The file's contents, on the CPU. A relative `path` starts from `folder`."""
    kind = path.rpartition(".")[2].lower()
    load = {"npy": _load_npy, "npz": _load_npz, "pt": _load_pt, "pth": _load_pt}[kind]
    size = 0
    try:
        with open(os.path.join(folder, path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not size:
                raise DataError(f"it is empty. {_DAMAGE_ADVICE}")
            if file.peek().startswith(LFS_POINTER):
                raise DataError("it is a Git LFS pointer. Fetch the data with `git lfs pull`.")
            contents = load(file, size, allow_pickle)
        if isinstance(contents, Mapping) and not contents:
            raise DataError(f"it holds no arrays. {_DAMAGE_ADVICE}")
        return contents
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"{path}: it cannot be opened ({error.strerror}).") from None
    except Exception as error:  # Given damaged bytes, the parsers of zip, pickle and Python raise almost anything.
        # A damaged .pt file can ask torch for any amount, but a sound one asks for no more than it has.
        if isinstance(error, MemoryError) or 0 < (bytes_refused(error) or 0) <= size:
            wanted = f" {error}." if isinstance(error, MemoryError) and str(error) else ""
            raise NoRoom(f"{path}: there is no memory to load this file of {size:,} bytes.{wanted}") from error
        detail = str(error).partition("\n")[0][:200] or type(error).__name__
        problem = f"it is truncated, damaged or not a .{kind} file ({detail})."
        raise DataError(f"{path}: {problem} {_DAMAGE_ADVICE}") from error


def _load_npy(file: IO[bytes], size: int, allow_pickle: bool) -> Any:
    """The array in the `size` bytes of `file`. Text comes back as `str`, and a pickled object as itself."""
    version, shape, order, dtype = _checked_header(file, size, allow_pickle)
    if version == 3 or dtype.hasobject or size > _SMALL_BYTES:
        file.seek(0)
        array = np.load(file, allow_pickle=allow_pickle)
    else:  # `np.load` would parse the header again, which doubles the time that a small file takes.
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        if file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise DataError(f"it ends before its data does. {_DAMAGE_ADVICE}")
        array = data.view(dtype).reshape(shape, order=order)
    if array.dtype.kind == "U":
        return array.tolist() if array.size else []  # With no elements, a shape could claim any number of empty lists.
    return array.item() if array.dtype.hasobject and array.ndim == 0 else array


def _checked_header(file: IO[bytes], size: int, allow_pickle: bool) -> tuple[int, tuple[int, ...], Any, np.dtype[Any]]:
    """The version, shape, order and dtype. numpy allocates whatever a header claims, before it reads anything."""
    major, minor = npy_format.read_magic(file)
    if major not in (1, 2, 3) or minor:
        raise DataError(f"it is in version {major}.{minor} of the format. Save it again as a plain array.")
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    if length > _MAX_HEADER_BYTES:
        raise DataError(f"its header has {length:,} bytes; the limit is {_MAX_HEADER_BYTES:,}. {_DAMAGE_ADVICE}")
    file.seek(npy_format.MAGIC_LEN)
    # Version 3 is version 2 with its field names in UTF-8, which changes no size.
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0)(file)
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise DataError(f"its header describes no possible array ({dtype}, shape {list(shape)}). {_DAMAGE_ADVICE}")
    if dtype.hasobject and not allow_pickle:
        raise DataError(f"it holds Python objects, {_PICKLE_ADVICE}")
    claimed, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if claimed != present and not dtype.hasobject:
        cause = f"It is truncated. {_DAMAGE_ADVICE}" if claimed > present else "Save one array to each file."
        raise DataError(
            f"its header describes {claimed:,} bytes ({dtype}, shape {list(shape)}), but {present:,} follow. {cause}"
        )
    return major, shape, "F" if fortran else "C", dtype


def _one_archive(file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    if min((member.header_offset for member in archive.infolist()), default=0) > 0:
        raise DataError(_SAVED_TWICE)
    return archive


def _load_npz(file: IO[bytes], size: int, allow_pickle: bool) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    with _one_archive(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise DataError(f"it holds two arrays named {name!r}. Save it again with one.")
            if member.compress_type not in _GREATEST_RATIO:
                raise DataError(f"{name!r} has a compression that numpy never writes. Save it again with np.savez.")
            if member.file_size > min(member.compress_size, size) * _GREATEST_RATIO[member.compress_type]:
                raise DataError(f"{name!r} claims {member.file_size:,} bytes, more than it can hold. {_DAMAGE_ADVICE}")
            with archive.open(member) as stream:
                try:
                    arrays[name] = _load_npy(stream, member.file_size, allow_pickle)
                except DataError as error:
                    raise DataError(f"in {name!r}, {error}") from None
    return arrays


def _load_pt(file: IO[bytes], size: int, allow_pickle: bool) -> Any:
    is_archive = file.read(4) == b"PK\3\4"
    if is_archive:
        _one_archive(file).close()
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
        raise DataError(f"{cause} {_PICKLE_ADVICE}") from None
    if not is_archive and file.read(1) == pickle.PROTO:
        raise DataError(_SAVED_TWICE)
    for tensor in (leaf for leaf in leaves(contents) if isinstance(leaf, torch.Tensor)):
        claimed = tensor.numel() * tensor.element_size()
        if tensor.layout == torch.strided and claimed > max(size, _MAX_EXPANDED_BYTES):
            raise DataError(
                f"a tensor claims {claimed:,} bytes, but the file has {size:,}. "
                f"{_DAMAGE_ADVICE} If the tensor was expanded, save tensor.contiguous()."
            )
    return contents


def leaves(contents: Any) -> list[Any]:
    """The values inside nested containers. Raises `DataError` if they are nested too deep."""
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
