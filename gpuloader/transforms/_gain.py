"""`Gain`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._kernels import audio
from gpuloader._kernels.stages import Queue
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.seq import Seq
from gpuloader._ops.waves import waves_of

_MOST_DB = 200


class Gain(KernelOp):
    """Scales each waveform by a random gain, or to a given peak or RMS level. Give one of `db`, `peak` and `rms_db`.

    Levels are measured over each sample's real steps. Silence stays silent, and nothing is clipped.

    Args:
        field: The name or position of the waveforms.
        db: The range in decibels that each sample's gain is drawn from, such as `(-10, 10)`, or one gain for all.
        peak: The largest absolute value that each sample is to have, such as 0.95.
        rms_db: The RMS level that each sample is to have, in decibels from 1, such as -20.
    """

    _takes_waveforms = True

    def __init__(
        self,
        field: str | int = "audio",
        *,
        db: float | Sequence[float] | None = None,
        peak: float | None = None,
        rms_db: float | None = None,
    ) -> None:
        self._require(isinstance(field, str | int), "field", "a name (give a gain as db=)", field)
        if (count := sum(each is not None for each in (db, peak, rms_db))) != 1:
            raise DataError(f"Gain: give exactly one of db, peak and rms_db, as in db=(-10, 10); found {count}")
        self.field = field
        if peak is not None:
            is_peak = isinstance(peak, numbers.Real) and 0 < peak <= 10 ** (_MOST_DB / 20)
            self._require(is_peak, "peak", "a positive amplitude such as 0.95, not decibels", peak)
            self._level_is, self._db = audio.PEAK, (20 * math.log10(peak),) * 2
        elif rms_db is not None:
            is_level = isinstance(rms_db, numbers.Real) and abs(rms_db) <= _MOST_DB
            self._require(is_level, "rms_db", f"a number of decibels within ±{_MOST_DB}, such as -20", rms_db)
            self._level_is, self._db = audio.RMS, (float(rms_db),) * 2
        else:
            self._level_is, self._db = audio.FACTOR, self._range("db", db, "(-10, 10)")
            self._require(max(map(abs, self._db)) <= _MOST_DB, "db", f"within ±{_MOST_DB}", db)
        self._is_random = self._db[0] < self._db[1]

    def _levels(self, seq: Seq, draws: Any) -> Any:
        """Return each sample's factor, peak or RMS, as an amplitude."""
        count = len(seq.lengths)
        decibels = draws.generator().uniform(*self._db, count) if self._is_random else np.full(count, self._db[0])
        return 10 ** (decibels / 20)

    def _enqueue(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        seq = self._writable(seq, queue)
        audio.scale(queue, waves_of(seq), self._level_is, self._levels(seq, draws))
        return seq

    def _apply(self, seq: Seq, draws: Any) -> Seq:
        waveforms, levels = seq.tensor, self._levels(seq, draws)
        if self._level_is == audio.RMS:
            levels = levels * np.sqrt(seq.host_lengths)
        gains = _runtime.send(levels.astype(np.float32), waveforms.device)
        if self._level_is != audio.FACTOR and seq.width:
            measured = torch.linalg.vector_norm(waveforms, math.inf if self._level_is == audio.PEAK else 2, dim=1)
            is_usable = (gains / measured.detach()).isfinite()
            gains = torch.where(is_usable, gains / torch.where(is_usable, measured, 1), 1)
        return seq._replace(values=waveforms * gains[:, None])
