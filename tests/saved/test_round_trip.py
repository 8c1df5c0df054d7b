"""What is saved is what is loaded."""

import collections
import copy
import dataclasses
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._ingest import table
from gpuloader._saved import objects, saving
from gpuloader._schema import spec
from gpuloader.sources import read
from tests.saved.files import FIELDS, Parts, assert_alike, everything, samples
from tests.support import oracle

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64]
DTYPES += [torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e5m2fnuz]
TEXT = st.text(st.characters(), max_size=4) | st.just("\udcff\ud83d\ude00")
JSON = st.recursive(
    TEXT | st.none(),
    lambda inner: st.lists(inner, min_size=1, max_size=2) | st.dictionaries(TEXT, inner | st.integers(), max_size=2),
    max_leaves=3,
)
KEYS = st.text('ab/ö"', min_size=1, max_size=2) | st.integers(0, 3)
TREES = st.recursive(
    st.just("leaf"),
    lambda inner: st.dictionaries(KEYS, inner, min_size=1, max_size=3) | st.tuples(inner, inner),
    max_leaves=5,
)


def draw_column(draw, tree, name, count, fields):
    """Each sample's value at this place in the tree."""
    if tree != "leaf":
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        columns = [draw_column(draw, each, f"{name}.{key}".lstrip("."), count, fields) for key, each in items]
        rows = zip(*columns, strict=True)
        return [dict(zip(tree, row, strict=True)) if isinstance(tree, dict) else row for row in rows]
    if name and draw(st.integers(0, 3)) == 3:
        return [draw(TEXT), *(draw(JSON | st.just(Path("a/b"))) for _ in range(count - 1))]
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 3), max_size=3))
    axes = draw(st.lists(st.sampled_from(range(len(shape))), max_size=2, unique=True)) if shape else []
    if axes:
        options = draw(st.sampled_from([{}, {"pad_value": 1, "pad_side": "left"}, {"pad_to_multiple": 2}]))
        fields[name or "data"] = Field(axis=tuple(axes) if len(axes) == 2 else axes[0], **options)
    shapes = [[draw(st.integers(0, 4)) if at in axes else n for at, n in enumerate(shape)] for _ in range(count)]
    bits = [torch.randint(2 if dtype == torch.bool else 256, (int(np.prod(each)) * 16 + 16,)).byte() for each in shapes]
    return [raw.view(dtype)[: int(np.prod(each))].view(each) for raw, each in zip(bits, shapes, strict=True)]


@settings(max_examples=150)
@given(st.data(), TREES, st.integers(1, 4))
def test_any_dataset(tmp_path_factory, data, tree, count):
    fields, path = {}, tmp_path_factory.getbasetemp() / "any.safetensors"
    original = GPUDataset(draw_column(data.draw, tree, "", count, fields), fields, device="cpu")
    original.save(path)
    assert_alike(GPUDataset.load(path, device="cpu"), original)
    with pytest.importorskip("safetensors").safe_open(path, "pt") as file:
        assert file.metadata()["gpuloader_version"] == "3"


def test_a_field_stays_independent(tmp_path):
    samples = [{"x": [1] * n, "y": [2] * n} for n in (1, 2)]
    GPUDataset(samples, {"x": Field(pad_side="left"), "y": Field(aligned_with=False)}).save(tmp_path / "data")
    assert GPUDataset.load(tmp_path / "data").batch([0, 1]).y.tolist() == [[2, 0], [2, 2]]


def test_a_file_of_version_1_is_still_read():
    loaded = GPUDataset.load(Path(__file__).with_name("version1.safetensors"), device="cpu")
    oracle.assert_same([loaded[index] for index in range(3)], samples())
    assert_alike(loaded, everything())


def test_a_file_of_version_2_is_still_read():
    """It has 16-bit audio and renamed outputs, which that version added."""
    batch = GPUDataset.load(Path(__file__).with_name("version2.safetensors"), device="cpu").batch([0, 1])
    oracle.assert_same(batch, {"x": torch.tensor([[0.5, 0], [0.5, -0.25]]), "labels": torch.tensor([1, 2])})


