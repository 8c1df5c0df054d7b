"""Lightning and Accelerate rebuild a loader from its samplers and its `collate_fn`, and see nothing else of it.

So those two carry the order, the epoch and the options. Tested by tests/frameworks/.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler, get_worker_info

from gpuloader._compat import accelerate_dispatch, accelerate_sharding, callers
from gpuloader._compat import lightning_wrappers as wrappers
from gpuloader._compat.lazy_samples import LazySamples
from gpuloader._compat.lightning_epochs import EpochListener
from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo
from gpuloader._ops.context import context_of
from gpuloader._order.deal import halved
from gpuloader._order.epoch_hook import EpochHook
from gpuloader._order.plan import Order
from gpuloader._order.progress import Progress
from gpuloader._order.ranks import process_group
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options
from gpuloader._pipeline.sources import as_list
from gpuloader._pipeline.transforming import transformed

ACCELERATE_ADVICE = (
    "Count epochs and batches yourself, and resume with prepared.set_epoch(epoch) and "
    "accelerator.skip_first_batches(prepared, batches)."
)


class SeededBatchSampler:
    """A `SeededOrder` with the attributes by which frameworks rebuild, shard and drive a batch sampler.

    Lightning rebuilds it from a sampler, `batch_size` and `drop_last` alone. Accelerate needs `batch_size` to be None
    unless only the last batch can be short. So the size that the user asked for lives on a cached subclass, where it
    survives both.
    """

    asked_size: ClassVar[int | None] = None
    _multiple = 1
    """The number of batches is brought up to a multiple of this."""

    def __init__(self, sampler: Any, batch_size: int | None = None, drop_last: bool = False) -> None:
        progress = Progress(sampler, drives_sampler=True)
        self.follow(_seeded(sampler, self.asked_size, drop_last), progress, progress)

    def follow(self, order: SeededOrder, progress: Progress, listener: Any) -> "SeededBatchSampler":
        self.order, self._progress, self.drop_last = order, progress, order.drop_last
        self.batch_size = order.batch_size if order.planner is None else None
        self.sampler = listener
        """Where frameworks look for `set_epoch`."""
        self.latest: tuple[int, int] | None = None
        """The epoch and position of the batch just given to a loader that is not ours."""
        return self

    @property
    def drop_last(self) -> bool:
        """Reading it is the only sign that Accelerate gives as it shards a batch sampler."""
        if (sharding := callers.SHARD_BATCHES.running()) is not None:
            self._multiple = accelerate_sharding.multiple_to_deal(self.order, sharding)
            self._progress.is_handed_over = True
        return bool(vars(self)["drop_last"])

    @drop_last.setter
    def drop_last(self, value: bool) -> None:
        vars(self)["drop_last"] = value  # Lightning's wrapper for prediction copies it from there.

    def __len__(self) -> int:
        count = len(self.order)
        return count + -count % self._multiple

    def __iter__(self) -> Iterator[list[int]]:
        position = self._progress.begin_untracked()
        order, epoch, first = self.order.fixed(), position.epoch, position.batch
        if self._multiple == 1:
            batches: Iterator[Any] = itertools.islice(order.batches(epoch, {}), first, None)
        else:
            left = order.plan(epoch).take(slice(first, None))
            batches = halved(left, len(left.sizes) + -len(left.sizes) % self._multiple).batches()
        for number, batch in enumerate(batches, first):
            self.latest = epoch, number
            yield as_list(batch) if order.is_batched else [batch]
        position.over = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.asked_size,), vars(self)


@functools.cache
def _subclass(batch_size: int | None) -> type[SeededBatchSampler]:
    return type(SeededBatchSampler.__name__, (SeededBatchSampler,), {"asked_size": batch_size, "__module__": __name__})


def _blank(batch_size: int | None) -> SeededBatchSampler:
    return object.__new__(_subclass(batch_size))


def _seeded(sampler: Any, batch_size: int | None, drop_last: bool) -> SeededOrder:
    share, weighted = wrappers.share_of(sampler), wrappers.weighted_in(sampler)
    return SeededOrder(sampler, batch_size, drop_last, share, wrappers.reseeded, weighted=weighted)


@dataclasses.dataclass(eq=False, repr=False)
class CollateFn:
    """A `Collation` as a `collate_fn`, for loaders that are not ours."""

    collation: Collation
    replaces: tuple[Any] | None = None
    """If a loader made this, the `collate_fn` that it was given."""
    options: Options | None = None
    """And if it has a `SeededBatchSampler`, its options and that sampler."""
    sampler: SeededBatchSampler | None = None
    _calls: int = 0

    def __getstate__(self) -> dict[str, Any]:
        accelerate_dispatch.refuse_fetching(self.not_batch_first)
        return {**vars(self), "sampler": None}  # A worker has no use for it.

    @functools.cached_property
    def not_batch_first(self) -> list[Any]:
        """The time-major and packed fields."""
        fields = self.collation.collator.fields
        return [name for name, field in fields.items() if field.batch_first is False or field.layout == "packed"]

    def __call__(self, samples: Any) -> Any:
        collation = self.collation
        if self.not_batch_first:
            accelerate_dispatch.refuse_fetching(self.not_batch_first)
        if collation.reuses_buffers:
            raise DataError(
                "reuse_buffers=True needs gpuloader's own loader, but this one was rebuilt, as Accelerate's prepare() "
                "does, and may read ahead. Drop reuse_buffers, or leave the loader out of prepare()."
            )
        request = collation.request(self._next_key() if collation.is_random else ())
        gatherer = samples.gatherer if isinstance(samples, LazySamples) else None
        info: BatchInfo | None
        if gatherer is not None and collation.serves(gatherer.schema):
            batch, info = gatherer.batch(samples.indices, request)
        else:
            batch, info = collation.collator.finish(collation.collator.prepare(samples), request)
        return transformed(collation.transforms, batch, context_of(info, request)) if collation.transforms else batch

    def _next_key(self) -> tuple[int, ...]:
        """Another loader tells us neither epoch nor position, so we ask our batch sampler, or else count calls."""
        self._calls += 1
        worker = get_worker_info()  # A worker's count starts over in each epoch, but its seed is new.
        rank = process_group()[0]
        seed = torch.initial_seed() if self.collation.seed is None else int(self.collation.seed)
        if worker is None and self.sampler is not None and self.sampler.latest is not None:
            (epoch, position), self.sampler.latest = self.sampler.latest, None
            return seed, epoch, rank, position
        return seed, self._calls, worker.seed if worker else 0, rank


class GuardedCollateFn:
    """A loader's `collate_fn` attribute. Reading it is the only sign that Accelerate's `prepare` gives."""

    def __set__(self, loader: Any, collate_fn: Any) -> None:
        vars(loader)["collate_fn"] = collate_fn

    def __get__(self, loader: Any, owner: type) -> Any:
        if loader is None:
            return self
        collate_fn = vars(loader)["collate_fn"]
        if "_source" in vars(loader) and (preparing := callers.PREPARE.running()) is not None:
            _hand_over(loader, collate_fn, preparing)
        return collate_fn


def _hand_over(loader: Any, collate_fn: Any, preparing: dict[str, Any]) -> None:
    """Refuse what Accelerate's own loader would get wrong."""
    if isinstance(collate_fn, CollateFn):
        in_rows = collate_fn.collation.request(()).shaping.rows is not None
        accelerate_dispatch.refuse_preparing(preparing, collate_fn.not_batch_first, in_rows=in_rows)
    if loader._is_shardable:
        accelerate_sharding.check_preparing(preparing, is_split=loader._sharding is not None)
    loaded = loader._progress.loaded
    if loaded is not None and (loaded.epoch or loaded.batch) and not carries_order(loader):
        raise DataError(f"Accelerate's prepare() would lose this loader's loaded state. {ACCELERATE_ADVICE}")
    loader._progress.is_handed_over = True


