"""Real two-process gloo jobs on loopback. Each job runs several cases, since starting one is slow."""

import importlib.util
import json
import sys

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DistributedSampler

from gpuloader import DataLoader, GPUDataset
from tests.frameworks import ranks
from tests.frameworks.ranks import COUNT, MAX_TOKENS
from tests.frameworks.support import epochs_of, ids, job, resident, torchrun

HAS_ACCELERATE = importlib.util.find_spec("accelerate") is not None


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    job(ranks.__file__, "ddp", cwd=(folder := tmp_path_factory.mktemp("ddp")))
    return folder


@pytest.fixture(scope="module")
def ddp_spawn(tmp_path_factory):
    job(ranks.__file__, "ddp_spawn", cwd=(folder := tmp_path_factory.mktemp("ddp_spawn")))
    return folder


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun(ranks.__file__, "torchrun", *["accelerate"] * HAS_ACCELERATE, cwd=folder)
    return folder


def reports(folder, name):
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]


def epochs(folder, name):
    """For each of the two epochs, the batches of both ranks."""
    first, second = (each["train"] for each in reports(folder, name))
    assert len(first) == len(second)
    half = len(first) // 2
    return first[:half] + second[:half], first[half:] + second[half:]


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        *(("ddp", name) for name in ("module", "passed", "hook", "sharded")),
        ("ddp_spawn", "spawned"),
        ("launched", "torchrun"),
        ("launched", "fabric"),
        pytest.param("launched", "accelerate", marks=pytest.mark.skipif(not HAS_ACCELERATE, reason="needs accelerate")),
    ],
)
def test_batches_by_length_are_sharded_once_and_the_ranks_end_with_equal_weights(launcher, name, request):
    folder = request.getfixturevalue(launcher)
    first, second = epochs(folder, name)
    assert ids(first) != ids(second)
    for batches in (first, second):
        assert sorted(ids(batches)) == list(range(COUNT))
        assert all(len(batch["x"]) * len(batch["x"][0]) <= MAX_TOKENS for batch in batches)
        assert len({len(batch["id"]) for batch in batches}) > 2
    one, other = reports(folder, name)
    assert one["weights"] == other["weights"]


def test_each_rank_reads_the_source_once_and_evaluation_covers_its_split(ddp):
    assert [(ddp / f"reads-{rank}").read_text() for rank in range(2)] == ["read\n"] * 2
    assert sorted(number for each in reports(ddp, "module") for number in ids(each["val"])) == sorted(
        [*range(50, 57)] * 2
    )
    assert sorted(number for each in reports(ddp, "tested") for number in ids(each["test"])) == list(range(60, 66))


def test_seed_governs_a_weighted_sampler_that_lightning_wraps(ddp):
    first, second = epochs(ddp, "weighted0")
    assert (first, second) == epochs(ddp, "weighted1")
    assert len(set(ids(first))) == 36
    assert ids(first) != ids(second)


@pytest.mark.parametrize(
    ("launcher", "name"), [("ddp", "wrapped"), ("ddp", "module"), ("ddp", "unwrapped"), ("launched", "torchrun")]
)
def test_each_rank_takes_its_own_part_of_one_weighted_draw(launcher, name, request):
    both = reports(request.getfixturevalue(launcher), f"drawn-{name}")
    torch.manual_seed(0)  # As rank 0 was. Lightning's wrapper has a seed of its own.
    drawn = int(DataLoader(resident(COUNT), **ranks.odd_ones()).state_dict()["settings"]["seed"])
    for rank, each in enumerate(both):
        options, seed = ranks.odd_ones(), drawn if name in ("unwrapped", "torchrun") else 0
        options["sampler"] = DistributedSamplerWrapper(options["sampler"], 2, rank, seed=seed)
        assert each["train"] == epochs_of(DataLoader(resident(COUNT), **options), 2)
    assert both[0]["train"] != both[1]["train"]
    assert both[0]["weights"] == both[1]["weights"]
    assert 90 < len(ids(both[0]["train"] + both[1]["train"])) < 150


@pytest.mark.skipif(not HAS_ACCELERATE, reason="needs accelerate")
def test_accelerate_splits_a_weighted_draw_once(launched):
    torch.manual_seed(0)  # As rank 0 was.
    loader = DataLoader(resident(COUNT), **ranks.odd_ones())
    whole = epochs_of(loader, 1)
    for rank, each in enumerate(reports(launched, "drawn-accelerate")):
        assert len(each["train"]) == 2 * -(-len(whole) // 2)
        assert each["train"][: len(whole[rank::2])] == whole[rank::2]


def test_rows_survive_lightnings_rebuild_and_are_sharded_once(ddp):
    data = resident(COUNT)
    for rank, each in enumerate(reports(ddp, "rows")):
        loader = DataLoader(data, sampler=DistributedSampler(data, 2, rank), **ranks.ROWS)
        assert each["train"] == epochs_of(loader, 2)
        assert {len(row) for batch in each["train"] for row in batch["x"]} == {20}
    assert all(sorted(ids(batches)) == list(range(COUNT)) for batches in epochs(ddp, "rows"))


def test_every_rank_resumes_from_the_first_ones_checkpoint_whatever_the_global_seed(ddp):
    for unbroken, resumed in zip(reports(ddp, "unbroken"), reports(ddp, "resumed"), strict=True):
        assert resumed["train"] == unbroken["train"][2:]
        assert resumed["weights"] == unbroken["weights"]


@pytest.mark.parametrize(("name", "count"), [("predicted", COUNT), ("few", 3)])
def test_each_sample_is_predicted_once_and_credited_to_its_index(name, count, ddp):
    both = reports(ddp, name)
    assert all(each["credited"] == [batch["id"] for batch in each["batches"]] for each in both)
    assert sorted(number for each in both for number in ids(each["batches"])) == list(range(count))


def test_additions_survive_fabrics_rebuild(launched):
    batches = [batch for each in reports(launched, "augmented") for batch in each["train"]]
    assert sorted(ids(batches)) == list(range(COUNT))
    assert {len(batch["x"][0]) for batch in batches} == {8}
    assert all(batch["x_lengths"] == sorted(batch["x_lengths"], reverse=True) for batch in batches)
    assert any([0.0] * 3 in row for batch in batches for row in batch["x"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_that_load_one_saved_dataset_share_its_pages(tmp_path):
    data = GPUDataset([torch.ones(1000 + number, 32) for number in range(64)])
    data.save(tmp_path / "saved.safetensors")
    torchrun(ranks.__file__, "saved", cwd=tmp_path)
    for each in reports(tmp_path, "saved"):
        assert each["total"] == data.lengths_of("data").sum() * 32
        assert each["shared"] > 0.95 * data.nbytes
