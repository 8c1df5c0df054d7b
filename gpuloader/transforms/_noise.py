"""`AddNoise`."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Shaping
from gpuloader._kernels.staging import Staging
from gpuloader._pipeline.transforming import BuiltInTransform, rng
from gpuloader._schema.outputs import Output
from gpuloader._schema.spec import RAGGED
from gpuloader._types import Ints
from gpuloader.transforms._sequence import WaveformField
from gpuloader.transforms._waveforms import Waveforms


class AddNoise(BuiltInTransform):
    """Mixes a random window of a random noise recording into some of the waveforms.

    Args:
        noise: A dataset with one sequence field: recordings at the waveforms' rate. A short one is looped.
        field: The waveforms' name, or their position.
        snr_db: The range that each ratio of signal to noise is drawn from, or one ratio. It is measured over the
            sample's real steps. Where either is silent, nothing is added.
        p: Each sample's chance of getting noise.
    """

    __module__ = "gpuloader.transforms"

    def __init__(
        self,
        noise: GPUDataset,
        field: str | int = "audio",
        *,
        snr_db: float | Sequence[float] = (10, 20),
        p: float = 0.5,
    ) -> None:
        ratios = tuple(snr_db) if isinstance(snr_db, Sequence) else (snr_db, snr_db)
        finite = all(isinstance(each, numbers.Real) and math.isfinite(each) for each in ratios)
        if len(ratios) != 2 or not finite or ratios[0] > ratios[1]:
            raise DataError(f"AddNoise: snr_db must be a number, or a range such as (10, 20); found {snr_db!r}")
        if not 0 <= p <= 1:
            raise DataError(f"AddNoise: p must be from 0 to 1; found {p!r}")
        self._noise, self._field, self._p = noise, field, p
        self._snr_db: tuple[float, float] = ratios[0], ratios[1]
        self._name: str = _waveforms_in(noise)
        self._lengths: Ints = noise.lengths_of(self._name).numpy()
        if not self._lengths.all():
            raise DataError(f"AddNoise: sample {self._lengths.argmin()} of the noise is empty; leave it out")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_gatherer"}

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        """Of the recordings alone, as `[B, T]` padded on the right, whatever the dataset's own options."""
        name, schema = self._name, self._noise._store.schema
        plain = {"pad_to": None, "pad_to_multiple": 1, "pad_side": "right", "batch_first": True, "packed": False}
        spec = dataclasses.replace(schema.specs[name], shape=(RAGGED,), **plain)  # type: ignore[arg-type]
        alone = dataclasses.replace(schema, specs={name: spec}, tree=Output(name, "array", name, spec.target))
        return Gatherer([self._noise._store], alone)

    def _apply(self, batch: Any, owned: bool) -> Any:
        field = WaveformField(batch, self._field, "AddNoise", owned)
        if owned:
            field.warn_unless_at(self._noise._store.schema.sample_rates.get(self._name), "the noise's rate")
        waveforms, generator = Waveforms.of(field, "AddNoise"), rng()
        rows = np.flatnonzero((generator.random(len(waveforms.lengths)) < self._p) & (waveforms.lengths > 0))
        if not len(rows):
            return field.replaced(field.tensor)
        signals = waveforms.chosen(rows)
        width = int(signals.lengths.max())
        noise = self._windows(generator, signals.lengths, waveforms.device).padded(width, 0.0)
        wanted = _runtime.send(
            10 ** (-generator.uniform(*self._snr_db, len(rows)) / 20).astype(np.float32), noise.device
        )
        signal_norm, noise_norm = (
            torch.linalg.vector_norm(each, dim=1) for each in (signals.padded(width, 0.0), noise)
        )
        noise = noise * (wanted * signal_norm / noise_norm.masked_fill(noise_norm == 0, math.inf))[:, None]

        # The other samples take theirs from a row of -0.0, as does all padding: adding that changes no bit.
        starts = np.full_like(waveforms.starts, noise.numel())
        starts[rows] = np.arange(len(rows)) * width
        full = field.tensor.shape[field.layout.time_axis or 0]
        nothing = noise.new_full((full if field.layout.batch_axis is not None else waveforms.lengths.max(),), -0.0)
        added = Waveforms(torch.cat([noise.view(-1), nothing]), starts, waveforms.lengths)
        return field.replaced(added.laid_out(field, full, -0.0, field.lead).add_(field.tensor))

    def _windows(self, generator: np.random.Generator, lengths: Ints, device: torch.device) -> Waveforms:
        """The gather crops long recordings, so that only the windows are read."""
        chosen, width = generator.integers(len(self._lengths), size=len(lengths)), int(lengths.max())
        request = Request(Shaping({self._name: width}), (int(generator.integers(2**32)),), Staging())
        noise = _runtime.move(self._gatherer.batch(chosen, request)[0], device).float()
        available = np.minimum(self._lengths[chosen], width)
        begins = generator.integers(np.where(available < lengths, available, available - lengths + 1))
        if (available < lengths).any():
            first, period = _runtime.send(np.stack([begins, available]), device)[:, :, None]
            noise, begins = noise.gather(1, (torch.arange(width, device=device) + first).remainder_(period)), 0 * begins
        return Waveforms(noise.view(-1), np.arange(len(lengths)) * width + begins, lengths)


def _waveforms_in(noise: Any) -> str:
    """The name of the noise's one sequence field."""
    if not isinstance(noise, GPUDataset) or not len(noise):
        raise DataError(
            "AddNoise: noise must be a GPUDataset of recordings, as in GPUDataset(read(folder, audio=True))"
        )
    sequences = {name: spec for name, spec in noise._store.schema.specs.items() if spec.axes}
    if len(sequences) != 1:
        raise DataError(
            f"AddNoise: noise needs exactly one sequence field; found {list(sequences)}. "
            "If its recordings are equally long, or there is only one, declare the field with Field(axis=0)."
        )
    ((name, spec),) = sequences.items()
    if not spec.dtype.is_floating_point or math.prod(spec.shape) != RAGGED or len(spec.axes) != 1:
        raise DataError(f"AddNoise: the noise must be floats of one channel; found {noise._store.schema.types[name]}")
    return name
