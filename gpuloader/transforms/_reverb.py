"""`Reverb`: convolution by overlap-save, with each impulse response cut into blocks.

The blocks have one size whatever a clip's length, so the responses' spectra can be made once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import Dataset

from gpuloader import _runtime
from gpuloader._dataset import GPUDataset
from gpuloader._errors import DataError, naming
from gpuloader._field import Field
from gpuloader._kernels.mel import few_sizes
from gpuloader._kernels.stages import Queue
from gpuloader._ops.context import Draws
from gpuloader._ops.kernel_op import KernelOp
from gpuloader._ops.padding import real_steps
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader._types import Ints
from gpuloader.transforms._recordings import Recordings

_USUAL_BLOCK, _MOST_BLOCKS = 4096, 16
"""Each block of a response costs a pass over the clip's spectra, so very long responses get larger blocks."""


class _Responses(NamedTuple):
    recordings: Recordings
    block: int
    peaks: Ints
    spectra: GPUDataset
    """Each response as `[blocks, block + 1]`. As a dataset, they go to pinned memory if they do not fit on the GPU."""


class Reverb(KernelOp):
    """Convolves some of the waveforms with a random impulse response each, as Lhotse does.

    The result is shifted to the response's peak, so it stays in step with the waveform, and keeps its length and power.

    Args:
        responses: A `GPUDataset` with one sequence field, or a `Subset` or `ConcatDataset` of such: impulse responses
            at the waveforms' rate. They are read once, here.
        field: The name or position of the waveforms.
        p: Each sample's chance of getting reverberation.
    """

    _is_random = _takes_waveforms = True

    def __init__(self, responses: Dataset[Any], field: str | int = "audio", *, p: float = 0.5) -> None:
        self._require(0 <= p <= 1, "p", "from 0 to 1", p)
        self._dataset, self.field, self._p = responses, field, p
        with naming("Reverb"):
            _ = self._responses

    @functools.cached_property
    def _responses(self) -> _Responses:
        recordings = Recordings(self._dataset, "responses")
        longest, peaks = int(recordings.lengths.max()), []
        block = 1 << (max(min(longest, _USUAL_BLOCK), -(-longest // _MOST_BLOCKS)) - 1).bit_length()
        for number, response in enumerate(recordings):
            if not 0 < response.abs().max() < torch.inf:
                raise DataError(f"sample {number} of the responses is silent or not finite; leave it out")
            peaks.append(int(response.argmax()))
        blocks = (pad(each / each.abs().max(), (0, -len(each) % block)).view(-1, block) for each in recordings)
        spectra = GPUDataset(
            (torch.fft.rfft(each, 2 * block) for each in blocks),
            {"data": Field(axis=0, pad_to=-(-longest // block))},
            device=recordings.device,
            progress=False,
        )
        return _Responses(recordings, block, np.array(peaks), spectra)

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        self._responses.recordings.check_rate(spec)
        return spec

    def _drawn(self, seq: Seq, draws: Draws) -> tuple[Ints, Ints]:
        """Return the samples of the batch that get reverberation, and the number of each one's response."""
        generator = draws.generator()
        samples = np.flatnonzero((generator.random(len(seq.lengths)) < self._p) & (seq.host_lengths > 0))
        return samples, generator.integers(len(self._responses.peaks), size=len(samples))

    def _suits_kernel(self, seq: Seq) -> bool:
        return seq.values.device.type == "cpu" and super()._suits_kernel(seq)

    def _enqueue(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        """Take the clips one by one and in place, which on a CPU keeps each in the cache and skips the padding."""
        (samples, chosen), (recordings, block, peaks, spectra) = self._drawn(seq, draws), self._responses
        if not len(samples):
            return seq
        seq, responses = self._writable(seq, queue), spectra.batch(chosen).cpu()
        queue.flush()
        steps, counts = seq.tensor.view(1, -1), -(-recordings.lengths[chosen] // block)
        for at, (start, length) in enumerate(zip(seq.flat_starts()[samples], seq.host_lengths[samples], strict=True)):
            dry, peak = steps[:, start : start + length], peaks[chosen[at]]
            wet = _convolved(dry, responses[at : at + 1, : counts[at]], peak + length)[:, peak : peak + length]
            torch.mul(wet, _gains(dry, wet), out=dry)
        return seq

    def _apply(self, seq: Seq, draws: Draws) -> Seq:
        (samples, chosen), device = self._drawn(seq, draws), seq.values.device
        if not len(samples):
            return seq
        responses, peaks = _runtime.move(self._responses.spectra.batch(chosen), device), self._responses.peaks[chosen]
        at, shifts = _runtime.send(np.stack([samples, peaks]), device)
        dry = seq.tensor.index_select(0, at)
        wet = _convolved(dry, responses, int(peaks.max()) + seq.width)
        wet = wet.gather(1, shifts[:, None] + torch.arange(seq.width, device=device))
        wet = wet * real_steps(seq.host_lengths[samples], wet)
        return seq._replace(values=seq.tensor.index_copy(0, at, wet * _gains(dry, wet)))


def _convolved(waveforms: torch.Tensor, responses: torch.Tensor, steps: int) -> torch.Tensor:
    """Return at least the first `steps` of each waveform's convolution with its response, `[blocks, block + 1]`."""
    count, blocks, block = len(waveforms), responses.shape[1], responses.shape[2] - 1
    frames = pad(waveforms, (block, steps + -steps % block - waveforms.shape[1])).unfold(1, 2 * block, block)
    # With silent frames in front, every block of the response meets as many frames.
    heard = pad(_each_frame(torch.fft.rfft, frames), (0, 0, blocks - 1, 0))
    total = heard[:, blocks - 1 :] * responses[:, :1]
    for delay in range(1, blocks):
        total.addcmul_(heard[:, blocks - 1 - delay : -delay], responses[:, delay : delay + 1])
    return _each_frame(torch.fft.irfft, total)[..., block:].reshape(count, -1)


def _each_frame(fft: Callable[[torch.Tensor], torch.Tensor], frames: torch.Tensor) -> torch.Tensor:
    """Return the transform of each of `[B, frames, size]`. On a GPU their number is rounded up, for cuFFT's plans."""
    if not frames.is_cuda:
        return fft(frames)
    count = frames.shape[0] * frames.shape[1]
    results = fft(pad(frames.flatten(0, 1), (0, 0, 0, few_sizes(count) - count)))
    return results[:count].view(*frames.shape[:2], -1)


def _gains(dry: torch.Tensor, wet: torch.Tensor) -> torch.Tensor:
    """Return the factors, `[B, 1]`, that give each wet waveform the power of its dry one."""
    before, after = (torch.linalg.vector_norm(each, dim=1, keepdim=True) for each in (dry, wet))
    gains: torch.Tensor = before / after.masked_fill(after == 0, 1)
    return gains
