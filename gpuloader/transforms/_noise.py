"""`AddNoise`."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from gpuloader import _members, _runtime
from gpuloader._errors import DataError
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Shaping
from gpuloader._gather.view import View
from gpuloader._gather.windows import ColumnWindows
from gpuloader._kernels import audio
from gpuloader._kernels.stages import Queue
from gpuloader._kernels.staging import Staging
from gpuloader._ops import waves
from gpuloader._ops.context import Draws
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._schema.outputs import Output
from gpuloader._schema.spec import RAGGED
from gpuloader._types import Ints
from gpuloader.transforms._waveforms import Waveforms

_PLAINLY_PADDED = {"pad_to": None, "pad_to_multiple": 1, "pad_side": "right", "batch_first": True, "packed": False}


class _Noise(NamedTuple):
    """What was drawn for the `rows` that get noise."""

    rows: Ints
    windows: torch.Tensor | ColumnWindows
    """`[rows, the longest of their waveforms]`."""
    available: Ints
    """The real steps of each window. Fewer than its waveform has are looped."""
    firsts: Ints
    levels: Any
    """The amplitude that each is to have, over that of its waveform."""


class AddNoise(Op):
    """Mixes a random window of a random noise recording into some of the waveforms.

    Args:
        noise: A `GPUDataset` with one sequence field, or a `Subset` or `ConcatDataset` of such: recordings at the
            waveforms' rate. A short one is looped.
        field: The waveforms' name, or their position.
        snr_db: The range that each ratio of signal to noise is drawn from, or one ratio. It is measured over the
            sample's real steps. Where either is silent, nothing is added.
        p: Each sample's chance of getting noise.
    """

    __module__ = "gpuloader.transforms"
    _is_random = _takes_waveforms = True

    def __init__(
        self,
        noise: Dataset[Any],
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
        if not self._lengths.all():
            raise DataError(f"AddNoise: sample {self._lengths.argmin()} of the noise is empty; leave it out")

    @functools.cached_property
    def _view(self) -> View:
        return _members.view_of(self._noise)

    @functools.cached_property
    def _lengths(self) -> Ints:
        return self._view.lengths(self._name)

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        """Of the recordings alone, as `[B, T]` padded on the right, whatever the dataset's own options."""
        name, schema = self._name, self._view.schema
        spec = dataclasses.replace(schema.specs[name], shape=(RAGGED,), **_PLAINLY_PADDED)  # type: ignore[arg-type]
        alone = dataclasses.replace(schema, specs={name: spec}, tree=Output(name, "array", name, spec.target))
        return Gatherer(self._view.members, alone, rereads=True)

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        for rate in (each.schema.sample_rates.get(self._name) for each in self._view.members):
            if spec.sample_rate and rate and rate != spec.sample_rate:
                raise DataError(
                    f"field {spec.name!r} was recorded at {spec.sample_rate:,} Hz, but the noise at {rate:,}. "
                    f"Read the noise with read(..., sample_rate={spec.sample_rate})."
                )
        return spec

    def _apply(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        lengths, device, in_kernel = seq.host_lengths, seq.values.device, waves.suits_kernels(seq)
        generator = draws.generator()
        rows = np.flatnonzero((generator.random(len(lengths)) < self._p) & (lengths > 0))
        if not len(rows):
            return seq
        noise = self._drawn(generator, rows, lengths[rows], device if in_kernel else None)
        if not in_kernel:
            with torch.autocast(device.type, enabled=False):
                flat = _added(Waveforms.of(seq, queue, self._empty), noise)
            return seq._replace(values=waves.laid_out(flat, seq, seq.width), is_owned=False)

        seq = waves.written(seq, queue, self._empty)
        assert isinstance(seq.values, torch.Tensor)
        is_flat, tensor = waves.is_flat(seq), seq.values
        if not (is_flat and seq.is_owned):
            queue.flush()
            tensor = (
                self._empty(tensor.shape, device).copy_(tensor) if is_flat else waves.flattened(tensor, seq).clone()
            )
        signals = audio.Waves(tensor.data_ptr() + 4 * waves.flat_starts(seq), lengths, False, tensor)
        audio.mix(queue, signals, device, rows, _waves_of(noise, device), noise.firsts, noise.levels)
        if not is_flat:
            queue.flush()
            tensor = waves.laid_out(tensor, seq, seq.width)
        return seq._replace(values=tensor, is_owned=True)

    def _drawn(self, draws: np.random.Generator, rows: Ints, lengths: Ints, reader: torch.device | None) -> _Noise:
        """The gather crops long recordings. If they are on the `reader`, whose kernels mix, it copies nothing."""
        chosen, width = draws.integers(len(self._lengths), size=len(rows)), int(lengths.max())
        program, _ = self._gatherer.ready()
        is_there = program.devices[program.schema.specs[self._name].target.device] == reader
        key, left = (int(draws.integers(2**32)),), (self._name,) * is_there
        request = Request(Shaping({self._name: width}), key, Staging(), left_in_columns=left)
        windows, available = (
            self._gatherer.batch(self._view.locate(chosen), request)[0],
            np.minimum(self._lengths[chosen], width),
        )
        firsts = draws.integers(np.where(available < lengths, available, available - lengths + 1))
        return _Noise(rows, windows, available, firsts, 10 ** (-draws.uniform(*self._snr_db, len(rows)) / 20))


def _waves_of(noise: _Noise, device: torch.device) -> audio.Waves:
    if isinstance(noise.windows, ColumnWindows):
        return noise.windows.waves()
    windows = _runtime.move(noise.windows, device).float()
    return audio.Waves(
        windows.data_ptr() + 4 * windows.shape[1] * np.arange(len(windows)), noise.available, False, windows
    )


def _added(waveforms: Waveforms, noise: _Noise) -> torch.Tensor:
    """The torch form. It gives the waveforms' flat values with the noise in them."""
    assert isinstance(noise.windows, torch.Tensor)
    signals, device = waveforms.chosen(noise.rows), waveforms.device
    windows = _runtime.move(noise.windows, device).float()
    count, width = windows.shape
    first, period = _runtime.send(np.stack([noise.firsts, noise.available]), device)[:, :, None]
    looped = windows.gather(1, (torch.arange(width, device=device) + first).remainder_(period))
    added = Waveforms(looped.view(-1), np.arange(count) * width, signals.lengths)
    signal_norm, noise_norm = (torch.linalg.vector_norm(each.padded(width, 0.0), dim=1) for each in (signals, added))
    gains = _runtime.send(noise.levels.astype(np.float32), device) * signal_norm
    gains = gains / noise_norm.masked_fill(noise_norm == 0, math.inf)
    return waveforms.values.index_add(0, signals.steps(), (looped * gains[:, None]).view(-1)[added.steps()])


def _waveforms_in(noise: Any) -> str:
    """The name of the noise's one sequence field."""
    members = _members.members(noise)
    if not members or not len(noise) or not _members.is_unchanged(noise):
        raise DataError(
            "AddNoise: noise must be a GPUDataset of recordings, as in GPUDataset(read(folder, audio=True)), "
            "or a Subset or ConcatDataset of such, with no __getitem__ of your own"
        )
    first, *others = (each._stored.schema for each in members)
    sequences = {name: spec for name, spec in first.specs.items() if spec.axes}
    if len(sequences) != 1:
        raise DataError(
            f"AddNoise: noise needs exactly one sequence field; found {list(sequences)}. "
            "If its recordings are equally long, or there is only one, declare the field with Field(axis=0)."
        )
    ((name, spec),) = sequences.items()
    if not spec.dtype.is_floating_point or math.prod(spec.shape) != RAGGED or len(spec.axes) != 1:
        raise DataError(f"AddNoise: the noise must be floats of one channel; found {first.types[name]}")
    for other in (other for other in others if other.types.get(name) != first.types[name]):
        found = other.types.get(name)
        raise DataError(
            f"AddNoise: the joined noise has {name!r} as {first.types[name]}, stored as {spec.storage_dtype}, in one "
            f"dataset, but {f'as {found}, stored as {found.storage_dtype},' if found else 'no such array'} in another. "
            "Give each the same name and options, as in "
            f"fields={{{name!r}: Field(axis=0, storage_dtype={spec.storage_dtype})}}."
        )
    return name
