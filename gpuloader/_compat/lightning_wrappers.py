"""The wrappers that Lightning puts round a loader's samplers. Tested by tests/frameworks/test_trainer.py."""

import copy
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler

from gpuloader._compat import callers
from gpuloader._order import seeded
from gpuloader._order.plan import Share


def is_recorder(batch_sampler: Any) -> bool:
    """Tell whether `batch_sampler` is the wrapper in which Lightning notes each batch's indices as it predicts."""
    return callers.RECORDER.is_type_of(batch_sampler)


def unwrapped(batch_sampler: Any) -> Any:
    return batch_sampler._batch_sampler if is_recorder(batch_sampler) else batch_sampler


def replace_batch_sampler(loader: Any, batch_sampler: Any, sampler: Any, progress: Any) -> None:
    """Give `loader` another batch sampler, over `sampler`, in a way that Lightning can rebuild the loader from."""
    if is_recorder(loader.batch_sampler):
        vars(loader.batch_sampler).update(_batch_sampler=batch_sampler, sampler=progress)
        return
    noted = vars(loader)
    noted.update(batch_sampler=batch_sampler, sampler=sampler)  # torch forbids setting them.
    # Inside a hook, Lightning notes a loader's arguments, and rebuilds one with a batch sampler of ours from those
    # plus `batch_size=1`. `DataLoader(data, 32)` would then be given it twice, unless they become keywords.
    values, names = noted.get("__pl_saved_args", ()), noted.get("__pl_saved_arg_names", ())
    if len(values) == len(names) > 1:
        noted["__pl_saved_kwargs"] = {**dict(zip(names[1:], values[1:], strict=True)), **noted["__pl_saved_kwargs"]}
        noted["__pl_saved_args"], noted["__pl_saved_arg_names"] = values[:1], names[:1]


def new_record(batch_sampler: Any) -> list[Any] | None:
    """Return a new list in which Lightning's prediction writer will find each batch's indices, if it is predicting."""
    if not is_recorder(batch_sampler):
        return None
    record: list[Any] = []
    batch_sampler.seen_batch_indices = record
    return record


def share_of(sampler: Any) -> Share | None:
    """Return this rank's share, also through the wrapper with which Lightning predicts without repeating a sample."""
    if not callers.UNREPEATED_SAMPLER.is_type_of(sampler):
        return seeded.share_of(sampler)
    inner = share_of(_inside(sampler))
    return inner and Share(inner.shuffle or sampler.shuffle, sampler.rank, sampler.num_replicas, in_step=False)


def weighted_in(sampler: Any) -> WeightedRandomSampler | None:
    """Return the `WeightedRandomSampler` that `sampler` is or wraps. A subclass may draw in its own way, so is None."""
    return next((each for each in (sampler, _inside(sampler)) if type(each) is WeightedRandomSampler), None)


def reseeded(sampler: Any, generator: np.random.Generator) -> Any:
    """Return a copy of `sampler` that is seeded from `generator`, also inside Lightning's distributed wrappers."""
    if (inner := _inside(sampler)) is None:
        return seeded.reseeded(sampler, generator)
    wrapper = copy.copy(sampler)
    wrapper.dataset = type(sampler.dataset)(reseeded(inner, generator))
    return wrapper


def gives_lists(sampler: Any) -> bool:
    """Tell whether a loader's `sampler` is a `BatchSampler`, which is torch's way to fetch a batch by one index."""
    inner = _inside(sampler)
    return isinstance(sampler if inner is None else inner, BatchSampler)


def _inside(sampler: Any) -> Any:
    """Return the sampler inside `sampler`, if that is one of Lightning's distributed wrappers, and otherwise None."""
    dataset: Any = getattr(sampler, "dataset", None) if isinstance(sampler, DistributedSampler) else None
    return dataset._sampler if callers.SAMPLER_AS_DATASET.is_type_of(dataset) else None
