"""`DataLoader`."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from gpuloader import _resident
from gpuloader._sampling.torch_order import draw_seed, index_batches

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, with the same arguments, errors and order, and a fast path for resident data.

    A `GPUDataset`, or a `Subset` or `ConcatDataset` of like ones, is served by one gather for each batch. No
    worker starts and nothing is pinned, whatever the arguments ask for. Any other dataset is left to torch.
    """

    __module__ = "gpuloader"

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        members = _resident.members(dataset)
        if members is not None and (difference := _resident.difference(members)) is not None:
            members = None
            if collate_fn is None:
                warnings.warn(
                    f"These GPUDatasets cannot be gathered from together, so torch will collate them: {difference}. "
                    "Build them alike, as in GPUDataset(second, fields=first.fields).",
                    stacklevel=2,
                )
        self._is_resident = members is not None
        if members is not None and collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = members[0].collate
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({} if in_order else {"in_order": False}),  # torch has had it since 2.6.
        )
        self.in_order = in_order
        if self._is_resident:
            self._drop_workers()

    def _drop_workers(self) -> None:
        """Report no workers and no pinning, but remember how workers would have affected the random state."""
        self._read_ahead = self.num_workers * (self.prefetch_factor or 0)
        self._seeds_once, self._seeded = self.persistent_workers, False
        self.multiprocessing_context = None
        # Written directly, since torch forbids changing `persistent_workers`.
        vars(self).update(num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0, pin_memory=False)

    def check_worker_number_rationality(self) -> None:
        if not self._is_resident:
            super().check_worker_number_rationality()

    def __iter__(self) -> Any:
        if not self._is_resident:
            return super().__iter__()
        batched = self.batch_sampler is not None
        sampler = self.batch_sampler if self.batch_sampler is not None else self.sampler
        fetch = _resident.fetcher(self.dataset, self.collate_fn, batched=batched)
        batches = index_batches(sampler)
        if not (self._seeds_once and self._seeded):
            draw_seed(self.generator)  # torch's seed for its workers, drawn even when it has none.
            self._seeded = True
            if self._read_ahead:  # As it starts workers, torch starts the sampler over.
                batches = index_batches(sampler)
        return _resident.ResidentIterator(fetch, sampler, batches, self._read_ahead)
