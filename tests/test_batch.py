"""`Batch` and `TupleBatch`. The meta device stands in for an accelerator."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from gpuloader import Batch, Field, GPUDataset, TupleBatch
from tests.support import oracle
from tests.support.marks import needs_whole_graphs

NAMES = ("mel", "speaker", "label", "name")


@pytest.fixture(params=[Batch, TupleBatch])
def batch(request):
    rows = [(torch.ones(5 + n, 2), n, n, f"clip{n}") for n in range(3)]
    fields = {"mel": Field(batch_first=False), "speaker": Field(device="cpu")}
    options = {"outputs": (*NAMES, "mel_lengths"), "device": "cpu"}
    if request.param is Batch:
        return GPUDataset([dict(zip(NAMES, row, strict=True)) for row in rows], fields, **options).batch(range(3))
    return GPUDataset(rows, fields, names=NAMES, **options).batch(range(3))


def devices(batch):
    return [batch[name].device.type for name in ("mel", "speaker", "label", "mel_lengths")]


def test_items_and_attributes(batch):
    assert batch.mel is batch["mel"]
    batch.mel = torch.zeros(1)
    batch["label"] = "new"
    assert (batch["mel"].tolist(), batch.label) == ([0], "new")
    assert (lambda **named: list(named))(**batch) == [*NAMES, "mel_lengths"]
    assert "mel_lengths" in dir(batch)
    with pytest.raises(KeyError, match="Did you mean 'mel'"):
        batch["mell"]
    assert not hasattr(batch, "mell")


def test_methods_win_over_field_names():
    batch = GPUDataset([{"to": 1, "values": 2}]).batch([0])
    assert callable(batch.to)
    assert batch["to"].tolist() == [1]
    with pytest.raises(AttributeError, match=r"batch\['values'\]"):
        batch.values = 3


def test_a_batch_is_a_mutable_mapping():
    batch = Batch({"a": 1}, b=2)
    batch.c = 3
    del batch.a
    assert (batch.pop("b"), batch.get("a"), dict(batch.copy())) == (2, None, {"c": 3})


def test_a_tuple_batch_slices_but_keeps_its_length():
    batch = GPUDataset([(1, 2, 3)], {1: Field(device="cpu")}, names=("a", "b", "c")).batch([0])
    assert [value.device.type for value in batch[1:].to("meta")] == ["cpu", "meta"]
    assert batch[1:].c is batch[-1]
    with pytest.raises(KeyError, match="cannot grow"):
        batch.d = 4


@pytest.mark.parametrize(
    "move",
    [
        lambda batch: batch.to("meta", torch.float16),
        lambda batch: batch.to(device=torch.device("meta"), dtype=torch.float16, non_blocking=True),
        lambda batch: batch.to(torch.empty(0, dtype=torch.float16, device="meta"), True),
        lambda batch: batch.to(torch.float16).to("meta"),
    ],
)
def test_to_leaves_held_fields_and_integers_alone(batch, move):
    moved = move(batch)
    assert devices(moved) == ["meta", "cpu", "meta", "cpu"]
    assert (moved.mel.dtype, moved.label.dtype) == (torch.float16, torch.int64)
    assert moved.name is batch.name
    assert devices(batch) == ["cpu"] * 4


def test_cuda_and_pin_memory_reach_the_right_tensors(batch, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, device, non_blocking: tensor.to("meta"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    assert devices(batch.cuda()) == ["meta", "cpu", "meta", "cpu"]
    pinned = batch.cuda().pin_memory()
    assert (pinned.mel.device.type, pinned.speaker) == ("meta", "pinned")


def test_to_reaches_nested_batches_and_added_containers():
    batch = GPUDataset([{"target": {"x": [1] * n}} for n in (1, 2)]).batch([0, 1])
    batch["more"] = {"views": [torch.ones(1), "text"]}
    moved = batch.to("meta")
    assert (moved.target.x.is_meta, moved.target.x_lengths.is_meta, moved.more["views"][0].is_meta) == (
        True,
        False,
        True,
    )


def test_numpy(batch):
    arrays = batch.cpu().numpy()
    np.testing.assert_array_equal(arrays.mel_lengths, [5, 6, 7])
    assert arrays.batch_size == 3
    with pytest.raises(TypeError, match=r"'mel' is torch\.bfloat16.*torch\.float32"):
        batch.to(torch.bfloat16).numpy()


def test_repr(batch):
    assert repr(batch).endswith(
        "Batch(mel: float32[7, 3, 2] cpu, speaker: int64[3] cpu held, label: int64[3] cpu, name: list[3], "
        "mel_lengths: int64[3] cpu held)"
    )


def through_lightning(batch):
    utilities = pytest.importorskip("lightning_utilities")
    return utilities.apply_to_collection(batch, torch.Tensor, torch.clone)


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda batch: pickle.loads(pickle.dumps(batch)),
        copy.copy,
        copy.deepcopy,
        lambda batch: type(batch)(batch),
        lambda batch: pytree.tree_map(lambda value: value, batch),
        lambda batch: pytree.tree_map_with_path(lambda path, value: value, batch),
        lambda batch: torch.compile(lambda b: b.to(torch.float32), backend="eager")(batch),
        through_lightning,
    ],
    ids=["pickle", "copy", "deepcopy", "constructor", "pytree", "pytree with paths", "compile", "lightning"],
)
def test_everything_survives_being_rebuilt(batch, rebuild):
    rebuilt = rebuild(batch)
    assert type(rebuilt) is type(batch)
    oracle.assert_same(rebuilt, batch)
    assert (rebuilt.batch_size, devices(rebuilt.to("meta"))) == (3, ["meta", "cpu", "meta", "cpu"])
    rebuilt["mel"] = None
    assert batch["mel"] is not None


@needs_whole_graphs
def test_torch_compile_traces_a_batch_in_one_graph(batch):
    def step(batch):
        batch["label"] = batch.label + 1
        moved = batch.to(torch.float64)
        return moved.mel.sum() / batch.batch_size + moved["label"].sum()

    graphs = []
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.compiler.reset()
    for _ in range(2):
        assert compiled(copy.copy(batch)).item() == 36 / 3 + 6
    assert len(graphs) == 1


def test_a_users_subclass_pickles_as_itself():
    assert type(pickle.loads(pickle.dumps(Mine(a=1)))) is Mine


class Mine(Batch):
    pass


def test_dotted_names_reach_the_nested_field_for_every_use():
    batch = GPUDataset([{"target": {"x": 1, "pair": (2, 3)}}]).batch([0])
    batch["target.x"], batch["target.pair.1"] = "new", "newer"
    assert (list(batch), batch.target.x, batch.target.pair[1]) == (["target"], "new", "newer")
    del batch["target.x"]
    assert ("target.x" in batch, "target.pair.0" in batch) == (False, True)


@needs_whole_graphs
def test_torch_compile_traces_missing_fields_and_slices():
    def step(named, row):
        return named.get("absent", 1) + getattr(named, "absent", 1) + named.get("x") + sum(row[1:])

    batches = GPUDataset([{"x": 1}]).batch([0]), GPUDataset([(1, 2, 3)]).batch([0])
    assert torch.compile(step, backend="eager", fullgraph=True)(*batches).tolist() == [8]


def test_asking_a_tuple_batch_for_lengths_points_to_outputs():
    batch = GPUDataset([([1, 2], 0), ([3], 1)], names=("mel", "label"), device="cpu").batch([0, 1])
    with pytest.raises(AttributeError, match="list 'mel_lengths' in outputs="):
        _ = batch.mel_lengths
    with pytest.raises(KeyError, match="list 'mel_mask' in outputs="):
        batch["mel_mask"]
