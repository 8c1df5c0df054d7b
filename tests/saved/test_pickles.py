"""Pickles made by 0.1.0 load whole, and new ones depend on nothing private."""

import copy
import io
import pickle
import pickletools
import re
import shutil
import zipfile

import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader

from gpuloader import Batch, DataError, DataLoader, Field, GPUDataset, TupleBatch
from gpuloader._batch import tensors_in
from gpuloader._saved import pickling
from gpuloader.transforms import Normalize
from tests.saved import files
from tests.saved.make_pickles import ARCHIVE, MAKERS, NESTED, SPEECH, SPEECH_FIELDS, TUPLES, Pair, Tagged

PUBLIC = {"GPUDataset", "GPUDataset._restore", "Field", "Batch", "TupleBatch"}


@pytest.fixture(autouse=True)
def beside_the_saved_file(monkeypatch):
    monkeypatch.chdir(ARCHIVE.parent)


def old(name, suffix="pickle"):
    with zipfile.ZipFile(ARCHIVE) as archive:
        contents = archive.read(f"{name}.{suffix}")
    if b"numpy._core" in contents:
        pytest.importorskip("numpy._core", reason="numpy before 1.26 cannot read what numpy 2 pickled")
    return pickle.loads(contents) if suffix == "pickle" else torch.load(io.BytesIO(contents), weights_only=False)


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


ROUTES = {
    "0.1.0's pickle": old,
    "0.1.0's torch.save": lambda name: old(name, "pt"),
    "0.1.0's, pickled again": lambda name: pickle.loads(pickle.dumps(old(name))),
    "0.1.0's, copied": lambda name: copy.deepcopy(old(name)),
    "pickle": lambda name: pickle.loads(pickle.dumps(MAKERS[name](), pickle.HIGHEST_PROTOCOL)),
    "torch.save": lambda name: through_torch(MAKERS[name]()),
    "deepcopy": lambda name: copy.deepcopy(MAKERS[name]()),
}


@pytest.fixture(params=ROUTES)
def restored(request):
    return ROUTES[request.param]


def same(found, expected):
    """Exactly, in nested containers of any class."""
    if isinstance(expected, dict):
        assert set(found.keys()) == set(expected)
        for key, value in expected.items():
            same(found[key], value)
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert found == expected


def padded(tensors, value=0, left=False):
    shape = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    out = torch.full((len(tensors), *shape), value, dtype=tensors[0].dtype)
    for row, tensor in zip(out, tensors, strict=True):
        row[tuple(slice(-size, None) if left else slice(size) for size in tensor.shape)] = tensor
    return out


def lengths(tensors, axis=0):
    return torch.tensor([tensor.shape[axis] for tensor in tensors])


def speech_batch(indices):
    mels, speakers, texts = zip(*(SPEECH[index].values() for index in indices), strict=True)
    return {
        "mel": padded(mels, -1),
        "mel_lengths": lengths(mels, 1),
        "speaker": torch.stack(speakers),
        "text": [*texts],
    }


def tuples_batch(indices):
    xs, grids, ys = zip(*(TUPLES[index] for index in indices), strict=True)
    return torch.stack(ys), padded(xs, left=True), lengths(xs), padded(grids), torch.tensor(indices)


def nested_batch(indices):
    mels = [NESTED[index]["target"]["mel"] for index in indices]
    ids, weights = zip(*(NESTED[index]["pair"] for index in indices), strict=True)
    target = {"mel": padded(mels), "mel_lengths": lengths(mels)}
    return {"target": target, "pair": (padded(ids), torch.stack(weights)), "pair.ids_lengths": lengths(ids)}


EXPECTED = {
    **dict.fromkeys(("speech", "used", "subclass"), (SPEECH, speech_batch)),
    "tuples": (TUPLES, tuples_batch),
    "nested": (NESTED, nested_batch),
}


def held(batch):
    moved = batch.to("meta")
    return {name for name in moved.keys() if getattr(moved[name], "is_cpu", False)}  # noqa: SIM118


@pytest.mark.parametrize("name", EXPECTED)
def test_a_dataset_gives_its_samples_and_batches(restored, name, tmp_path):
    data, fresh, (samples, batch_of) = restored(name), MAKERS[name](), EXPECTED[name]
    same(tuple(data[index] for index in range(len(data))), tuple(samples))
    same(data.batch([2, 0]), batch_of([2, 0]))
    for loader in (DataLoader(data, 3), TorchLoader(data, 3, collate_fn=data.collate)):
        same(tuple(loader), (batch_of([0, 1, 2]), batch_of([3])))
    assert (data.fields, data.nbytes, str(data.plan())) == (fresh.fields, fresh.nbytes, str(fresh.upload().plan()))
    assert held(data.batch([0])) == held(fresh.batch([0]))
    data.save(tmp_path / "restored")
    fresh.save(tmp_path / "fresh")
    assert (tmp_path / "restored").read_bytes() == (tmp_path / "fresh").read_bytes()


def test_the_users_own_classes_and_attributes_stay(restored):
    data = restored("subclass")
    assert (type(data), data.tag) == (Tagged, "train")
    assert type(restored("nested")[0]["pair"]) is Pair


def test_a_closed_dataset_stays_closed(restored):
    data = restored("closed")
    assert repr(data) == "GPUDataset(4 samples, fields ['mel', 'speaker', 'text'], closed)"
    with pytest.raises(RuntimeError, match="is closed"):
        data.batch([0])


def test_an_empty_dataset_keeps_its_fields(restored):
    data = restored("empty")
    assert (len(data), data.fields, list(DataLoader(data, 2))) == (0, SPEECH_FIELDS, [])


