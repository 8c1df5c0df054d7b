"""`LengthPlanner`: keeps a loader's plan by length in step with its dataset, its weights and a loaded state."""

import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._order.plan import Planner
from gpuloader._order.seed import DefaultSeed
from gpuloader._order.seeded import SeededOrder
from gpuloader._order.weighted import weights_of
from gpuloader._pipeline.by_length import as_array, plan_buckets, plan_rows
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.options import Options


class LengthPlanner:
    """Plans the buckets, and plans them again if the dataset has other samples, as a `Subset` may between epochs."""

    as_before = False
    """Whether to plan as releases did that counted fewer crops and dropped more samples, to resume their states."""

    def __init__(
        self,
        options: Options,
        order: SeededOrder,
        collation: Collation,
        dataset: Any,
        view_of: Callable[[Any], View] | None,
    ) -> None:
        """`view_of` is None for a dataset that is not resident."""
        self._arguments, self._dataset, self._view_of = (options, order, collation), dataset, view_of
        self._planned_for: Any = None
        self.seed = order.seed if isinstance(order.seed, DefaultSeed) else None
        sizes = self.buckets().sizes
        if self.seed is not None:
            self.seed.topic = f"{len(dataset)} {zlib.crc32(sizes.astype(np.int64).data)}"

    def buckets(self) -> Planner:
        view = None if self._view_of is None else self._view_of(self._dataset)
        samples = len(self._dataset), view and view.key(), self._streamed_lengths(), self._weighting()
        if (samples, self.as_before) != self._planned_for:
            if self._arguments[0].row_length:
                self._buckets, shaping = plan_rows(*self._arguments, view, samples[0])
            else:
                self._buckets, shaping = plan_buckets(*self._arguments, view, self._dataset, as_before=self.as_before)
            self._shaping, self._planned_for = self._arguments[2].resolved(shaping), (samples, self.as_before)
        return self._buckets

    def adopt(self, saved: Mapping[str, Any], differs: Callable[[], list[str]], *, anyway: bool) -> list[str]:
        """Take on the seed of a state's settings, and the way it was planned. Returns the differences that remain.

        If there are any, nothing is taken on; or if `anyway`, the seed alone.
        """
        seed, before = self.seed and dataclasses.replace(self.seed), self.as_before
        if self.seed is not None and saved.get("seed") is not None:
            self.seed.value, self.seed.source = int(saved["seed"]), "state"
        self.as_before = False
        if found := differs():
            self.as_before = True
            if not differs():
                return []
            self.as_before = before
            if seed is not None and not anyway:
                vars(self.seed).update(vars(seed))
        return found

    def take_over(self, earlier: "LengthPlanner") -> None:
        """Go on with the seed and the way of planning of a loader that this one replaces."""
        self.as_before = earlier.as_before
        if self.seed is not None and earlier.seed is not None and earlier.seed.source != "sampler":
            vars(self.seed).update(vars(earlier.seed))

    def shaping(self) -> Shaping:
        """That of the latest buckets."""
        return self._shaping

    def _streamed_lengths(self) -> bytes | None:
        """They are all that a plan knows of streamed samples. Only where those may be swapped are they read again."""
        if self._view_of is not None or not isinstance(self._dataset, Subset | ConcatDataset):
            return None
        return hashlib.blake2b(as_array(self._arguments[0].bucket_by).tobytes()).digest()

    def _weighting(self) -> tuple[int, bytes] | None:
        """torch's sampler reads its weights afresh in each epoch, and a curriculum may change them."""
        sampler = self._arguments[1].weighted
        return None if sampler is None else (sampler.num_samples, hashlib.blake2b(weights_of(sampler).data).digest())
