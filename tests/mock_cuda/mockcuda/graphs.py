"""CUDA graphs. A capture notes torch's kernels and the memory they use, and a replay runs them again on the CPU."""

import ctypes

import torch

from mockcuda import library

_open = []
"""The steps of the capture that is under way, if one is."""


def adapt():
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        _open.append([])

    def capture_end(self):
        self.steps = _open.pop()
        end(self)

    def replay_steps(self):
        replay(self)
        finish(torch.cuda.current_stream())
        with torch.no_grad():
            for step in self.steps:
                step()

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_steps


def is_capturing():
    return bool(_open) and torch.cuda.is_current_stream_capturing()


def note(step):
    _open[-1].append(step)


def finish(stream):
    """Run what the stream has queued. This does not count as a wait by the host."""
    library.mock_finish(ctypes.c_void_p(stream.cuda_stream), stream.device_index)
