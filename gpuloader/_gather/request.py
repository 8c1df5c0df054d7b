"""What goes into making one batch besides its indices, and what making it finds out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._gather.staging import Staging
from gpuloader._kernels.description import Windows
from gpuloader._schema.spec import Spec
from gpuloader._types import Ints


class Request(NamedTuple):
    shaping: Shaping = UNSHAPED
    key: tuple[int, ...] = ()
    """Seeds crops and transforms: the loader's seed, the epoch, the rank and the batch's position."""
    staging: Staging | None = None
    sample_indices: Ints | None = None
    """For a streamed batch, where its samples were in the dataset."""

    def generator(self, number: int) -> np.random.Generator:
        """Random numbers that depend on nothing but the key and `number`. A crop takes number 1."""
        return np.random.default_rng([number, *self.key])


class BatchInfo(NamedTuple):
    specs: Mapping[str, Spec] = {}
    windows: Mapping[str, Windows] = {}
    order: Ints | None = None
    """Set if the rows were sorted: for each, its place before."""


PLAIN_REQUEST, NO_INFO = Request(), BatchInfo()
