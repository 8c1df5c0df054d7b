"""The safetensors layer: a header's length, the header, and flat tensors end to end.

The safetensors library is not used, as it can neither write from a stream nor open a file that is larger than memory.
"""

import hashlib
import json
import mmap
import os
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import torch

from gpuloader._dtypes import short_name, to_bytes
from gpuloader._errors import DataError
from gpuloader._saved import atomic
from gpuloader._schema.structure import MAX_DEPTH
from gpuloader._storage.scattered import Values

VERSIONS = ("1", "2", "3")
BLOCK_BYTES = 8 << 20
REMAKE = "Copy the file again, or save or pack the dataset again."

_METADATA, _VERSION, _DESCRIPTION = "__metadata__", "gpuloader_version", "gpuloader_dataset"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 2**24
_ALIGNMENT = 64
_FOREIGN = "Give a file made by GPUDataset.save or `gpuloader pack`; gpuloader.sources.read reads other files."
_TAGS = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_AS_BYTES = ("complex32", "complex64", "complex128", "float8_e4m3fnuz", "float8_e5m2fnuz")
"""Dtypes that are saved as plain bytes, since some or all releases of safetensors have no name for them."""


def damaged(problem: str) -> DataError:
    return DataError(f"it is damaged: {problem}. {REMAKE}")


def dtype_named(name: object) -> torch.dtype:
    if name not in (*_TAGS, *_AS_BYTES):
        raise DataError(f"a saved dataset cannot hold the dtype {str(name)[:40]!r}; use a usual one, such as float32")
    dtype: torch.dtype = getattr(torch, str(name))
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return short_name(dtype_named(short_name(dtype)))


