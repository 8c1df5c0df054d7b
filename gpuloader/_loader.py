"""`DataLoader`, which checks its options, builds an order, and builds a batch source."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy.typing as npt
import torch
from torch.utils.data import Dataset, Sampler

from gpuloader import _members
from gpuloader._compat import adapter, lightning_wrappers
from gpuloader._compat.batch_sampler import Origin, seeded_order
from gpuloader._compat.collate_fn import AssignedCollateFn, CollateFn
from gpuloader._compat.inner_loader import InnerLoader, ResidentIterator, WorkerIterator
from gpuloader._errors import DataError
from gpuloader._field import Field
from gpuloader._gather.buffers import ReusedBuffers
from gpuloader._ingest.columns import refuse_masks
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Order
from gpuloader._order.progress import Position, Progress
from gpuloader._order.sampled import SamplerOrder, WorkerDraws
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.state import read_state, state_of
from gpuloader._pipeline.collation import Collation, DatasetInfo, build_collation
from gpuloader._pipeline.corpus import Corpus, check_order, with_padding
from gpuloader._pipeline.early_checks import check_early
from gpuloader._pipeline.largest import largest_batches
from gpuloader._pipeline.options import Options, is_whole
from gpuloader._pipeline.ordering import Ordering, build_ordering
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.resuming import position_after
from gpuloader._pipeline.settings import Settings
from gpuloader._pipeline.sources import BatchSource, GatherSource, SampleSource
from gpuloader._pipeline.workers import WorkerSource
from gpuloader._types import DeviceLike
from gpuloader.sources._hugging_face import with_waveforms

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, with the same arguments, errors and order, and a fast path for a `GPUDataset`.

    A `GPUDataset`, or a `Subset` or `ConcatDataset` of like ones, is served by one gather for each batch. No
    worker starts and nothing is pinned, whatever the arguments ask for. Any other dataset is left to torch,
    unless an argument below is given: then it is streamed, by torch's workers, to padded batches on the device.
    So is a source from `read` whose samples differ in length, if it has no `collate_fn`.

    The arguments from `dataset` to `in_order` are those of `torch.utils.data.DataLoader`, and are documented there.

    Args:
        device: Where streamed or ready-made batches are delivered. Defaults to the current accelerator, or the CPU.
        fields: How each field is padded and delivered, by name or by position for tuples. Over a `GPUDataset` they
            override its options for this loader's batches, and copy nothing; an option about storage is refused.
            For a ready-made batch, which a `collate_fn` of yours makes, only a field's `device` applies.
        names: Names for the positions of streamed tuple samples, or of a ready-made tuple batch.
        outputs: What this loader's batches hold, in order: fields, their lengths and masks, and `"sample_index"`.
            A mapping renames them too, as in `{"labels": "label"}`.
        transform: A callable from batch to batch, or a list of them, run on each batch once it is on the device.
        seed: Makes order, crops and the built-in transforms functions of seed, epoch and position alone. With
            batching by length it defaults to a `DistributedSampler`'s seed, or else is drawn from `generator`, the
            sampler's generator or torch's random state as the loader is built.
        bucket_by: Batches samples of similar length together. Give a field's name, or every sample's length.
        max_tokens: A cap on the number of samples in a batch times the padded length of the field in `bucket_by`.
            A mapping from fields to caps gives each of several fields its own, and samples are grouped by them all.
            A `batch_size` above 1 also caps the number of samples.
        num_shapes: The most combinations of padded lengths, over all sequence fields, that batches may have.
        sort_within_batch: The field by whose length each batch's samples are sorted, longest first.
        crop: For each field named, the length of a random window to take. Aligned fields take the same window.
        reuse_buffers: Whether each output keeps one address for each shape, which the next batch overwrites. CUDA
            graphs need that.
        row_length: Lays whole samples of the field in `bucket_by` end to end in rows of this length. `batch_size`
            is then the number of rows in a batch.
        split_long: Whether a sample that is longer than `row_length` comes as consecutive pieces, each a sample of
            its own. Aligned and equally long fields are split with it, and its other fields come with every piece.

    Raises:
        DataError: An argument is wrong, or does not fit the dataset. The message gives the fix.
    """

    __module__ = "gpuloader"
    collate_fn: Any = adapter.WatchedCollateFn()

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
        max_tokens: int | Mapping[Any, int] | None = None,
        num_shapes: int | None = None,
        sort_within_batch: str | int | None = None,
        crop: Mapping[Any, int] | None = None,
        reuse_buffers: bool = False,
        row_length: int | None = None,
        split_long: bool = False,
    ) -> None:
        # First, check the options: gpuloader's, and then torch's.
        assigned = collate_fn if isinstance(collate_fn, AssignedCollateFn) else None
        options, collate_fn, origin = adapter.users_arguments(Options.among(locals()), batch_sampler, collate_fn)
        if collate_fn is None and (batch_sampler is not None or batch_size not in (None, 1)):
            options = with_padding(dataset, options)
        vars(self).update(vars(options))  # Frameworks rebuild a loader from attributes named as its arguments.
        dataset = with_waveforms(dataset) if collate_fn is None else dataset  # A user's own expects the usual cells.
        if (options.given() or Corpus.of(dataset, options)) and not _members.members(dataset):
            refuse_masks(dataset)
        batched = batch_size is not None or batch_sampler is not None or options.by_length
        info, collation, torchs_collate_fn = _collating(dataset, options, collate_fn, sampler, batched=batched)
        if collation is not None and collation.shaping.crop:  # Plans and states count a first `Crop` as `crop=`.
            info = info._replace(options=dataclasses.replace(info.options, crop=collation.shaping.crop))
        self._options, self._info = options, info
        if self._is_resident or options.given():
            options.check_batch_size(batch_size)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            torchs_collate_fn,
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
        if options.split_long and num_workers and not (in_order or self._is_resident):
            raise DataError(
                "with in_order=False, a worker's batch does not tell which pieces it is for. Pass in_order=True, or "
                "drop split_long=True."
            )

        # Second, build the order.
        check_order(dataset, getattr(self.batch_sampler, "sampler", self.sampler), options)
        self._ordering = self._build_ordering(collation, origin)
        order = self._ordering.order
        self._settings = Settings(self._ordering, info.options, info.view_of)
        self._progress = Progress(order.sampler, drives_sampler=options.is_seeded)
        self._adapter = adapter.Adapter(options, self._ordering, self._progress, is_shardable=any(info.shardable))
        if collation is not None:
            collation = self._ordering.finished(collation)
            self._adapter.expose(self, collation, collate_fn)

        # Third, build the batch source.
        self._worker_draws = None if isinstance(order, SeededOrder) else WorkerDraws(self)
        self._build_source(collation)
        if (collation := self._source.collation) is not None:
            check_early(dataset, info, collation, order.sampler, is_gathered=isinstance(self._source, GatherSource))
        if self._is_resident:
            self.multiprocessing_context = None
            # Written directly, since torch forbids changing `persistent_workers`.
            vars(self).update(
                num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0, pin_memory=False
            )
        if assigned is not None and collate_fn is not assigned:  # A framework is rebuilding the loader.
            self.collate_fn = assigned

    def __iter__(self) -> Any:
        self._follow_collate_fn()
        self._adapter.on_iter(self)
        kind = ResidentIterator if self._is_resident else WorkerIterator
        return kind(self, self._ordering, self._progress, self._source, on_begin=self._on_first_batch)

    def __len__(self) -> int:
        # The batch sampler, which torch asks, has all of a weighted draw. This rank may take only a part.
        return super().__len__() if self._ordering.planner is None else len(self._ordering.order)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}  # `_iterator` is torch's, of persistent workers.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the iterators made from now on, and pass it on to a sampler that takes one.

        Until `set_epoch` is first called, a loader with `seed` counts its epochs itself.

        Args:
            epoch: The epoch's number, from 0 up.
        """
        if not is_whole(epoch):
            raise ValueError(f"epoch must be an integer from 0 up; found {epoch!r}")
        self._progress.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch delivered, as JSON values.

        After an epoch's last batch, that is the start of the next epoch.
        """
        position = self._adapter.position_to_save(self)
        settings = self._settings.of_state(self, self._progress.current if position.batch else None)
        return state_of(position, settings, self._ordering.order.draws_ahead())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator carry on from `state`. Only an iterable dataset reads the samples before that again.

        Args:
            state: What `state_dict` returned, for a loader with the same dataset and settings. The number of ranks,
                `batch_size`, `max_tokens` and `row_length` may differ between epochs, and also in mid-epoch if the
                loader plans its own order. The loader then delivers what no rank had delivered of that epoch.

        Raises:
            DataError: The state is from another dataset or other settings. The message says what differs.
        """
        position, saved = read_state(state)
        if position.batch and ("out of order" in position.draws or (self.num_workers and not self.in_order)):
            raise DataError(
                "with in_order=False, a state does not tell which batches of its epoch were delivered. Pass "
                f"in_order=True, or save between epochs. {NEXT_EPOCH_ADVICE}"
            )
        anyway = self._adapter.before_load(self, position)
        position = position_after(position, saved, self._ordering, lambda: self._settings.now(self), anyway)
        self._progress.load(position)
        self._settings.loaded = dict(saved)
        self._adapter.after_load(self, position)

    def largest_batches(self) -> list[Any]:
        """Return the few batches that would cost a model most, of all that any epoch could have.

        For each field that the loader batches by, they have the most padded steps, the longest sample and the most
        samples. They are transformed as usual, with `SpeedPerturb` at its slowest. Every rank gets the same number.
        The loader's place and all random states stay as they are.

        Raises:
            DataError: The lengths are not known, or a batch sampler of yours forms the batches.
        """
        self._follow_collate_fn()
        return largest_batches(self, self._ordering, seeded_order(self), self._source, self._info)

    def check_worker_number_rationality(self) -> None:
        """Give torch's advice on the number of workers, unless the dataset is resident and so starts none."""
        if not self._is_resident:
            super().check_worker_number_rationality()

    @property
    def _is_resident(self) -> bool:
        return self._info.view_of is not None

    def _build_ordering(self, collation: Collation | None, origin: Origin | None) -> Ordering:
        """Return the order. `origin` is the loader from which a framework is rebuilding this loader, if one is."""
        earlier_seed = origin and origin.collation.seed
        ordering = build_ordering(
            self.dataset,
            self._info,
            collation,
            followed=SamplerOrder(self.sampler, lightning_wrappers.unwrapped(self.batch_sampler)),
            seeded=seeded_order(self),
            generator=self.generator,
            earlier_seed=earlier_seed if isinstance(earlier_seed, DefaultSeed) else None,
        )
        if origin is not None:
            adapter.refuse_losing_a_state(origin, ordering.order)
        return ordering

    def _build_source(self, streamed: Collation | None) -> None:
        """Set the batch source. A stream takes the collation `streamed`, and resident data that of `collate_fn`."""
        info = self._info
        source: BatchSource
        if info.view_of is None or info.collation is None or info.collation.schema is None:
            source = WorkerSource(streamed, InnerLoader, info.corpus)
        else:
            collation = self.collate_fn.collation if isinstance(self.collate_fn, CollateFn) else None
            batched = self.batch_sampler is not None or lightning_wrappers.gives_lists(self.sampler)
            gathers = batched and info.is_gatherable and collation and collation.serves(info.collation.schema)
            kind = GatherSource if gathers else SampleSource
            source = kind(collation, info.view_of, self._worker_draws, info.is_gatherable)
        if self._options.reuse_buffers:
            if not isinstance(source, GatherSource):
                raise DataError(
                    "reuse_buffers=True is for batches that are gathered straight from a GPUDataset, or a Subset or "
                    "ConcatDataset of them. Drop it, or wrap the dataset in GPUDataset, give a batch_size, and use no "
                    "collate_fn and no __getitem__ of your own."
                )
            source.buffers = ReusedBuffers()
        self._source, self._sources_collate_fn = source, self.collate_fn

    def _follow_collate_fn(self) -> None:
        """Follow or refuse a `collate_fn` that was assigned after the loader was built, as torch allows."""
        if self.collate_fn is not self._sources_collate_fn:
            if self._is_resident and not self._options.split_long:
                self._build_source(None)
            elif self._source.collation is not None:
                raise DataError(
                    f"a loader with {' and '.join(self._options.given())} cannot take another collate_fn once it is "
                    "built. Build it with DataLoader(..., collate_fn=...), or change its batches with transform=."
                )

    def _on_first_batch(self, position: Position, order: Order, batches: int | None) -> list[Any] | None:
        """Note the settings of the epoch that is beginning, and return any list in which to record its indices."""
        self._settings.note(self, position, order, batches, None if self._ordering.is_sharded else self._source.view)
        return self._adapter.on_first_batch(self)


