"""The loader's one connection to Lightning and Accelerate.

Both rebuild a loader from its samplers and its `collate_fn`, and see nothing else of it. So the batch sampler carries
the order, the epoch and the options, and the `collate_fn` carries the collation. Tested by tests/frameworks/.
"""

import copy
import dataclasses
import uuid
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

from gpuloader._compat import accelerate, callers, hugging_face, lightning_count, lightning_epochs
from gpuloader._compat import lightning_wrappers as wrappers
from gpuloader._compat.batch_sampler import Origin, SeededBatchSampler, seeded_batch_sampler
from gpuloader._compat.collate_fn import AssignedCollateFn, CollateFn
from gpuloader._errors import DataError
from gpuloader._order.epoch_hook import EpochHook
from gpuloader._order.plan import Order
from gpuloader._order.progress import Position, Progress
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import DATASET_OPTIONS, Options
from gpuloader._pipeline.ordering import Ordering

_OPTIONS_OF_BATCHES = (*DATASET_OPTIONS, "transform", "crop", "sort_within_batch", "num_shapes", "row_length")
"""The options that a loader's `collate_fn` carries out."""


def users_arguments(options: Options, batch_sampler: Any, collate_fn: Any) -> tuple[Options, Any, Origin | None]:
    """Return the user's own options and `collate_fn`, and the loader that a framework is rebuilding, if one is.

    Lightning passes a subclass that takes `**kwargs` only the arguments of torch's loader.
    """
    if isinstance(collate_fn, AssignedCollateFn) and (options.given() or seeded_batch_sampler(batch_sampler)):
        collate_fn = collate_fn.original
    loader_id = collate_fn.loader_id if isinstance(collate_fn, CollateFn) else None
    seeded, origin = seeded_batch_sampler(batch_sampler), None
    if seeded is not None and (seeded.is_rebuilt or seeded.origin.loader_id == loader_id):
        origin = seeded.origin
        options = dataclasses.replace(origin.options, **{name: getattr(options, name) for name in options.given()})
    collate_fn = collate_fn.replaced if loader_id is not None and options.given() else collate_fn
    return hugging_face.with_seed(options), collate_fn, origin


def refuse_losing_a_state(origin: Origin, order: Order) -> None:
    """Raise if a loader that has loaded a state is being rebuilt with an `order` for several ranks."""
    is_split_anew = rank_of(order)[1] > 1 and order.sampler is not origin.ordering.order.sampler
    if origin.progress.loaded is not None and is_split_anew:
        raise DataError(
            "this loader has loaded a state, which would be lost as it is rebuilt for several ranks. Load the state "
            "afterwards, with fabric.load or trainer.fit(ckpt_path=...)."
        )


