"""The dtypes that a file may hold, and what safetensors calls them."""

import torch

from gpuloader._dtypes import short_name
from gpuloader._errors import DataError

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
"""Some or all releases of safetensors have no name for these."""


def named(name: object) -> torch.dtype:
    if name not in (*_TAGS, *_AS_BYTES):
        raise DataError(f"a saved dataset cannot hold the dtype {str(name)[:40]!r}; use a usual one, such as float32")
    dtype: torch.dtype = getattr(torch, str(name))
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return short_name(named(short_name(dtype)))


def declaration(dtype: torch.dtype, nbytes: int) -> dict[str, object]:
    """The dtype and shape in the header, for a flat tensor of so many bytes."""
    tag = _TAGS.get(short_name(dtype))
    return {"dtype": tag or "U8", "shape": [nbytes // dtype.itemsize if tag else nbytes]}
