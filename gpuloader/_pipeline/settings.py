"""What a loader state records of the dataset, the order and the options, so that another loader's state is refused."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpuloader._errors import DataError
from gpuloader._gather.view import View
from gpuloader._ingest.columns import nested
from gpuloader._order import checksums
from gpuloader._order.draw import weights_of
from gpuloader._order.plan import NEXT_EPOCH_ADVICE, Order, known_length
from gpuloader._order.progress import Position
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._order.state import SHARDED, WHOLE_DRAWS, differing
from gpuloader._pipeline.by_length import as_array
from gpuloader._pipeline.corpus import Corpus
from gpuloader._pipeline.options import Options
from gpuloader._pipeline.ordering import Ordering

_GLANCED_AT = 256
"""How many values of an array are compared, to tell whether the array has changed between two states in a row."""
_OF_CHOICE = (
    *("samples", "checksum of the subset", "checksum of the streamed subset"),
    *("num_samples", "checksum of the weights", "checksum of the sampler's choice"),
)
"""The settings that tell which samples an epoch is made of, and that can change in a loader that is built."""


class Settings:
    """Gives a loader's settings. Their names are part of the state's format, and some are there only if they apply.

    Checksums of a large dataset take a second, so they are kept from one state to the next.
    """

    def __init__(self, ordering: Ordering, options: Options, view_of: Callable[[Any], View] | None) -> None:
        self._ordering, self._options, self._view_of = ordering, options, view_of
        self._running: tuple[Position, Callable[[], dict[str, Any]]] | None = None
        """The pass that began last, and the settings as they were then."""
        self._latest: tuple[Any, dict[str, Any]] | None = None
        """The settings of the last state, and a `_glance` from then, if no pass has begun since."""
        self.loaded: Mapping[str, Any] | None = None
        """The settings of a state that was loaded, until a pass begins."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None, "_latest": None}

    def now(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Return the settings for the dataset and the weights as they are now."""
        order = self._ordering.fixed().order
        return self._remember(loader, order, known_length(order), None)()

    def note(
        self, loader: DataLoader[Any], position: Position, order: Order, batches: int | None, view: View | None
    ) -> None:
        """Keep the settings of a pass that is beginning. `view` is the dataset's, if the caller has it at hand.

        Raises:
            DataError: The pass goes on from a state's place in mid-epoch, but with other samples than the state's.
        """
        settings = self._remember(loader, order, batches, view)
        names = differing(self.loaded, settings()) if self.loaded is not None and position.batch else []
        if changed := [name for name in names if name in _OF_CHOICE]:
            raise DataError(
                f"a Subset or the sampler has changed since the state was loaded ({', '.join(changed)}), so the rest "
                f"of the epoch would lose and repeat samples. Change it after the first batch. {NEXT_EPOCH_ADVICE}"
            )
        self._running, self._latest, self.loaded = (position, settings), None, None

    def of_state(self, loader: DataLoader[Any], running: Position | None) -> dict[str, Any]:
        """Return the settings to save: those that the pass at `running` began with, or else the present ones."""
        if self._running is not None and self._running[0] is running:
            return self._running[1]()
        if self._latest is None or self._latest[0] != self._glance(loader):
            settings = self.now(loader)
            self._latest = self._glance(loader), settings
        return self._latest[1]

    def _remember(
        self, loader: DataLoader[Any], order: Order, batches: int | None, view: View | None
    ) -> Callable[[], dict[str, Any]]:
        """Return a function that gives the settings as they are now, even after a `Subset` or the weights change."""
        dataset, planning, options = loader.dataset, self._ordering.planner, self._options
        view = view or (None if self._view_of is None else self._view_of(dataset))
        settings = {**_of_sampler(order), **_of_plan(order), "batches": batches, **_of_options(options, order)}
        if isinstance(order, SeededOrder) and order.planner is not None:
            settings["revision"] = planning and planning.revision
        if isinstance(dataset, IterableDataset):
            settings["workers"] = max(loader.num_workers, 1)
        if subsets := [part.indices for part in nested(dataset) if isinstance(part, Subset)]:
            settings["samples"] = len(dataset) if view is None else view.count  # type: ignore[arg-type]
        if view is None:
            settings["checksum of the streamed subset"] = _checksum_of_indices(*subsets) if subsets else None
        return functools.cache(lambda: {**_of_dataset(dataset, view, options), **settings})

    def _glance(self, loader: DataLoader[Any]) -> Any:
        """Return a cheap value that changes with the settings, unless a few values of a long list are edited."""
        order, planning, parts = self._ordering.order, self._ordering.planner, nested(loader.dataset)
        sampler = order.weighted or order.sampler if isinstance(order, SeededOrder) else order.sampler
        arrays: list[Any] = [part.indices for part in parts if isinstance(part, Subset)]
        is_weighted = type(sampler) is WeightedRandomSampler
        chosen = sampler.weights if is_weighted else sampler.indices if type(sampler) is SubsetRandomSampler else None
        arrays += chosen, self._options.bucket_by
        counts = [len(part) for part in parts if isinstance(part, Sized) and not isinstance(part, IterableDataset)]
        seed = int(order.seed) if isinstance(order, SeededOrder) else None
        batches = None if isinstance(order, SeededOrder) and order.planner is not None else known_length(order)
        plan = batches, seed, planning and planning.revision, loader.num_workers
        drawn = sampler.num_samples if is_weighted else None
        return [*map(id, parts)], counts, [*map(_some_of, arrays)], plan, drawn, _of_sampler(order)


def _some_of(values: Any) -> Any:
    """Return what tells a sequence from a changed one at a glance, or a value that equals no other."""
    if values is None or isinstance(values, str | int):
        return values
    with contextlib.suppress(TypeError, LookupError, ValueError, RuntimeError):
        writes = values._version if isinstance(values, torch.Tensor) else None  # An inference tensor counts none.
        some = as_array(values[:: len(values) // _GLANCED_AT + 1]).tolist()
        # The sequence itself is kept, so that no other takes its id. `==` stops at unequal ids, and skips one object.
        return id(values), values, len(values), writes, some
    return object()


def _of_dataset(dataset: Any, view: View | None, options: Options) -> dict[str, Any]:
    """Describe a dataset without its values: features computed again on another machine differ in their last bits."""
    sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    settings: dict[str, Any] = {"samples": len(dataset) if sized else None}
    if view is not None:
        sequences = sorted(name for name, spec in view.schema.specs.items() if spec.axes)
        settings["fields"] = sorted(view.schema.fields)
        settings["checksum of the lengths"] = checksums.of_arrays(*map(view.lengths, sequences))
        settings["checksum of the subset"] = None if view.mapping is None else checksums.of_arrays(view.mapping)
    elif (corpus := Corpus.of(dataset, options)) is not None:
        settings["checksum of the sources"] = corpus.checksum()
    return settings


def _of_sampler(order: Order) -> dict[str, Any]:
    sampler, seeded, distributed = order.sampler, order if isinstance(order, SeededOrder) else None, None
    if isinstance(sampler, DistributedSampler):
        # Frameworks seed the sampler in ways of their own, on which an order that replaces it does not depend.
        shuffle, seed, drop_last = (getattr(sampler, name, 0) for name in ("shuffle", "seed", "drop_last"))
        follows = (seeded is None or seeded.share is None) and isinstance(seed, numbers.Real)
        distributed = [bool(shuffle), int(seed) if follows else None, bool(drop_last)]
    is_sharded = seeded is not None and seeded.is_sharded
    return {
        "sampler": type(sampler).__name__ + SHARDED * is_sharded,
        "sampler's settings": distributed,
        "ranks": rank_of(order)[1],
        "batch_size": order.batch_size,
        "drop_last": bool(order.drop_last),
        **({"seed of the order": str(int(seeded.seed))} if seeded is not None and is_sharded else {}),
    }


def _of_plan(order: Order) -> dict[str, Any]:
    """Describe the planned batches, and which samples a weighted or subset sampler chooses among."""
    sampler, seeded = order.sampler, order if isinstance(order, SeededOrder) else None
    planner = None if seeded is None or seeded.planner is None else seeded.current_planner()
    found: dict[str, Any] = {
        "checksum of the planned batch sizes": None if planner is None else checksums.of_arrays(planner.sizes)
    }
    if seeded is not None and seeded.weighted is not None:
        found["num_samples"] = int(seeded.weighted.num_samples)
        found["checksum of the weights"] = checksums.of_arrays(weights_of(seeded.weighted).view(np.int64))
        if not seeded.splits_draw:
            found[WHOLE_DRAWS] = True
    if type(sampler) is WeightedRandomSampler and planner is None:
        found["checksum of the sampler's choice"] = checksums.of_arrays(weights_of(sampler).view(np.int64))
    elif type(sampler) is SubsetRandomSampler:
        found["checksum of the sampler's choice"] = _checksum_of_indices(sampler.indices)
    return found


def _of_options(options: Options, order: Order) -> dict[str, Any]:
    seed = order.seed if options.by_length and isinstance(order, SeededOrder) else options.seed
    bucket_by, budgets, rows = options.bucket_by, options.budgets, options.row_length
    if bucket_by is not None and type(bucket_by) not in (str, int):
        bucket_by = f"lengths {checksums.of_arrays(bucket_by)}"
    return {
        "seed": None if seed is None else str(int(seed)),
        "bucket_by": bucket_by,
        "max_tokens": {str(key): cap for key, cap in budgets.items()} if isinstance(budgets, dict) else budgets,
        "num_shapes": options.num_shapes and int(options.num_shapes),
        "sort_within_batch": options.sort_within_batch,
        "crop": {str(key): window for key, window in options.windows.items()},
        **({} if rows is None else {"row_length": int(rows), "split_long": options.split_long or None}),
    }


def _checksum_of_indices(*indices: Any) -> str | None:
    """Return the checksum, or None for indices that are not integers, which torch allows."""
    try:
        return checksums.of_arrays(*indices)
    except (TypeError, ValueError, OverflowError):
        return None
