"""Sources that have columns give what their rows give: our own datasets, and subsets and concatenations."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from gpuloader import Field, GPUDataset
from gpuloader._ingest import cells, reader, table
from gpuloader._storage.store import Store
from tests.support import cases, corpora, processes
from tests.support.columns import assert_as_rows

Pair = collections.namedtuple("Pair", "wave words")


@dataclasses.dataclass
class Item:
    pair: Pair
    label: int


@settings(max_examples=60)
@given(cases.cases(), st.randoms(use_true_random=True))
def test_any_dataset_under_any_wrappers(case, rng):
    data = GPUDataset(case.samples, case.fields, device="cpu")
    source = Subset(data, range(len(data)))
    for _ in range(rng.randrange(4)):
        if rng.random() < 0.5:
            source = Subset(source, [rng.randrange(-len(source), len(source)) for _ in range(rng.randint(1, 70))])
        else:
            source = ConcatDataset([source, Subset(data, []), data])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "MAX_BYTES", rng.choice([1, 300, 1 << 20]))
        patch.setattr(cells, "PASSES", 3)
        assert_as_rows(source, data.fields, device="cpu")


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: torch.arange(n * 700.0),
        lambda n: [np.ones((2, n), "float16"), f"{n}.wav"],
        lambda n: Item(Pair(torch.ones(n, dtype=torch.bfloat16), ["a"] * n), n),
        lambda n: collections.OrderedDict(a={"b": [0.5] * n, "c": None}, empty={}, none=[]),
    ],
)
def test_containers_are_kept_and_no_sample_is_read_but_the_first(sample, monkeypatch):
    data = GPUDataset([sample(n) for n in range(1, 9)] + [sample(0)], device="cpu")
    source = Subset(data + data, torch.randperm(18).repeat(20))
    assert "samples" in assert_as_rows(source, device="cpu")
    read, real = [], Store.sample
    monkeypatch.setattr(Store, "sample", lambda self, index: read.append(index) or real(self, index))
    GPUDataset(source, allow_random=True, num_workers=2)
    assert len(read) == 1


@pytest.mark.parametrize("order", [range(6), [0, 3, 1, 4, 2, 5] * 20])
@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"x": np.ones(2, "int8"), "path": "b.wav"}, "(b.wav): found int8"),
        ({"x": np.ones((2, 2)), "path": "b.wav"}, "(b.wav): found shape [2, 2]"),
        ({"x": "text", "path": "b.wav"}, "(b.wav): found a str"),
        ({"y": 1, "path": "b.wav"}, "(b.wav): the key is missing"),
        ({"x": {"y": np.ones(2)}, "path": "b.wav"}, "(b.wav): found a dict of arrays"),
    ],
)
def test_unlike_parts_are_refused_in_the_same_words(other, words, order):
    source = Subset(GPUDataset([{"x": np.ones(2), "path": "a.wav"}] * 3) + GPUDataset([other] * 3), order)
    assert words in assert_as_rows(source, allow_random=True)["error"][1]


def test_pcm_and_loaded_files_are_read_as_delivered(tmp_path):
    samples = [{"wave": torch.rand(n) - 0.5, "id": f"u{n}"} for n in range(9)]
    GPUDataset(samples, {"wave": Field(storage_dtype=torch.int16)}).save(tmp_path / "a.safetensors")
    data = GPUDataset.load(tmp_path / "a.safetensors")
    assert "samples" in assert_as_rows(Subset(data, np.array([8, 0, 3])), data.fields)


def test_a_subclass_that_fetches_in_its_own_way_is_asked():
    class Doubled(GPUDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    class Reversed(Subset):
        def __getitem__(self, index):
            return super().__getitem__(-1 - index)

        __getitems__ = None

    assert GPUDataset(Doubled([1, 2]) + GPUDataset([5])).batch([0, 1, 2]).tolist() == [2, 4, 5]
    assert GPUDataset(Reversed(GPUDataset([1, 2, 3]), [0, 1])).batch([0, 1]).tolist() == [2, 1]


@pytest.mark.parametrize("indices", [[0, 10], [0, -11], [0, 1.0], [[0, 1]], np.array([0.0]), [2**70]])
def test_bad_indices_fail_as_they_do_by_rows(indices):
    assert "error" in assert_as_rows(Subset(corpora.resident(), indices), allow_random=True)


def test_a_closed_source_says_so():
    data = corpora.resident()
    data.close()
    with pytest.raises(RuntimeError, match="is closed"):
        GPUDataset(data)


def test_progress_shows_and_ctrl_c_is_heard_between_chunks(capsys, monkeypatch):
    def update(bar, count):
        counts.append(count)
        if len(counts) == 2:
            raise KeyboardInterrupt

    data, counts = corpora.resident(), []
    monkeypatch.setattr(table, "MAX_SAMPLES", 3)
    monkeypatch.setattr(reader.tqdm, "update", update)
    with pytest.raises(KeyboardInterrupt):
        GPUDataset(Subset(data, range(10)), progress=True)
    assert counts == [3, 3]
    assert "0/10" in capsys.readouterr().err


def test_no_library_is_imported_and_a_module_of_the_same_name_is_not_taken_for_one():
    processes.script(
        """
        import sys, types, gpuloader
        class Dataset(list): pass
        sys.modules["datasets"] = types.SimpleNamespace(Dataset=Dataset)
        data = gpuloader.GPUDataset(Dataset([1, 2]))
        assert len(gpuloader.GPUDataset(data + data)) == 4
        assert not {"pyarrow", "pandas"} & set(sys.modules)
        """
    )
