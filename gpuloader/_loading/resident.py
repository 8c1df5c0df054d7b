"""The feed of a resident dataset: one gather for each batch."""

import collections
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from gpuloader._collate.collate import Collate
from gpuloader._collate.turn import Turn
from gpuloader._loading import members
from gpuloader._loading.feed import Flow, Start, as_list, first_gpu
from gpuloader._sampling.torch_order import draw_seed


class Resident:
    """Starts no workers, but moves the random state as they would have."""

    def __init__(self, loader: DataLoader[Any], *, seeded: bool) -> None:
        self._draws = not seeded
        self._read_ahead = 0 if seeded else loader.num_workers * (loader.prefetch_factor or 0)
        self._draws_once = loader.persistent_workers

    def open(self, loader: DataLoader[Any], start: Start, size: Sized) -> Flow:
        batches = start()
        if self._draws:
            draw_seed(loader.generator)  # torch's seed for its workers, drawn even when it has none.
            self._draws = not self._draws_once
            if self._read_ahead:  # As it starts workers, torch starts the sampler over.
                batches = start()
        if self._read_ahead:
            batches = _running_ahead(batches, collections.deque(itertools.islice(batches, self._read_ahead)))

        dataset, collate_fn, batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None
        view = members.view_of(dataset)
        items = zip(batches, itertools.repeat(None))
        if not isinstance(collate_fn, Collate):
            return Flow(items, lambda indices, _, turn: collate_fn(_fetch(dataset, indices, batched)))
        collate = collate_fn

        def gather(indices: Any, _: None, turn: Turn) -> Any:
            return view.engine().batch(view.locate(indices), turn, collate.shaping)

        def fetch_and_collate(indices: Any, _: None, turn: Turn) -> Any:
            fetched = collate.steps.pack(_fetch(dataset, indices, batched))
            turn.sample_indices = view.locate(indices) if batched else None
            return collate.steps.finish(fetched, turn, collate.shaping)

        if batched and collate.serves(view) and members.is_unchanged(dataset):
            return Flow(items, gather, lambda: first_gpu(view.engine().fed_from_host), collate)
        return Flow(items, fetch_and_collate, collate=collate)


def _running_ahead(batches: Iterator[Any], queue: collections.deque[Any]) -> Iterator[Any]:
    while queue:
        queue.extend(itertools.islice(batches, 1))
        yield queue.popleft()


def _fetch(dataset: Any, indices: Any, batched: bool) -> Any:
    """What torch would hand to `collate_fn`, but always with the samples made."""
    for member in members.members(dataset):
        member.upload()
    if not batched:
        return dataset[indices]
    fetch_all = getattr(dataset, "__getitems__", None)
    samples = fetch_all(as_list(indices)) if fetch_all else [dataset[index] for index in as_list(indices)]
    return list(samples) if isinstance(samples, list) else samples
