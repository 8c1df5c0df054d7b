"""`ColumnWindows`: a batch's waveforms that the gather has left in their column, for a transform to read there."""

import math

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._dtypes import is_pcm
from gpuloader._kernels import stages
from gpuloader._kernels.audio import Waves
from gpuloader._kernels.description import Inputs, Measures, windows_of
from gpuloader._schema.spec import RAGGED, Spec


class ColumnWindows:
    """Stands in for the float32 tensor of `shape` that the gather would have written."""

    dtype = torch.float32

    def __init__(
        self,
        shape: tuple[int, ...],
        device: torch.device,
        inputs: Inputs,
        column: int,
        measures: Measures,
        sequence: int,
    ) -> None:
        self.shape, self.ndim, self.device = shape, len(shape), device
        self._inputs, self._column, self._measures, self._sequence = inputs, column, measures, sequence

    def waves(self) -> Waves:
        """Return the samples' addresses and lengths, for a kernel on the current stream."""
        parts = self._inputs.columns[self._column]
        samples, own = windows_of(self._measures, 0), windows_of(self._measures, self._sequence)
        if len(parts) == 1:
            addresses = parts[0].addresses_at(samples.start)
        else:
            addresses = np.empty_like(samples.start)
            for part in np.unique(samples.part).tolist():
                addresses[samples.part == part] = parts[part].addresses_at(samples.start[samples.part == part])
        if _runtime.is_cuda(self.device):
            streams = self._inputs.prepared.setdefault((ColumnWindows, self._column), set())
            if (stream := _runtime.current_stream(self.device)) not in streams:  # torch remembers it until it is freed.
                _runtime.keep_for_current_stream([each.tensor for each in parts], self.device)
                streams.add(stream)
        stored = parts[0].values.dtype
        memory = [(each, each.values) for each in parts]
        return Waves(addresses + own.skip * stored.itemsize, own.length, stored == torch.int16, memory)


def is_waveform(spec: Spec) -> bool:
    """Tell whether the audio kernels can read a field's stored steps, and write its batch."""
    readable = spec.storage_dtype == torch.float32 or is_pcm(spec.storage_dtype, spec.dtype)
    one_channel = len(spec.axes) == 1 and math.prod(spec.shape) == RAGGED
    return readable and one_channel and spec.dtype == torch.float32 and spec.batch_first and not spec.in_rows


def are_within_reach(inputs: Inputs, column: int, device: torch.device) -> bool:
    """Tell whether a column's values are all on `device`, and that device has the audio kernels."""
    parts = inputs.columns[column]
    at_hand = all(each.values.device == device and (each.addresses is not None or not each.samples) for each in parts)
    return at_hand and stages.has_kernels(device)
