"""What one stored reading of a source leaves out is warned of, once."""

import collections
import logging
import pathlib
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, StackDataset, Subset, TensorDataset

from gpuloader import GPUDataset
from tests.dataset.test_sources import Lazy, Stream, workers

LEARNED = torch.ones(3, requires_grad=True)


def warnings_of(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make()
    ours = [each for each in caught if each.category is UserWarning and "worker processes" not in str(each.message)]
    assert all(each.filename == __file__ for each in ours)
    return [str(each.message) for each in ours]


@workers
@pytest.mark.parametrize(
    "make",
    [LEARNED.clone, LEARNED.bfloat16, lambda: [LEARNED[0], LEARNED[1]], lambda: [0.5, LEARNED[1]]],
    ids=["tensor", "bfloat16", "scalars", "mixed scalars"],
)
def test_samples_that_require_grad(make, num_workers):
    source = Lazy(lambda n: {"plain": torch.ones(2), "learned": make() if n > 30 else []})
    (message,) = warnings_of(lambda: GPUDataset(source, num_workers=num_workers))
    assert "field 'learned' require grad" in message
    assert ".detach()" in message


def test_several_fields_that_require_grad_share_a_warning():
    (message,) = warnings_of(lambda: GPUDataset(TensorDataset(LEARNED, LEARNED), names=("a", "b")))
    assert "fields 'a', 'b'" in message
    (message,) = warnings_of(lambda: GPUDataset.from_padded({"x": LEARNED[None]}, {"x": [2]}))
    assert "field 'x'" in message


class Curriculum(Lazy):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Wrapper(Lazy):
    def __init__(self, inner):
        super().__init__(int)
        self.itself, self.inner = self, inner


class Shuffled(Stream):
    set_epoch = Curriculum.set_epoch


@workers
@pytest.mark.parametrize(
    "source",
    [
        Curriculum(int),
        Lazy(int) + Subset(Curriculum(int) + Curriculum(int), [1, 70]),
        StackDataset(a=Lazy(int), b=Curriculum(int)),
        ChainDataset([Stream(), Shuffled()]),
        Wrapper(Wrapper([Lazy(int), Curriculum(int)])),
    ],
    ids=["itself", "nested", "stacked", "chained", "wrapped"],
)
def test_a_source_with_set_epoch(source, num_workers):
    (message,) = warnings_of(lambda: GPUDataset(source, num_workers=num_workers))
    assert "Curriculum has set_epoch" in message or "Shuffled has set_epoch" in message
    assert "allow_random=True" in message
    assert not warnings_of(lambda: GPUDataset(source, num_workers=num_workers, allow_random=True))


def test_a_hugging_face_stream_warns_only_if_it_is_random():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"a": [1, 2, 3]}).to_iterable_dataset()
    assert not warnings_of(lambda: GPUDataset(stream.map(dict)))
    (message,) = warnings_of(lambda: GPUDataset(stream.shuffle(0).take(2).map(dict)))
    assert "has set_epoch" in message


class Slotted:
    __slots__ = ("mel",)

    def __init__(self, mel):
        self.mel = mel


@workers
@pytest.mark.parametrize(
    "opaque",
    [
        types.SimpleNamespace(mel=torch.ones(2)),
        Slotted(np.ones(2)),
        [Slotted(Slotted({"a": [torch.ones(2)]}))],
        collections.deque([torch.ones(2)]),
        np.array([np.ones(1), np.ones(2)], object),
        types.SimpleNamespace(ids=[1, 2, 3]),
    ],
    ids=["attributes", "slots", "nested", "deque", "array of arrays", "tokens"],
)
def test_objects_that_hold_arrays(opaque, num_workers):
    source = Lazy(lambda n: {"id": n, "clip": opaque if n > 30 else None})
    (message,) = warnings_of(lambda: GPUDataset(source, num_workers=num_workers))
    assert f"field 'clip' ({type(opaque).__name__})" in message
    assert "dataclass" in message


def test_a_whole_sample_that_is_opaque():
    (message,) = warnings_of(lambda: GPUDataset([Slotted(torch.ones(2)), Slotted(None)]))
    assert "field 'data' (Slotted)" in message


def test_ordinary_sources_and_objects_give_no_warning():
    class Forwarding(Lazy):
        def __getattr__(self, name):
            raise KeyError(name)

    cycle = Slotted(None)
    cycle.mel = cycle
    objects = (pathlib.Path("a"), cycle, np.array(["a"]), logging.getLogger(), warnings_of, torch, ["a", "b"])
    objects += ([{"word": "a", "span": [0, 1]}],)
    assert not warnings_of(lambda: GPUDataset(Forwarding(lambda n: (LEARNED.detach(), *objects))))
