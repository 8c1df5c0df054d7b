"""The whole pipeline on the CPU: transforms, layouts, small batches, streaming, and a `collate_fn` of the user's.

Run it as `python -m benchmarks.pipeline [FOLDER_OF_LENGTHS [NAME...]]`. Each figure compares two loaders' best epochs,
which are interleaved, since a machine's speed drifts.
"""

import dataclasses
import functools
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.data import ConcatDataset

from benchmarks.workloads import lengths_of
from gpuloader import DataLoader, GPUDataset, _runtime
from gpuloader._kernels import executors, host
from gpuloader._tools.bench import augmentation, contenders
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus

ROUNDS = 15
Pair = tuple[str, Iterable[Any], Iterable[Any]]


def best_microseconds(*loaders: Iterable[Any], rounds: int | None = None) -> list[float]:
    """For each batch, in each loader's best epoch."""
    best = [float("inf")] * len(loaders)
    for _ in range(rounds or ROUNDS):
        for number in random.sample(range(len(loaders)), len(loaders)):
            began = time.perf_counter()
            count = sum(1 for _ in loaders[number])
            best[number] = min(best[number], (time.perf_counter() - began) / count * 1e6)
    return best


def ours(corpus: Corpus, fields: Any = None, **options: Any) -> DataLoader[Any]:
    data = GPUDataset(corpus, fields or corpus.fields, device="cpu", progress=False)
    return DataLoader(data, corpus.workload.batch_size, shuffle=True, **options)


def torchs(corpus: Corpus, collate: Any = None) -> Iterable[Any]:
    return torch.utils.data.DataLoader(corpus, corpus.workload.batch_size, True, collate_fn=collate or corpus.collate)


def flat_values(corpus: Corpus) -> Iterable[Any]:
    return contenders.flat_values(corpus, corpus.workload.batch_size, _runtime.CPU)


def transforms(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    normalize, augment = steps = augmentation.transform()
    for name in ("tts", "asr"):
        corpus = corpus_of(name)
        yield f"{name} with both transforms, over the bare gather", ours(corpus, transform=steps), ours(corpus)
    corpus = corpus_of("tts")
    by_hand = torchs(corpus, lambda samples: corpus.collate([{"x": augmentation.one_sample(s["x"])} for s in samples]))
    in_a_lambda = ours(corpus, transform=lambda batch: augment(normalize(batch)))
    yield "torch with a loop over samples, over both transforms in a lambda", by_hand, in_a_lambda


def layouts(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    corpus = corpus_of("tts")
    time_major = {"x": dataclasses.replace(corpus.fields["x"], batch_first=False)}
    yield "tts time-major, over batch-first", ours(corpus, time_major), ours(corpus)


def small_batches(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    for name in ("tiny", "keywords", "tokens"):
        corpus = corpus_of(name)
        yield f"{name}: torch, over gpuloader", torchs(corpus), ours(corpus)
    yield "tokens: flat values, over gpuloader", flat_values(corpus), ours(corpus)
    with mock.patch.object(host, "BUILT", False), executors.using(executors.available(_runtime.CPU)[-1], _runtime.CPU):
        uncompiled = ours(corpus)
        next(iter(uncompiled))
    yield "tokens: with nothing compiled, over flat values", uncompiled, flat_values(corpus)


def streaming(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    for name in ("tiny", "tts"):
        corpus = corpus_of(name)
        streamed = DataLoader(corpus, corpus.workload.batch_size, True, fields=corpus.fields, device="cpu")
        yield f"{name} streamed, over torch", streamed, torchs(corpus)


def own_collate(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    for name in ("ljspeech", "tts", "keywords", "tokens", "tiny"):
        corpus = corpus_of(name)
        fields = {field: dataclasses.replace(each, pad_value=None) for field, each in corpus.fields.items()}
        resident = ours(corpus, fields, collate_fn=corpus.collate)
        yield f"{name} with the user's collate_fn, over torch", resident, torchs(corpus)


def concatenation(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    corpus = corpus_of("tiny")

    def joined(members: int) -> DataLoader[Any]:
        parts = [GPUDataset(corpus.samples[at::members], corpus.fields, device="cpu") for at in range(members)]
        return DataLoader(ConcatDataset(parts), corpus.workload.batch_size, shuffle=True)

    yield "tiny in 1,000 datasets, over 10", joined(1000), joined(10)


def rows(corpus_of: Callable[[str], Corpus]) -> Iterator[Pair]:
    for name, length in (("tokens", 1024), ("tts", 20_000), ("asr", 20_000)):
        corpus = corpus_of(name)
        data = GPUDataset(corpus, corpus.fields, device="cpu", progress=False)
        packed = DataLoader(
            data, 32 if name == "tokens" else 1, shuffle=True, row_length=length, drop_last=True, seed=0
        )

        def bytes_in(loader: DataLoader[Any]) -> float:
            return sum(each.nbytes for batch in loader for each in batch.values() if torch.is_tensor(each)) / len(
                loader
            )

        size = round(corpus.workload.batch_size * bytes_in(packed) / bytes_in(ours(corpus)))
        yield (
            f"{name} in rows, over padded batches of the same bytes",
            packed,
            DataLoader(data, size, True, drop_last=True),
        )


def main(folder: str = "", *names: str) -> None:
    @functools.lru_cache(maxsize=1)
    def corpus_of(name: str) -> Corpus:
        return Corpus(WORKLOADS[name], lengths_of(name, folder)[: WORKLOADS[name].samples])

    for group in (transforms, layouts, small_batches, streaming, own_collate, concatenation, rows):
        for what, *loaders in group(corpus_of) if group.__name__ in names or not names else ():
            first, second = best_microseconds(*loaders)
            print(f"{what}: {first / second:.2f} ({first:,.1f} µs and {second:,.1f} µs a batch)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
