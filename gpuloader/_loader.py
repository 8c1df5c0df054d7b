"""`DataLoader`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy.typing as npt
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from gpuloader import _members
from gpuloader._compat import lightning_epochs, lightning_wrappers, rebuilding
from gpuloader._compat.inner_loader import InnerLoader, ResidentIterator, WorkerIterator
from gpuloader._compat.rebuilding import CollateFn
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.buffers import ReusedBuffers
from gpuloader._gather.view import View
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Order, known_length
from gpuloader._order.progress import Position, Progress
from gpuloader._order.sampled import SamplerOrder, WorkerDraws
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.state import differences, read_state, state_of
from gpuloader._pipeline import early_checks
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options, is_whole
from gpuloader._pipeline.ordering import build_ordering
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.planner import Planning
from gpuloader._pipeline.prefetch import Prefetcher
from gpuloader._pipeline.settings import settings_of
from gpuloader._pipeline.sources import BatchSource, GatherSource, SampleSource
from gpuloader._pipeline.workers import WorkerSource
from gpuloader._schema.format import advice_to_match
from gpuloader._schema.schema import Schema
from gpuloader._types import DeviceLike

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, with the same arguments, errors and order, and a fast path for a `GPUDataset`.

    A `GPUDataset`, or a `Subset` or `ConcatDataset` of like ones, is served by one gather for each batch. No
    worker starts and nothing is pinned, whatever the arguments ask for. Any other dataset is left to torch,
    unless an argument below is given: then it is streamed, by torch's workers, to padded batches on the device.

    Args:
        device: For a streamed or ready-made batch, as on `GPUDataset`. So are `fields`, `names` and `outputs`.
        transform: A callable from batch to batch, or a list of them, run on each batch once it is on the device.
        seed: Makes order, crops and the built-in transforms functions of seed, epoch and position alone. With
            batching by length it defaults to a `DistributedSampler`'s seed, or else is drawn from `generator`, the
            sampler's generator or torch's random state as the loader is built.
        bucket_by: Batch samples of similar length: a field's name, or every sample's length.
        max_tokens: A cap on batch size times that field's padded length. A `batch_size` above 1 caps the count.
        num_shapes: The most combinations of padded lengths, over all sequence fields, that batches may have.
        sort_within_batch: Order each batch by this field's length, longest first.
        crop: For each field named, the length of a random window to take. Aligned fields follow.
        reuse_buffers: Give each output one address for each shape, which the next batch overwrites. For CUDA graphs.
        row_length: Pack whole samples of `bucket_by` end to end into rows of this length, `batch_size` to a batch.
    """

    __module__ = "gpuloader"
    collate_fn: Any = rebuilding.GuardedCollateFn()
    _sharding: Planning | None = None
    _planner: Planning | None = None
    _running: tuple[Position, Callable[[], dict[str, Any]]] | None = None
    """The epoch that began last, and the settings as they were then."""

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
        outputs: Sequence[str | int] | Mapping[str, str | int] | None = None,
        transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
        seed: int | None = None,
        bucket_by: str | int | Sequence[int] | npt.NDArray[Any] | torch.Tensor | None = None,
        max_tokens: int | None = None,
        num_shapes: int | None = None,
        sort_within_batch: str | int | None = None,
        crop: Mapping[Any, int] | None = None,
        reuse_buffers: bool = False,
        row_length: int | None = None,
    ) -> None:
        options = Options(
            *(device, fields, names, outputs, transform, seed),
            *(bucket_by, max_tokens, num_shapes, sort_within_batch, crop),
            reuse_buffers=reuse_buffers,
            row_length=row_length,
        )
        rebuilt_from = batch_sampler, collate_fn
        options, collate_fn = rebuilding.recovered(options, batch_sampler, collate_fn)
        vars(self).update(vars(options))  # Frameworks rebuild a loader from attributes named as its arguments.
        batched = batch_size is not None or batch_sampler is not None or options.by_length
        tells_rates = not _may_resample(collate_fn) and (options.given() or _members.members(dataset))
        sample_rates = _members.sample_rates(dataset) if tells_rates else {}
        own = _resident_collate_fn(dataset, options, collates=batched and collate_fn is None)
        self._options, self._is_resident = options, own is not None
        unchanged = own is not None and _members.is_gatherable(dataset)
        if not batched and unchanged and collate_fn in (None, own) and lightning_wrappers.gives_lists(sampler):
            batched = True
        if own is not None or options.given():
            options.check_batch_size(batch_size)
        collation = None
        if options.given():
            given = collate_fn.collation if isinstance(collate_fn, CollateFn) and batched else collate_fn
            merged = _members.with_their_options(dataset, options) if batched and collate_fn is None else options
            collation = merged.collation(given, own.collation if own else None, batched=batched, unchanged=unchanged)
            collation = collation.at_rates(sample_rates)

        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            own if collate_fn is None and batched else collate_fn,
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
        self._is_shardable = any(_members.are_shardable(dataset))
        self._order, self._planner, self._sharding = build_ordering(
            dataset,
            options,
            collation,
            followed=SamplerOrder(self.sampler, lightning_wrappers.unwrapped(self.batch_sampler)),
            seeded=rebuilding.seeded_order(self),
            generator=generator,
            earlier_seed=rebuilding.earlier_seed(*rebuilt_from),
            view_of=_members.view_of if self._is_resident else None,
            shardable=_members.are_shardable(dataset),
            are_alike=_members.difference(dataset) is None,
            is_unchanged=self._is_resident and _members.is_unchanged(dataset),
        )
        if collation is not None and options.by_length and self._planner and isinstance(self._order, SeededOrder):
            collation = dataclasses.replace(collation, seed=self._order.seed, planned_shaping=self._planner.shaping)
        elif collation is not None:
            collation = dataclasses.replace(collation, shaping=collation.resolved(collation.shaping))
        rebuilding.refuse_losing_a_state(*rebuilt_from, self._order)
        seeded = self._order if isinstance(self._order, SeededOrder) else None
        self._progress = Progress(self._order.sampler, drives_sampler=options.is_seeded)
        self._listener = lightning_epochs.EpochListener(self._progress, self._planner)
        if collation is not None:
            self._show_to_frameworks(collation, collate_fn, seeded)
        self._worker_draws = WorkerDraws(self) if seeded is None else None
        self._source, self._source_chosen_for = self._choose_source(collation), self.collate_fn
        self._prefetcher = Prefetcher()
        self._buffers = ReusedBuffers() if options.reuse_buffers else None
        self._check_reuse()
        self._check_early()
        if self._is_resident:
            self.multiprocessing_context = None
            # Written directly, since torch forbids changing `persistent_workers`.
            vars(self).update(
                num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0, pin_memory=False
            )

    def __iter__(self) -> Any:
        if self._is_resident and self.collate_fn is not self._source_chosen_for:  # torch lets users assign another.
            self._source, self._source_chosen_for = self._choose_source(None), self.collate_fn
            self._check_reuse()
        if lightning_epochs.is_resuming():
            rebuilding.listen_for_epochs(self, self._order.sampler, self._listener)
        self._listener.on_iter()
        parts = self._order, self._progress, self._source, self._prefetcher, self._buffers
        return (ResidentIterator if self._is_resident else WorkerIterator)(self, *parts, on_begin=self._on_first_batch)

    def __len__(self) -> int:
        # The batch sampler, which torch asks, has all of a weighted draw. This rank may take only a part.
        return len(self._order) if self._options.by_length or self._sharding else super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_running": None}  # `_iterator` is torch's, of persistent workers.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the iterators made from now on, and pass it on to a sampler that takes one.

        Until this is first called, a loader with `seed` counts its epochs itself.
        """
        if not is_whole(epoch):
            raise ValueError(f"epoch must be an integer from 0 up; found {epoch!r}")
        self._progress.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as JSON values. After an epoch's last, that is the next epoch."""
        progress, current = self._progress, self._progress.current
        if progress.is_handed_over and not (
            rebuilding.carries_order(self) and (current is None or (current.over and not self.num_workers))
        ):
            problem = "Accelerate's loader delivers the batches, and reads ahead, so this one cannot tell its place."
            raise DataError(f"{problem} {rebuilding.ACCELERATE_ADVICE}")
        position = progress.place(self._listener.waiting())
        is_running = self._running is not None and self._running[0] is current and position.batch > 0
        settings = self._running[1]() if self._running and is_running else self._settings()
        return state_of(position, settings, self._order.draws_ahead())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator carry on from `state`. Only an iterable dataset reads the samples before that again.

        Raises:
            DataError: The state is from another dataset or other settings. The message says what differs.
        """
        position, saved = read_state(state)
        if position.batch and ("out of order" in position.draws or (self.num_workers and not self.in_order)):
            raise DataError(
                "with in_order=False, a state does not tell which batches of its epoch were delivered. Pass "
                f"in_order=True, or save between epochs. {NEXT_EPOCH_ADVICE}"
            )
        if self._progress.is_handed_over and not rebuilding.carries_order(self):
            raise DataError(
                f"the loader that Accelerate prepared cannot follow a state. {rebuilding.ACCELERATE_ADVICE}"
            )

        def differs() -> list[str]:
            return differences(saved, self._settings())

        anyway = lightning_epochs.settings_may_differ(position)
        found = differs() if self._planner is None else self._planner.adopt(saved, differs, anyway=anyway)
        if found and not anyway:
            raise DataError(
                f"the state is from another dataset or other settings: {'; '.join(found)}. "
                "Build the loader as it was, or begin a new epoch with set_epoch instead of loading the state."
            )
        self._progress.load(position)
        self._listener.on_load(position.epoch)
        rebuilding.listen_for_epochs(self, self._order.sampler, self._listener)

    def check_worker_number_rationality(self) -> None:
        if not self._is_resident:
            super().check_worker_number_rationality()

    def _choose_source(self, collation: Collation | None) -> BatchSource:
        if not self._is_resident:
            return WorkerSource(collation, InnerLoader)
        collation = self.collate_fn.collation if isinstance(self.collate_fn, CollateFn) else None
        unchanged, schema = _members.is_gatherable(self.dataset), _members.schemas(self.dataset)[0]
        batched = self.batch_sampler is not None or lightning_wrappers.gives_lists(self.sampler)
        gathers = batched and unchanged and collation is not None and collation.serves(schema)
        view_of = _members.view_of if self._sharding is None else self._sharding.view_of
        return (GatherSource if gathers else SampleSource)(collation, view_of, self._worker_draws, unchanged)

    def _check_early(self) -> None:
        """Refuse now what some batch would be refused for, as far as the dataset tells without a sample being read."""
        if (collation := self._source.collation) is None:
            return
        is_gathered, is_shaped = (
            isinstance(self._source, GatherSource),
            collation.shaping.crop or self._options.row_length,
        )
        if collation.schema and is_shaped and (view := self._view()):
            early_checks.check_shaping(view, collation.request(()).shaping)
        if collation.schema:
            early_checks.check_sides(collation.schema, self._view)
        if is_gathered and collation.transforms:
            early_checks.check_transforms(_members.view_of(self.dataset), collation, self._order.sampler)
        elif collation.transforms and isinstance(collation.collator, PaddingCollator):
            lengths = None if isinstance(self._options.bucket_by, str | int) else self._options.bucket_by
            early_checks.check_stream(_members.sample_rates(self.dataset), lengths, collation, self._order.sampler)

    def _check_reuse(self) -> None:
        if self._buffers is not None and not isinstance(self._source, GatherSource):
            raise DataError(
                "reuse_buffers=True is for batches that are gathered straight from a GPUDataset, or a Subset or "
                "ConcatDataset of them. Drop it, or wrap the dataset in GPUDataset, give a batch_size, and use no "
                "collate_fn and no __getitem__ of your own."
            )

    def _on_first_batch(self, position: Position, order: Order, batches: int | None) -> list[Any] | None:
        view = self._source.view if self._sharding is None else self._view()
        self._running = position, settings_of(self, view, order, batches, self._options)
        self._progress.is_handed_over = False
        if self._listener.on_first_batch() and self._buffers is not None:
            raise DataError(
                "reuse_buffers=True cannot serve Lightning here: it reads one batch ahead when a loader has no length, "
                "and that batch would overwrite the one in use. Give every sampler a __len__, or drop reuse_buffers."
            )
        return lightning_wrappers.new_record(self.batch_sampler)

    def _show_to_frameworks(self, collation: Collation, collate_fn: Any, seeded: SeededOrder | None) -> None:
        batch_sampler = None
        if seeded is not None and seeded.is_batched:
            batch_sampler = rebuilding.show_order(self, seeded, self._progress, self._listener)
        elif collation.seed is not None and not isinstance(self.dataset, IterableDataset):
            rebuilding.show_epoch(self, self._order.sampler, self._listener)
        options = None if batch_sampler is None else self._options
        self.collate_fn = CollateFn(collation, (collate_fn,), options, batch_sampler)

    def _view(self) -> View | None:
        return _members.view_of(self.dataset) if self._is_resident else None

    def _settings(self) -> dict[str, Any]:
        order = self._order.fixed() if isinstance(self._order, SeededOrder) else self._order
        return settings_of(self, self._view(), order, known_length(order), self._options)()


def _may_resample(collate_fn: Any) -> bool:
    """Whether it is the user's own, after which the rates that the dataset declares need not hold."""
    is_ours = isinstance(collate_fn, CollateFn) and isinstance(collate_fn.collation.collator, PaddingCollator)
    return collate_fn is not None and not is_ours


def _resident_collate_fn(dataset: Any, options: Options, *, collates: bool) -> CollateFn | None:
    """The `collate` of a resident dataset, or None for any other. `collates`: the user left collating to the loader."""
    if not (found := _members.members(dataset)):
        return None
    schemas = _members.schemas(dataset)
    if (difference := _members.difference(dataset, ignoring="storage_dtype")) is None:
        schema = Schema.joined(schemas)
        return (
            found[0]._collate_fn if schema is schemas[0] else CollateFn(Collation(PaddingCollator.like(schema), schema))
        )
    by_field = options.by_length and (options.bucket_by is None or isinstance(options.bucket_by, str | int))
    if by_field or (collates and options.fields is None):
        raise DataError(f"these GPUDatasets cannot share a batch: {difference}. {advice_to_match(schemas)}")
    return None
