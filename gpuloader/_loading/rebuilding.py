"""What a loader does so that Lightning can rebuild it and tell it the epoch."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from gpuloader._collate.collate import Collate
from gpuloader._loading.additions import Additions
from gpuloader._sampling.planned import PlannedBatches


def is_recorder(batch_sampler: Any) -> bool:
    """Whether this is the wrapper in which Lightning, to predict, notes the indices that a batch sampler gives."""
    return type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


def recovered(additions: Additions, batch_sampler: Any, collate_fn: Any) -> Additions:
    """`additions`, and for a loader made from another's batch sampler and collate, those that were not passed on.

    Lightning passes a subclass that takes `**kwargs` only the arguments of torch's loader.
    """
    inner = batch_sampler._batch_sampler if is_recorder(batch_sampler) else batch_sampler
    if not (isinstance(inner, PlannedBatches) and isinstance(collate_fn, Collate) and collate_fn.additions):
        return additions
    earlier: Additions = collate_fn.additions
    return dataclasses.replace(earlier, **{name: getattr(additions, name) for name in additions.among()})


def name_recorded_arguments(loader: DataLoader[Any]) -> None:
    """Turn the positional arguments that Lightning noted inside a hook into keywords, but for the first.

    It rebuilds a loader that has a batch sampler of ours from those arguments plus `batch_size=1`, which
    `DataLoader(data, 32)` would then be given twice.
    """
    noted = vars(loader)
    values, names = noted.get("__pl_saved_args", ()), noted.get("__pl_saved_arg_names", ())
    if len(values) == len(names) > 1:
        noted["__pl_saved_kwargs"] = {**dict(zip(names[1:], values[1:], strict=True)), **noted["__pl_saved_kwargs"]}
        noted["__pl_saved_args"], noted["__pl_saved_arg_names"] = values[:1], names[:1]


def expose(loader: DataLoader[Any], set_epoch: Callable[[int], None]) -> None:
    """Put `set_epoch` on `loader.sampler`, where Lightning looks for it.

    The sampler keeps its class, by which Lightning decides how to shard it, and the user's object is not changed.
    """
    sampler: Any = copy.copy(loader.sampler)
    sampler.set_epoch = set_epoch
    vars(loader)["sampler"] = sampler  # Written directly, since torch forbids changing it.
