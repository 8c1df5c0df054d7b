"""Reading: kinds of source, workers, progress, errors and randomness."""

import multiprocessing
import random
import traceback
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from gpuloader import DataError, Field, GPUDataset
from tests.support import corpora, oracle

workers = pytest.mark.parametrize("num_workers", [0, 2])
DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]


class Lazy(Dataset):
    def __init__(self, get, count=50):
        self.get, self.count = get, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.get(index)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(corpora.utterances(50))


@workers
@pytest.mark.parametrize(
    "make",
    [
        tuple,
        iter,
        lambda samples: Lazy(samples.__getitem__),
        lambda samples: Lazy(samples.__getitem__, 20) + Lazy(samples[20:].__getitem__, 30),
        lambda samples: Stream(),
        lambda samples: GPUDataset(samples, device="cpu"),
    ],
    ids=["tuple", "iterator", "dataset", "joined", "iterable dataset", "resident"],
)
def test_every_kind_of_source(make, num_workers):
    samples = corpora.utterances(50)
    data = GPUDataset(make(samples), corpora.FIELDS, num_workers=num_workers)
    oracle.assert_same(data.batch(range(len(data))), corpora.collated(samples))


def test_arrays_as_sources():
    rows = torch.arange(6).view(3, 2)
    oracle.assert_same(GPUDataset(rows.numpy()).batch([2, 0]), rows[[2, 0]])
    oracle.assert_same(GPUDataset(TensorDataset(rows, rows[:, 0])).batch([1]), (rows[1:2], torch.tensor([2])))


def test_workers_read_many_chunks_in_order_in_other_processes():
    source = Lazy(lambda n: (torch.full((n % 7, 100), n), multiprocessing.parent_process() is not None), 9000)
    rows, in_worker = GPUDataset(source, num_workers=2).batch(range(9000))
    oracle.assert_same(rows, oracle.pad([source[n][0] for n in range(9000)]))
    assert in_worker.all()


def test_a_source_that_reuses_its_buffer():
    buffer = torch.zeros(2)
    assert GPUDataset(Lazy(buffer.fill_, 3)).batch(range(3)).tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_the_progress_bar_is_for_terminals_unless_asked_for(progress, shown, capsys):
    GPUDataset(range(5), progress=progress)
    assert ("Reading" in capsys.readouterr().err) == shown


def decode(index):
    if index == 17:
        raise FileNotFoundError("17.wav")
    return index


@workers
@pytest.mark.parametrize("make", [lambda: Lazy(decode), lambda: map(decode, range(50))])
def test_a_source_that_raises_keeps_its_traceback_and_gains_the_index(make, num_workers):
    with pytest.raises(FileNotFoundError) as caught:
        GPUDataset(make(), num_workers=num_workers)
    printed = "".join(traceback.format_exception(caught.value))
    assert "in decode" in printed
    assert "reading sample 17 " in printed
    assert not multiprocessing.active_children()


@workers
def test_stop_iteration_in_a_source_does_not_cut_the_data_short(num_workers):
    with pytest.raises(RuntimeError, match="StopIteration for sample 17"):
        GPUDataset(Lazy(lambda n: next(iter([n] * (n != 17)))), num_workers=num_workers)


@pytest.mark.parametrize("odd", [{"y": 1}, {"x": None}, {"x": [1]}])
def test_workers_report_bad_data_in_the_same_words_and_stop(odd):
    messages = []
    for num_workers in (0, 2):
        with pytest.raises(DataError, match="sample 3") as caught:
            GPUDataset(Lazy(lambda n: odd if n == 3 else {"x": n}), num_workers=num_workers)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert not multiprocessing.active_children()


@workers
@pytest.mark.parametrize("draw", [*DRAWS, np.random.default_rng(0).random])
def test_random_samples_are_refused_unless_allowed(draw, num_workers):
    source = Lazy(lambda n: {"id": n, "noisy": draw()})
    with pytest.raises(DataError, match=r"field 'noisy', sample 0.*transform=.*allow_random=True"):
        GPUDataset(source, num_workers=num_workers)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert len(GPUDataset(source, num_workers=num_workers, allow_random=True)) == 50


@workers
@pytest.mark.parametrize("draw", DRAWS)
def test_a_state_that_merely_moved_is_refused_and_is_put_back(draw, num_workers):
    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = [each() for each in DRAWS]
    seed()
    with pytest.raises(DataError, match="drew random numbers"):
        GPUDataset(Lazy(lambda n: n + 0 * draw()), num_workers=num_workers)
    assert [each() for each in DRAWS] == expected


@workers
def test_nans_and_fresh_objects_are_not_taken_for_randomness(num_workers):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert len(GPUDataset(Lazy(lambda n: (float("nan"), object())), num_workers=num_workers)) == 50


@workers
@pytest.mark.parametrize("nones", [1, 3, 5000])
@pytest.mark.parametrize("sample", [{"x": torch.ones(2)}, {"x": 1}, (1, "a")], ids=["arrays", "numbers", "tuple"])
def test_leading_nones_are_blamed(sample, nones, num_workers):
    samples = [None] * nones + [sample] * 2
    options = {"names": ("x", "y")} if isinstance(sample, tuple) else {"fields": {"x": Field()}}
    for source in (samples, iter(samples), Lazy(samples.__getitem__, len(samples))):
        with pytest.raises(DataError, match=f"^sample 0: it is None, but sample {nones} is a .*leave the sample out"):
            GPUDataset(source, num_workers=num_workers, **options)


@workers
def test_a_leading_none_inside_a_sample_is_blamed(num_workers):
    source = Lazy(lambda n: {"path": f"{n}.wav", "clip": {"x": torch.ones(2)} if n > 2 else None})
    with pytest.raises(DataError, match=r"field 'clip', sample 0 \(0.wav\): found None, but sample 3 has arrays"):
        GPUDataset(source, num_workers=num_workers, allow_random=True)


@workers
@pytest.mark.parametrize("samples", [[None, None], [None, None, "a", None]])
def test_nones_may_ride_along_with_other_objects(samples, num_workers):
    for source in (iter(samples), Lazy(samples.__getitem__, len(samples))):
        assert GPUDataset(source, num_workers=num_workers).batch(range(len(samples))) == samples
