"""The loaders that are compared on a chain."""

from functools import partial

import torch

from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError
from gpuloader._loader import DataLoader
from gpuloader._tools.bench import contenders
from gpuloader._tools.bench.audio import by_hand, in_dali
from gpuloader._tools.bench.audio.chain import FEWEST_FRAMES, Chain, longest_of
from gpuloader._tools.bench.audio.check import Check, Maker
from gpuloader._tools.bench.contenders import Contender
from gpuloader._tools.bench.contest import Contest, Entrant
from gpuloader._tools.bench.workloads import InMemory


def ours(chain: Chain, corpus: InMemory, batch_size: int, device: torch.device) -> Contender:
    data, generator = GPUDataset(corpus.samples, corpus.fields, device=device, progress=False), torch.Generator()
    steps = chain.transforms(longest_of(corpus.samples), device)
    loader = DataLoader(data, batch_size, shuffle=True, generator=generator, transform=steps)
    return Contender(lambda: loader, data.nbytes, generator)


def torch_loader(chain: Chain, corpus: InMemory, batch_size: int, device: torch.device, workers: int = 0) -> Contender:
    clips = InMemory(corpus.samples, corpus.fields, by_hand.Collate(chain, longest_of(corpus.samples)))
    return contenders.torch_loader(clips, batch_size, device, workers)


def contest(chain: Chain, corpus: InMemory, batch_size: int, device: torch.device) -> Contest:
    if min(map(len, corpus.column("audio"))) < chain.steps_in(FEWEST_FRAMES):
        raise DataError(f"the peers need clips of {FEWEST_FRAMES} frames or more; leave out the shorter lengths")
    setting = chain, corpus, batch_size, device
    check = Check(*setting)

    def entrant(make: Maker, note: str | None = None) -> Entrant:
        return Entrant(partial(make, *setting), partial(check, make=make), note)

    by_torch = by_dali = None
    if chain.augmentation:
        matrix = f"a matrix product with a sinc of {by_hand.LOBES} lobes, as soxr is not installed"
        resampler = "soxr at medium quality" if by_hand.has_soxr() else matrix
        by_torch = f"torch's collate resamples by {resampler}, and leaves each frame's mean in."
        by_dali = "DALI resamples by its default filter, which is shorter than ours, and leaves each frame's mean in."
    return Contest(
        ours=entrant(
            ours, "gpuloader stores 16 bits, and delivers waveforms too. Peers store float32, and deliver mels."
        ),
        torch=entrant(torch_loader, by_torch),
        peers={"DALI": entrant(in_dali.contender, by_dali)},
        claim=check.claim,
        sequence=("mel", chain.time_axis),
    )
