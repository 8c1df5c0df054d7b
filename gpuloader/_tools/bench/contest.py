"""Which loaders are compared on a corpus, and how each is shown to do the job."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch

from gpuloader._tools.bench import augmentation, checks, contenders
from gpuloader._tools.bench.contenders import Contender
from gpuloader._tools.bench.workloads import InMemory


@dataclasses.dataclass(frozen=True)
class Entrant:
    make: Callable[..., Contender]
    check: Callable[[str, Contender], list[int]]
    """From a name and what `make` made, each batch's bytes. Wrong batches are an error."""
    note: str | None = None
    """Where its work differs from the others'."""


@dataclasses.dataclass(frozen=True)
class Contest:
    ours: Entrant
    torch: Entrant
    """Its `make` takes the number of workers."""
    peers: dict[str, Entrant]
    claim: str
    """What the checks show, and no more."""
    sequence: tuple[str, int] | None
    """The delivered field that a model can train on, and its time axis."""


def collating(corpus: InMemory, batch_size: int, device: torch.device) -> Contest:
    """The contest to deliver the stored fields."""
    setting = corpus, batch_size, device

    def entrant(make: Callable[..., Contender]) -> Entrant:
        return Entrant(partial(make, *setting), partial(checks.against_the_collate, *setting))

    claim = "The loaders gave equal batches for a whole epoch."
    if corpus.augmented:
        claim = f"Masks are random, so a whole epoch was compared outside them, to within {augmentation.TOLERANCE}."
    peers = {name: entrant(make) for name, make in contenders.PEERS.items()}
    sequence = next(iter(corpus.axes.items()), None)
    return Contest(entrant(contenders.ours), entrant(contenders.torch_loader), peers, claim, sequence)
