"""What buckets and rows achieve on given lengths, and what planning ten million samples costs. For Linux.

Run it as `python -m benchmarks.batching FILE...`, where each file has one length on each line. Rows are tried at
each length in `ROW_LENGTHS` that the samples fit.
"""

import collections
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch.utils.data import WeightedRandomSampler

from gpuloader import DataLoader, Field
from gpuloader._order import stages
from gpuloader._order.deal import EqualSteps
from gpuloader._order.draw import Items
from gpuloader._order.plan import Share
from gpuloader._tools.bench.measures import peak_growth

Lengths = npt.NDArray[np.int64]
ROW_LENGTHS = (256, 1024, 4096, 20_000)


class Quality(NamedTuple):
    padding: float
    """The fraction of padded steps that are padding."""
    fill: float
    """Real steps over batches times `max_tokens`."""
    meet_again: float
    """The fraction of pairs in a batch that meet again in the next epoch."""


class RowQuality(NamedTuple):
    waste: float
    """The fraction of the rows' steps that are padding."""
    meet_again: float
    """The fraction of pairs in a row that meet again in the next epoch."""
    spare: float
    """The sequences that `cu_seqlens` has room for, over those in the mean batch."""


def loader_over(lengths: Lengths, **options: Any) -> DataLoader[Any]:
    """A shuffling loader whose samples are never read."""
    shuffle = "sampler" not in options
    return DataLoader(
        range(len(lengths)), shuffle=shuffle, bucket_by=lengths, fields={"data": Field(axis=0)}, seed=0, **options
    )


def quality(lengths: Lengths, **options: Any) -> Quality:
    loader = loader_over(lengths, **options)
    first, second = (list(loader.batch_sampler) for _ in range(2))
    widths = [int(lengths[batch].max()) for batch in first]
    if shapes := loader.collate_fn.collation.request(()).shaping.shapes:
        widths = [shapes.sizes_for(width)["data"][0] for width in widths]
    padded = sum(width * len(batch) for width, batch in zip(widths, first, strict=True))
    fill = lengths.sum() / len(first) / options.get("max_tokens", np.nan)
    return Quality(1 - lengths.sum() / padded, fill, meeting_again(first, second))


def meeting_again(first: list[list[int]], second: list[list[int]]) -> float:
    """The fraction of the pairs in a group of `first` that are also in one of `second`."""
    next_group = {index: number for number, group in enumerate(second) for index in group}
    shared = [size for group in first for size in collections.Counter(map(next_group.get, group)).values()]
    return sum(n * (n - 1) for n in shared) / sum(len(group) * (len(group) - 1) for group in first)


def rows_of(batch: list[int], lengths: Any, row_length: int) -> list[list[int]]:
    """The rows that a batch is gathered into: a sample that does not fit begins a new one."""
    rows: list[list[int]] = []
    room = -1
    for index in batch:
        if lengths[index] > room:
            rows.append([])
            room = row_length
        rows[-1].append(index)
        room -= lengths[index]
    return rows


def row_planner(
    lengths: Lengths, row_length: int, batch_size: int, share: Share | None = None, drop_last: bool = False
) -> stages.Planner:
    """Return what a loader with `row_length` plans with, without a dataset of that size."""
    equal = EqualSteps(share or Share(shuffle=True), drop_last)
    return stages.Planner(stages.rows(row_length, batch_size), Items.of(lengths), equal)


def row_quality(lengths: Lengths, row_length: int, batch_size: int = 8) -> RowQuality:
    planner = row_planner(lengths, row_length, batch_size)
    epochs = [planner.plan(np.random.default_rng(epoch)).batches() for epoch in range(2)]
    first, second = ([row for batch in each for row in rows_of(batch.tolist(), lengths, row_length)] for each in epochs)
    spare = planner.fits[0].most_sequences * len(planner) / (len(lengths) + len(first))
    return RowQuality(1 - lengths.sum() / len(first) / row_length, meeting_again(first, second), spare)


def plan_ten_million(weighted: bool = False, **options: Any) -> str:
    lengths = np.random.default_rng(0).integers(96, 871, 10_000_000)
    weights = {"sampler": WeightedRandomSampler(1 / lengths, len(lengths))} if weighted else {}
    with peak_growth() as growth:
        began = time.perf_counter()
        loader = loader_over(lengths, **weights, **options)
        next(iter(loader.batch_sampler))
        seconds = time.perf_counter() - began
    cost = f"{seconds:.1f} s and {growth() / 1e6:.0f} MB"
    return f"10,000,000 {'weighted ' * weighted}samples, {options}: {cost} to the first batch of indices"


def rows_of_ten_million(shortest: int, longest: int, row_length: int) -> str:
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, 10_000_000)
    with peak_growth() as growth:
        began = time.perf_counter()
        planner = row_planner(lengths, row_length, 8)
        planned = time.perf_counter()
        planner.plan(np.random.default_rng(0))
        ended = time.perf_counter()
    return (
        f"10,000,000 samples of {shortest} to {longest} in rows of {row_length}: {planned - began:.1f} s once, "
        f"{ended - planned:.1f} s an epoch, {growth() / 1e6:.0f} MB, "
        f"waste {1 - lengths.sum() / len(planner.sizes) / row_length:.2%}"
    )


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        lengths = np.loadtxt(path, dtype=np.int64)
        budget, shapes = quality(lengths, max_tokens=20_000), quality(lengths, batch_size=32, num_shapes=8)
        print(
            f"{path.stem}: padding {budget.padding:.1%}, fill {budget.fill:.1%}, meet again {budget.meet_again:.1%}; "
            f"with 8 shapes, padding {shapes.padding:.1%}"
        )
        for row_length in (each for each in ROW_LENGTHS if each >= lengths.max()):
            rows = row_quality(lengths, row_length)
            print(
                f"  rows of {row_length}: waste {rows.waste:.2%}, meet again {rows.meet_again:.1%}, "
                f"cu_seqlens {rows.spare:.2f} times the mean"
            )
    print(plan_ten_million(max_tokens=20_000))
    print(plan_ten_million(batch_size=32, num_shapes=8))
    print(plan_ten_million(weighted=True, max_tokens=20_000))
    for case in ((12, 188, 256), (96, 870, 20_000), (16_000, 560_000, 960_000)):
        print(rows_of_ten_million(*case))


if __name__ == "__main__":
    main()
