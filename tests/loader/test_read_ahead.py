"""Asking for a mapped file's pages: which are asked for, when, and that no batch or random number changes."""

import itertools
import mmap
import os

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler

from gpuloader import DataLoader, GPUDataset
from gpuloader._storage import pages
from tests.support import oracle
from tests.support.parts import saved_in_parts

pytestmark = pytest.mark.skipif(not pages.CAN_ASK, reason="needs madvise")
SAMPLES = [{"x": torch.arange(2 * (40 + n)).view(2, -1) + 1000 * n, "n": n, "text": f"t{n}"} for n in range(61)]


@pytest.fixture
def data(tmp_path):
    return GPUDataset.load(saved_in_parts(SAMPLES, tmp_path, [0, 20, 61], {}), device="cpu")


@pytest.fixture
def asked(monkeypatch):
    """The bytes in each request's spans. Every request seems to have something read."""
    found, counter = [], itertools.count()

    def note(spans):
        pairs = (pair for each in spans for pair in zip(*(array.tolist() for array in each), strict=True))
        found.append([pages.ctypes.string_at(*pair) for pair in pairs])

    monkeypatch.setattr(pages, "ask_for", note)
    monkeypatch.setattr(pages, "reads", counter.__next__)
    return found


def generator():
    return torch.Generator().manual_seed(1)


ORDERS = {
    "shuffle": lambda data: {"shuffle": True},
    "generator": lambda data: {"shuffle": True, "generator": generator()},
    "drop_last": lambda data: {"shuffle": True, "generator": generator(), "drop_last": True},
    "workers": lambda data: {"shuffle": True, "generator": generator(), "num_workers": 1},
    "replacement": lambda data: {"sampler": RandomSampler(data, True, 99, torch.default_generator)},
    "weighted": lambda data: {"sampler": WeightedRandomSampler(range(61), 70)},
    "distributed": lambda data: {"sampler": DistributedSampler(data, 2, 1)},
    "by length": lambda data: {"shuffle": True, "bucket_by": "x", "crop": {"x": 45}},
    "collate_fn": lambda data: {"shuffle": True, "collate_fn": list},
}


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("exhausts", [True, False])
@pytest.mark.parametrize("order", ORDERS)
def test_batches_states_and_random_numbers_are_those_of_data_in_memory(data, order, exhausts, cold, request):
    if cold:
        request.getfixturevalue("asked")

    def history(dataset):
        torch.manual_seed(0)
        loader, seen = DataLoader(dataset, 2, **ORDERS[order](dataset)), []
        for stop in (len(loader) - 2, len(loader) + exhausts, len(loader) - 1, 3):
            for batch in itertools.islice(loader, stop):
                own = loader.generator and loader.generator.get_state()
                seen += [batch, torch.rand(()), own, repr(loader.state_dict())]
        return seen

    oracle.assert_same(history(data), history(GPUDataset(SAMPLES, device="cpu")))


def test_each_batch_is_asked_for_before_its_turn(data, asked):
    joined = ConcatDataset([Subset(data, range(30)), GPUDataset(SAMPLES[30:], device="cpu")])
    leads = []
    for position, batch in enumerate(DataLoader(joined, 3, shuffle=True, seed=2)):
        mapped = [SAMPLES[n] for n in batch["n"].tolist() if n < 30]
        wanted = [
            each for s in mapped for each in (s["x"].numpy().tobytes(), s["text"].encode(), np.int64(s["n"]).tobytes())
        ]
        assert sorted(asked[position]) == sorted(wanted) or position == 20
        leads.append(len(asked) - position - 1)
    assert (leads[0], max(leads)) == (0, 4)


def test_a_crop_asks_for_its_windows_and_outputs_for_their_fields(data, asked, tmp_path):
    data.save(tmp_path / "one")
    data = GPUDataset.load(tmp_path / "one", outputs=["x"], device="cpu")
    batches = list(DataLoader(data, 4, shuffle=True, crop={"x": 5}, sort_within_batch="x"))
    assert asked == [[line.numpy().tobytes() for line in batch["x"].flatten(0, 1)] for batch in batches]


def test_a_sampler_of_the_users_is_not_asked_early_and_a_bad_batch_fails_in_its_turn(data, asked):
    given = []
    batches = iter(DataLoader(data, batch_sampler=(given.append(each) or each for each in ([5, 1], [99], [7, 3]))))
    assert (next(batches)["n"].tolist(), len(given), len(asked[0])) == ([5, 1], 1, 6)
    with pytest.raises(IndexError):
        next(batches)
    assert next(batches)["n"].tolist() == [7, 3]


def test_it_stops_asking_while_the_file_is_in_memory(data, asked, monkeypatch):
    monkeypatch.setattr(pages, "reads", int)
    monkeypatch.setattr(pages, "waits", int)
    loader = DataLoader(data, 1, shuffle=True)
    assert (len(list(loader)), len(list(loader)), len(asked)) == (61, 61, 4)
    monkeypatch.setattr(pages, "waits", lambda: 1)
    assert (len(list(loader)), len(asked)) == (61, 12)


def test_requests_are_whole_pages_merged_and_cut_short(monkeypatch):
    calls, page = [], mmap.PAGESIZE
    monkeypatch.setattr(pages, "_madvise", lambda address, size, advice: calls.append((address, size)))
    monkeypatch.setattr(pages, "_MOST_BYTES", 2 * page)
    pages.ask_for([(np.array([9, 1, 2, 7]) * page + 5, np.array([3 * page, page, 1, 0]))])
    assert calls == [(page, page + 6), (9 * page, 2 * page), (11 * page, page + 5)]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_cold_batches_read_little_more_than_they_deliver(tmp_path):
    GPUDataset([torch.ones(4000 + n) for n in range(2000)]).save(tmp_path / "cold")
    with (tmp_path / "cold").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    batches, before = iter(DataLoader(GPUDataset.load(tmp_path / "cold", device="cpu"), 8, shuffle=True)), pages.reads()
    delivered = sum(4 * int(batch.count_nonzero()) for batch in itertools.islice(batches, 10))
    if pages.reads() == before:
        pytest.skip("the temporary folder is not on a disk that counts reads")
    assert 512 * (pages.reads() - before) < 2 * delivered


@pytest.mark.parametrize("collate_fn", [None, len])
def test_a_batch_that_is_an_iterator_is_not_used_up(data, asked, collate_fn):
    found, wanted = (
        list(DataLoader(data, batch_sampler=map(kind, [[5, 1], [7, 3, 9]]), collate_fn=collate_fn))
        for kind in (iter, list)
    )
    oracle.assert_same(found, wanted)
