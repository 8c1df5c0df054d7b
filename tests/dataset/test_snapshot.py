"""A source that means more than one stored reading of it can keep is refused."""

import random
import types

import pytest
import torch
from torch.utils.data import ChainDataset, StackDataset, Subset, TensorDataset

from gpuloader import DataError, DataLoader, GPUDataset
from tests.dataset.test_sources import Lazy, Stream, workers

LEARNED = torch.ones(3, requires_grad=True)


@workers
@pytest.mark.parametrize(
    "make",
    [LEARNED.clone, LEARNED.bfloat16, lambda: [LEARNED[0], LEARNED[1]], lambda: [0.5, LEARNED[1]]],
    ids=["tensor", "bfloat16", "scalars", "mixed scalars"],
)
def test_samples_that_require_grad(make, num_workers):
    source = Lazy(lambda n: {"plain": torch.ones(2), "learned": make() if n > 30 else []})
    with pytest.raises(DataError, match=r"field 'learned', sample \d+: its tensors require grad.*\.detach\(\)"):
        GPUDataset(source, num_workers=num_workers, allow_random=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: GPUDataset.from_padded({"x": x[:, None]}, {"x": [1] * 3}).batch([0]),
        lambda x: list(DataLoader(TensorDataset(x), 2, seed=0)),
        lambda x: GPUDataset([[1.0]]).collate([x[:1]]),
    ],
    ids=["padded", "streamed", "collated"],
)
def test_gradients_are_refused_until_they_are_detached(use):
    with pytest.raises(DataError, match=r"\.detach\(\)"):
        use(LEARNED)
    assert len(use(LEARNED.detach()))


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
    with pytest.raises(DataError, match=r"(Curriculum|Shuffled) has set_epoch.*allow_random=True"):
        GPUDataset(source, num_workers=num_workers)
    assert len(GPUDataset(source, num_workers=num_workers, allow_random=True))


def test_a_hugging_face_stream_is_refused_only_if_it_is_random():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"a": [1, 2, 3]}).to_iterable_dataset()
    assert len(GPUDataset(stream.map(dict))) == 3
    with pytest.raises(DataError, match="has set_epoch"):
        GPUDataset(stream.shuffle(0).take(2).map(dict))


def test_a_random_iterable_is_refused_at_its_first_chunk_and_not_read_twice():
    def endless():
        starts.append(1)
        while True:
            yield random.random()

    starts = []
    with pytest.raises(DataError, match="allow_random=True"):
        GPUDataset(endless())
    assert starts == [1]


def test_objects_ride_along_whole_and_a_source_may_raise_for_unknown_attributes():
    class Forwarding(Lazy):
        def __getattr__(self, name):
            raise KeyError(name)

    clip = types.SimpleNamespace(mel=torch.ones(2))
    assert GPUDataset(Forwarding(lambda n: {"clip": clip})).batch([0, 1]).clip == [clip, clip]


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, DataLoader])
def test_a_loaders_seed_is_named_as_a_draw(loader):
    def features(**options):
        for (rows,) in loader(TensorDataset(torch.ones(6, 2)), 2, **options):
            yield from rows

    with pytest.raises(DataError, match=r"DataLoader draws a seed.*generator=torch\.Generator\(\)"):
        GPUDataset(features())
    assert len(GPUDataset(features(generator=torch.Generator()))) == 6
