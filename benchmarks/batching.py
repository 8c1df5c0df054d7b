"""What buckets and rows achieve on given lengths, and what planning and resuming millions of samples cost. For Linux.

Run it as `python -m benchmarks.batching FILE...`, where each file has one length on each line. Rows are tried at
each length in `ROW_LENGTHS` that the samples fit. If ljspeech_frames and ljspeech_tokens are both given, they are also
batched with a budget for each.
"""

import collections
import gc
import json
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow
import torch
from torch.utils.data import DistributedSampler, Subset, WeightedRandomSampler

from gpuloader import DataLoader, Field, GPUDataset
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


def dataset_of(lengths: dict[str, Lengths]) -> GPUDataset:
    """Return a dataset with one byte for each step of these fields."""
    columns = {name: as_lists(each) for name, each in lengths.items()}
    return GPUDataset(pyarrow.table(columns), {name: Field(axis=0) for name in lengths}, device="cpu")


def as_lists(lengths: Lengths) -> Any:
    return pyarrow.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), np.uint8))


def quality_of_fields(lengths: dict[str, Lengths], budgets: dict[str, int]) -> tuple[dict[str, float], float, float]:
    """Return each field's padding, the fill of the fullest budget, and how often batch-mates meet again."""
    loader = DataLoader(dataset_of(lengths), shuffle=True, max_tokens=budgets, seed=0)
    first, second = (list(loader.batch_sampler) for _ in range(2))
    padded = {name: sum(len(batch) * each[batch].max() for batch in first) for name, each in lengths.items()}
    fill = max(lengths[name].sum() / len(first) / budget for name, budget in budgets.items())
    return {name: 1 - lengths[name].sum() / padded[name] for name in lengths}, fill, meeting_again(first, second)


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


def measured(work: Callable[[], Any]) -> tuple[Any, str]:
    """Return the result of `work`, and the time and the further memory that it took."""
    gc.collect()
    with peak_growth() as growth:
        began = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - began
    return result, f"{seconds:.1f} s and {growth() / 1e6:.0f} MB"


def rank_0(data: GPUDataset, ranks: int, weights: Any = None, **options: Any) -> DataLoader[Any]:
    sampler: Any = DistributedSampler(data, ranks, 0)
    if weights is not None:  # With no process group there is one rank, so the batch size changes in the ranks' place.
        sampler, options["batch_size"] = WeightedRandomSampler(weights, len(data)), ranks
    return DataLoader(data, sampler=sampler, seed=0, **options)


def started(loader: DataLoader[Any], state: Any = None) -> DataLoader[Any]:
    """Return the loader once it has loaded any `state`, and given the indices of its first batch."""
    if state is not None:
        loader.load_state_dict(state)
    next(iter(loader.batch_sampler))
    return loader


def costs_at(count: int, only: Sequence[str] = ()) -> None:
    """Print what it takes to reach the first batch's indices.

    To plan is to build a loader for 64 ranks. To resume is to load its state, from a tenth of the way in, into a loader
    that is built for 48. The samples have 12 to 188 steps in one field and 3 to 7 in another, and none is read.
    """
    generator = np.random.default_rng(0)
    lengths = {"x": generator.integers(12, 189, count), "y": generator.integers(3, 8, count)}
    weights = torch.from_numpy(1 / lengths["x"])
    budget, rows = {"bucket_by": "x", "max_tokens": 4000}, {"bucket_by": "x", "batch_size": 8, "row_length": 2048}
    ways: dict[str, dict[str, Any]] = {
        "plain batches": {"batch_size": 32},
        "a budget": budget,
        "8 shapes": {"bucket_by": "x", "batch_size": 32, "num_shapes": 8},
        "two budgets": {"max_tokens": {"x": 4000, "y": 200}},
        "a budget with weights": {**budget, "weights": weights},
        "rows": rows,
        "short rows": {**rows, "row_length": 256},
        "rows with weights": {**rows, "weights": weights},
        "a budget over shards": budget,
        "rows over shards": rows,
    }
    with tempfile.TemporaryDirectory() as folder:
        dataset_of(lengths).save(path := Path(folder) / "data.safetensors")

        def costs(name: str) -> str:
            data, later = (GPUDataset.load(path, shard="shards" in name, device="cpu") for _ in range(2))
            loader, planning = measured(lambda: started(rank_0(data, 64, **ways[name])))
            state, loader = loader.state_dict() | {"position": len(loader) // 10}, rank_0(later, 48, **ways[name])
            size, resuming = measured(lambda: len(json.dumps(started(loader, state).state_dict())))
            return f"{planning} to plan, {resuming} to resume; a state of {size} bytes"

        for name in only or ways:
            print(f"{count:,} samples, {name}: {costs(name)}")
        loader = DataLoader(Subset(GPUDataset.load(path, device="cpu"), list(range(count - 1))), **budget)
        loader.state_dict()
        print(f"{count:,} samples in a Subset: {timeit.timeit(loader.state_dict, number=100) * 10:.2f} ms for a state")


def main() -> None:
    corpora = {path.stem: np.loadtxt(path, dtype=np.int64) for path in map(Path, sys.argv[1:])}
    for name, lengths in corpora.items():
        budget, shapes = quality(lengths, max_tokens=20_000), quality(lengths, batch_size=32, num_shapes=8)
        print(
            f"{name}: padding {budget.padding:.1%}, fill {budget.fill:.1%}, meet again {budget.meet_again:.1%}; "
            f"with 8 shapes, padding {shapes.padding:.1%}"
        )
        for row_length in (each for each in ROW_LENGTHS if each >= lengths.max()):
            rows = row_quality(lengths, row_length)
            print(
                f"  rows of {row_length}: waste {rows.waste:.2%}, meet again {rows.meet_again:.1%}, "
                f"cu_seqlens {rows.spare:.2f} times the mean"
            )
    if {"ljspeech_frames", "ljspeech_tokens"} <= corpora.keys():
        both = {"mel": corpora["ljspeech_frames"], "text": corpora["ljspeech_tokens"]}
        for budgets in ({"mel": 20_000}, {"mel": 20_000, "text": 2800}):
            padding, fill, meet_again = quality_of_fields(both, budgets)
            print(
                f"ljspeech, max_tokens={budgets}: padding {padding['mel']:.1%} of mels and {padding['text']:.1%} of "
                f"text, fill {fill:.1%}, meet again {meet_again:.1%}"
            )
    for count in (1_000_000, 10_000_000):
        costs_at(count)


if __name__ == "__main__":
    main()