def _collating(
    dataset: Any, options: Options, collate_fn: Any, sampler: Any, *, batched: bool
) -> tuple[DatasetInfo, Collation | None, Any]:
    """Return what is known of the dataset, the collation if any option asks for one, and the `collate_fn` for torch."""
    ours = collate_fn.collation if isinstance(collate_fn, CollateFn) else None
    # A `collate_fn` of the user's may resample, after which the rates that the dataset declares need not hold.
    keeps_rates = collate_fn is None or (ours is not None and isinstance(ours.collator, PaddingCollator))
    is_own = collate_fn is None or any(collate_fn is member._collate_fn for member in _members.members(dataset))
    gets_lists, pads = batched or lightning_wrappers.gives_lists(sampler), batched and collate_fn is None
    info = _members.describe(dataset, options, pads=pads, reformats=is_own and gets_lists, keeps_rates=keeps_rates)
    if info.collation is not None and info.collation.gatherer_for is not None:
        return info, build_collation(info, None, batched=True), collate_fn
    if info.is_gatherable and (collate_fn is None or ours is info.collation):
        batched = gets_lists
    if options.given():
        return info, build_collation(info, (batched and ours) or collate_fn, batched=batched), collate_fn
    if batched and collate_fn is None and info.collation is not None:
        collate_fn = CollateFn(info.collation)
    return info, None, collate_fn
