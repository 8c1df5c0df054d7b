"""What goes into making one batch besides its indices."""

from typing import NamedTuple

import numpy as np

from gpuloader._gather.buffers import ReusedBuffers
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._kernels.staging import Staging
from gpuloader._types import Ints


class Request(NamedTuple):
    shaping: Shaping = UNSHAPED
    key: tuple[int, ...] = ()
    """Seeds crops and transforms: the loader's seed, the epoch, the rank and the batch's position."""
    staging: Staging | None = None
    sample_indices: Ints | None = None
    """For a streamed batch, where its samples were in the dataset."""
    buffers: ReusedBuffers | None = None
    """Where the outputs go, if not into new tensors."""

    def generator(self, number: int) -> np.random.Generator:
        """Random numbers that depend on nothing but the key and `number`. A crop takes number 1."""
        return np.random.default_rng([number, *self.key])


PLAIN_REQUEST = Request()