class Adapter:
    """Does what the frameworks need at each moment of one loader's life.

    The methods take the loader as an argument, since a reference to it would keep its dataset alive in a cycle.
    """

    def __init__(self, options: Options, ordering: Ordering, progress: Progress, *, is_shardable: bool) -> None:
        self._options, self._ordering, self._progress, self._is_shardable = options, ordering, progress, is_shardable
        self._listener = lightning_epochs.EpochListener(progress, ordering.planner)

    def expose(self, loader: DataLoader[Any], collation: Collation, users_collate_fn: Any) -> None:
        """Put the loader's order, epoch and collation in the attributes that frameworks read."""
        order, loader_id = self._ordering.order, uuid.uuid4().hex
        if isinstance(order, SeededOrder) and order.is_batched:
            origin = Origin(loader_id, self._options, collation, self._ordering, self._progress)
            batch_sampler = SeededBatchSampler(order.sampler, order.drop_last, origin, self._listener)
            wrappers.replace_batch_sampler(loader, batch_sampler, order.sampler, self._progress)
        elif collation.seed is not None and not isinstance(loader.dataset, IterableDataset):
            self._give_sampler_set_epoch(loader)
        applies = {name: id(getattr(self._options, name)) for name in self._options.given(_OPTIONS_OF_BATCHES)}
        vars(loader)["collate_fn"] = CollateFn(collation, loader_id, users_collate_fn, applies)

    def on_iter(self, loader: DataLoader[Any]) -> None:
        if (loop := lightning_epochs.resuming_loop()) is not None:
            lightning_count.reopen_stopped_epoch(loop, has_loaded=self._progress.loaded is not None)
            self._listen_for_epochs(loader)
        if (seeded := seeded_batch_sampler(loader.batch_sampler)) is not None:
            seeded.follow_trainer()
        self._listener.on_iter()

    def on_first_batch(self, loader: DataLoader[Any]) -> list[Any] | None:
        """Return the list in which Lightning's prediction writer expects each batch's indices, if there is one."""
        self._progress.is_handed_over = False
        if self._listener.on_first_batch() and self._options.reuse_buffers:
            raise DataError(
                "reuse_buffers=True cannot serve Lightning here: it reads one batch ahead when a loader has no length, "
                "and that batch would overwrite the one in use. Give every sampler a __len__, or drop reuse_buffers."
            )
        return wrappers.new_record(loader.batch_sampler)

    def on_prepare(self, loader: DataLoader[Any], collate_fn: Any, preparing: dict[str, Any]) -> None:
        """Hand the loader over to Accelerate's `prepare`, or refuse what Accelerate's own loader would get wrong."""
        if isinstance(collate_fn, CollateFn):
            in_rows = collate_fn.collation.shaping.rows is not None
            accelerate.check_new_dispatcher(preparing, collate_fn.not_batch_first, in_rows=in_rows)
        if self._is_shardable:
            accelerate.check_sharded_data(preparing, is_split=self._ordering.is_sharded)
        loaded = self._progress.loaded
        if loaded is not None and (loaded.epoch or loaded.batch) and not _carries_order(loader):
            raise DataError(
                f"Accelerate's prepare() would lose this loader's loaded state. {accelerate.RESUMING_ADVICE}"
            )
        self._progress.is_handed_over = True

    def position_to_save(self, loader: DataLoader[Any]) -> Position:
        """Return the position after the last batch that was used. A framework may hold batches that it read ahead."""
        current = self._progress.current
        is_between_epochs = current is None or (current.over and not loader.num_workers)
        if self._progress.is_handed_over and not (_carries_order(loader) and is_between_epochs):
            problem = "Accelerate's loader delivers the batches, and reads ahead, so this one cannot tell its place."
            raise DataError(f"{problem} {accelerate.RESUMING_ADVICE}")
        return self._progress.place(self._listener.waiting() + lightning_count.is_saving_a_failed_step())

    def before_load(self, loader: DataLoader[Any], position: Position) -> bool:
        """Refuse a state that would not be followed. Return whether the state's settings may differ from the loader's.

        Between epochs, Lightning's `Trainer` may change a loader's settings, as its `Tuner` does.
        """
        if self._progress.is_handed_over and not _carries_order(loader):
            raise DataError(f"the loader that Accelerate prepared cannot follow a state. {accelerate.RESUMING_ADVICE}")
        return not position.batch and callers.LOAD_STATES.running() is not None

    def after_load(self, loader: DataLoader[Any], position: Position) -> None:
        self._listener.on_load(position.epoch)
        self._listen_for_epochs(loader)

    def _listen_for_epochs(self, loader: DataLoader[Any]) -> None:
        """Make Lightning's epochs reach the listener of a loader that resumes, whatever its sampler."""
        if _carries_order(loader):
            return
        if (hook := EpochHook.put_on(self._ordering.order.sampler)) is not None:
            hook.offer_to(self._listener.takes_epoch)
        elif not hasattr(loader.sampler, "set_epoch"):
            self._give_sampler_set_epoch(loader)

    def _give_sampler_set_epoch(self, loader: DataLoader[Any]) -> None:
        """Replace `loader.sampler` by a copy that has the listener's `set_epoch`, unless it counts epochs itself.

        The copy keeps the sampler's class, by which Lightning decides how to split it among ranks.
        """
        has_epoch = isinstance(self._ordering.order.sampler, DistributedSampler)
        if not has_epoch and not wrappers.is_recorder(loader.batch_sampler) and isinstance(loader.sampler, Sampler):
            twin: Any = copy.copy(loader.sampler)
            twin.set_epoch = self._listener.set_epoch
            vars(loader)["sampler"] = twin


class WatchedCollateFn:
    """A loader's `collate_fn` attribute. Reading that attribute is the only sign that Accelerate's `prepare` gives."""

    def __set__(self, loader: Any, collate_fn: Any) -> None:
        before = vars(loader).get("collate_fn")
        original = before.original if isinstance(before, AssignedCollateFn) else before
        is_checked = collate_fn is original or isinstance(collate_fn, AssignedCollateFn)
        if isinstance(original, CollateFn) and original.applies and not is_checked:
            collate_fn = AssignedCollateFn(collate_fn, original)
        vars(loader)["collate_fn"] = collate_fn

    def __get__(self, loader: Any, owner: type) -> Any:
        if loader is None:
            return self
        collate_fn, adapter = vars(loader)["collate_fn"], vars(loader).get("_adapter")
        if adapter is not None and (preparing := callers.PREPARE.running()) is not None:
            adapter.on_prepare(loader, collate_fn, preparing)
        return collate_fn


def _carries_order(loader: DataLoader[Any]) -> bool:
    """Tell whether the loader's batch sampler has its order and position, so that a framework's loader has them too."""
    return seeded_batch_sampler(loader.batch_sampler) is not None
