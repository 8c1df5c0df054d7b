"""Saving the objects that ride along, as bytes plus offsets. Each is decoded when it is asked for."""

import array
import enum
import json
import math
import os
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import numpy.typing as npt

from gpuloader._errors import BadSample, DataError
from gpuloader._saved.container import REMAKE
from gpuloader._schema.leaves import BadValue, describe
from gpuloader._schema.structure import MAX_DEPTH
from gpuloader._storage.column import Objects, objects_of
from gpuloader._storage.pages import Spans
from gpuloader._types import Ints

TEXT, PATH, JSON = range(3)
CODEC = ("utf-8", "surrogatepass")  # A file's name that is not valid UTF-8 holds lone surrogates.


def encode(name: str, objects: Objects) -> dict[str, npt.NDArray[Any]]:
    """Return a field's tensors: the bytes, `N + 1` offsets into them, and `TEXT`, `PATH` or `JSON` for each object.

    Raises `BadSample` for an object that would not come back equal.
    """
    values, offsets, types = bytearray(), array.array("q", [0]), bytearray()
    for index in range(len(objects)):
        try:
            kind, text = _as_text(objects[index])
        except BadValue as bad:
            fix = "Objects must be text, paths or JSON values: convert it, or leave the field out of the samples."
            raise BadSample(name, index, f"{bad} cannot be saved. {fix}") from None
        values += text.encode(*CODEC)
        offsets.append(len(values))
        types.append(kind)
    return {"values": np.asarray(values), "offsets": np.frombuffer(offsets, np.int64), "types": np.asarray(types)}


def _as_text(value: Any) -> tuple[int, str]:
    if _is_text(value):
        return TEXT, value
    if isinstance(value, os.PathLike):
        return PATH, value.as_posix() if isinstance(value, PurePath) else os.fsdecode(value).replace(os.sep, "/")
    _check_json(value, 0)
    return JSON, json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, enum.Enum)


def _check_json(value: Any, depth: int) -> None:
    """Refuse a value that JSON would change. `json.dumps` silently turns tuples into lists and keys into text."""
    if depth > MAX_DEPTH:
        raise BadValue(f"a value nested more than {MAX_DEPTH} deep")
    if type(value) is list or (type(value) is dict and all(map(_is_text, value))):
        for item in value if isinstance(value, list) else value.values():
            _check_json(item, depth + 1)
    elif not (_is_text(value) or value is None or type(value) in (bool, int) or _is_finite(value)):
        raise BadValue(describe(value))


def _is_finite(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


class Decoder:
    """A field's `Objects`, over the mapped file."""

    def __init__(
        self,
        values: npt.NDArray[np.uint8],
        offsets: Ints,
        types: npt.NDArray[np.uint8],
        path: str,
        name: str,
        checks: tuple[Callable[[], None], ...],
    ) -> None:
        self.checks = checks
        self._values, self._offsets, self._types = values.data, offsets.data, types.data
        self._path, self._name, self._address = path, name, values.ctypes.data

    def __len__(self) -> int:
        return len(self._types)

    def __getitem__(self, index: int) -> Any:
        kind, data = self._types[index], self._values[self._offsets[index] : self._offsets[index + 1]]
        try:
            text = str(data, *CODEC)
            return text if kind == TEXT else Path(text) if kind == PATH else json.loads(text)
        except (ValueError, RecursionError):
            raise DataError(f"{self._path}: field {self._name!r}, sample {index}: it is damaged. {REMAKE}") from None

    def take(self, indices: Ints) -> npt.NDArray[np.object_]:
        return objects_of([self[index] for index in indices.tolist()])

    def spans(self, indices: Ints) -> list[Spans]:
        offsets = np.asarray(self._offsets)
        return [(self._address + offsets[indices], offsets[indices + 1] - offsets[indices])]
