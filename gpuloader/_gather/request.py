"""What goes into making one batch besides its indices."""

from typing import Any, NamedTuple

import numpy as np

from gpuloader._gather.buffers import ReusedBuffers
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._kernels import host
from gpuloader._kernels.staging import Staging
from gpuloader._order.plan import Pieces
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
    defers_writing: bool = False
    """Whether the first transform can write the outputs itself, and so take each sample while it is in the cache."""
    left_in_columns: tuple[str | int, ...] = ()
    """The outputs, by name or position, that may come as `ColumnWindows`."""
    pieces: Pieces | None = None
    """With `split_long`, the part of each sample that the rows take."""
    is_largest: bool = False
    """Whether a transform that draws new lengths is to draw the longest, for `largest_batches`."""
    later_crops: tuple[tuple[str | int, int], ...] = ()
    """The output and the window of each `Crop` that is left among the transforms."""

    def for_batch(self, planned: Any) -> tuple[Any, "Request"]:
        """Return the indices and the request for one batch of an order, which gives indices or `Pieces`."""
        return (planned.indices, self._replace(pieces=planned)) if type(planned) is Pieces else (planned, self)

    def at(self, position: int) -> "Request":
        """Return the request for the batch at this position in the epoch."""
        return tuple.__new__(Request, (self[0], (*self[1], position), *self[2:]))  # `_replace` is thrice as slow.

    def generator(self, number: int) -> np.random.Generator:
        """Return a generator that depends on nothing but the key and `number`. A crop takes number 1."""
        words = number, *self.key
        # numpy makes the same seed of an array of 32-bit words as of a list of them, in half the time.
        return np.random.Generator(np.random.PCG64(np.array(words, np.uint32) if max(words) < 2**32 else words))

    def random_words(self, number: int, count: int) -> bytes:
        """Return the first `count` uint64s behind `generator(number)`, in far less time than making it takes."""
        quick = b"" if not count else host.extension.draw((number, *self.key), count) if host.BUILT else None
        return self.generator(number).bit_generator.random_raw(count).tobytes() if quick is None else quick


PLAIN_REQUEST = Request()
