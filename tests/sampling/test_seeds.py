"""Where batching by length gets its seed, and how ranks agree on it."""

import contextlib

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from gpuloader import DataError, DataLoader
from gpuloader._order import ranks
from tests.support import corpora

DATA = corpora.resident(40)


def speakers(loader):
    return [batch.speaker.tolist() for batch in loader]


def generator(seed):
    return torch.Generator().manual_seed(seed)


def after_manual_seed(seed):
    torch.manual_seed(seed)
    return {"shuffle": True}


WAYS = {
    "manual_seed": after_manual_seed,
    "generator": lambda seed: {"shuffle": True, "generator": generator(seed)},
    "sampler's generator": lambda seed: {"sampler": RandomSampler(DATA, generator=generator(seed))},
    "weighted": lambda seed: {"sampler": WeightedRandomSampler([1] * 40, 40, generator=generator(seed))},
    "distributed": lambda seed: {"sampler": DistributedSampler(DATA, 2, 1, seed=seed)},
}


def made(way, number, **options):
    return DataLoader(DATA, max_tokens=40, **WAYS[way](number), **options)


@pytest.mark.parametrize("way", WAYS)
def test_the_order_follows_what_was_seeded_unless_there_is_a_seed(way):
    assert speakers(made(way, 1)) == speakers(made(way, 1)) != speakers(made(way, 2))
    assert speakers(made(way, 1, seed=5)) == speakers(made(way, 2, seed=5))


def test_a_distributed_samplers_seed_is_the_loaders():
    assert speakers(made("distributed", 7)) == speakers(made("distributed", 0, seed=7))


@pytest.mark.parametrize("way", WAYS)
def test_a_loader_with_no_seed_adopts_a_states_unless_it_refuses_the_state(way):
    loader, later = made(way, 1), made(way, 2)
    next(batches := iter(loader))
    state, before = loader.state_dict(), later.state_dict()
    with pytest.raises(DataError, match="num_shapes is None here"):
        later.load_state_dict(state | {"settings": state["settings"] | {"num_shapes": 4}})
    assert later.state_dict() == before
    with pytest.raises(DataError, match="seed is '99' here"):
        made(way, 1, seed=99).load_state_dict(state)
    later.load_state_dict(state)
    assert (speakers(later), speakers(later)) == (speakers(batches), speakers(loader))


@contextlib.contextmanager
def as_rank(rank, store):
    distributed.init_process_group("fake", rank=rank, world_size=2, store=store)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def seed_of(loader):
    next(iter(loader))
    return loader.state_dict()["settings"]["seed"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_that_were_seeded_differently_agree_and_none_waits_for_good(order, monkeypatch):
    monkeypatch.setattr(ranks, "_SECONDS_FOR_RANK_0", 0.02)
    store, seeds = distributed.HashStore(), {}
    for rank in order:
        with as_rank(rank, store):
            if rank == 0:  # It alone looks at a batch, from a loader of its own.
                seed_of(made("weighted", 0))
            seeds[rank] = [seed_of(made("weighted", 10 * run + rank)) for run in range(2)]
    assert seeds[0] == seeds[1]
    assert seeds[0] == [seed_of(made("weighted", 10 * run + order[0])) for run in range(2)]


def test_ranks_with_no_store_are_refused_unless_a_sampler_or_the_user_gives_the_seed():
    with as_rank(1, FakeStore()):
        with pytest.raises(DataError, match="same seed="):
            seed_of(made("weighted", 1))
        assert seed_of(made("weighted", 1, seed=3)) == seed_of(made("distributed", 3)) == "3"
