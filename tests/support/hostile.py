"""Running an executor where its mistakes show: on poisoned outputs, at odd addresses, hard against the heap's edge."""

import contextlib
import copy
from unittest import mock

import numpy as np
import torch

from gpuloader._gather import program
from gpuloader._kernels import executors
from gpuloader._kernels.description import TOTAL
from tests.kernels import native

_POISON = 0xA5


def _block(like, skew):
    """Poisoned bytes, and a tensor shaped as `like` that begins `skew` elements into them and ends with them."""
    offset = skew * like.dtype.itemsize
    raw = torch.from_numpy(np.full(max(offset + like.nbytes, 16), _POISON, np.uint8))
    return raw, raw[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


@contextlib.contextmanager
def running(executor, source_skew=0, out_skew=0):
    """Put `executor` in charge of the CPU. Yields a list that gains the number of jobs at each of its calls."""
    calls, inputs_class = [], program.Inputs

    def moved(column):
        twin = copy.copy(column)
        twin.values = _block(column.values, source_skew)[1].copy_(column.values)
        return twin

    def skewed(columns, counts):
        return inputs_class([[moved(column) for column in parts] for parts in columns], counts)

    with native.in_charge(executor), mock.patch.object(program, "Inputs", skewed):
        usual = executors.executor_for(torch.device("cpu"))

        def for_jobs(jobs, sequences, device):
            run = usual.for_jobs(jobs, sequences, device)

            def hostile(inputs, measures, outs, staging):
                calls.append(len(jobs))
                blocks = [_block(out, out_skew) for out in outs]
                run(inputs, measures, [block for _, block in blocks], staging)
                for out, (raw, block) in zip(outs, blocks, strict=True):
                    if out.numel() and measures[0][TOTAL]:
                        out.view(-1).view(torch.uint8).copy_(block.view(-1).view(torch.uint8))
                        block.view(-1).view(torch.uint8).fill_(_POISON)
                    assert not measures[0][TOTAL] or (raw == _POISON).all(), "the executor wrote outside its output"

            return hostile

        with executors.using(usual._replace(for_jobs=for_jobs), torch.device("cpu")):
            yield calls
