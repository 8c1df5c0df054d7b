"""Several files as one dataset."""

import copy
import errno
import glob
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._kernels import executors
from gpuloader._storage import homes
from gpuloader._storage.column import Column
from gpuloader.transforms import AddNoise, Normalize
from tests.support import oracle
from tests.support.parts import FIELDS, expected, samples, saved_in_parts

SAMPLES = samples(20)
ORDER = [19, 0, 7, 3, 12, 3, 4, 8]


@pytest.fixture
def paths(tmp_path):
    return saved_in_parts(SAMPLES, tmp_path, [0, 4, 4, 5, 13, 20])


@pytest.fixture
def data(paths):
    return GPUDataset.load(paths, device="cpu")


@pytest.mark.parametrize("choice", [0, -1], ids=["fastest", "torch"])
def test_batches_are_those_of_the_samples(data, choice):
    cpu = torch.device("cpu")
    with executors.using(executors.available(cpu)[choice], cpu):
        oracle.assert_same(data.batch(ORDER), expected(SAMPLES, ORDER))
        joined = ConcatDataset([GPUDataset(SAMPLES[:2], data.fields, device="cpu"), Subset(data, ORDER)])
        oracle.assert_same(next(iter(DataLoader(joined, 10))), expected(SAMPLES, [0, 1, *ORDER]))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": {"mel": 3}},
        {"max_tokens": 40, "bucket_by": "mel"},
        {"transform": Normalize("mel")},
        {"collate_fn": list},
    ],
)
@pytest.mark.parametrize("mel", [Field(), Field(layout="packed"), Field(batch_first=False), Field(dtype=torch.float64)])
def test_loaders_give_what_one_file_gives(paths, tmp_path, options, mel, recwarn):
    GPUDataset(SAMPLES, FIELDS).save(tmp_path / "whole")
    parts, whole = (
        list(DataLoader(GPUDataset.load(each, {"mel": mel}, device="cpu"), 6, shuffle=True, seed=1, **options))
        for each in (paths, tmp_path / "whole")
    )
    oracle.assert_same(parts, whole)


def test_its_members(data, tmp_path):
    whole = GPUDataset(SAMPLES, FIELDS, device="cpu")
    oracle.assert_same([data[index] for index in range(20)], SAMPLES)
    assert data.lengths_of("mel").tolist() == [each["mel"].shape[1] for each in SAMPLES]
    assert data.values_of("text") == [each["text"] for each in SAMPLES]
    oracle.assert_same(data.values_of("vector"), torch.stack([each["vector"] for each in SAMPLES]))
    assert (data.fields, data.nbytes, repr(data.plan())) == (whole.fields, whole.nbytes, repr(whole.plan()))
    plain = torch.utils.data.DataLoader(data, batch_sampler=[ORDER], collate_fn=data.collate)
    oracle.assert_same(next(iter(plain)), expected(SAMPLES, ORDER))
    oracle.assert_same(list(GPUDataset(Subset(data, ORDER), FIELDS, device="cpu")), [SAMPLES[index] for index in ORDER])
    data.save(tmp_path / "joined"), whole.save(tmp_path / "whole")
    assert (tmp_path / "joined").read_bytes() == (tmp_path / "whole").read_bytes()


def test_map_and_write_leave_the_files_alone(data, paths):
    mapped = data.map(lambda batch: {"twice": 2 * batch["label"]})
    data.write([5], {"mel": [torch.zeros_like(SAMPLES[5]["mel"])], "text": ["new"]})
    assert (data[5]["mel"].count_nonzero(), data[5]["text"]) == (0, "new")
    oracle.assert_same(data[6], SAMPLES[6])
    oracle.assert_same(copy.deepcopy(mapped)[5], {**SAMPLES[5], "twice": 2 * SAMPLES[5]["label"]})
    oracle.assert_same(pickle.loads(pickle.dumps(data))[5], data[5])
    oracle.assert_same(GPUDataset.load(paths, device="cpu")[5], SAMPLES[5])


def test_it_pickles_as_its_paths(data, paths):
    pickled = pickle.dumps(data)
    assert SAMPLES[7]["mel"].numpy().tobytes() not in pickled
    oracle.assert_same(pickle.loads(pickled).batch(ORDER), expected(SAMPLES, ORDER))
    GPUDataset(SAMPLES[:2], FIELDS).save(paths[3])
    with pytest.raises(DataError, match="replaced"):
        pickle.loads(pickled)


