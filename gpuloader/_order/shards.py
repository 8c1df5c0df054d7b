"""Orders in which each rank only ever takes its own fixed share of the samples.

Every rank works out every share and its batches from the lengths, so all agree on the steps with no collective.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from gpuloader._order.plan import EpochPlan, Planner, Share
from gpuloader._types import Ints


def deal(lengths: Ints, ranks: int) -> list[Ints]:
    """Each rank's samples, rising. Of every `ranks` samples that are neighbours in length, each gets one at random.

    So counts differ by one at most, and total lengths by no more than the longest sample.
    """
    generator = np.random.default_rng(ranks)
    order = generator.permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    rounds = np.append(order, np.full(-len(order) % ranks, -1)).reshape(-1, ranks)
    return [np.sort(each[each >= 0]) for each in generator.permuted(rounds, axis=1).T]


@dataclasses.dataclass(frozen=True)
class FixedBatches:
    """`taken` of so many `samples`, in batches of one size."""

    samples: int
    taken: int
    size: int
    shuffle: bool
    drop_last: bool

    def __len__(self) -> int:
        return self.taken // self.size if self.drop_last else -(-self.taken // self.size)

    @property
    def sizes(self) -> Ints:
        return np.array([self.taken])

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        order = generator.permutation(self.samples) if self.shuffle else np.arange(self.samples, dtype=np.int64)
        return EpochPlan.in_batches_of(self.size, order[: self.taken], len(self))


class ShardedPlanner:
    """Plans each share as if it were a whole dataset, and then brings the ranks to the same number of steps."""

    def __init__(
        self,
        planner_of: Callable[[Ints, Share], Planner],
        shares: list[Ints],
        share: Share,
        *,
        drop_last: bool,
        by_length: bool = False,
        may_repeat: bool = True,
    ) -> None:
        """With `by_length`, the planners' batches lie longest first, and those of like length are to share a step."""
        self._share, self._own, self._by_length = share, shares[share.rank], by_length
        counts, sizes = [], []
        for rank, indices in enumerate(shares):
            planner = planner_of(indices, Share(share.shuffle))
            counts.append(len(planner))
            sizes.append(planner.sizes)
            if rank == share.rank:
                self._planner = planner
        self._steps = (min if drop_last else max)(counts) if share.in_step else counts[share.rank]
        if not may_repeat and share.in_step:
            self._steps = min(self._steps, *map(len, shares))
        self.sizes = np.concatenate(sizes)

    def __len__(self) -> int:
        return self._steps

    def plan(self, generator: np.random.Generator) -> EpochPlan:
        shuffle, rank, _, _ = self._share
        own = np.random.default_rng([int(generator.integers(2**63)), rank])
        indices, starts, sizes = self._planner.plan(own)
        kept = own.permutation(len(sizes))[: self._steps] if shuffle else np.arange(len(sizes))[: self._steps]
        kept = kept[starts[kept].argsort()]
        _, starts, sizes = EpochPlan(indices, starts[kept], sizes[kept]).in_steps(self._steps)
        steps = generator.permutation(self._steps) if shuffle and self._by_length else slice(None)
        return EpochPlan(self._own[indices], starts[steps], sizes[steps])