def test_the_safetensors_library_reads_the_tensors(path):
    tensors = pytest.importorskip("safetensors.torch").load_file(path)
    assert tensors["audio/values"].tolist() == [0, 1, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5]
    assert tensors["audio/offsets"].tolist() == [0, 2, 6, 12]
    assert bytes(tensors["path/values"].tolist()) == b"1.npy2.npy3.npy"


def test_saving_a_loaded_dataset_over_itself_gives_the_same_bytes(path, monkeypatch):
    monkeypatch.setattr(saving.container, "BLOCK_BYTES", 16)
    before, loaded = path.read_bytes(), GPUDataset.load(path, device="cpu").upload()
    loaded.save(path)
    assert path.read_bytes() == before
    assert_alike(loaded, everything())


def test_names_and_outputs_are_kept_and_outputs_can_be_replaced(path):
    GPUDataset([([1, 2], 0), ([3], 1)], names=("x", "y"), outputs=(1, "x_lengths"), device="cpu").save(path)
    assert [each.tolist() for each in GPUDataset.load(path, device="cpu").batch([0, 1])] == [[0, 1], [2, 1]]
    assert GPUDataset.load(path, outputs=["x"], device="cpu").batch([0, 1]).x.tolist() == [[1, 2], [3, 0]]
    with pytest.raises(DataError, match="Leave names out"):
        GPUDataset.load(path, names=("a", "b"))


def test_classes_come_back_as_plain_containers(path):
    pair, record = collections.namedtuple("Pair", "x y"), dataclasses.make_dataclass("Record", ["pair"])
    GPUDataset([record(pair(1, "a"))], device="cpu").save(path)
    loaded = GPUDataset.load(path, device="cpu")
    assert loaded[0] == {"pair": (1, "a")}
    assert loaded.batch([0]).pair.y == ["a"]


def test_an_empty_dataset(path):
    GPUDataset([]).save(path)
    assert list(DataLoader(GPUDataset.load(path, FIELDS), batch_size=2)) == []


def test_a_field_held_because_the_source_mixed_devices_stays_held(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "gpuloader._ingest.checks.default_targets",
            lambda origins, device: {"x": spec.Target(device), "y": spec.HELD},
        )
        GPUDataset([{"x": 1, "y": 2}], device="cpu").save(path)
    moved = GPUDataset.load(path, device="cpu").batch([0]).to("meta")
    assert (moved.x.device.type, moved.y.device.type) == ("meta", "cpu")


@pytest.mark.parametrize(
    ("name", "override", "result"),
    [
        ("mel", Field(pad_value=7), dataclasses.replace(FIELDS["mel"], pad_value=7)),
        ("mel", Field(dtype=torch.float64), dataclasses.replace(FIELDS["mel"], dtype=torch.float64)),
        ("mel", Field(dtype=torch.int8, pad_value=0), None),
        ("mel", Field(pad_to=5), dataclasses.replace(FIELDS["mel"], pad_to=5, pad_to_multiple=None)),
        ("audio", Field(storage_dtype=torch.int8), dataclasses.replace(FIELDS["audio"], storage_dtype=torch.int8)),
        ("target.ids", Field(layout="packed"), Field(layout="packed", lengths="n")),
        ("speaker", Field(dtype=torch.float32), Field(device="cpu", dtype=torch.float32)),
        ("pair.0", Field(pad_to=3), Field(pad_to=3)),
    ],
)
def test_fields_override_option_by_option(path, monkeypatch, name, override, result):
    monkeypatch.setattr(table, "MAX_BYTES", 16)
    if result is None:
        with pytest.raises(DataError, match=r"field 'mel', sample 0 \(1.npy\): the value 0.25 does not fit dtype"):
            GPUDataset.load(path, {name: override})
        return
    loaded = GPUDataset.load(path, {name: override}, device="cpu")
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_alike(each, GPUDataset(samples(), {**FIELDS, name: result}, device="cpu"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mell": Field()}, "Did you mean 'mel'"),
        ({"mel": Field(pad_to=2)}, r"sample 2 \(3.npy\): its length 3 exceeds pad_to=2"),
        ({"mel": Field(axis=0)}, r"field 'mel', sample 1 \(2.npy\): found shape"),
        ({"audio": Field(aligned_with="mel", rate=1)}, "its length is 2, but 'mel' has 1"),
        ({"audio": Field(aligned_with="path")}, "'path' holds objects"),
        ({"speaker": Field(storage_dtype=torch.float16)}, "cannot have storage_dtype"),
        ({"speaker": Field(mask=True)}, "one number for each sample"),
    ],
)
def test_overrides_that_do_not_fit(path, fields, message):
    with pytest.raises(DataError, match=f"data.safetensors: .*{message}"):
        GPUDataset.load(path, fields)