def test_noise_may_be_in_parts(tmp_path):
    noise = [torch.randn(50 + 10 * n) for n in range(6)]
    parts, clean = saved_in_parts(noise, tmp_path, [0, 2, 6], {}), GPUDataset([torch.ones(30), torch.ones(70)] * 4)
    found, wanted = (
        next(iter(DataLoader(clean, 8, seed=0, transform=AddNoise(each, "data", p=1))))
        for each in (GPUDataset.load(parts), GPUDataset(noise))
    )
    oracle.assert_same(found, wanted)


def test_values_stay_in_the_files(data, paths):
    data.batch(ORDER)
    with open(paths[0], "r+b") as file:
        file.seek(file.read().index(SAMPLES[0]["mel"].numpy().tobytes()))
        file.write(np.float32(123).tobytes())
    assert data.batch([0])["mel"][0, 0, 0] == 123


def test_any_slice_of_scattered_values(monkeypatch):
    generator = np.random.default_rng(0)
    column = Column.of(torch.arange(60), torch.int64, np.array([[0], [7], [20], [0], [0], [3], [30], [0]]), (0,), None)
    for _ in range(200):
        chosen = generator.integers(8, size=generator.integers(1, 9))
        scattered, flat = column.scattered(chosen), torch.cat([column.sample(index) for index in chosen])
        start, stop = sorted(generator.integers(len(flat) + 2, size=2).tolist())
        assert torch.equal(scattered[start:stop], flat[start:stop])
    monkeypatch.setattr(homes, "_CHUNK_BYTES", 24)
    assert torch.equal(homes.copied(scattered, torch.device("cpu")), flat)


def test_a_list_keeps_its_order_and_a_glob_counts(tmp_path):
    for n in (2, 10, 1):
        GPUDataset([n]).save(tmp_path / f"a{n}")
    (tmp_path / "a3.gpuloader-unfinished").touch()
    assert GPUDataset.load(tmp_path / "a*").values_of("data").tolist() == [1, 2, 10]
    assert GPUDataset.load([tmp_path / "a10", tmp_path / "a1"]).values_of("data").tolist() == [10, 1]


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"y": torch.ones(2, 3)}, {}, r"'x', sample 2 \(in .*b\): the key is missing"),
        ({"x": torch.ones(2, 3).half()}, {}, "found float16, but sample 0 is float32"),
        ({"x": torch.ones(2)}, {}, "with 1 axes, but sample 0 has 2"),
        ({"x": torch.ones(3, 2)}, {}, r"'x', sample 2 \(in .*b\): found shape \[3, 2\].*transposed"),
        ({"x": "text"}, {}, "found a str .* but sample 0 has numbers"),
        ({"x": torch.ones(2, 3)}, {"fields": {"x": Field(home="host")}}, "home=None in one and host"),
        ({"x": torch.ones(2, 3)}, {"outputs": ["x"]}, "outputs"),
    ],
)
def test_unlike_files(tmp_path, second, options, message):
    GPUDataset([{"x": torch.ones(2, 3)}, {"x": torch.ones(2, 4)}]).save(tmp_path / "a")
    GPUDataset([second], **options).save(tmp_path / "b")
    with pytest.raises(DataError, match=message):
        GPUDataset.load([tmp_path / "a", tmp_path / "b"])


def test_missing_and_repeated_files(paths, tmp_path):
    for given, message in [
        ([], "is empty"),
        ([*paths, paths[1]], "the same file"),
        ([*paths, tmp_path / "gone"], "gone: there is no such file"),
        (tmp_path / "none*", "no such file"),
    ]:
        with pytest.raises(DataError, match=message):
            GPUDataset.load(given)


def test_a_glob_in_a_folder_whose_name_looks_like_one(tmp_path):
    for n, folder in enumerate(["run1", "run[1]"]):
        (tmp_path / folder).mkdir()
        GPUDataset([n]).save(tmp_path / folder / "a0")
    for folder in (tmp_path / "run[1]", glob.escape(str(tmp_path / "run[1]"))):
        assert GPUDataset.load(f"{folder}/a*").values_of("data").tolist() == [1]
    assert len(GPUDataset.load(tmp_path / "run*" / "a*")) == 2


def test_more_parts_than_may_be_open(paths, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("mmap.mmap", refuse)
    with pytest.raises(DataError, match=r"part0.*ulimit -n"):
        GPUDataset.load(paths)