def _declaration(dtype: torch.dtype, nbytes: int) -> dict[str, object]:
    """Return the header's dtype and shape for a flat tensor of `nbytes`."""
    tag = _TAGS.get(short_name(dtype))
    return {"dtype": tag or "U8", "shape": [nbytes // dtype.itemsize if tag else nbytes]}


def _blocks(values: Values) -> Iterator[memoryview]:
    """Yield a flat tensor's bytes in blocks, so that a tensor on a device never needs room on the host at once."""
    step = BLOCK_BYTES // values.dtype.itemsize
    return (to_bytes(values[start : start + step].cpu()) for start in range(0, len(values), step))


def write(
    file: IO[bytes],
    description: str,
    tensors: Mapping[str, Values],
    streams: Mapping[str, Iterable[bytes]],
) -> None:
    """Write flat `tensors`, taking the bytes of some from `streams`.

    The header goes last, once the data is on the disk, so that no reader takes half a file for a whole one.
    """
    _check_byte_order()
    # safetensors allows no gaps. With the widest elements first, every tensor is aligned without any.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    checksums = dict.fromkeys(tensors, 0)
    file.seek(len(_header(description, tensors, checksums)))
    for name, tensor in tensors.items():
        for block in streams[name] if name in streams else _blocks(tensor):
            file.write(block)
            checksums[name] = zlib.crc32(block, checksums[name])
    atomic.sync(file)
    file.seek(0)
    file.write(_header(description, tensors, checksums))
    file.flush()


def _header(description: str, tensors: Mapping[str, Values], checksums: Mapping[str, int]) -> bytes:
    """Return the header, with its length before it. That length does not depend on the checksums."""
    metadata = {_VERSION: VERSIONS[-1], _DESCRIPTION: description}
    for name, checksum in {_DESCRIPTION: zlib.crc32(description.encode()), **checksums}.items():
        metadata[f"crc32/{name}"] = f"{checksum:08x}"
    header: dict[str, Any] = {_METADATA: metadata}
    position = 0
    for name, tensor in tensors.items():
        start, position = position, position + tensor.nbytes
        header[name] = {**_declaration(tensor.dtype, tensor.nbytes), "data_offsets": [start, position]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def is_safetensors(path: str) -> bool:
    """Tell a safetensors file by its name or its first bytes. No text starts as such a file does."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(_LENGTH_BYTES + 1)[4:] == b"\0\0\0\0{" or path.lower().endswith(".safetensors")


def is_saved_dataset(path: str) -> bool:
    """Tell a saved dataset by the first key of its metadata, which `write` puts at the start."""
    with open(path, "rb") as file:
        return f'"{_VERSION}"'.encode() in file.read(_ALIGNMENT)


class Container:
    """A mapped file of a known version, whose tensors are known to fill it exactly. `file` may be closed afterwards."""

    def __init__(self, file: IO[bytes]) -> None:
        _check_byte_order()
        self.size = os.fstat(file.fileno()).st_size
        text = _read_header(file, self.size)
        self.identity = hashlib.sha256(text).hexdigest()
        """A hash of the header. That has the tensors' checksums, so it identifies the contents in any copy."""
        self._entries = parse(text, "its header")
        self._verified: set[str] = set()
        self._metadata = _metadata_of(self._entries.pop(_METADATA, None))
        self.description = self._metadata.get(_DESCRIPTION, "")
        self.verify(_DESCRIPTION, memoryview(self.description.encode(errors="replace")))
        self._spans = _spans(self._entries, _LENGTH_BYTES + len(text), self.size)
        self._bytes = _mapped(file, self.size)

    def tensor(self, name: str, dtype: torch.dtype, count: int) -> torch.Tensor:
        """Return a view of a tensor, which must have this dtype and size. Writing to the view crashes the process."""
        if name not in self._spans:
            raise damaged(f"the tensor {name!r} is missing")
        start, stop = self._spans[name]
        expected = _declaration(dtype, count * dtype.itemsize)
        if stop - start != count * dtype.itemsize or any(self._entries[name].get(k) != v for k, v in expected.items()):
            raise damaged(f"the tensor {name!r} should be {expected['dtype']} of shape {expected['shape']}")
        if not count:
            return torch.empty(0, dtype=dtype, device="cpu")
        if start % dtype.itemsize:
            raise damaged(f"the tensor {name!r} is not aligned to its elements of {dtype.itemsize} bytes")
        return torch.frombuffer(self._bytes[start:stop], dtype=dtype)

    def verify(self, name: str, data: memoryview) -> None:
        checksum, data = 0, data.cast("B")
        for start in range(0, len(data), BLOCK_BYTES):  # In blocks, so that Ctrl-C need not wait for a whole tensor.
            checksum = zlib.crc32(data[start : start + BLOCK_BYTES], checksum)
        if self._metadata.get(f"crc32/{name}") != f"{checksum:08x}":
            raise damaged(f"{name!r} does not match its checksum")

    def verify_tensors(self, *names: str) -> None:
        """Read these tensors, or with no names all, and check each against its checksum unless that was done."""
        for name in (name for name in names or self._spans if name not in self._verified):
            self.verify(name, self._bytes[slice(*self._spans[name])].data)
            self._verified.add(name)


def parse(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise damaged(f"{what} is nested more than {MAX_DEPTH} deep") from None
    except ValueError:
        raise damaged(f"{what} is not valid JSON") from None
    if not isinstance(parsed, dict):
        raise damaged(f"{what} is not a JSON object")
    return parsed


def _read_header(file: IO[bytes], size: int) -> bytes:
    file.seek(0)
    opening = file.read(_LENGTH_BYTES + 1)
    if len(opening) <= _LENGTH_BYTES:
        raise DataError(f"it is empty or truncated, with only {size} bytes. {REMAKE}")
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if not length or not opening.endswith(b"{"):
        raise DataError(f"it is not a saved dataset. {_FOREIGN}")
    if length > _MAX_HEADER_BYTES:
        raise DataError(f"its header has {length:,} bytes; the limit is {_MAX_HEADER_BYTES:,}. {_FOREIGN}")
    if _LENGTH_BYTES + length > size:
        raise DataError(f"it is truncated: its header alone needs {length:,} bytes, but it has {size:,}. {REMAKE}")
    return b"{" + file.read(length - 1)


def _metadata_of(metadata: Any) -> dict[str, str]:
    """Check the metadata, and its version first, since a later version may change all the rest."""
    if not isinstance(metadata, dict) or _VERSION not in metadata:
        raise DataError(f"it is a safetensors file, but not a saved dataset. {_FOREIGN}")
    if (version := metadata[_VERSION]) not in VERSIONS:
        raise DataError(
            f"it is in version {str(version)[:20]!r} of the format, and this gpuloader reads up to version "
            f"{VERSIONS[-1]}. Upgrade gpuloader."
        )
    if not all(isinstance(value, str) for value in metadata.values()):
        raise damaged("its metadata is not all text")
    return metadata


def _spans(entries: Mapping[str, Any], data_start: int, size: int) -> dict[str, tuple[int, int]]:
    """Return where each tensor lies, counted from the start of the file."""
    spans = {}
    for name, entry in entries.items():
        match entry:
            case {"data_offsets": [int(start), int(stop)]} if 0 <= start <= stop < 2**63:
                spans[name] = (data_start + start, data_start + stop)
            case _:
                raise damaged(f"the tensor {name[:80]!r} has no valid data_offsets")
    end = data_start
    for start, stop in sorted(spans.values()):
        if start != end:
            raise damaged("its tensors overlap, or leave a gap")
        end = stop
    if end != size:
        cause = "it is truncated" if end > size else "it has bytes to spare"
        raise DataError(f"{cause}: its header describes {end:,} bytes, but it has {size:,}. {REMAKE}")
    return spans


def _mapped(file: IO[bytes], size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Map the file's bytes, on pages that all processes have in common.

    The map is read-only, because a copy-on-write map is refused if it exceeds memory. torch has no read-only
    tensors and warns of such buffers, so the array that is returned claims to be writable.
    """
    pages = np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    interface = {**pages.__array_interface__, "data": (pages.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, keeps_mapped=pages))


def _check_byte_order() -> None:
    if sys.byteorder != "little":
        raise DataError("saved datasets are little-endian, and this machine is not. Use gpuloader.sources.read.")
