"""The calls that the benchmark makes of DALI, in numpy. It shows what they are given, not that DALI accepts it.

A graph is run afresh for each sample, so an `if` in it is decided for that sample, as with DALI's conditionals.
"""

import dataclasses
import functools
import importlib.util
import operator
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from gpuloader._kernels.recipe import filters_of
from gpuloader._tools.bench import dali, plain_loop
from gpuloader.transforms._recipes import recipe_of
from tests.support import oracle


def operation(function):
    """On the samples in nodes. The result is on the GPU if any input is, and a keyword's node must be on the CPU."""

    def on_nodes(*inputs, **options):
        assert not any(each.on_gpu for each in options.values() if isinstance(each, Node))
        values = function(*map(_value, inputs), **{name: _value(each) for name, each in options.items()})
        return Node(values, any(each.on_gpu for each in inputs if isinstance(each, Node)))

    return on_nodes


def _value(node):
    return node.values if isinstance(node, Node) else node


@dataclasses.dataclass(eq=False)
class Node:
    values: np.ndarray
    on_gpu: bool = False
    fill_value: float = 0
    __add__, __mul__, __truediv__, __gt__, __ne__ = (
        operation(each) for each in (operator.add, operator.mul, operator.truediv, operator.gt, operator.ne)
    )

    def __bool__(self):
        assert Pipeline.running.conditionals
        assert not self.on_gpu
        return bool(self.values)

    def gpu(self):
        return dataclasses.replace(self, on_gpu=True)


def audio_resample(wave, in_rate, out_rate):
    steps = int(np.ceil(len(wave) * out_rate / float(in_rate)))
    return plain_loop.played(wave, float(in_rate) / out_rate)[:steps]


def preemphasis_filter(wave, preemph_coeff):
    return wave - preemph_coeff * np.append(wave[0], wave[:-1])


def spectrogram(wave, nfft, window_length, window_step, window_fn, center_windows, power, layout):
    assert layout == "tf"
    frames = sliding_window_view(np.pad(wave, center_windows * window_length // 2, "reflect"), window_length)
    return np.abs(np.fft.rfft(frames[::window_step] * window_fn, nfft)) ** power


def mel_filter_bank(spectrum, sample_rate, nfilter, freq_low, freq_high, mel_formula, normalize):
    name = {("slaney", True): "tacotron2", ("htk", False): "vocos"}[mel_formula, normalize]
    sizes = {"n_fft": 2 * spectrum.shape[1] - 2, "n_mels": nfilter, "f_min": freq_low, "f_max": freq_high}
    filters = filters_of(recipe_of(name, int(sample_rate), sizes))
    return spectrum[:, : len(filters)] @ filters


def to_decibels(values, multiplier, reference, cutoff_db):
    return np.maximum(multiplier * np.log10(values / reference), cutoff_db).astype(np.float32)


def normalize(mel, axis_names, epsilon):
    axis = "tf".index(axis_names)
    return (mel - mel.mean(axis, keepdims=True)) / np.sqrt(mel.var(axis, keepdims=True) + epsilon)


def erase(mel, anchor, shape, axis_names):
    assert axis_names == "tf"
    mel = mel.copy()
    for first, end in zip(*(each.astype(int).reshape(-1, 2) for each in (anchor, anchor + shape)), strict=True):
        mel[tuple(map(slice, first, end))] = 0
    return mel


class Pipeline:
    running = None

    def __init__(self, graph, batch_size, num_threads, device_id, enable_conditionals):
        self._graph, self._device_id, self.conditionals, self.streams = graph, device_id, enable_conditionals, []

    def build(self):
        self._exhausted = False

    reset = build

    def run(self, stream=None):
        if self._exhausted:
            raise StopIteration
        Pipeline.running, self._fed, samples = self, {}, []
        try:
            while not samples or len(samples) < len(next(iter(self._fed.values()))[0]):
                self._row = len(samples)
                outputs = self._graph()
                samples.append(outputs if isinstance(outputs, tuple) else (outputs,))
        except StopIteration:
            self._exhausted = True
            raise
        self.streams.append(stream)
        return [self._output(nodes) for nodes in zip(*samples, strict=True)]

    def external_source(self, source, num_outputs, no_copy=False, device="cpu"):
        if source not in self._fed:
            self._fed[source] = source()
        samples = [torch.as_tensor(column[self._row]) for column in self._fed[source]]
        assert [each.is_cuda for each in samples] == [device == "gpu"] * num_outputs
        return [Node(each.cpu().numpy(), each.is_cuda) for each in samples]

    def _output(self, nodes):
        tensors = [torch.from_numpy(node.values) for node in nodes]
        padded = oracle.pad(tensors, tuple(range(tensors[0].ndim)), nodes[0].fill_value)
        device = torch.device("cuda", self._device_id) if nodes[0].on_gpu else "cpu"
        return SimpleNamespace(as_tensor=lambda: padded.to(device))


def install(monkeypatch):
    """Returns a list that gains each pipeline that is made."""
    made = []
    functions = audio_resample, preemphasis_filter, spectrogram, mel_filter_bank, to_decibels, normalize, erase

    def make(graph, *arguments, **options):
        made.append(Pipeline(functools.partial(graph, *arguments), **options))
        return made[-1]

    module = SimpleNamespace(
        __spec__=ModuleSpec("nvidia.dali", None),
        pipeline_def=lambda **options: lambda graph: functools.partial(make, graph, **options),
        math=SimpleNamespace(sqrt=operation(np.sqrt)),
        fn=SimpleNamespace(
            external_source=lambda **options: Pipeline.running.external_source(**options),
            pad=lambda node, fill_value: dataclasses.replace(node, fill_value=fill_value),
            reductions=SimpleNamespace(mean_square=operation(lambda wave: np.mean(wave**2))),
            **{function.__name__: operation(function) for function in functions},
        ),
    )
    package = SimpleNamespace(__spec__=ModuleSpec("nvidia", None), __path__=[])
    if importlib.util.find_spec("nvidia") is None:
        monkeypatch.setitem(sys.modules, "nvidia", package)
    monkeypatch.setitem(sys.modules, "nvidia.dali", module)
    monkeypatch.setattr("nvidia.dali", module, raising=False)
    monkeypatch.setattr(dali, "from_dlpack", lambda tensor: tensor)
    return made
