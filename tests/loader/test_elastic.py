"""Resuming an epoch on other ranks, or with another batch size, budget or row length."""

import collections
import functools
import itertools
import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset

COUNT = 157
LENGTHS = np.clip(np.random.default_rng(0).lognormal(2.5, 0.7, COUNT), 1, 40).astype(int).tolist()
SAMPLES = [{"x": torch.full([n], at), "y": torch.ones(1 + at * n % 9), "id": at} for at, n in enumerate(LENGTHS)]
FIELDS = {"x": Field(axis=0), "y": Field(axis=0)}
WEIGHTS = [at % 4 for at in range(COUNT)]
BY_X = {"bucket_by": "x"}
WAYS = {
    "plain": lambda size: {"batch_size": 2 * size},
    "buckets": lambda size: {"batch_size": 2 * size, **BY_X},
    "budget": lambda size: {"max_tokens": 50 * size, **BY_X},
    "shapes": lambda size: {"max_tokens": 50 * size, "num_shapes": 3, **BY_X},
    "two budgets": lambda size: {"max_tokens": {"x": 50 * size, "y": 25 * size}},
    "rows": lambda size: {"batch_size": 3 - size % 2, "row_length": 20 + 20 * size, **BY_X},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    path, data = tmp_path_factory.mktemp("elastic") / "data", GPUDataset(SAMPLES, FIELDS)
    data.save(path)
    return {"resident": lambda: data, "shards": lambda: GPUDataset.load(path, shard=True), "streamed": lambda: SAMPLES}


def as_rank(rank, ranks):
    """A bare weighted sampler has its rank from the process group."""
    functions = {"is_initialized": lambda: True, "get_rank": lambda: rank, "get_world_size": lambda: ranks}
    return mock.patch.multiple(torch.distributed, **functions)


class Job:
    """All the ranks of a job, one after another. One process has no distributed sampler, as under Lightning."""

    def __init__(self, source, ranks, options, state=None, weighted=False, shuffle=True):
        self.loaders = []
        for rank in range(ranks):
            data, given = source(), {"seed": 5, **options}
            if data is SAMPLES:
                given |= {"fields": FIELDS, "bucket_by": LENGTHS if "bucket_by" in options else None}
            if weighted:
                given["sampler"] = WeightedRandomSampler(WEIGHTS, 200)
            elif ranks > 1:
                given["sampler"] = DistributedSampler(data, ranks, rank, shuffle)
            else:
                given["shuffle"] = shuffle
            with as_rank(rank, ranks):
                self.loaders.append(DataLoader(data, **given))
                if state is not None:
                    self.loaders[-1].load_state_dict(json.loads(json.dumps(state)))

    def run(self, steps=None):
        """Return each rank's batches, and the state that all ranks then have."""
        batches, states = [], []
        for rank, loader in enumerate(self.loaders):
            with as_rank(rank, len(self.loaders)):
                batches.append(list(itertools.islice(loader, steps)))
                states.append(loader.state_dict())
        assert len(set(map(len, batches))) == 1
        assert all(state == states[0] for state in states)
        return batches, states[0]


def ids(batches):
    return [at for own in batches for batch in own for at in batch["id"].tolist()]


def check_limits(batches, options):
    budgets = options.get("max_tokens", {})
    budgets = budgets if isinstance(budgets, dict) else {"x": budgets}
    for batch in itertools.chain(*batches):
        assert 1 <= len(batch["x"]) <= options.get("batch_size", COUNT)
        assert all(batch[name].numel() <= cap for name, cap in budgets.items())
        assert batch["x"].shape[1] == options.get("row_length", batch["x"].shape[1])
        assert batch["x"].sum() == sum(at * LENGTHS[at] for at in batch["id"].tolist())


CASES = [
    (source, way, weighted)
    for source, way, weighted in itertools.product(["resident", "shards", "streamed"], WAYS, [False, True])
    if source != "streamed" or way in ("plain", "buckets", "budget")
]


@pytest.mark.parametrize(("source", "way", "weighted"), CASES)
def test_an_epoch_that_is_resumed_many_times_gives_what_no_rank_had_delivered(sources, source, way, weighted):
    chance = random.Random(f"{source} {way} {weighted}")
    counts = chance.sample([1, 2, 3, 4], 4)
    job = functools.partial(Job, sources[source], weighted=weighted, shuffle=chance.random() < 0.7)
    settings = [(ranks, WAYS[way](size)) for ranks, size in zip(counts, chance.sample([1, 2, 3, 4], 4), strict=True)]
    unbroken = ids(job(*settings[0]).run()[0])
    seen, state = [], None
    for number, (ranks, options) in enumerate(settings):
        last, before = job(ranks, options, state), state
        batches, state = last.run(1 if number < 3 else None)
        check_limits(batches, options)
        seen += ids(batches)
        if number == 1:  # The same settings go on from a resumed epoch's state, batch for batch.
            again, going_on = job(ranks, options, state), job(ranks, options, before)
            assert ids(again.run()[0]) == ids(own[1:] for own in going_on.run()[0])
    assert collections.Counter(seen) == collections.Counter(unbroken if weighted else range(COUNT))
    assert (state["epoch"], state["position"], state["draws"]) == (1, 0, {})
    fresh = job(*settings[-1])
    for loader in fresh.loaders:
        loader.set_epoch(1)
    assert ids(last.run()[0]) == ids(fresh.run()[0])


@pytest.mark.parametrize("source", ["resident", "shards"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_stop_leaves_equal_steps_and_a_position_that_ends_with_the_epoch(sources, source, way, drop_last):
    first, second = ({**WAYS[way](size), "drop_last": drop_last} for size in (4, 3))
    whole = Job(sources[source], 2, first)
    steps = len(whole.loaders[0])
    for stop in {1, steps // 2, steps - 1} - {0}:
        before, state = Job(sources[source], 2, first).run(stop)
        job = Job(sources[source], 3, second, state)
        place, length = job.loaders[0].state_dict(), len(job.loaders[0])
        after = job.run()[0]
        seen, left = ids(before) + ids(after), COUNT - len(ids(before))
        if drop_last:
            assert len(seen) == len(set(seen))
        else:
            assert set(seen) == set(range(COUNT))
            assert len(ids(after)) == max(left, 3 * len(after[0]))
        assert place["position"] == max(length - len(after[0]), 1)


def resident(**options):
    return DataLoader(GPUDataset(SAMPLES, FIELDS), **options)


def stopped(loader, steps=2):
    delivered = ids([itertools.islice(loader, steps)])
    return delivered, loader.state_dict()


def test_fewer_samples_left_than_ranks_are_repeated_or_dropped(sources):
    for source, drop_last in itertools.product(["resident", "shards"], [False, True]):
        before, state = Job(sources[source], 1, {"batch_size": 31, "drop_last": drop_last}).run(4 + (not drop_last))
        job = Job(sources[source], 3, {"batch_size": 31, "drop_last": drop_last}, state)
        if drop_last:
            again = Job(sources[source], 1, {"batch_size": 31, "drop_last": True}, job.loaders[0].state_dict())
            batches, state = job.run()
            assert (ids(batches), state["epoch"]) == ([], 1)
            assert len(set(ids(again.run()[0]) + ids(before))) == 155
        else:
            after = ids(job.run()[0])
            assert (len(after), set(after)) == (3, set(range(COUNT)) - set(ids(before)))


def test_a_state_passes_through_settings_under_which_an_epoch_has_no_batch():
    before, state = stopped(resident(batch_size=4, drop_last=True, seed=0))
    for size in (COUNT + 1, 1):
        loader = resident(batch_size=size, drop_last=True, seed=0)
        loader.load_state_dict(state)
        state = loader.state_dict()
    assert before + ids([loader]) == list(range(COUNT))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_state_from_between_epochs_has_an_edit_of_one_index(kind):
    data, indices = GPUDataset(range(1001)), kind(range(1000))
    loader = DataLoader(Subset(data, indices), 500, seed=0)
    for edit in (1000, 7) if kind is torch.tensor else (1000,):
        if edit == 1000:
            list(loader)
        indices[1] = edit
        state = loader.state_dict()
        DataLoader(Subset(data, indices), 500, seed=0).load_state_dict(state)
    with pytest.raises(DataError, match="checksum of the subset"):
        DataLoader(Subset(data, range(1000)), 500, seed=0).load_state_dict(state)


@pytest.mark.parametrize("step", [1, -1])
def test_a_stream_and_its_reordered_subset_do_not_take_each_others_states(step):
    whole = list(range(12))
    first, second = (DataLoader(data, 2, seed=0) for data in [whole, Subset(whole, whole[::-1])][::step])
    next(iter(first))
    with pytest.raises(DataError, match="checksum of the streamed subset"):
        second.load_state_dict(first.state_dict())


def test_single_samples_and_a_default_seed_resume_too():
    loader = resident(batch_size=None, shuffle=True, seed=1)
    before = [sample["id"] for sample in itertools.islice(loader, 7)]
    later = resident(batch_size=None, sampler=DistributedSampler(SAMPLES, 1, 0), seed=1)
    later.load_state_dict(loader.state_dict())
    assert sorted(before + [sample["id"] for sample in later]) == list(range(COUNT))

    before, state = stopped(resident(shuffle=True, max_tokens=90, **BY_X))
    later = resident(shuffle=True, max_tokens=200, **BY_X)
    later.load_state_dict(state)
    assert sorted(itertools.chain(before, *later.batch_sampler)) == sorted(before + ids([later])) == list(range(COUNT))


@pytest.mark.parametrize("weighted", [False, True])
def test_shards_need_no_seed(sources, weighted):
    job = functools.partial(Job, sources["shards"], weighted=weighted)
    with mock.patch("gpuloader._order.seed.agreed", return_value=11):
        unbroken, (before, state) = (job(2, {"batch_size": 8, "seed": None}).run(steps) for steps in (None, 3))
        after, _ = job(3, {"batch_size": 5, "seed": None}, state).run()
    assert sorted(ids(before) + ids(after)) == sorted(ids(unbroken[0]))


def test_no_sample_is_read_again_and_the_state_stays_small():
    reads, state = [], None

    class Counting(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            reads.append(index)
            return index

    for size in [2, 3] * 15 + [200]:
        loader = DataLoader(Counting(), size, True, seed=0)
        if state:
            loader.load_state_dict(state)
            assert len(json.dumps(state)) < 3000
        next(iter(loader))
        state = loader.state_dict()
    assert sorted(reads) == list(range(200))


def test_a_rank_holds_only_its_share_of_the_rest_and_then_its_usual_share(sources):
    _, state = Job(sources["shards"], 2, {"batch_size": 8}).run(5)
    loader = Job(sources["shards"], 3, {"batch_size": 8}, state).loaders[1]
    for _ in range(2):
        own = ids([loader])
        assert loader.dataset.plan().places[0].nbytes == sum(SAMPLES[at]["x"].nbytes for at in own)
    assert len(own) - COUNT // 3 in (0, 1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 4}, "settings: seed is '4' here and '3' in the state. "),
        ({"shuffle": False}, "sampler is 'SequentialSampler' here"),
        ({"drop_last": True}, "settings: drop_last is True here"),
        ({"max_tokens": None}, "max_tokens is None here and 90"),
        ({"max_tokens": {"x": 99}}, "max_tokens is {'x': 99} here and 90"),
        ({"shuffle": None, "sampler": WeightedRandomSampler(WEIGHTS, COUNT)}, "sampler is 'WeightedRandomSampler'"),
    ],
)
def test_other_sizes_do_not_excuse_another_difference(other, message):
    options = {"shuffle": True, "seed": 3, "max_tokens": 90, **BY_X}
    later = resident(**options | {"batch_size": 9} | other)
    before = later.state_dict()
    with pytest.raises(DataError, match=message):
        later.load_state_dict(stopped(resident(**options))[1])
    assert later.state_dict() == before


def test_another_dataset_or_other_padding_is_refused():
    _, state = stopped(resident(max_tokens=90, **BY_X))
    with pytest.raises(DataError, match="samples is 156 here and 157"):
        DataLoader(GPUDataset(SAMPLES[1:], FIELDS), max_tokens=99, **BY_X).load_state_dict(state)
    padded = GPUDataset(SAMPLES, {**FIELDS, "x": Field(axis=0, pad_to_multiple=8)})
    with pytest.raises(DataError, match="other samples, lengths or padding"):
        DataLoader(padded, max_tokens=99, **BY_X).load_state_dict(state)


def test_a_subset_that_changes_before_the_rest_is_delivered_is_refused():
    part = Subset(GPUDataset(SAMPLES, FIELDS), range(100))
    later = DataLoader(part, 7, True, seed=0)
    later.load_state_dict(stopped(DataLoader(part, 4, True, seed=0))[1])
    part.indices = range(50)
    with pytest.raises(DataError, match="other samples"):
        list(later)


@pytest.mark.parametrize("size", [4, 5])
def test_a_subset_that_is_reordered_between_loading_and_the_first_batch_is_refused(size):
    part = Subset(GPUDataset(SAMPLES, FIELDS), range(100))
    before, state = stopped(DataLoader(part, 4, True, seed=0))
    later = DataLoader(part, size, True, seed=0)
    later.load_state_dict(state)
    part.indices = range(99, -1, -1)
    with pytest.raises(DataError, match=r"changed since the state was loaded \(checksum of the subset\)"):
        list(later)
    part.indices, batches = range(100), iter(later)
    first = next(batches)
    part.indices = range(99, -1, -1)
    assert sorted(before + ids([[first], batches])) == list(range(100))


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": SubsetRandomSampler(range(99)), "seed": 0}])
def test_a_loader_that_follows_its_sampler_changes_size_only_between_epochs(options):
    loader, later = resident(batch_size=4, **options), resident(batch_size=5, **options)
    with pytest.raises(DataError, match=r"batch_size is 5 here and 4.*only if the loader plans its own order"):
        later.load_state_dict(stopped(loader)[1])
    list(loader)
    later.load_state_dict(loader.state_dict())
    assert later.state_dict()["epoch"] == loader.state_dict()["epoch"] > 0


@pytest.mark.parametrize("damage", [[], [[1]], [[1, 2, None, 2, 0, 4, None, None, False, None]], 7])
def test_damaged_earlier_runs_are_refused(damage):
    later = resident(batch_size=5, seed=0)
    later.load_state_dict(stopped(resident(batch_size=4, seed=0))[1])
    state = later.state_dict()
    state["draws"]["earlier runs"] = damage
    with pytest.raises(DataError, match="damaged"):
        later.load_state_dict(state)


STORED = json.loads(Path(__file__).with_name("states_before_elastic.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_state_of_version_1_resumes_exactly_and_on_other_ranks(sources, name):
    source, way, weighted = name.split(", ")
    job = functools.partial(Job, sources[source], weighted=weighted == "weighted")
    state, rest, following = (STORED[name][key] for key in ("state", "rest", "next"))
    batches, later = job(2, WAYS[way](2), state).run()
    assert ids(batches) == rest
    assert ids(job(2, WAYS[way](2), later).run()[0]) == following
    rest = rest[:-1] if way == "plain" else rest  # The sampler filled up the last step with the first sample.
    assert sorted(ids(job(3, WAYS[way](3), state).run()[0])) == sorted(rest)


def test_a_version_1_state_keeps_a_whole_weighted_draw_on_each_rank():
    """The state and the batches are those that 913d06f gave as rank 1 of 2."""
    settings = {"samples": 12, "sampler": "WeightedRandomSampler", "ranks": 1, "batch_size": 4, "drop_last": False}
    settings |= {"batches": 3, "seed": "6", "crop": {}}
    state = {"format": "gpuloader.DataLoader", "version": 1, "epoch": 0, "position": 1, "draws": {}}

    def resumed(state):
        loader = DataLoader(range(12), 4, sampler=WeightedRandomSampler([1, 2, 3] * 4, 12), seed=6)
        assert len(loader) == 2
        loader.load_state_dict(state)
        return loader

    with as_rank(1, 2):
        loader = resumed({**state, "settings": settings})
        assert [batch.tolist() for batch in loader] == [[5, 0, 2, 10], [11, 8, 2, 5]]
        for each in (resumed(json.loads(json.dumps(loader.state_dict()))), loader):
            assert [batch.tolist() for batch in each] == [[6, 6, 10, 5], [2, 5, 1, 4], [10, 4, 10, 1]]
