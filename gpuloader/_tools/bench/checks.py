"""Holding a loader's batches to the hand-written collate."""

from collections.abc import Mapping
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._dtypes import as_bits
from gpuloader._errors import DataError
from gpuloader._tools.bench import augmentation
from gpuloader._tools.bench.contenders import Contender, shuffled
from gpuloader._tools.bench.workloads import InMemory

DISAGREE = "the loaders disagree"


def against_the_collate(
    corpus: InMemory, batch_size: int, device: torch.device, name: str, contender: Contender
) -> list[int]:
    """Hold an epoch to the hand-written collate, and return each batch's bytes."""
    order, sizes = shuffled(len(corpus), batch_size, torch.Generator().manual_seed(0)), []
    contender.generator.manual_seed(0)
    for number, (indices, found) in enumerate(zip(order, contender, strict=True)):
        expected = corpus.expected([corpus[index] for index in indices.tolist()], found)
        if found.keys() != expected.keys():
            raise DataError(f"{DISAGREE}: batch {number} of {name} holds {list(found)}, not {list(expected)}")
        for field, value in expected.items():
            if not _equal(
                found[field], value, _runtime.CPU if field.endswith("_lengths") else device, corpus.augmented
            ):
                raise DataError(f"{DISAGREE}: field {field!r} of batch {number} differs between {name} and the collate")
        sizes.append(bytes_in(expected))
    return sizes


def _equal(found: Any, expected: Any, device: torch.device, rounded: bool) -> bool:
    if not torch.is_tensor(expected):
        return bool(found == expected)
    if (found.dtype, found.device, found.shape) != (expected.dtype, device, expected.shape):
        return False
    if rounded and expected.is_floating_point():
        return torch.allclose(found.cpu(), expected, rtol=0, atol=augmentation.TOLERANCE)
    # As bits, since NaN equals nothing.
    return not found.numel() or torch.equal(as_bits(found.cpu().contiguous()), as_bits(expected))


def bytes_in(batch: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in batch.values() if torch.is_tensor(value))
