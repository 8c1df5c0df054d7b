"""Running an executor where its mistakes show: on poisoned outputs, at odd addresses, hard against the heap's edge."""

import contextlib
from unittest import mock

import numpy as np
import torch

from gpuloader._kernels import executors, torch_ops

_POISON = 0xA5


def _block(like, skew):
    """Poisoned bytes, and a tensor shaped as `like` that begins `skew` elements into them and ends with them."""
    offset = skew * like.dtype.itemsize
    raw = torch.from_numpy(np.full(max(offset + like.nbytes, 16), _POISON, np.uint8))
    return raw, raw[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


@contextlib.contextmanager
def running(run, source_skew=0, out_skew=0):
    """Make `run` the executor of every device. Yields a list that gains the number of gathers at each call."""
    calls, name = [], "torch" if run is torch_ops.run else "host"

    def hostile(gathers, device):
        calls.append(len(gathers))
        blocks = [_block(gather.out, out_skew) for gather in gathers]
        moved = [
            gather._replace(out=out, sources=tuple(_block(each, source_skew)[1].copy_(each) for each in gather.sources))
            for gather, (_, out) in zip(gathers, blocks, strict=True)
        ]
        run(moved, device)
        for gather, (raw, out) in zip(gathers, blocks, strict=True):
            gather.out.view(-1).view(torch.uint8).copy_(out.view(-1).view(torch.uint8))
            out.view(-1).view(torch.uint8).fill_(_POISON)
            assert (raw == _POISON).all(), "the executor wrote outside its output"

    with mock.patch.object(executors, "executor_for", return_value=executors.Executor(name, hostile, "")):
        yield calls
