"""The last stage, deal: which rank takes which batch, and when.

`EqualSteps` gives every rank the same number of batches. A deal then rearranges them: it is a callable from `Steps`
and the epoch's generator to `Steps`. All ranks run it with equal generators, so they agree without a collective.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpuloader._order.draw import Items
from gpuloader._order.plan import EpochPlan, Share
from gpuloader._types import Ints

Shuffler: TypeAlias = np.random.Generator | None
"""An epoch's random numbers, or None if the loader does not shuffle."""


class Filled(Protocol):
    """All ranks' batches of one epoch, numbered from 0. An `EpochPlan` is the usual kind."""

    def take(self, numbers: Ints, /) -> EpochPlan:
        """Return the batches that have these numbers. Their `indices` are the numbers of items."""


class Steps(NamedTuple):
    """An epoch's batches, as they are dealt so far.

    Step `s` begins with the batch `batches.take(table[s, :1])`, and `items.lengths` has the lengths of its items.
    """

    table: Ints
    """Batch numbers, with a line for each step and a column for each rank. A rank that plans alone has one column."""
    batches: Filled
    items: Items


Deal: TypeAlias = Callable[[Steps, Shuffler], Steps]


def shuffle_steps(steps: Steps, generator: Shuffler) -> Steps:
    """Put the steps in random order. Batches that are neighbours in length stay in one step."""
    return steps if generator is None else steps._replace(table=steps.table[generator.permutation(len(steps.table))])


def rotate_ranks(steps: Steps, generator: Shuffler) -> Steps:
    """Let the ranks take turns at a step's first batch, which is its longest."""
    count, ranks = steps.table.shape
    turns: Any = np.zeros(count, np.int64) if generator is None else generator.integers(ranks, size=count)
    return steps._replace(table=np.take_along_axis(steps.table, (turns[:, None] + np.arange(ranks)) % ranks, axis=1))


@dataclasses.dataclass(frozen=True)
class EqualSteps:
    """The one rule by which ranks come to take the same number of steps.

    With `drop_last`, the rank with the fewest batches sets the number, and the others drop some. Without, the rank
    with the most does, and the others split some. A fit may ask for the `total` first, and make that many batches.
    """

    share: Share
    drop_last: bool = False
    may_repeat: bool = True
    """Whether a rank with fewer items than steps repeats items. Otherwise all ranks take fewer steps."""

    def steps(self, batches: Sequence[int], items: Sequence[int] = ()) -> int:
        """Return the steps that this rank takes, given how many batches and items each rank has."""
        if not self.share.in_step:
            return batches[self.share.rank]
        steps = (min if self.drop_last else max)(batches)
        return steps if self.may_repeat else min([steps, *items])

    def in_turn(self, count: int) -> list[int]:
        """Return how many each rank gets if `count` things are dealt in turn."""
        return [len(range(rank, count, self.share.ranks)) for rank in range(self.share.ranks)]

    def total(self, batches: int) -> int:
        """Return how many batches all ranks together should have, where the items alone would make `batches`."""
        if self.share.in_step:
            return self.steps(self.in_turn(batches)) * self.share.ranks
        # Lightning refuses a rank with no batch.
        return max(batches, self.share.ranks) if batches and not self.drop_last else batches

    def nearest_total(self, batches: float) -> int:
        """Return the total for weighted draws, which can make any number of batches, and would make `batches`."""
        return max(round(batches / self.share.ranks), 1) * self.share.ranks

    def table(self, batches: Filled, count: int, steps: int, generator: Shuffler) -> tuple[Ints, Filled]:
        """Return the table of a `Steps` and its batches, having split or dropped any of the `count` given."""
        _, rank, ranks, in_step = self.share
        numbers, wanted = np.arange(count), steps * ranks
        if not in_step:
            return numbers[rank::ranks, None], batches
        if count < wanted:
            numbers, batches = np.arange(wanted), halved(batches.take(numbers), wanted)
        elif count > wanted and generator is not None:
            numbers = np.delete(numbers, generator.choice(count, count - wanted, replace=False))
        return numbers[:wanted].reshape(steps, ranks), batches


def halved(plan: EpochPlan, count: int) -> EpochPlan:
    """Return `plan` with its last batches halved until there are `count`. Batches repeat only if all have one item."""
    starts, sizes = plan.starts.astype(np.int64), plan.sizes.astype(np.int64)
    while len(sizes) < count and len(split := np.flatnonzero(sizes > 1)[len(sizes) - count :]):
        moved = sizes[split] // 2
        sizes[split] -= moved
        starts = np.insert(starts, split + 1, starts[split] + sizes[split])
        sizes = np.insert(sizes, split + 1, moved)
    return plan._replace(starts=np.resize(starts, count), sizes=np.resize(sizes, count))
