"""Files written by `torch.save`, on any device."""

import pickle
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch

from gpuloader.sources import _limits
from gpuloader.sources._npy import DAMAGE_ADVICE, PICKLE_ADVICE, BadFile

_REFUSED_GLOBAL = re.compile(r"(?:GLOBAL|Unsupported class) ([\w.]+)")
_CONTAINERS = (Mapping, list, tuple)


def load_pt(file: IO[bytes], size: int, allow_pickle: bool) -> Any:
    """What was saved, with its tensors on the CPU."""
    try:
        contents = torch.load(file, map_location="cpu", weights_only=not allow_pickle, mmap=False)
    except pickle.UnpicklingError as error:  # torch's message is a page long, and gives options that we don't have.
        if allow_pickle:
            raise
        refused = _REFUSED_GLOBAL.search(str(error))
        cause = f"it holds a {refused[1]}," if refused else "it is damaged, or holds data"
        raise BadFile(f"{cause} {PICKLE_ADVICE}") from None
    for tensor in _tensors(contents):
        claimed = tensor.numel() * tensor.element_size()
        if tensor.layout == torch.strided and claimed > max(size, _limits.EXPANDED_TENSOR_BYTES):
            raise BadFile(
                f"a tensor claims {claimed:,} bytes, but the file has {size:,}. "
                f"{DAMAGE_ADVICE} If the tensor was expanded, save tensor.contiguous()."
            )
    return contents


def _tensors(contents: Any) -> Iterator[torch.Tensor]:
    """Level by level, and each object once a level, because containers may be shared or hold themselves."""
    level = [contents]
    for _ in range(_limits.NESTING + 1):
        yield from (value for value in level if isinstance(value, torch.Tensor))
        containers = {id(value): value for value in level if isinstance(value, _CONTAINERS)}.values()
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, Mapping) else each)]
    raise BadFile(f"its contents are nested more than {_limits.NESTING} deep. Flatten them.")
