"""numpy's two formats. Every size that a file claims is checked before anything is allocated for it."""

import math
import pickle
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from gpuloader.sources import _limits

PICKLE_ADVICE = "which only pickle can load. Pickle can run any code: if you trust the file, pass allow_pickle=True."
DAMAGE_ADVICE = "Copy or create the file again."
_GREATEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


class BadFile(Exception):
    """What is wrong with an array file, and the fix."""


def load_npy(file: IO[bytes], size: int, allow_pickle: bool) -> Any:
    """The array in the `size` bytes of `file`. Text comes back as `str`, and a pickled object as itself."""
    shape, fortran_order, dtype = _header(file)
    if dtype.hasobject:
        if not allow_pickle:
            raise BadFile(f"it holds Python objects, {PICKLE_ADVICE}")
        objects = pickle.load(file)
        return objects.item() if objects.ndim == 0 else objects

    claimed, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if claimed != present:
        cause = f"It is truncated. {DAMAGE_ADVICE}" if claimed > present else "Save one array to each file."
        raise BadFile(
            f"its header describes {claimed:,} bytes ({dtype}, shape {list(shape)}), but {present:,} follow. {cause}"
        )
    data = np.empty(claimed, np.uint8)
    if file.readinto(data) != claimed:  # type: ignore[attr-defined]
        raise BadFile(f"it ends before its data does. {DAMAGE_ADVICE}")
    array = data.view(dtype).reshape(shape, order="F" if fortran_order else "C")
    if dtype.kind != "U":
        return array
    return array.tolist() if array.size else []  # With no elements, a shape could claim any number of empty lists.


def load_npz(file: IO[bytes], size: int, allow_pickle: bool) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise BadFile(f"it holds two arrays named {name!r}. Save it again with one.")
            if member.compress_type not in _GREATEST_RATIO:
                raise BadFile(f"{name!r} has a compression that numpy never writes. Save it again with np.savez.")
            if member.file_size > min(member.compress_size, size) * _GREATEST_RATIO[member.compress_type]:
                raise BadFile(f"{name!r} claims {member.file_size:,} bytes, more than it can hold. {DAMAGE_ADVICE}")
            with archive.open(member) as stream:
                try:
                    arrays[name] = load_npy(stream, member.file_size, allow_pickle)
                except BadFile as bad:
                    raise BadFile(f"in {name!r}, {bad}") from None
    return arrays


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0)):
        raise BadFile(f"it is in version {version[0]}.{version[1]} of the format. Save it again as a plain array.")
    start = file.tell()
    length = int.from_bytes(file.read(2 if version == (1, 0) else 4), "little")
    if length > _limits.NPY_HEADER_BYTES:  # numpy has this limit too, but reads the header first.
        raise BadFile(f"its header has {length:,} bytes; the limit is {_limits.NPY_HEADER_BYTES:,}. {DAMAGE_ADVICE}")
    file.seek(start)
    parse = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = parse(file)
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise BadFile(f"its header describes no possible array ({dtype}, shape {list(shape)}). {DAMAGE_ADVICE}")
    return shape, fortran_order, dtype