def test_subsets_and_concatenations_still_share_their_dataset(restored):
    data = restored("combined")
    assert data.datasets[0].dataset is data.datasets[1]
    same(tuple(DataLoader(data, 3)), (speech_batch([2, 0, 0]), speech_batch([1, 2, 3])))


def test_a_loaded_dataset_maps_its_file_again_and_keeps_its_overrides(restored):
    data, samples = restored("loaded"), files.samples()
    same(tuple(data[index] for index in range(len(data))), tuple(samples))
    assert data.batch([0, 1])["audio"][:, :4].tolist() == [[0, 1, 7, 7], [0, 1, 2, 3]]
    assert b"version1.safetensors" in pickle.dumps(data)


def test_an_old_loaded_dataset_refuses_a_file_that_was_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ARCHIVE.with_name("version1.safetensors"), tmp_path)
    assert len(old("loaded")) == 3
    MAKERS["speech"]().save("version1.safetensors")
    with pytest.raises(DataError, match="it was replaced"):
        old("loaded")


@pytest.mark.parametrize(
    ("name", "kind", "staying"),
    [
        ("speech", Batch, {"mel_lengths", "speaker"}),
        ("tuples", TupleBatch, {"y", "x_lengths", "sample_index"}),
        ("nested", Batch, {"pair.ids_lengths"}),
    ],
)
def test_a_batch_keeps_its_values_and_its_held_fields(restored, name, kind, staying):
    batch = restored(f"{name} batch")
    same(batch, EXPECTED[name][1]([2, 0]))
    assert (isinstance(batch, kind), batch.batch_size, held(batch)) == (True, 2, staying)
    new = MAKERS[f"{name} batch"]()
    assert list(batch.keys()) == list(new.keys())
    normalize = Normalize({"speech": "mel", "tuples": "x", "nested": "target.mel"}[name])
    torch.testing.assert_close(tensors_in(normalize(batch)), tensors_in(normalize(new)))


def test_a_batch_of_version_1_still_knows_its_lengths():
    values = {"x": torch.tensor([[9.0, 1, 3], [1, 2, 3]]).T, "n": torch.tensor([2, 0])}
    batch = Batch.__new__(Batch)
    layouts = [("x", 1, 0, True, "n", 0)]
    batch.__setstate__({"version": 1, "values": values, "names": (), "held": ["n"], "layouts": layouts})
    assert (batch.batch_size, held(batch)) == (2, {"n"})
    assert Normalize("x", eps=0)(batch).x.T.tolist() == [[9, -1, 1], [1, 2, 3]]
    assert type(pickle.loads(pickle.dumps(batch))) is type(batch)


@pytest.mark.parametrize("name", ["collate", "cropping collate"])
def test_an_old_collate_is_refused_when_it_is_called(name):
    with pytest.raises(DataError, match="Take collate from the dataset again"):
        old(name)(SPEECH)


def texts_in(contents):
    return {argument for _, argument, _ in pickletools.genops(contents) if isinstance(argument, str)}


@pytest.mark.parametrize("origin", [old, lambda name: MAKERS[name]()], ids=["from 0.1.0", "new"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_new_pickle_has_a_version_and_names_nothing_private(origin, name):
    value = origin(name)
    named = {text for text in texts_in(pickle.dumps(value, 2)) if text.startswith("gpuloader")}  # "module name"
    assert named
    assert named <= {f"gpuloader {public}" for public in PUBLIC}
    texts = texts_in(pickle.dumps(value, 4))
    assert "version" in texts
    assert {text for text in texts if text.startswith("gpuloader")} == {"gpuloader"}


@pytest.mark.parametrize(("name", "what"), [("speech", "dataset"), ("loaded", "dataset"), ("tuples batch", "batch")])
def test_a_newer_version_is_refused(name, what):
    contents = pickle.dumps(MAKERS[name](), 4)
    newer, count = re.subn(b"version\x94K.", b"version\x94K\x09", contents)
    assert count == 1
    with pytest.raises(DataError, match=f"pickled {what} has version 9, .* upgrade gpuloader"):
        pickle.loads(newer)


def test_a_copy_outlives_its_original():
    with GPUDataset(SPEECH, SPEECH_FIELDS, device="cpu") as data:
        copied = copy.deepcopy(data)
    same(copied.batch([1, 3]), speech_batch([1, 3]))


@pytest.mark.parametrize(
    ("fields", "dropped", "fix"),
    [
        ({"labels": Field(pad_value=0)}, "labels", Field(dtype=torch.int64, storage_dtype=torch.uint8)),
        (
            {"a": Field(pad_side="left"), "b": Field(pad_side="right"), "c": Field(pad_side="right")},
            "c",
            Field(aligned_with="a"),
        ),
    ],
)
def test_a_pickle_whose_padding_is_refused_opens_and_can_be_mended(fields, dropped, fix):
    samples = [dict.fromkeys(fields, torch.ones(length, dtype=torch.uint8)) for length in (1, 3)]
    data = GPUDataset(samples, fields)
    state = pickling.state_of(data._stored)
    state["fields"][dropped] = Field(axis=0)  # As 0.1.0 allowed.
    data._stored = GPUDataset._restore(state)
    data = pickle.loads(pickle.dumps(data))
    same(data[1], samples[1])
    for use in (
        lambda: data.batch([0, 1]),
        lambda: list(DataLoader(data, 2)),
        lambda: data.collate(samples),
    ):
        with pytest.raises(DataError, match=f"field '{dropped}'"):
            use()
    padded = GPUDataset(data, {dropped: fix}).batch([0, 1])[dropped]
    assert padded[0].tolist() == ([1, -100, -100] if dropped == "labels" else [0, 0, 1])
