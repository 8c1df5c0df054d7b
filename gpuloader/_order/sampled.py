"""The batches that torch's loader would draw, with the same random numbers drawn at the same moments."""

import collections
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpuloader._order.plan import Draws, Order
from gpuloader._types import Ints

_TORCHS = (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


class SamplerOrder:
    """Follows a batch sampler, or else a sampler. A sampler of the user's is asked for each batch in its turn."""

    def __init__(self, sampler: Any, batch_sampler: Any) -> None:
        self.given = sampler if batch_sampler is None else batch_sampler
        self.sampler = getattr(batch_sampler, "sampler", self.given)
        self.batch_size = getattr(self.given, "batch_size", None)
        self.drop_last = bool(getattr(self.given, "drop_last", False))

    def __len__(self) -> int:
        return len(self.given)

    def batches(self, epoch: int, draws: Draws) -> Iterator[Any]:
        """Return `iter(sampler)`, except that torch's two default orders give slices of one array, not lists."""
        given, source = self.given, self._source()
        if type(given) is BatchSampler and is_default(source):
            batches: Iterator[Any] = _slices(source, given.batch_size, given.drop_last, draws)
            generator = getattr(source, "generator", None)
        else:
            batches = iter(given)
            generator = getattr(source, "generator", False)
            if generator is None and (type(source) in _TORCHS or "generator" in draws):
                generator = torch.default_generator
        return _repeatable(batches, generator, draws) if isinstance(generator, torch.Generator) else batches

    def draws_ahead(self) -> Draws:
        generator = getattr(self._source(), "generator", None)
        return {"generator": _state(generator)} if isinstance(generator, torch.Generator) else {}

    def _source(self) -> Any:
        return self.given.sampler if type(self.given) is BatchSampler else self.given


class WorkerDraws:
    """Moves the random state as torch's loader would with the workers asked for, though none starts."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.read_ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._draws_seed, self._persistent = True, loader.persistent_workers

    def start(self, start_order: Callable[[], Iterator[Any]], generator: torch.Generator | None) -> Iterator[Any]:
        batches = start_order()
        if self._draws_seed:
            draw_seed(generator)  # torch's seed for its workers, drawn even when it has none.
            self._draws_seed = not self._persistent
            if self.read_ahead:  # As it starts workers, torch starts the sampler over.
                batches = start_order()
        if not self.read_ahead:
            return batches
        return _running_ahead(batches, collections.deque(itertools.islice(batches, self.read_ahead)))


def _running_ahead(batches: Iterator[Any], queue: collections.deque[Any]) -> Iterator[Any]:
    while queue:
        queue.extend(itertools.islice(batches, 1))
        yield queue.popleft()


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def peek_seed(generator: torch.Generator | None) -> int:
    """Return a number that follows from the generator's state, without changing that state."""
    return zlib.crc32(_state(generator or torch.default_generator))


def is_default(sampler: Any) -> bool:
    """Tell whether a sampler gives every index once, as `shuffle=True` and `shuffle=False` do."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def own_samplers(order: Order) -> list[Any]:
    """Return the order's samplers, outermost first, that are not torch's, and so may draw in any way."""
    outer = order.given if isinstance(order, SamplerOrder) else order.sampler
    samplers = {id(each): each for each in (outer, getattr(outer, "sampler", outer), order.sampler)}
    return [each for each in samplers.values() if type(each) not in (*_TORCHS, range)]


def _slices(sampler: Any, batch_size: int, drop_last: bool, draws: Draws) -> Iterator[Ints]:
    count, shared = len(sampler), getattr(sampler, "generator", None)
    if type(sampler) is SequentialSampler:
        order = np.arange(count, dtype=np.int64)
    elif shared is not None:
        order = _permutation(count, shared)
    else:
        if "seed" not in draws:
            draws["seed"] = str(draw_seed(None))  # As text, since JSON readers may round so large a number.
        order = _permutation(count, torch.Generator().manual_seed(int(draws["seed"])))
    full, rest = divmod(count, batch_size)
    yield from order[: full * batch_size].reshape(full, batch_size) if full else ()
    if shared is not None:  # RandomSampler shuffles once more as it runs out, and throws that away.
        _permutation(count, shared)
    if rest and not drop_last:
        yield order[-rest:]


def _permutation(count: int, generator: torch.Generator) -> Ints:
    return torch.randperm(count, generator=generator, device=generator.device).cpu().numpy()


def _repeatable(batches: Iterator[Any], generator: torch.Generator, draws: Draws) -> Iterator[Any]:
    """Note the generator's state as the sampler first draws from it, or put back the state that was noted."""
    borrowed = None
    if "generator" in draws:
        # torch's samplers are done with the global generator after their first index, and it is not ours to keep.
        borrowed = generator.get_state() if generator is torch.default_generator else None
        generator.set_state(torch.frombuffer(bytearray(draws["generator"]), dtype=torch.uint8))
    else:
        draws["generator"] = _state(generator)
    first = list(itertools.islice(batches, 1))
    if borrowed is not None:
        generator.set_state(borrowed)
    yield from first
    yield from batches


def _state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()
