"""The batches that torch's loader would draw, with the same random numbers drawn at the same moments."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from gpuloader._types import Ints


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def index_batches(sampler: Iterable[Any]) -> Iterator[Any]:
    """`iter(sampler)`, but torch's two default batch samplers give slices of one array, not lists."""
    if type(sampler) is BatchSampler and _is_default(sampler.sampler):
        return _slices(sampler.sampler, sampler.batch_size, sampler.drop_last)
    return iter(sampler)


def _is_default(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def _slices(sampler: Any, batch_size: int, drop_last: bool) -> Iterator[Ints]:
    count = len(sampler)
    if type(sampler) is SequentialSampler:
        order, shared = np.arange(count, dtype=np.int64), None
    else:
        shared = sampler.generator
        order = _permutation(count, shared or torch.Generator().manual_seed(draw_seed(None)))
    full = count - count % batch_size
    for start in range(0, full, batch_size):
        yield order[start : start + batch_size]
    if shared is not None:  # RandomSampler shuffles once more as it runs out, and throws that away.
        _permutation(count, shared)
    if full < count and not drop_last:
        yield order[full:]


def _permutation(count: int, generator: torch.Generator) -> Ints:
    return torch.randperm(count, generator=generator, device=generator.device).cpu().numpy()
