"""`set_epoch`, `state_dict` and `load_state_dict`."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import SpecAugment
from tests.dataset.test_sources import Lazy
from tests.support import corpora, oracle

SAMPLES = corpora.utterances(14)
DATA = corpora.resident(14)
LENGTHS = DATA.lengths_of("mel")
AUGMENT = {"crop": {"mel": 9}, "transform": SpecAugment("mel", freq_width=2, time_ratio=0.5)}


def own_generator():
    return torch.Generator().manual_seed(7)


def second_rank():
    return DistributedSampler(DATA, 2, 1)


# With these, every later batch repeats.
SEEDED = {
    "seed": lambda: DataLoader(DATA, 4, True, seed=3, **AUGMENT),
    "drop_last": lambda: DataLoader(DATA, 4, True, drop_last=True, seed=3),
    "unbatched": lambda: DataLoader(Subset(DATA, range(4)), None, True, seed=3),
    "bucket_by": lambda: DataLoader(DATA, 3, True, bucket_by="mel", sort_within_batch="mel"),
    "max_tokens": lambda: DataLoader(DATA, shuffle=True, max_tokens=30, **AUGMENT),
    "num_shapes": lambda: DataLoader(DATA, 3, True, num_shapes=2),
    "ranks": lambda: DataLoader(DATA, 2, sampler=second_rank(), seed=1, **AUGMENT),
    "ranks by length": lambda: DataLoader(DATA, sampler=second_rank(), max_tokens=24),
    "weighted": lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler(LENGTHS, 12), seed=2),
    "batch sampler as sampler": lambda: DataLoader(
        torch.arange(14), None, sampler=BatchSampler(RandomSampler(DATA), 4, False), seed=1
    ),
    "streaming": lambda: DataLoader(SAMPLES, 4, True, fields=corpora.FIELDS, bucket_by=LENGTHS, **AUGMENT),
    "workers": lambda: DataLoader(SAMPLES, 5, True, num_workers=1, fields=corpora.FIELDS, seed=1),
    "sequential": lambda: DataLoader(DATA, 4),
}
# With these, the rest of the epoch does.
TORCHS = {
    "shuffle": lambda: DataLoader(DATA, 4, True, **AUGMENT),
    "generator": lambda: DataLoader(DATA, 4, True, generator=own_generator()),
    "as if with workers": lambda: DataLoader(DATA, 4, True, num_workers=2),
    "replacement": lambda: DataLoader(DATA, 20, sampler=RandomSampler(DATA, True, 70, own_generator())),
    "weighted": lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler(LENGTHS, 12)),
    "subset": lambda: DataLoader(DATA, 2, sampler=SubsetRandomSampler(range(7))),
    "distributed": lambda: DataLoader(DATA, 2, sampler=second_rank()),
    "ordinary": lambda: DataLoader(range(14), 4, True),
    "ordinary with workers": lambda: DataLoader(range(14), 5, True, num_workers=1),
}


def endless(loader):
    while True:
        yield from loader


def resumed(make, loader):
    """A new loader in another random state, carrying on from where `loader` is."""
    state = json.loads(json.dumps(loader.state_dict()))
    torch.seed()
    fresh = make()
    fresh.load_state_dict(state)
    assert fresh.state_dict() == state
    return fresh


def check_every_stop(make, *, later_epochs_repeat):
    """Stop at every position of two epochs, their ends included, and stop again one batch later."""
    steps = len(make())
    torch.manual_seed(0)
    unbroken = list(itertools.islice(endless(make()), 3 * steps))
    for stop in range(2 * steps + 1):
        torch.manual_seed(0)
        loader = make()
        oracle.assert_same(list(itertools.islice(endless(loader), stop)), unbroken[:stop])
        assert divmod(stop, steps)[1] == loader.state_dict()["position"]
        end = len(unbroken) if later_epochs_repeat else stop + -stop % steps
        for count in (min(1, end - stop), max(end - stop - 1, 0)):
            loader = resumed(make, loader)
            oracle.assert_same(list(itertools.islice(endless(loader), count)), unbroken[stop : stop + count])
            stop += count
        assert len(list(loader)) == steps


@pytest.mark.parametrize("way", SEEDED)
def test_with_a_seed_every_later_batch_repeats(way):
    check_every_stop(SEEDED[way], later_epochs_repeat=True)


@pytest.mark.parametrize("way", TORCHS)
def test_with_torchs_samplers_the_rest_of_the_epoch_repeats(way):
    check_every_stop(TORCHS[way], later_epochs_repeat=False)


def speakers(batches):
    return [batch.speaker.tolist() for batch in batches]


def test_a_seed_leaves_the_global_random_state_alone_and_does_not_depend_on_it():
    before = torch.get_rng_state()
    first = list(SEEDED["seed"]())
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(99)
    oracle.assert_same(list(SEEDED["seed"]()), first)


def test_seed_and_epoch_are_not_interchangeable():
    orders = []
    for seed, epoch in itertools.product(range(2), repeat=2):
        loader = DataLoader(DATA, 14, True, seed=seed)
        loader.set_epoch(epoch)
        orders += speakers(loader)
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("on_sampler", [False, True])
def test_epochs_advance_until_they_are_set(on_sampler):
    counting, told = SEEDED["ranks"](), SEEDED["ranks"]()
    epochs = [speakers(counting) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    for epoch in (0, 0, 2, 2, 1):
        (told.sampler if on_sampler else told).set_epoch(epoch)
        assert speakers(told) == epochs[epoch]
    assert speakers(told) == epochs[1]


class Rotating:
    """A batch sampler whose one batch is its epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = int(epoch)

    def __len__(self):
        return 1

    def __iter__(self):
        yield [self.epoch]


