"""`DataLoader`."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeVar, cast

import numpy.typing as npt
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from gpuloader._collate.collate import Collate
from gpuloader._collate.shaping import UNSHAPED
from gpuloader._collate.view import View
from gpuloader._field import Field
from gpuloader._loading import by_length, identity, members, rebuilding
from gpuloader._loading.additions import Additions, is_whole
from gpuloader._loading.epoch import Epoch
from gpuloader._loading.feed import Feed
from gpuloader._loading.fetched import Fetched
from gpuloader._loading.order import Order
from gpuloader._loading.prefetch import SideStreams
from gpuloader._loading.resident import Resident
from gpuloader._sampling.buckets import Buckets
from gpuloader._types import DeviceLike

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, with the same arguments, errors and order, and a fast path for resident data.

    A `GPUDataset`, or a `Subset` or `ConcatDataset` of like ones, is served by one gather for each batch. No
    worker starts and nothing is pinned, whatever the arguments ask for. Any other dataset is left to torch,
    unless an addition is given: then it is streamed, by torch's workers, to padded batches on the device.

    Args:
        device: For a streamed or ready-made batch, as on `GPUDataset`. So are `fields`, `names` and `outputs`.
        transform: A callable from batch to batch, run on each batch once it is on the device.
        seed: Makes order, crops and the built-in transforms functions of seed, epoch and position alone.
        bucket_by: Batch samples of similar length: a field's name, or every sample's length.
        max_tokens: A cap on batch size times that field's padded length. A `batch_size` above 1 caps the count.
        num_shapes: The most combinations of padded lengths, over all sequence fields, that batches may have.
        sort_within_batch: Order each batch by this field's length, longest first.
        crop: For each field named, the length of a random window to take. Aligned fields follow.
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
        device: DeviceLike | None = None,
        fields: Mapping[Any, Field] | None = None,
        names: Sequence[str] | None = None,
        outputs: Sequence[str | int] | None = None,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        bucket_by: str | int | Sequence[int] | npt.NDArray[Any] | torch.Tensor | None = None,
        max_tokens: int | None = None,
        num_shapes: int | None = None,
        sort_within_batch: str | int | None = None,
        crop: Mapping[Any, int] | None = None,
    ) -> None:
        additions = Additions(
            device, fields, names, outputs, transform, seed, bucket_by, max_tokens, num_shapes, sort_within_batch, crop
        )
        self._additions = additions = rebuilding.recovered(additions, batch_sampler, collate_fn)
        vars(self).update(vars(additions))  # Frameworks rebuild a loader from attributes named as its arguments.
        if additions.among() and isinstance(collate_fn, Collate) and collate_fn.replaces is not None:
            (collate_fn,) = collate_fn.replaces
        own = _resident_collate(dataset, warn=collate_fn is None and not additions.among())
        self._is_resident = own is not None
        batched = batch_size is not None or batch_sampler is not None or additions.by_length
        collate = None
        if additions.among():
            stored = own is not None and members.is_unchanged(dataset)
            collate_fn = collate = additions.collate(collate_fn, own, batched=batched, stored=stored)
        elif collate_fn is None and batched:
            collate_fn = own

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
        self._order = Order(self, additions)
        self._buckets = None if collate is None else self._plan(collate)
        self._streams = SideStreams()
        self._feed: Feed = Resident(self, seeded=self._order.planned is not None) if own else Fetched(collate)
        if self._is_resident:
            self.multiprocessing_context = None
            # Written directly, since torch forbids changing `persistent_workers`.
            vars(self).update(
                num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0, pin_memory=False
            )

    def __iter__(self) -> Any:
        return Epoch(self, self._order, self._feed, self._streams)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the iterators made from now on, and pass it on to a sampler that takes one.

        Until this is first called, a loader with `seed` counts its epochs itself.
        """
        if not is_whole(epoch):
            raise ValueError(f"epoch must be an integer from 0 up; found {epoch!r}")
        self._order.progress.clock.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as JSON values. After an epoch's last, that is the next epoch."""
        return self._order.progress.state(self._settings(), self._order.draws_ahead())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator carry on from `state`. The samples before that place are not read.

        Raises:
            DataError: The state is from another dataset or other settings. The message says what differs.
        """
        can_skip = not isinstance(self.dataset, IterableDataset) and (self.in_order or not self.num_workers)
        run = self._order.progress.load(state, self._settings(), can_skip=can_skip)
        if run.position and not can_skip:
            warnings.warn(
                "An iterable dataset, or in_order=False, gives no way to skip the batches already delivered, "
                "so the epoch starts over.",
                stacklevel=2,
            )

    def check_worker_number_rationality(self) -> None:
        if not self._is_resident:
            super().check_worker_number_rationality()

    def _view(self) -> View | None:
        return members.view_of(self.dataset) if self._is_resident else None

    def _plan(self, collate: Collate) -> Buckets | None:
        planned, buckets = self._order.planned, None
        if planned is not None and self._additions.by_length:
            count = len(cast(Sized, self.dataset))
            buckets, collate.shaping = by_length.plan(self._additions, planned, collate, self._view(), count)
        if planned is not None:
            planned.plan(self._additions.effective_seed or 0, buckets)
        if collate.schema is not None and collate.schema.fields and collate.shaping is not UNSHAPED:
            collate.shaping = collate.shaping.resolved(collate.schema)
        return buckets

    def _settings(self) -> dict[str, Any]:
        dataset = identity.of_dataset(self.dataset, self._view())
        additions = identity.of_additions(self._additions, self._buckets)
        return {**dataset, **self._order.settings(), **additions, "batches": self._order.known_length()}


def _resident_collate(dataset: Any, *, warn: bool) -> Collate | None:
    """The collate of a resident dataset, or None for any other."""
    found = members.members(dataset)
    if (difference := members.difference(found)) is None:
        return found[0]._collate if found else None
    if warn:
        warnings.warn(
            f"These GPUDatasets cannot be gathered from together, so torch will collate them: {difference}. "
            "Build them with the same fields and dtypes, as in GPUDataset(second, fields=first.fields).",
            stacklevel=3,
        )
    return None
