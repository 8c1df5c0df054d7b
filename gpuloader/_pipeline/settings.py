"""What a loader state records of the dataset, the order and the options, so that another loader's state is refused."""

import numbers
import zlib
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpuloader._gather.view import View
from gpuloader._order.draw import weights_of
from gpuloader._order.plan import Order
from gpuloader._order.seeded import SeededOrder, rank_of
from gpuloader._pipeline.options import Options


def settings_of(
    loader: DataLoader[Any], view: View | None, order: Order, batches: int | None, options: Options
) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the settings as they are now, even after a `Subset` or the weights change.

    The settings' names are part of the state's format. A setting that was added later is there only if it applies.
    """
    dataset = loader.dataset
    settings = {**_of_order(order), "batches": batches, **_of_options(options, order)}
    if isinstance(dataset, IterableDataset):
        settings["workers"] = max(loader.num_workers, 1)
    if subsets := _subsets(dataset):
        settings["samples"] = len(dataset) if view is None else view.count  # type: ignore[arg-type]
        if view is None:
            settings["checksum of the streamed subset"] = _checksum_of_indices(*subsets)
    return lambda: {**_of_dataset(dataset, view), **settings}


def _subsets(dataset: Any) -> list[Any]:
    """Return the indices of each `Subset` in a dataset."""
    if isinstance(dataset, ConcatDataset):
        return [indices for part in dataset.datasets for indices in _subsets(part)]
    return [dataset.indices, *_subsets(dataset.dataset)] if isinstance(dataset, Subset) else []


def _of_dataset(dataset: Any, view: View | None) -> dict[str, Any]:
    """Describe a dataset without its values: features computed again on another machine differ in their last bits."""
    sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    settings: dict[str, Any] = {"samples": len(dataset) if sized else None}
    if view is not None:
        sequences = sorted(name for name, spec in view.schema.specs.items() if spec.axes)
        settings["fields"] = sorted(view.schema.fields)
        settings["checksum of the lengths"] = _checksum(*map(view.lengths, sequences))
        settings["checksum of the subset"] = None if view.mapping is None else _checksum(view.mapping)
    return settings


def _of_order(order: Order) -> dict[str, Any]:
    sampler, seeded = order.sampler, order if isinstance(order, SeededOrder) else None
    planner = None if seeded is None or seeded.planner is None else seeded.planner(seeded.planned_share)
    sampler_settings = None
    if isinstance(sampler, DistributedSampler):
        # Frameworks seed the sampler in ways of their own, on which an order that replaces it does not depend.
        shuffle, seed, drop_last = (getattr(sampler, name, 0) for name in ("shuffle", "seed", "drop_last"))
        follows = (seeded is None or seeded.share is None) and isinstance(seed, numbers.Real)
        sampler_settings = [bool(shuffle), int(seed) if follows else None, bool(drop_last)]
    sharded = seeded is not None and seeded.is_sharded
    weighted = None if seeded is None or planner is None else seeded.weighted
    return {
        "sampler": type(sampler).__name__ + " with shard=True" * sharded,
        "sampler's settings": sampler_settings,
        "ranks": rank_of(order)[1],
        "batch_size": order.batch_size,
        "drop_last": bool(order.drop_last),
        "checksum of the planned batch sizes": None if planner is None else _checksum(planner.sizes),
        **({"seed of the order": str(int(seeded.seed))} if seeded is not None and sharded else {}),
        **(_of_choice(sampler) if weighted is None else _of_weights(weighted)),
    }


def _of_weights(sampler: WeightedRandomSampler) -> dict[str, Any]:
    bits = weights_of(sampler).view(np.int64)
    return {"num_samples": int(sampler.num_samples), "checksum of the weights": _checksum(bits)}


def _of_choice(sampler: Any) -> dict[str, Any]:
    """Describe which samples torch's weighted or subset sampler chooses among."""
    if type(sampler) is WeightedRandomSampler:
        return {"checksum of the sampler's choice": _of_weights(sampler)["checksum of the weights"]}
    if type(sampler) is SubsetRandomSampler:
        return {"checksum of the sampler's choice": _checksum_of_indices(sampler.indices)}
    return {}


def _of_options(options: Options, order: Order) -> dict[str, Any]:
    seed = order.seed if options.by_length and isinstance(order, SeededOrder) else options.seed
    bucket_by = options.bucket_by
    if bucket_by is not None and type(bucket_by) not in (str, int):
        bucket_by = f"lengths {_checksum(bucket_by.cpu() if isinstance(bucket_by, torch.Tensor) else bucket_by)}"
    return {
        "seed": None if seed is None else str(int(seed)),
        "bucket_by": bucket_by,
        "max_tokens": options.max_tokens and int(options.max_tokens),
        "num_shapes": options.num_shapes and int(options.num_shapes),
        "sort_within_batch": options.sort_within_batch,
        "crop": {str(key): window for key, window in options.windows.items()},
        **({} if options.row_length is None else {"row_length": int(options.row_length)}),
    }


def _checksum_of_indices(*indices: Any) -> str | None:
    """Return the checksum, or None for indices that are not integers, which torch allows."""
    try:
        return _checksum(*(each.cpu() if isinstance(each, torch.Tensor) else each for each in indices))
    except (TypeError, ValueError, OverflowError):
        return None


def _checksum(*arrays: Any) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(np.asarray(array), "<i8").reshape(-1).data, checksum)
    return f"{checksum:08x}"
