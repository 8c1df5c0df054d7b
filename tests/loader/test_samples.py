"""The samples that a user's `collate_fn` gets from resident data."""

import collections
import contextlib
import dataclasses

import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataLoader, GPUDataset
from gpuloader._gather.program import GatherProgram
from tests.support import corpora, oracle
from tests.support.cases import cases

loader_classes = pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader], scope="session")
pytestmark = pytest.mark.filterwarnings("ignore:The loader's collate_fn does its own padding")
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: int


@loader_classes
@settings(max_examples=80)
@given(case=cases())
def test_they_are_the_sources_own(loader_class, case):
    data = GPUDataset(case.samples, case.fields, device="cpu")
    (found,) = loader_class(data, batch_sampler=[case.indices], collate_fn=list)
    oracle.assert_same(found, [case.samples[index] for index in case.indices])
    assert all(value.is_contiguous() for sample in found for value in sample.values() if torch.is_tensor(value))


@loader_classes
def test_they_take_one_gather_and_are_the_users_to_edit(loader_class, monkeypatch):
    runs, run = [], GatherProgram.run
    monkeypatch.setattr(GatherProgram, "run", lambda *arguments: runs.append(1) or run(*arguments))
    data = corpora.resident()
    (samples,) = loader_class(data, batch_sampler=[[3, 3, 4]], collate_fn=list)
    assert len(runs) == 1
    samples[0]["mel"].zero_().unsqueeze_(0), samples[0]["speaker"].add_(1), samples[0].pop("path")
    oracle.assert_same(
        [*samples[1:], data[3]], [data[3], data[4], {**corpora.utterances()[3], "speaker": data[3]["speaker"]}]
    )
    assert data[3]["speaker"] == 3


def test_editing_one_does_not_break_the_gradient_through_another():
    (samples,) = DataLoader(GPUDataset([{"x": torch.ones(n), "y": torch.ones(2)} for n in (1, 2)]), 2, collate_fn=list)
    weight = torch.ones((), requires_grad=True, device=samples[0]["x"].device)
    loss = sum((value * weight).sum() for value in samples[0].values())
    for value in samples[1].values():
        value.zero_()
    loss.backward()
    assert weight.grad == 3


def test_kept_samples_outlive_later_batches():
    mels = [torch.full((80, 500 + n), float(n)) for n in range(12)]
    kept = [
        sample for samples in DataLoader(GPUDataset(mels, device="cpu"), 2, collate_fn=list) for sample in samples[:1]
    ]
    oracle.assert_same(kept, mels[::2])


@pytest.mark.parametrize("kinds", [(Pair, Pair), (Record, Record), (Record, lambda x, y: {"x": x, "y": y})])
def test_each_member_of_a_concatenation_gives_its_own_containers(kinds):
    parts = [[kind(torch.ones(n + 1), n) for n in range(2)] for kind in kinds]
    (found,) = DataLoader(GPUDataset(parts[0]) + GPUDataset(parts[1]), batch_sampler=[[3, 0]], collate_fn=list)
    assert [type(sample) for sample in found] == [type(parts[1][1]), type(parts[0][0])]


def test_each_has_a_storage_of_its_own():
    rows = [torch.arange(n, dtype=torch.uint8) for n in (3, 8)]
    ((first, second),) = DataLoader(GPUDataset(rows), 2, collate_fn=list)
    assert (first.untyped_storage().nbytes(), second.view(torch.int16).shape) == (3, (4,))
    with contextlib.suppress(RuntimeError):  # On the CPU it cannot grow.
        first.resize_(8).zero_()
    assert second.tolist() == list(range(8))
