"""What batching by length achieves on given lengths, and what planning ten million samples costs. For Linux.

Run it as `python -m benchmarks.batching FILE...`, where each file has one length on each line.
"""

import collections
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gpuloader import DataLoader, Field
from gpuloader._tools.bench.measures import peak_growth

Lengths = npt.NDArray[np.int64]


class Quality(NamedTuple):
    padding: float
    """The share of padded steps that are padding."""
    fill: float
    """Real steps over batches times `max_tokens`."""
    meet_again: float
    """The share of pairs in a batch that share one again in the next epoch."""


def loader_over(lengths: Lengths, **options: Any) -> DataLoader[Any]:
    """A shuffling loader whose samples are never read."""
    shuffle = "sampler" not in options
    return DataLoader(
        range(len(lengths)), shuffle=shuffle, bucket_by=lengths, fields={"data": Field(axis=0)}, **options
    )


def quality(lengths: Lengths, **options: Any) -> Quality:
    loader = loader_over(lengths, **options)
    first, second = (list(loader.batch_sampler) for _ in range(2))
    widths = [int(lengths[batch].max()) for batch in first]
    if shapes := loader.collate_fn.collation.request(()).shaping.shapes:
        widths = [shapes.sizes_for(width)["data"][0] for width in widths]
    padded = sum(width * len(batch) for width, batch in zip(widths, first, strict=True))
    next_batch = {index: number for number, batch in enumerate(second) for index in batch}
    groups = [size for batch in first for size in collections.Counter(map(next_batch.get, batch)).values()]
    meet_again = sum(n * (n - 1) for n in groups) / sum(len(batch) * (len(batch) - 1) for batch in first)
    return Quality(
        1 - lengths.sum() / padded, lengths.sum() / len(first) / options.get("max_tokens", np.nan), meet_again
    )


def plan_ten_million(**options: Any) -> str:
    lengths = np.random.default_rng(0).integers(96, 871, 10_000_000)
    with peak_growth() as growth:
        began = time.perf_counter()
        loader = loader_over(lengths, **options)
        next(iter(loader.batch_sampler))
        seconds = time.perf_counter() - began
    return f"10,000,000 samples, {options}: {seconds:.1f} s and {growth() / 1e6:.0f} MB to the first batch of indices"


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        lengths = np.loadtxt(path, dtype=np.int64)
        budget, shapes = quality(lengths, max_tokens=20_000), quality(lengths, batch_size=32, num_shapes=8)
        print(
            f"{path.stem}: padding {budget.padding:.1%}, fill {budget.fill:.1%}, meet again {budget.meet_again:.1%}; "
            f"with 8 shapes, padding {shapes.padding:.1%}"
        )
    print(plan_ten_million(max_tokens=20_000))
    print(plan_ten_million(batch_size=32, num_shapes=8))


if __name__ == "__main__":
    main()
