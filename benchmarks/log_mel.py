"""From waveforms to log-mels on the CPU: each recipe beside the peers, each step of the chain, and peak memory.

Run it as `python -m benchmarks.log_mel [FOLDER_OF_LENGTHS]`. The clips and the peers are those of `gpuloader bench`'s
audio workloads. torch's time is its best with no workers or with one for each core.
"""

import concurrent.futures
import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch

from benchmarks.pipeline import best_microseconds
from benchmarks.workloads import lengths_of
from gpuloader import DataLoader, GPUDataset
from gpuloader._runtime import CPU
from gpuloader._tools.bench import contenders, dali
from gpuloader._tools.bench.chain import Chain
from gpuloader._tools.bench.checks import bytes_in
from gpuloader._tools.bench.contenders import Contender
from gpuloader._tools.bench.measures import peak_growth
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus

BATCH_SIZE, ROUNDS = 32, 5
RATES = dict.fromkeys(("tacotron2", "hifigan", "vits", "vocos"), 22_050)
RATES |= dict.fromkeys(("kaldi", "lhotse", "nemo", "whisper"), 16_000)
SPEECH = WORKLOADS["speech"].chain
MEAN_TOLERANCE = 0.01
"""Of the mean error, since peers leave each of Kaldi's frames its mean, which moves the lowest bins."""


def corpus_of(chain: Chain, lengths: list[int]) -> Corpus:
    return Corpus(dataclasses.replace(WORKLOADS["speech"], sample=chain.clip, chain=chain), lengths)


def check(name: str, peer: Contender, ours: Contender) -> None:
    """A peer's epoch against gpuloader's, whose recipes the tests hold to their makers' own."""
    for each in (peer, ours):
        each.generator.manual_seed(0)
    for found, expected in zip(peer, ours, strict=True):
        if found["mel"].shape != expected["mel"].shape or not found["mel_lengths"].equal(expected["mel_lengths"]):
            raise SystemExit(f"{name} gives other lengths than gpuloader")
        if not (error := float((found["mel"] - expected["mel"]).abs().mean())) <= MEAN_TOLERANCE:
            raise SystemExit(f"{name}'s mels are {error:.3g} from gpuloader's on average")


def recipe(chain: Chain, lengths: list[int]) -> str:
    setting = corpus_of(chain, lengths), BATCH_SIZE, CPU
    ours, peers = contenders.ours(*setting), {"torch": contenders.torch_loader(*setting)}
    try:
        peers["DALI"], skipped = dali.peer(*setting), ""
    except NotImplementedError as reason:
        skipped = f"; no DALI, as {reason}"
    for name, peer in peers.items():
        check(name, peer, ours)
    peers["torch with workers"] = contenders.torch_loader(*setting, os.cpu_count() or 1)
    mine, *theirs = milliseconds(ours, *peers.values())
    times = ", ".join(f"{name} {each:.1f}" for name, each in zip(peers, theirs, strict=True))
    return f"{min(theirs) / mine:.2f} times as fast as the fastest peer ({mine:.1f} ms a batch; {times}{skipped})"


def steps(chain: Chain, lengths: list[int]) -> Iterable[str]:
    """Neighbouring steps may share a pass, so each is timed after those before it, and also alone if it can be."""
    corpus = corpus_of(chain, lengths)
    data = GPUDataset(corpus.samples, corpus.fields, device=CPU, progress=False)
    transforms = chain.transforms(corpus.column("audio"), CPU)
    names = [type(each).__name__ for each in transforms]
    runs = {"the gather alone": None}
    runs |= {f"{names[number]} alone": [transforms[number]] for number in range(names.index("LogMel") + 1)}
    runs |= {f"the chain up to {names[number]}": transforms[: number + 1] for number in range(1, len(names))}
    times = milliseconds(*(DataLoader(data, BATCH_SIZE, True, transform=each) for each in runs.values()))
    return (f"{name}: {each:.1f} ms" for name, each in zip(runs, times, strict=True))


def milliseconds(*loaders: Iterable[Any]) -> list[float]:
    return [each / 1000 for each in best_microseconds(*loaders, rounds=ROUNDS)]


def growth_over_batch(corpus: Corpus, transforms: list[Callable[[Any], Any]]) -> float | None:
    """How far resident memory peaks while the corpus becomes one batch, over that batch's bytes. Only Linux tells.

    A few short clips first load the code and start the threads. Their buffers are too small to serve the real batch.
    """
    short = [{"audio": sample["audio"][:2000]} for sample in corpus.samples[:4]]
    warm_up, loader = (
        DataLoader(GPUDataset(samples, corpus.fields, device=CPU, progress=False), len(samples), transform=transforms)
        for samples in (short, corpus.samples)
    )
    for _ in range(8):
        list(warm_up)
    with peak_growth() as growth:
        batch = next(iter(loader))
        peak = growth()
    return None if peak is None else peak / bytes_in(batch)


def _measure_memory(chain: Chain, lengths: list[int]) -> float | None:
    corpus = corpus_of(chain, lengths)
    return growth_over_batch(corpus, chain.transforms(corpus.column("audio"), CPU))


def memory(chain: Chain, lengths: list[int]) -> str:
    """In a new process whose malloc gives large blocks back at once, so that none can be reused unseen."""
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"),
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        ratio = pool.submit(_measure_memory, chain, lengths[:BATCH_SIZE]).result()
    return "peak memory is unknown here" if ratio is None else f"peak memory {ratio:.2f} times the batch"


def main(folder: str = "") -> None:
    torch.multiprocessing.set_start_method("fork", force=True)
    lengths = lengths_of("speech", folder)
    for chain in (Chain(name, rate) for name, rate in RATES.items()):
        print(f"{chain.name}: {recipe(chain, lengths)}; {memory(chain, lengths)}", flush=True)
    print(*steps(SPEECH, lengths), f"the whole chain: {memory(SPEECH, lengths)}", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
