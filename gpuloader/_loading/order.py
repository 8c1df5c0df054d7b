"""A loader's sampler, seen in one way whether it is torch's, the user's or planned by us."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler

from gpuloader._collate.collate import Collate
from gpuloader._errors import DataError
from gpuloader._loading import rebuilding
from gpuloader._loading.additions import Additions
from gpuloader._loading.announced import Announced
from gpuloader._sampling import torch_order
from gpuloader._sampling.clock import Clock
from gpuloader._sampling.planned import PlannedBatches, planned_class
from gpuloader._sampling.ranks import share_of


class Order:
    def __init__(self, loader: DataLoader[Any], additions: Additions) -> None:
        """Puts a `PlannedBatches` in the loader's place for a batch sampler, if the additions call for one."""
        self._iterable = isinstance(loader.dataset, IterableDataset)
        batch_sampler: Any = loader.batch_sampler
        self._recorder: Any = batch_sampler if rebuilding.is_recorder(batch_sampler) else None
        batch_sampler = getattr(self._recorder, "_batch_sampler", batch_sampler)
        self._batched = batch_sampler is not None or additions.by_length
        self._given: Any = loader.sampler if batch_sampler is None else batch_sampler

        self.planned = self._planned(batch_sampler, loader.sampler, additions)
        if self.planned is None:
            self.source: Any = getattr(batch_sampler, "sampler", self._given)
            clock = Clock(self.source, drives_sampler=additions.seed is not None)
        else:
            self.source, clock = self.planned.source, self.planned.clock
        self.progress = Announced(clock)
        self.rank = self.source.rank if isinstance(self.source, DistributedSampler) else 0
        if additions.effective_seed is not None and self._recorder is None and not self._iterable:
            self._show_to_frameworks(loader, additions)

    def _show_to_frameworks(self, loader: DataLoader[Any], additions: Additions) -> None:
        """They see a loader's samplers and its `collate_fn`, and nothing else."""
        if self.planned is not None and self._batched:
            vars(loader).update(batch_sampler=self.planned, sampler=self.source)  # torch forbids setting them.
            self.planned.sampler = self.progress
            rebuilding.name_recorded_arguments(loader)
            if isinstance(loader.collate_fn, Collate):
                loader.collate_fn.additions, loader.collate_fn.places = additions, self.planned.places
        elif not isinstance(self.source, DistributedSampler) and isinstance(loader.sampler, Sampler):
            rebuilding.expose(loader, self.progress.set_epoch)

    def _planned(self, batch_sampler: Any, sampler: Any, additions: Additions) -> PlannedBatches | None:
        if additions.effective_seed is None:
            return None
        if self._iterable or not (batch_sampler is None or type(batch_sampler) is BatchSampler):
            if isinstance(batch_sampler, PlannedBatches):
                return batch_sampler
            if additions.by_length:
                raise DataError(
                    "batching by length makes the batches itself, so it needs a map-style dataset and no "
                    "batch_sampler. Wrap an iterable in GPUDataset, and give batch_size or max_tokens."
                )
            return None
        if batch_sampler is None:
            return planned_class(None)(sampler)
        return planned_class(batch_sampler.batch_size)(batch_sampler.sampler, drop_last=batch_sampler.drop_last)

    def __len__(self) -> int:
        return len(self._given if self.planned is None else self.planned)

    def known_length(self) -> int | None:
        try:
            return None if self._iterable else len(self)
        except TypeError:
            return None

    def batches(self, epoch: int, draws: torch_order.Draws) -> Iterator[Any]:
        batches, stop = self._whole(epoch, draws), self.progress.stop_of(epoch)
        return batches if stop is None else itertools.islice(batches, stop)

    def _whole(self, epoch: int, draws: torch_order.Draws) -> Iterator[Any]:
        if self.planned is None:
            return torch_order.index_batches(self._given, draws)
        batches = self.planned.of_epoch(epoch)
        return (
            batches if self._batched else (batch[0] if isinstance(batch, list) else batch.item() for batch in batches)
        )

    def draws_ahead(self) -> torch_order.Draws:
        return torch_order.draws_ahead(self._given) if self.planned is None else {}

    def start_recording(self) -> list[Any] | None:
        """The list in which Lightning expects each batch's indices, if it does."""
        if self._recorder is None:
            return None
        seen: list[Any] = []
        self._recorder.seen_batch_indices = seen
        return seen

    def settings(self) -> dict[str, Any]:
        """What another loader must share with this one to give the same order."""
        batches = self._given if self.planned is None else self.planned
        distributed = isinstance(self.source, DistributedSampler)
        # Lightning seeds its sampler from `seed_everything`, on which an order that we plan does not depend.
        replaced = self.planned is not None and share_of(self.source) is not None
        sampler_settings = None
        if distributed:
            seed = None if replaced else int(self.source.seed)
            sampler_settings = [bool(self.source.shuffle), seed, bool(self.source.drop_last)]
        return {
            "sampler": type(self.source).__name__,
            "sampler's settings": sampler_settings,
            "ranks": int(self.source.num_replicas) if distributed else 1,
            "batch_size": getattr(batches, "batch_size", None) if self.planned is None else self.planned.asked_size,
            "drop_last": bool(getattr(batches, "drop_last", False)),
        }