def test_a_seeded_loader_counts_on_from_the_epoch_set_on_a_sampler_of_the_users():
    sampler, seen = Rotating(), []
    loader = DataLoader(GPUDataset(range(12)), batch_sampler=sampler, seed=0)
    for epoch in (None, None, 5, 6, None, 2):
        if epoch is not None:
            sampler.set_epoch(epoch)
        seen += [int(batch) for batch in loader]
    assert seen == [0, 1, 5, 6, 7, 2]
    assert loader.state_dict()["epoch"] == 3


class Counting(Rotating):
    def __iter__(self):
        self.epoch += 1
        return iter([[self.epoch - 1]])


@pytest.mark.parametrize(("num_workers", "expected"), [(0, [0, 1, 2]), (1, [1, 2, 3])])
def test_a_samplers_own_counting_is_not_taken_for_the_users(num_workers, expected):
    """With workers, torch starts a sampler twice."""
    loader = DataLoader(GPUDataset(range(12)), batch_sampler=Counting(), seed=0, num_workers=num_workers)
    iter(loader)
    assert [int(batch) for _ in range(3) for batch in loader] == expected


@pytest.mark.parametrize("way", ["seed", "workers"])
def test_the_order_is_fixed_at_the_first_batch_not_when_the_iterator_is_made(way):
    unbroken, loader = SEEDED[way](), SEEDED[way]()
    epochs = [speakers(unbroken) for _ in range(2)]
    iter(loader)
    batches = iter(loader)
    loader.set_epoch(1)
    assert speakers(batches) == epochs[1]


def test_setting_the_saved_epoch_keeps_the_position_and_another_drops_it():
    make = SEEDED["seed"]
    unbroken, loader = make(), make()
    epochs = [speakers(unbroken) for _ in range(2)]
    next(iter(loader))
    for epoch, expected in ((0, epochs[0][1:]), (1, epochs[1])):
        fresh = resumed(make, loader)
        fresh.set_epoch(epoch)
        assert speakers(fresh) == expected


@pytest.mark.parametrize("options", [{}, {"max_tokens": 24}])
def test_any_ranks_state_serves_every_rank(options):
    def rank(number):
        loader = DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 2, number), crop={"mel": 9}, **options)
        loader.sampler.set_epoch(5)
        return loader

    first = rank(0)
    next(iter(first))
    assert speakers(resumed(lambda: rank(1), first)) == speakers(rank(1))[1:]


def test_resuming_reads_no_sample_twice():
    reads = []

    def make():
        return DataLoader(Lazy(lambda index: reads.append(index) or index, 12), 4, True)

    loader = make()
    next(iter(loader))
    list(resumed(make, loader))
    assert sorted(reads) == list(range(12))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: DataLoader(DATA, 4, True, seed=4), "seed is '4' here and '3' in the state"),
        (lambda: DataLoader(DATA, 4, seed=3), "sampler is 'SequentialSampler' here and 'RandomSampler'"),
        (lambda: DataLoader(DATA, 4, True, seed=3, crop={"mel": 2}), "crop is"),
        (lambda: DataLoader(DATA, 4, True, seed=3, max_tokens=99), "max_tokens is 99 here and None"),
        (lambda: DataLoader(corpora.resident(13), 4, True, seed=3), "samples is 13 here and 14"),
        (lambda: DataLoader(corpora.resident(14, first=1), 4, True, seed=3), "checksum of the lengths"),
        (lambda: DataLoader(GPUDataset(range(14)), 4, True, seed=3), "fields is"),
    ],
)
def test_another_loaders_state_is_refused(other, message):
    with pytest.raises(DataError, match=message):
        other().load_state_dict(DataLoader(DATA, 4, True, seed=3).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade"),
        ({"format": None}, "not a gpuloader"),
        ({"position": -1}, "damaged"),
        ({"position": 99}, "damaged"),
        ({"draws": {"generator": "AAAA"}}, "damaged"),
    ],
)
def test_a_state_that_cannot_be_read(change, message):
    loader = DataLoader(DATA)
    with pytest.raises(DataError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


def test_states_are_small():
    for make, most in ((SEEDED["max_tokens"], 700), (TORCHS["shuffle"], 700), (TORCHS["generator"], 6000)):
        loader = make()
        next(iter(loader))
        assert len(json.dumps(loader.state_dict())) < most


RELEASED = Path(__file__).with_name("states_version_1.json")


def released_loaders():
    return {f"seeded, {way}": SEEDED[way] for way in ("seed", "max_tokens", "num_shapes", "ranks by length")} | {
        f"torch's, {way}": TORCHS[way] for way in ("shuffle", "generator", "weighted")
    }


@pytest.mark.parametrize("way", released_loaders())
def test_released_states_still_resume_to_the_same_samples(way):
    saved, loader = json.loads(RELEASED.read_text())[way], released_loaders()[way]()
    loader.load_state_dict(saved["state"])
    assert speakers(loader) == saved["rest"]


def test_a_state_is_refused_if_the_padding_changes_the_plan():
    def make(**options):
        return DataLoader(GPUDataset(SAMPLES, {"mel": Field(axis=1, **options)}), max_tokens=32)

    with pytest.raises(DataError, match="planned batch sizes"):
        make().load_state_dict(make(pad_to_multiple=16).state_dict())
