"""`load(shard=True)`, with every rank's loader in this process."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DistributedSampler, Subset

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader._order.draw import even_shares
from tests.loader.test_resume import check_every_stop
from tests.support import oracle
from tests.support.parts import FIELDS, expected, samples, saved_in_parts

COUNT = 43
SAMPLES = samples(COUNT)
WAYS = {
    "plain": {"batch_size": 7},
    "seed": {"batch_size": 4, "seed": 3},
    "bucket_by": {"batch_size": 3, "bucket_by": "mel"},
    "max_tokens": {"max_tokens": 30, "bucket_by": "mel"},
    "num_shapes": {"batch_size": 3, "num_shapes": 3, "bucket_by": "mel"},
    "rows": {"batch_size": 2, "row_length": 16, "bucket_by": "mel"},
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return saved_in_parts(SAMPLES, tmp_path_factory.mktemp("parts"), [0, 9, COUNT])


@pytest.fixture
def load(paths):
    return lambda **options: GPUDataset.load(paths, **{"shard": True, "device": "cpu", **options})


def loader_of(data, rank=1, ranks=3, shuffle=True, **options):
    return DataLoader(data, sampler=DistributedSampler(data, ranks, rank, shuffle), **options)


def labels(batches):
    return [label for batch in batches for label in batch["label"].tolist()]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_shares_are_random_and_even(ranks):
    generator = np.random.default_rng(0)
    for lengths in (generator.lognormal(5, 1, 1001).astype(np.int64), np.full(1001, 7), np.arange(1001)):
        shares = even_shares(lengths, ranks)
        assert sorted(np.concatenate(shares)) == list(range(1001))
        assert np.ptp([len(each) for each in shares]) <= 1
        assert np.ptp([lengths[each].sum() for each in shares]) <= lengths.max()
        assert all(abs(each.mean() - 500) < 100 and len(set(each % ranks)) == ranks for each in shares)


def test_shares_stay_as_released():
    assert [each.tolist() for each in even_shares(np.array([5, 3, 3, 9, 1, 3, 7]), 3)] == [[1, 4, 6], [3, 5], [0, 2]]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("way", WAYS)
def test_ranks_take_equal_steps_over_fixed_shares(load, way, ranks, shuffle):
    loaders = [loader_of(load(), rank, ranks, shuffle, **WAYS[way]) for rank in range(ranks)]
    epochs = []
    for epoch in range(2):
        for loader in loaders:
            loader.set_epoch(epoch)
        batches = [list(loader) for loader in loaders]
        assert len({*map(len, batches), *map(len, loaders)}) == 1
        epochs.append([labels(each) for each in batches])
        assert sorted(itertools.chain(*epochs[-1])) == list(range(COUNT))
        for batch in itertools.chain(*batches):
            wanted = expected(SAMPLES, batch["label"].tolist())
            if way == "rows":
                steps = batch["mel"].movedim(1, 0)[:, batch["mel_segments"] > 0]
                oracle.assert_same(steps, oracle.pack([SAMPLES[at]["mel"] for at in batch["label"]], 1))
                assert len(batch["mel"]) <= 2
            elif way != "num_shapes":
                oracle.assert_same(batch, wanted)
            assert way != "max_tokens" or batch["mel"][:, 0].numel() <= 30
    assert list(map(sorted, epochs[0])) == list(map(sorted, epochs[1]))
    assert (epochs[0] != epochs[1]) == shuffle
    assert len({repr(loader.state_dict()) for loader in loaders}) == 1


@pytest.mark.parametrize("way", WAYS)
def test_drop_last_gives_equal_steps_and_no_repeat(load, way):
    batches = [list(loader_of(load(), rank, drop_last=True, **WAYS[way])) for rank in range(3)]
    assert len(set(map(len, batches))) == 1
    seen = labels(itertools.chain(*batches))
    assert COUNT // 2 < len(seen) == len(set(seen))
    if way != "max_tokens":
        assert {len(batch["mel"]) for batch in itertools.chain(*batches)} == {WAYS[way]["batch_size"]}


def test_batches_of_one_repeat_a_sample_unless_the_sampler_drops(load):
    for drop_last, count, distinct in [(False, 15, COUNT), (True, 14, 42)]:
        samplers = (DistributedSampler(range(COUNT), 3, rank, drop_last=drop_last) for rank in range(3))
        seen = [labels(DataLoader(load(), sampler=sampler)) for sampler in samplers]
        assert (set(map(len, seen)), len(set(itertools.chain(*seen)))) == ({count}, distinct)


@pytest.mark.parametrize("way", WAYS)
def test_it_resumes_from_every_position(load, way):
    options = WAYS[way] if way in ("plain", "rows") else {**WAYS[way], "crop": {"mel": 6}}
    check_every_stop(lambda: loader_of(load(), **options), later_epochs_repeat=way != "plain")


def test_states_are_not_taken_across_sharding(load):
    for saved, loaded in itertools.permutations([loader_of(load(shard=each), batch_size=4) for each in (True, False)]):
        with pytest.raises(DataError, match="with shard=True"):
            loaded.load_state_dict(saved.state_dict())


def test_without_a_distributed_sampler_nothing_changes(load):
    for make in (lambda data: DataLoader(data, 5, True, seed=1), lambda data: loader_of(data, 0, 1, batch_size=5)):
        oracle.assert_same(list(make(load())), list(make(load(shard=False))))


@pytest.mark.parametrize("collates", [False, True])
def test_indices_stay_global_and_every_sample_is_served(load, collates):
    data = load(outputs=["label", "sample_index"])
    own = labels(loader_of(load(), batch_size=4))
    for batch in loader_of(data, batch_size=4, collate_fn=list if collates else None):
        if collates:
            oracle.assert_same(batch, [SAMPLES[each["label"]] for each in batch])
        else:
            assert batch["sample_index"].tolist() == batch["label"].tolist()
    assert data.plan().places[0].nbytes == sum(SAMPLES[index]["mel"].nbytes for index in own)
    assert data.batch(range(COUNT))["label"].tolist() == list(range(len(data)))
    oracle.assert_same([data[index] for index in range(COUNT)], SAMPLES)


def test_subsets_and_concatenations_are_shared_out_as_they_are_now(load):
    seen = [[], []]
    for rank in range(3):
        subset = Subset(load(), range(10))
        loader = loader_of(ConcatDataset([Subset(load(), [42, 42, 40]), subset]), rank, batch_size=2)
        seen[0] += labels(loader)
        subset.indices = range(20, 30)
        seen[1] += labels(loader)
    assert list(map(sorted, seen)) == [[*range(first, first + 10), 40, 42, 42] for first in (0, 20)]


def test_writes_maps_copies_and_closing_reach_the_share(load):
    data, changed = load(), copy.deepcopy(SAMPLES)
    loader = loader_of(data, batch_size=4)
    first = labels(loader)
    assert labels(pickle.loads(pickle.dumps(loader))) == first
    assert labels(loader_of(data.map(lambda batch: {"twice": 2 * batch["label"]}), batch_size=4)) == first
    for sample in changed[::2]:
        sample.update(mel=-sample["mel"], vector=sample["vector"] + 1, text="new")
    new = expected(changed, range(0, COUNT, 2))
    data.write(range(0, COUNT, 2), {name: new[name] for name in ("mel", "vector", "text")})
    for batch in (*loader, *copy.deepcopy(loader), *loader_of(data, 2, batch_size=4), data.batch(range(COUNT))):
        oracle.assert_same(batch, expected(changed, batch["label"].tolist()))
    data.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(iter(loader))


def test_what_cannot_keep_to_a_share_is_refused(load, paths):
    class Own(DistributedSampler):
        pass

    class Changing(GPUDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)

    joined = ConcatDataset([load(), GPUDataset(SAMPLES, FIELDS, device="cpu")])
    lists = BatchSampler(DistributedSampler(range(COUNT), 2, 0), 4, False)
    for make, message in [
        (lambda: DataLoader(load(), sampler=Own(range(COUNT), 2, 0)), "cannot follow a Own"),
        (lambda: loader_of(load(), batch_size=None), "Give a batch_size"),
        (lambda: DataLoader(load(), None, sampler=lists), "cannot follow a BatchSampler"),
        (lambda: loader_of(joined), "all have it"),
        (lambda: loader_of(Changing.load(paths, shard=True)), "__getitem__"),
        (lambda: loader_of(Subset(load(), [1, 2])), "2 samples cannot be shared among 3"),
        (lambda: len(DataLoader(load(), sampler=DistributedSampler(range(9), 2, 0))), "made for 9 samples"),
        (lambda: load(shard=torch.tensor(1)), "True or False"),
    ]:
        with pytest.raises(DataError, match=message):
            make()


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 3), (2, 4), (3, 2), (3, 3)])
def test_few_shapes_with_drop_last_shut_no_sample_out_for_good(load, ranks, batch_size):
    seen = set()
    for rank in range(ranks):
        loader = loader_of(load(), rank, ranks, batch_size=batch_size, bucket_by="mel", num_shapes=8, drop_last=True)
        seen.update(labels(batch for _ in range(20) for batch in loader))
    assert len(seen) == COUNT


def test_a_mapped_dataset_that_gave_a_batch_stays_in_its_files(load):
    data = load().map(lambda batch: {"twice": 2 * batch["label"]})
    data.batch([0])
    before = data._store.column("mel").values
    loader_of(data)
    assert data._store.column("mel").values is before
