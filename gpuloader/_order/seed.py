"""The seed of a loader that batches by length and was given no `seed`."""

import dataclasses
from typing import Any, Literal

import torch
from torch.utils.data import DistributedSampler

from gpuloader._errors import DataError
from gpuloader._order.ranks import agreed, process_group
from gpuloader._order.sampled import draw_seed


@dataclasses.dataclass(eq=False)
class DefaultSeed:
    """A seed that a loaded state or the ranks' agreement may yet replace. `int(seed)` gives its value."""

    value: int
    source: Literal["sampler", "generator", "state"]
    origin: int = 0
    """What the source was seeded with."""
    topic: str = ""
    """Tells this loader's plan from others, and is the same on every rank."""
    is_agreed: bool = False

    @classmethod
    def of(cls, sampler: Any, generator: torch.Generator | None, earlier: "DefaultSeed | None") -> "DefaultSeed":
        """Return a new loader's seed. `earlier` is the seed of any loader that a framework has rebuilt it from."""
        if isinstance(sampler, DistributedSampler) and (earlier is None or earlier.source != "state"):
            value = int(getattr(sampler, "seed", None) or 0) % 2**64
            return cls(value, "sampler", value)
        if earlier is not None:
            return dataclasses.replace(earlier)
        choices = generator, getattr(sampler, "generator", None), torch.default_generator
        generator = next(each for each in choices if isinstance(each, torch.Generator))
        return cls(draw_seed(generator) % 2**32, "generator", generator.initial_seed())

    def __int__(self) -> int:
        return self.value

    def agree(self, rank: int, ranks: int) -> None:
        """Take on the one value of all the ranks that split this plan."""
        if ranks == 1 or self.is_agreed or self.source == "state":
            return
        # A sampler may be for another rank than this process's. Its seed is then all there is to go by.
        if self.source == "sampler" and (rank, ranks) != process_group():
            return
        if (value := agreed(f"{self.source} {self.topic}", self.origin, self.value)) is not None:
            self.value, self.is_agreed = value, True
        elif self.source == "generator":
            raise DataError(
                f"{ranks} ranks split this loader's batches, but have no process group through which to agree on their "
                "order. Give the loader the same seed= on every rank, or a DistributedSampler in place of shuffle."
            )
