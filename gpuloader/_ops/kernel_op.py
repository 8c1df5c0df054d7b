"""`KernelOp`, the base of the built-in transforms that also have a C and CUDA kernel."""

from typing import Any

import numpy as np
import torch

from gpuloader._kernels import audio, stages
from gpuloader._kernels.stages import Queue
from gpuloader._ops import waves
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq


class KernelOp(Op):
    """An op whose `_enqueue` serves wherever its kernel can. `_apply` serves gradients, other devices and the like."""

    def _enqueue(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        """Return the result, and leave the kernel stages that write it in the `queue`.

        `seq` is contiguous float32, in its own layout. Waveforms are never time-major, and may be in their column.
        """
        raise NotImplementedError

    def _suits_kernel(self, seq: Seq) -> bool:
        values = seq.values
        is_plain = seq.is_owned or not isinstance(values, torch.Tensor) or stages.is_ordinary(values)
        if not (is_plain and isinstance(seq.lengths, np.ndarray) and len(seq.lengths)):
            return False
        return (not self._takes_waveforms or seq.width < audio.LONGEST) and stages.has_kernels(values.device)

    def _run(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        if not self._suits_kernel(seq):
            return super()._run(seq, draws, queue)
        old, geometry = seq.values, seq.geometry
        transposes = self._takes_waveforms and geometry.batch_axis == 1
        if not isinstance(old, torch.Tensor) or (
            old.dtype == torch.float32 and old.is_contiguous() and not (transposes or old.is_neg())
        ):
            return self._enqueue(seq, draws, queue)

        queue.flush()
        source = old.transpose(0, 1) if transposes else old
        copy = seq._replace(
            values=self._empty(source.shape, source.device).copy_(source),
            geometry=geometry._replace(batch_axis=0, time_axis=1) if transposes else geometry,
            is_owned=True,
        )
        result = self._enqueue(copy, draws, queue)
        if self._out is not None:
            return result
        queue.flush()
        new = result.tensor.transpose(0, 1) if transposes else result.tensor
        # Under `reuse_buffers`, the field thereby keeps its address.
        new = old.copy_(new) if seq.is_owned and old.shape == new.shape else new.contiguous().to(old.dtype)
        return result._replace(values=new, geometry=geometry)

    def _writable(self, seq: Seq, queue: Queue) -> Seq:
        """Return the sequence in a tensor that a kernel may overwrite, which is a copy unless the run owns it."""
        if not isinstance(source := seq.values, torch.Tensor):
            return waves.written(seq, queue, self._empty)
        if seq.is_owned:
            return seq
        copy = self._empty(source.shape, source.device)
        if seq.geometry.batch_axis == 0 and stages.is_on_host(source.device):
            # Each sample is copied just before its turn, so that it is still in the cache.
            sizes = np.full(len(source), source.numel() // len(source))
            firsts = np.arange(len(source)) * sizes
            whole = audio.Waves(source.data_ptr() + 4 * firsts, sizes, False, source)
            audio.resample(queue, whole, copy, (firsts, sizes, 0, 0), 0.0)
        else:
            queue.flush()
            copy.copy_(source)
        return seq._replace(values=copy, is_owned=True)
