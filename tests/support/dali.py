"""The few calls that the benchmark makes of DALI. It shows what they are given, not that DALI accepts it."""

import contextlib
import dataclasses
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch

from gpuloader._tools.bench import contenders
from tests.support import oracle


@dataclasses.dataclass
class Node:
    source: object
    on_gpu: bool = False
    fill_value: float = 0

    def gpu(self):
        return dataclasses.replace(self, on_gpu=True)


class Pipeline(contextlib.nullcontext):
    def __init__(self, batch_size, threads, device_id):
        super().__init__()
        self._device_id, self.streams = device_id, []

    def set_outputs(self, *nodes):
        self._nodes = nodes

    def build(self):
        self._exhausted = False

    reset = build

    def run(self, stream=None):
        if self._exhausted:
            raise StopIteration
        try:
            columns = self._nodes[0].source()
        except StopIteration:
            self._exhausted = True
            raise
        self.streams.append(stream)
        return [self._output(node, arrays) for node, arrays in zip(self._nodes, columns, strict=True)]

    def _output(self, node, arrays):
        tensors = list(map(torch.from_numpy, arrays))
        padded = oracle.pad(tensors, tuple(range(tensors[0].ndim)), node.fill_value)
        device = torch.device("cuda", self._device_id) if node.on_gpu else "cpu"
        return SimpleNamespace(as_tensor=lambda: padded.to(device))


def install(monkeypatch):
    """Returns a list that gains each pipeline that is made."""
    made = []
    module = SimpleNamespace(
        __spec__=ModuleSpec("nvidia.dali", None),
        Pipeline=lambda *args: made.append(Pipeline(*args)) or made[-1],
        fn=SimpleNamespace(
            external_source=lambda source, num_outputs, no_copy: [Node(source)] * num_outputs,
            pad=lambda node, fill_value: dataclasses.replace(node, fill_value=fill_value),
        ),
    )
    monkeypatch.setitem(sys.modules, "nvidia.dali", module)
    monkeypatch.setattr("nvidia.dali", module, raising=False)
    monkeypatch.setattr(contenders, "from_dlpack", lambda tensor: tensor)
    return made
