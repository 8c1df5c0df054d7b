"""A state describes what was delivered, whatever failed or was changed meanwhile."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.utils.data import DistributedSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader._pipeline.sources import GatherSource
from tests.dataset.test_sources import Lazy
from tests.support import corpora, oracle

DATA = corpora.resident(20)


def values(batches):
    return [batch.tolist() for batch in batches]


def speakers(batches):
    return [batch.speaker.tolist() for batch in batches]


def failing_once(error, number):
    pending = [error]

    def passed_on(value):
        if pending and (torch.as_tensor(value) == number).any():
            raise pending.pop()
        return value

    return passed_on


FAILING = {
    "dataset": lambda fail: DataLoader(Lazy(fail, 12), 4, seed=0),
    "collate_fn": lambda fail: DataLoader(GPUDataset(range(12)), 4, collate_fn=lambda each: fail(torch.tensor(each))),
    "transform": lambda fail: DataLoader(GPUDataset(range(12)), 4, transform=fail),
}
ALL = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, MemoryError])
@pytest.mark.parametrize("done", [0, 1, 2])
@pytest.mark.parametrize("where", FAILING)
def test_a_batch_that_failed_is_not_counted(where, done, error):
    loader, later = FAILING[where](failing_once(error, 4 * done)), FAILING[where](lambda value: value)
    batches = iter(loader)
    assert values(next(batches) for _ in range(done)) == ALL[:done]
    with pytest.raises(error):
        next(batches)
    later.load_state_dict(loader.state_dict())
    assert values(later) == ALL[done:]
    # The iterator itself passes over an error, as torch's does, and makes an interrupted batch again.
    assert values(batches) == ALL[done + (error is MemoryError) :]
    assert loader.state_dict()["epoch"] == 1


def test_an_interruption_while_the_next_batch_is_prefetched_loses_neither(monkeypatch):
    loader, fail = DataLoader(GPUDataset(range(16), device="cpu"), 4), failing_once(KeyboardInterrupt, 8)
    deliver = GatherSource.deliver
    monkeypatch.setattr(GatherSource, "deliver", lambda self, indices, *rest: deliver(self, fail(indices), *rest))
    monkeypatch.setattr(GatherSource, "prefetch_device", lambda self: "as if a GPU")
    monkeypatch.setattr(GatherSource, "can_prefetch", lambda self, fetched: False)  # So it needs no side stream.
    batches = iter(loader)
    assert next(batches).tolist() == ALL[0]
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert loader.state_dict()["position"] == 1
    assert values(batches) == [*ALL[1:], [12, 13, 14, 15]]


def weighted(number, **options):
    return DataLoader(DATA, 2, sampler=WeightedRandomSampler([1, number] * 10, 20), seed=1, **options)


def in_subset(number, source=DATA, **options):
    return DataLoader(Subset(source, list(range(number, 20))), 2, seed=1, **options)


CHANGING = {
    "weights": weighted,
    "weights by length": lambda number: weighted(number, max_tokens=40),
    "subset": in_subset,
    "subset by length": lambda number: in_subset(number, max_tokens=40),
    "streamed subset": lambda number: in_subset(number, corpora.utterances(20), fields=corpora.FIELDS),
    "sampler's indices": lambda number: DataLoader(DATA, 2, sampler=SubsetRandomSampler(range(number, number + 9))),
}


@pytest.mark.parametrize("way", CHANGING)
def test_a_state_keeps_the_settings_of_its_epoch(way):
    make = CHANGING[way]
    loader, new = make(1), make(9)
    next(iter(loader))
    before = loader.state_dict()
    for part, name in (("dataset", "indices"), ("sampler", "indices"), ("sampler", "weights")):
        if hasattr(getattr(new, part), name):
            setattr(getattr(loader, part), name, getattr(getattr(new, part), name))
    assert loader.state_dict() == before
    with pytest.raises(DataError, match="checksum"):
        new.load_state_dict(before)
    loader.set_epoch(1)
    new.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("options", [{}, {"seed": 1, "shuffle": True}, {"num_shapes": 2}])
def test_a_subset_changed_before_the_first_batch_gives_the_new_epoch(options):
    subset = Subset(DATA, range(6))
    batches = iter(DataLoader(subset, 2, **options))
    subset.indices = range(8, 20)
    oracle.assert_same(list(batches), list(DataLoader(subset, 2, **options)))


def test_reading_the_batch_sampler_moves_nothing():
    loader, later = (DataLoader(DATA, 4, True, seed=1) for _ in range(2))
    next(batches := iter(loader))
    later.load_state_dict(loader.state_dict())
    rest, following = list(later.batch_sampler), list(later.batch_sampler)
    assert [speakers(later), speakers(later)] == [speakers(batches), speakers(loader)] == [rest, following]


def test_going_back_before_a_loaded_state_is_refused():
    loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 1, 0))
    loader.set_epoch(2)
    expected, state = speakers(loader), loader.state_dict() | {"epoch": 2}
    loader.load_state_dict(state)
    loader.sampler.set_epoch(0)
    with pytest.raises(DataError, match=r"range\(state\['epoch'\], epochs\)"):
        list(loader)
    loader.sampler.set_epoch(state["epoch"])
    assert speakers(loader) == expected


@pytest.mark.parametrize("seed", [None, 1])
def test_a_samplers_epoch_is_a_plain_int_and_the_sampler_can_be_copied_and_freed(seed):
    sampler = DistributedSampler(range(8), 2, 0)
    loader = DataLoader(range(8), 2, sampler=sampler, seed=seed)
    list(loader), list(loader)
    assert type(sampler.epoch) is int
    for twin in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        twin.set_epoch(7)
        assert twin.epoch == 7 != sampler.epoch
    gc.disable()
    try:
        watched = weakref.ref(sampler)
        del sampler, loader
        assert watched() is None
    finally:
        gc.enable()


def test_an_epoch_that_an_earlier_release_pickled_opens():
    assert pickle.loads(b"\x80\x02cgpuloader._order.progress\n_Counted\nK\x03\x85\x81.") == 3


def test_a_distributed_sampler_whose_init_never_ran():
    class Even(DistributedSampler):
        def __init__(self):
            pass

        def __len__(self):
            return 6

        def __iter__(self):
            return iter(range(0, 12, 2))

    loader, later = (DataLoader(GPUDataset(range(12)), 2, sampler=Even(), transform=abs) for _ in range(2))
    assert next(iter(loader)).tolist() == [0, 2]
    later.load_state_dict(loader.state_dict())
    assert values(later) == [[4, 6], [8, 10]]
