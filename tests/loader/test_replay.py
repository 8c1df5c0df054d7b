"""Resuming an iterable dataset, or a sampler of the user's that draws random numbers."""

import gc
import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Sampler

from gpuloader import DataError, DataLoader, Field, GPUDataset

COUNT = 24
DATA = GPUDataset(range(COUNT))
ORDERS = {
    "torch": lambda owner: iter(torch.randperm(COUNT).tolist()),
    "numpy": lambda owner: iter(np.random.permutation(COUNT).tolist()),
    "python": lambda owner: iter(random.sample(range(COUNT), COUNT)),
    "one by one": lambda owner: (int(torch.randint(COUNT, ())) for _ in range(COUNT)),
    "own numpy": lambda owner: iter(owner.numpy.permutation(COUNT).tolist()),
    "own python": lambda owner: (owner.python.randrange(COUNT) for _ in range(COUNT)),
    "own list": lambda owner: iter(random.shuffle(owner.indices) or owner.indices),
}


class Drawing:
    def __init__(self, way):
        self.way, self.indices = way, list(range(COUNT))
        self.numpy, self.python = np.random.default_rng(), random.Random()

    def __iter__(self):
        return ORDERS[self.way](self)


class OwnSampler(Drawing, Sampler):
    pass


class Stream(Drawing, IterableDataset):
    pass


LOADERS = {
    "sampler": lambda way: DataLoader(DATA, 4, sampler=OwnSampler(way)),
    "seeded": lambda way: DataLoader(DATA, 4, sampler=OwnSampler(way), seed=1),
    "unbatched": lambda way: DataLoader(range(COUNT), None, sampler=OwnSampler(way), collate_fn=torch.tensor),
    "iterable": lambda way: DataLoader(Stream(way), 4),
    "streamed": lambda way: DataLoader(Stream(way), 4, fields={"data": Field()}),
}


def values(batches):
    return [batch.tolist() for batch in batches]


def stopped(loader, count=3):
    """A state from the second epoch, and the batches that are left."""
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, count))
    return json.loads(json.dumps(loader.state_dict())), values(batches)


@pytest.mark.parametrize("way", [way for way in ORDERS if way != "own list"])
@pytest.mark.parametrize("kind", LOADERS)
def test_the_rest_of_the_epoch_comes_again_and_again(kind, way):
    state, rest = stopped(LOADERS[kind](way))
    later, last = LOADERS[kind](way), LOADERS[kind](way)
    later.load_state_dict(state)
    assert values([next(iter(later))]) == rest[:1]
    last.load_state_dict(later.state_dict())
    assert values(last) == rest[1:]
    assert len(values(last)) == len(rest) + 3


def test_a_replay_leaves_the_callers_random_state_alone():
    state, rest = stopped(LOADERS["sampler"]("python"))
    later = LOADERS["sampler"]("python")
    later.load_state_dict(state)
    random.seed(5)
    assert values(later) == rest
    assert random.random() == random.Random(5).random()


def test_workers_get_the_seeds_that_they_had():
    loader, later = (DataLoader(Stream("numpy"), 5, num_workers=2) for _ in range(2))
    state, rest = stopped(loader)
    later.load_state_dict(state)
    assert values(later) == rest
    with pytest.raises(DataError, match="workers is 1 here and 2"):
        DataLoader(Stream("numpy"), 5).load_state_dict(state)


@pytest.mark.parametrize("kind", LOADERS)
def test_an_order_that_does_not_repeat_is_refused_and_the_next_epoch_can_follow(kind):
    state, rest = stopped(LOADERS[kind]("own list"), 5)
    later = LOADERS[kind]("own list")
    later.load_state_dict(state)
    with pytest.raises(DataError, match=r"does not repeat the first 5 batches .*set_epoch\(state\['epoch'\] \+ 1\)"):
        list(later)
    later.set_epoch(state["epoch"] + 1)
    assert len(list(later)) == len(rest) + 5


def test_a_stream_that_has_become_shorter_is_refused():
    class Numbers(IterableDataset):
        count = 20

        def __iter__(self):
            return iter(range(self.count))

    state, _ = stopped(DataLoader(Numbers(), 4), 4)
    Numbers.count, later = 12, DataLoader(Numbers(), 4)
    later.load_state_dict(state)
    with pytest.raises(DataError, match="4 batches into an epoch, but the Numbers has only 3"):
        list(later)


def test_another_ranks_state_serves_a_sampler_that_splits_one_random_order():
    class Split(Sampler):
        def __init__(self, rank):
            self.rank = rank

        def __iter__(self):
            return iter(torch.randperm(COUNT)[self.rank :: 2].tolist())

    def on_rank(rank):
        torch.manual_seed(0)
        return DataLoader(DATA, 2, sampler=Split(rank))

    (state, _), (_, rest), later = stopped(on_rank(0)), stopped(on_rank(1)), on_rank(1)
    later.load_state_dict(state)
    assert values(later) == rest


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch has had in_order since 2.6")
def test_a_state_from_batches_out_of_order_is_refused():
    loader = DataLoader(range(8), 2, num_workers=1, in_order=False)
    next(iter(loader))
    with pytest.raises(DataError, match="in_order=True"):
        DataLoader(range(8), 2).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("kind", ["plain", "sampler", "iterable"])
def test_persistent_workers_stop_as_their_loader_is_dropped(kind):
    dataset = Stream("python") if kind == "iterable" else range(COUNT)
    sampler = OwnSampler("python") if kind == "sampler" else None
    loader = DataLoader(dataset, 4, sampler=sampler, num_workers=1, persistent_workers=True)
    gc.disable()
    try:
        list(loader)
        (worker,) = loader._iterator._workers
        del loader
        assert not worker.is_alive()
    finally:
        gc.enable()


class Shards(IterableDataset):
    def __init__(self, kind=int):
        self.kind = kind

    def __iter__(self):
        for first in (0, 40):
            yield from map(self.kind, (first + torch.randperm(40)).tolist())


@pytest.mark.parametrize("training_draws", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(80), 1, sampler=Shards()),
        lambda: DataLoader(GPUDataset(range(80)), 1, sampler=Shards(), num_workers=2),
        lambda: DataLoader(Shards(), 1),
        lambda: DataLoader(Shards(float), 1),
        lambda: DataLoader(Shards(float), 1, fields={"data": Field()}),
        lambda: DataLoader(Shards(lambda at: torch.full((999,), at, dtype=torch.bfloat16)), 1),
    ],
)
def test_a_late_draw_is_replayed_or_refused(make, training_draws):
    loader, later = make(), make()
    batches = iter(loader)
    for _ in itertools.islice(batches, 60):
        torch.rand(int(training_draws))
    later.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    if training_draws:
        with pytest.raises(DataError, match="Shards does not repeat the first 60 batches"):
            list(later)
    else:
        assert values(later) == values(batches)


def test_floats_from_a_persistent_workers_second_epoch_are_refused():
    loader, later = (DataLoader(Shards(float), 4, num_workers=1, persistent_workers=True) for _ in range(2))
    later.load_state_dict(stopped(loader)[0])
    with pytest.raises(DataError, match="does not repeat"):
        list(later)
