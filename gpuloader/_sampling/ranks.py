"""What a sampler says about shuffling and ranks, for the samplers whose order we may replace."""

from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, RandomSampler

from gpuloader._sampling.torch_order import is_default


class Share(NamedTuple):
    """One rank's share of every sample."""

    shuffle: bool
    rank: int = 0
    ranks: int = 1
    in_step: bool = True
    """Whether all ranks must take the same number of steps."""


def share_of(sampler: Any) -> Share | None:
    """None for a sampler that chooses or weighs samples in a way of its own."""
    if is_default(sampler):
        return Share(isinstance(sampler, RandomSampler))
    if type(sampler) is DistributedSampler:
        return Share(sampler.shuffle, sampler.rank, sampler.num_replicas)
    # To predict on several ranks, Lightning wraps the loader's sampler so that no sample is repeated.
    if type(sampler).__name__ == "UnrepeatedDistributedSamplerWrapper":
        inner = share_of(wrapped_by(sampler))
        return inner and Share(inner.shuffle or sampler.shuffle, sampler.rank, sampler.num_replicas, in_step=False)
    return None


def wrapped_by(sampler: Any) -> Any:
    """The sampler inside one of Lightning's distributed wrappers, or None if this is not one."""
    is_wrapper = isinstance(sampler, DistributedSampler) and type(sampler.dataset).__name__ == "_DatasetSamplerWrapper"
    return getattr(sampler.dataset, "_sampler", None) if is_wrapper else None