def carries_order(loader: DataLoader[Any]) -> bool:
    """Whether the loader's batch sampler has its order and its place, so that a framework's loader has them too."""
    return isinstance(wrappers.unwrapped(loader.batch_sampler), SeededBatchSampler)


def recovered(options: Options, batch_sampler: Any, collate_fn: Any) -> tuple[Options, Any]:
    """The options and the `collate_fn` that the user gave, for a loader that may have been rebuilt from another.

    Lightning passes a subclass that takes `**kwargs` only the arguments of torch's loader.
    """
    if not isinstance(collate_fn, CollateFn):
        return options, collate_fn
    if collate_fn.options is not None and isinstance(wrappers.unwrapped(batch_sampler), SeededBatchSampler):
        options = dataclasses.replace(collate_fn.options, **{name: getattr(options, name) for name in options.given()})
    return options, collate_fn.replaces[0] if options.given() and collate_fn.replaces else collate_fn


def earlier_seed(batch_sampler: Any, collate_fn: Any) -> DefaultSeed | None:
    """The default seed of the loader from which a framework is rebuilding one with these arguments."""
    seed = collate_fn.collation.seed if _is_rebuilt(batch_sampler, collate_fn) else None
    return seed if isinstance(seed, DefaultSeed) else None


def refuse_losing_a_state(batch_sampler: Any, collate_fn: Any, order: Order) -> None:
    """A loader that is rebuilt for several ranks cannot follow a state that the one before it had loaded."""
    earlier = collate_fn.sampler if _is_rebuilt(batch_sampler, collate_fn) else None
    if earlier is not None and earlier._progress.loaded is not None and rank_of(order)[1] > rank_of(earlier.order)[1]:
        raise DataError(
            "this loader has loaded a state, which would be lost as it is rebuilt for more ranks. Load the state "
            "afterwards, with fabric.load or trainer.fit(ckpt_path=...)."
        )


