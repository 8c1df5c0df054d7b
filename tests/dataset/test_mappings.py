"""Any mapping is a sample, however few of its methods can be trusted."""

import collections
from collections.abc import Mapping

import pytest
import torch

from gpuloader import DataError, DataLoader, GPUDataset
from tests.support import oracle


class Plain(Mapping):
    def __init__(self, held):
        self.held = held

    def __getitem__(self, key):
        return self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


class OnlyValues(Plain):
    def __iter__(self):
        return iter(self.held.values())


class ValuesWithKeys(OnlyValues):
    def keys(self):
        return self.held.keys()


class ValuesWithItems(OnlyValues):
    def items(self):
        return self.held.items()


class Pairs(Plain):
    def __iter__(self):
        return iter(self.held.items())


class DictOfValues(dict):
    def __iter__(self):
        return iter(self.values())


class Bare(Plain):
    def refuse(self, *arguments):
        raise NotImplementedError

    __contains__ = __len__ = keys = items = values = refuse


class DeniesEverything(Plain):
    def __contains__(self, key):
        return False


@pytest.mark.parametrize("kind", [Plain, ValuesWithKeys, ValuesWithItems, Pairs, DictOfValues, Bare, DeniesEverything])
def test_it_gives_the_batch_that_a_dict_does(kind):
    def samples(kind):
        return [kind({"x": torch.ones(2) * n, "inner": kind({"n": n}), "path": f"{n}.wav"}) for n in range(3)]

    expected = GPUDataset(samples(dict), device="cpu").batch(range(3))
    oracle.assert_same(GPUDataset(samples(kind), device="cpu").batch(range(3)), expected)
    oracle.assert_same(next(iter(DataLoader(samples(kind), 3, device="cpu"))), expected)
    with pytest.raises(DataError, match=r"field 'x', sample 1 \(b.wav\): the key is missing"):
        GPUDataset([kind({"x": 1, "path": "a.wav"}), kind({"y": 1, "path": "b.wav"})])


def test_a_default_does_not_stand_in_for_a_missing_key():
    with pytest.raises(DataError, match="field 'x', sample 1: the key is missing"):
        GPUDataset([collections.defaultdict(int, x=1), collections.defaultdict(int, y=1)])


@pytest.mark.parametrize("index", [0, 1])
def test_a_mapping_that_cannot_list_its_keys(index):
    samples = [{"inner": {"x": 1}}] * index + [{"inner": OnlyValues({"x": 1})}]
    with pytest.raises(DataError, match=rf"field 'inner', sample {index}: found a OnlyValues .*keys\(\) method"):
        GPUDataset(samples)
