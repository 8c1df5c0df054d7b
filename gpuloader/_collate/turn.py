"""`Turn`: what is particular to one batch."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from gpuloader._collate.staging import Staging
from gpuloader._kernels.description import Windows
from gpuloader._store.spec import Spec
from gpuloader._types import Ints


@dataclasses.dataclass(slots=True)
class Turn:
    """One batch's place in the run, and what making it found out."""

    key: tuple[int, ...] = (0,)
    """Seeds its crops and transforms."""
    staging: Staging | None = None
    sample_indices: Ints | None = None
    """For a streamed batch, where its samples were in the dataset."""
    order: Ints | None = None
    """Set if the rows were sorted: for each, its place before."""
    specs: Mapping[str, Spec] = dataclasses.field(default_factory=dict)
    windows: Mapping[str, Windows] = dataclasses.field(default_factory=dict)
    _generators: int = 0

    def next_generator(self) -> np.random.Generator:
        """Random numbers that depend on nothing but the key, and on how many generators came before."""
        self._generators += 1
        return np.random.default_rng([self._generators, *self.key])
