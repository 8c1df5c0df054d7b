"""`AddNoise`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from gpuloader import _runtime
from gpuloader._errors import naming
from gpuloader._gather.windows import ColumnWindows
from gpuloader._kernels import audio
from gpuloader._kernels.stages import Queue
from gpuloader._ops.context import Draws
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.padding import real_steps
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._ops.waves import WAVEFORMS, waves_of
from gpuloader._types import Ints
from gpuloader.transforms._recordings import Recordings


class _Noise(NamedTuple):
    """What was drawn for the `samples` of a batch that get noise."""

    samples: Ints
    windows: torch.Tensor | ColumnWindows
    """A window of noise for each of the samples, on their device and as wide as the longest of them."""
    available: Ints
    """The real steps of each window. A window with fewer than its sample is looped."""
    firsts: Ints
    levels: Any
    """The amplitude that each window is to have, over that of its sample."""


class AddNoise(KernelOp):
    """Mixes a random window of a random noise recording into some of the waveforms.

    Args:
        noise: A `GPUDataset` with one sequence field, or a `Subset` or `ConcatDataset` of such: recordings at the
            waveforms' rate. A short recording is looped.
        field: The name or position of the waveforms.
        snr_db: The range that each ratio of signal to noise is drawn from, or one ratio. The ratio is measured over
            the sample's real steps. Where the sample or the noise is silent, nothing is added.
        p: Each sample's chance of getting noise.
    """

    _is_random = _takes_waveforms = True

    def __init__(
        self,
        noise: Dataset[Any],
        field: str | int = "audio",
        *,
        snr_db: float | Sequence[float] = (10, 20),
        p: float = 0.5,
    ) -> None:
        self._require(0 <= p <= 1, "p", "from 0 to 1", p)
        self._noise, self.field, self._p, self._snr_db = noise, field, p, self._range("snr_db", snr_db, "(10, 20)")
        with naming("AddNoise"):
            _ = self._recordings

    @functools.cached_property
    def _recordings(self) -> Recordings:
        return Recordings(self._noise, "noise")

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        self._recordings.check_rate(spec)
        return spec

    def _drawn(self, seq: Seq, draws: Draws, *, for_kernel: bool) -> _Noise | None:
        """Return the batch's noise, or None if no sample gets any. Stored states repeat the order of these draws."""
        generator, recordings, device = draws.generator(), self._recordings, seq.values.device
        samples = np.flatnonzero((generator.random(len(seq.lengths)) < self._p) & (seq.host_lengths > 0))
        if not len(samples):
            return None
        lengths = seq.host_lengths[samples]
        chosen, width = generator.integers(len(recordings.lengths), size=len(samples)), int(lengths.max())
        windows = recordings.windows(chosen, width, int(generator.integers(2**32)), device if for_kernel else None)
        if isinstance(windows, torch.Tensor):
            windows = _runtime.move(windows, device).float()
        available = np.minimum(recordings.lengths[chosen], width)
        firsts = generator.integers(np.where(available < lengths, available, available - lengths + 1))
        return _Noise(samples, windows, available, firsts, 10 ** (-generator.uniform(*self._snr_db, len(samples)) / 20))

    def _enqueue(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        if (noise := self._drawn(seq, draws, for_kernel=True)) is None:
            return seq
        seq, added = self._writable(seq, queue), waves_of(Seq(noise.windows, noise.available, WAVEFORMS))
        audio.mix(queue, waves_of(seq), noise.samples, added, noise.firsts, noise.levels)
        return seq

    def _apply(self, seq: Seq, draws: Draws) -> Seq:
        if (noise := self._drawn(seq, draws, for_kernel=False)) is None:
            return seq
        assert isinstance(noise.windows, torch.Tensor)
        waveforms, device = seq.tensor, seq.values.device
        samples, first, period = _runtime.send(np.stack([noise.samples, noise.firsts, noise.available]), device)
        looped = noise.windows.gather(1, (torch.arange(seq.width, device=device) + first[:, None]) % period[:, None])
        looped.masked_fill_(~real_steps(seq.host_lengths[noise.samples], looped), 0)
        signal_norm, noise_norm = (torch.linalg.vector_norm(each, dim=1) for each in (waveforms[samples], looped))
        gains = _runtime.send(noise.levels.astype(np.float32), device) * signal_norm
        gains = gains / noise_norm.masked_fill(noise_norm == 0, math.inf)
        return seq._replace(values=waveforms.index_add(0, samples, looped * gains[:, None]))
