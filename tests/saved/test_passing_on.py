"""Values that fail their checksum are never copied to where they would pass for sound."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from gpuloader import DataError, Field, GPUDataset
from gpuloader._saved import loading, packing

DAMAGE = {"x": (np.float32(3).tobytes() * 4, np.float32(7).tobytes() * 4), "text": (b"hello", b"jello")}
COPIES = {
    "save": lambda data, name: data.save("new"),
    "map": lambda data, name: data.map(lambda batch: {"copy": batch[name]}, drop=["x"]),
    "dataset": lambda data, name: GPUDataset(data).save("new"),
    "join": lambda data, name: GPUDataset(ConcatDataset([Subset(data, [0]), data])),
    "list": lambda data, name: GPUDataset(list(data)),
    "values_of": lambda data, name: data.values_of(name),
    "write": lambda data, name: data.write([1], {name: data.batch([0])[name]}),
    "pickle after a write": lambda data, name: (data.write([0], {"n": torch.tensor([5])}), pickle.dumps(data)),
}


@pytest.fixture(params=DAMAGE)
def name(request, tmp_path, monkeypatch):
    """The field that is damaged in part-1. part-0 is sound."""
    monkeypatch.chdir(tmp_path)
    for part in ("part-0", "part-1"):
        GPUDataset([{"x": torch.full((4,), 3.0), "text": "hello", "n": 0}] * 2).save(part)
    (tmp_path / "part-1").write_bytes((tmp_path / "part-1").read_bytes().replace(*DAMAGE[request.param], 1))
    return request.param


def refusal(name):
    return pytest.raises(DataError, match=f"^part-1: it is damaged: '{name}/values' does not match its checksum")


def test_a_small_file_is_verified_when_it_is_loaded(name):
    with refusal(name):
        GPUDataset.load("part-1")


@pytest.mark.parametrize("path", ["part-1", "part-*"])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_large_file_is_verified_before_it_is_copied(name, path, copy, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "_VERIFIED_AT_ONCE", 0)
    data = GPUDataset.load(path, device="cpu")
    with refusal(name):
        copy(data, name)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["x"], indirect=True)
@pytest.mark.parametrize("field", [Field(storage_dtype=torch.float16), Field(axis=0), Field(dtype=torch.float64)])
def test_options_do_not_hide_damage(name, field, monkeypatch):
    monkeypatch.setattr(loading, "_VERIFIED_AT_ONCE", 0)
    with refusal(name):
        GPUDataset.load("part-1", {"x": field}).save("new")


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.data[index]


BUILDS = {
    "generator": lambda data: GPUDataset(data[i] for i in [0]),
    "batches": lambda data: GPUDataset({"x": data.batch([i])["x"][0]} for i in [0]),
    "wrapper": lambda data: GPUDataset(Wrapper(data)),
    "workers": lambda data: GPUDataset(Wrapper(data), num_workers=1),
    "stack": lambda data: GPUDataset(StackDataset(a=Subset(data, [0]))),
    "pack": lambda data: packing.pack(Wrapper(data), "new", {}, overwrite=False),
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_large_file_is_verified_when_a_build_reads_it_but_not_for_one_sample(name, build, monkeypatch):
    monkeypatch.setattr(loading, "_VERIFIED_AT_ONCE", 0)
    data = GPUDataset.load("part-1", device="cpu")
    assert data[1]["text"] == "hello"
    with pytest.raises(DataError, match=f"part-1: it is damaged: '{name}/values'"):
        build(data)
    assert data[0]["n"] == 0