def _is_rebuilt(batch_sampler: Any, collate_fn: Any) -> bool:
    return isinstance(collate_fn, CollateFn) and isinstance(wrappers.unwrapped(batch_sampler), SeededBatchSampler)


def seeded_order(loader: DataLoader[Any]) -> SeededOrder | None:
    """An order that can take the place of the loader's samplers, unless its batches are someone else's to form."""
    batch_sampler = wrappers.unwrapped(loader.batch_sampler)
    if isinstance(batch_sampler, SeededBatchSampler):
        return _seeded(batch_sampler.order.sampler, batch_sampler.asked_size, batch_sampler.drop_last)
    if isinstance(loader.dataset, IterableDataset):
        return None
    if type(batch_sampler) is BatchSampler:
        return _seeded(batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last)
    return _seeded(loader.sampler, None, False) if batch_sampler is None else None


def show_order(loader: DataLoader[Any], order: SeededOrder, progress: Progress, listener: EpochListener) -> Any:
    """Put `order` in the place of the loader's batch sampler, and return it as one."""
    whole = dataclasses.replace(order, splits_draw=False)  # Accelerate shards a batch sampler itself.
    batch_sampler = _blank(order.batch_size).follow(whole, progress, listener)
    if wrappers.is_recorder(loader.batch_sampler):
        vars(loader.batch_sampler).update(_batch_sampler=batch_sampler, sampler=progress)
        return None
    vars(loader).update(batch_sampler=batch_sampler, sampler=order.sampler)  # torch forbids setting them.
    # Inside a hook, Lightning notes a loader's arguments, and rebuilds one with a batch sampler of ours from those
    # plus `batch_size=1`. `DataLoader(data, 32)` would then be given it twice, unless they become keywords.
    noted = vars(loader)
    values, names = noted.get("__pl_saved_args", ()), noted.get("__pl_saved_arg_names", ())
    if len(values) == len(names) > 1:
        noted["__pl_saved_kwargs"] = {**dict(zip(names[1:], values[1:], strict=True)), **noted["__pl_saved_kwargs"]}
        noted["__pl_saved_args"], noted["__pl_saved_arg_names"] = values[:1], names[:1]
    return batch_sampler


def show_epoch(loader: DataLoader[Any], sampler: Any, listener: EpochListener) -> None:
    """Put `set_epoch` on `loader.sampler`, where Lightning looks for it, if `sampler` has no epoch of its own.

    The copy keeps its class, by which Lightning decides how to shard it.
    """
    ignored = wrappers.is_recorder(loader.batch_sampler)
    if not ignored and not isinstance(sampler, DistributedSampler) and isinstance(loader.sampler, Sampler):
        twin: Any = copy.copy(loader.sampler)
        twin.set_epoch = listener.set_epoch
        vars(loader)["sampler"] = twin


def listen_for_epochs(loader: DataLoader[Any], sampler: Any, listener: EpochListener) -> None:
    """Have Lightning's epochs reach the listener of a loader that resumes, whatever its sampler."""
    if carries_order(loader):
        return
    if (hook := EpochHook.put_on(sampler)) is not None:
        hook.offer_to(listener.takes_epoch)
    elif not hasattr(loader.sampler, "set_epoch"):
        show_epoch(loader, sampler, listener)