def test_narrow_storage_does_not_let_negatives_become_unsigned(path):
    GPUDataset([[1, 2], [3, 4, -1]], {"data": Field(storage_dtype=torch.int8)}).save(path)
    with pytest.raises(DataError, match="sample 1: the value -1 does not fit"):
        GPUDataset.load(path, {"data": Field(dtype=torch.uint32)})


@pytest.mark.parametrize("value", [b"x", ["a", ("b",)], {1: "a"}, ["a", float("nan")], [Path("a")], object()])
def test_an_object_that_would_not_come_back_equal_is_refused(path, value):
    data = GPUDataset([{"note": None, "path": "a.npy"}, {"note": value, "path": "b.npy"}])
    with pytest.raises(DataError, match=r"data.safetensors: field 'note', sample 1 \(b.npy\).*text, paths or JSON"):
        data.save(path)


def test_loading_decodes_no_object(path, monkeypatch):
    monkeypatch.delattr(objects.Decoder, "__getitem__")
    assert len(GPUDataset.load(path)) == 3


def test_it_pickles_as_its_path_and_refuses_a_file_that_was_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = GPUDataset([{"x": np.ones(n), "text": "a" * n} for n in (10_000, 20_000)], device="cpu")
    original.save("data")
    loaded = GPUDataset.load("data", device="cpu")
    pickled = pickle.dumps(loaded.upload())
    assert len(pickled) < 5000
    monkeypatch.chdir(tmp_path.parent)
    original.save(tmp_path / "data")  # As another rank might.
    assert_alike(pickle.loads(pickled), original)
    assert_alike(copy.deepcopy(loaded), original)

    changed = Parts(tmp_path / "data")
    changed.put("x/values", 0, 1)
    changed.write(tmp_path / "data")
    with pytest.raises(DataError, match="data: it was replaced"):
        pickle.loads(pickled)
    assert_alike(loaded, original)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_are_shared_and_closing_unmaps_them(path):
    def maps():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[1] for line in lines if line.endswith(os.path.realpath(path))]

    loaded = GPUDataset.load(path, device="cpu")
    again = pickle.loads(pickle.dumps(loaded))
    assert maps() == ["r--s", "r--s"]
    batch = again.batch([2])
    batch.audio.add_(1)
    again.close()
    assert maps() == ["r--s"]
    with pytest.raises(RuntimeError, match="closed"):
        pickle.loads(pickle.dumps(again)).batch([0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_memory(path):
    GPUDataset([np.ones(n, np.uint8) for n in (2, 1)]).save(path)
    parts, size = Parts(path), 2**40
    parts.put("data/offsets", 2, size)
    parts.header["data/values"].update(shape=[size], data_offsets=[24, 24 + size])
    os.truncate(parts.write(path), path.stat().st_size + size - 3)
    loaded = GPUDataset.load(path, device="cpu")
    path.unlink()
    assert loaded.lengths_of("data").tolist() == [2, size - 2]
    assert loaded.batch([0]).tolist() == [[1, 1]]


def test_read_points_to_load(path):
    with pytest.raises(DataError, match=r"use GPUDataset\.load"):
        read(path.rename(path.with_suffix(".bin")))
