"""Real gloo jobs of two and three ranks over `load(shard=True)`, on a count that neither divides."""

import itertools
import json

import pytest
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from gpuloader import DataLoader, GPUDataset
from tests.frameworks import sharded_ranks
from tests.frameworks.ranks import COUNT, odd_ones
from tests.frameworks.support import ids, job, length_of, resident, torchrun
from tests.frameworks.test_ranks import HAS_ACCELERATE


@pytest.fixture(scope="module", params=[2, 3])
def reports(request, tmp_path_factory):
    ranks, folder = request.param, tmp_path_factory.mktemp("sharded")
    resident(COUNT).save(folder / "train")
    torchrun(sharded_ranks.__file__, "torchrun", *["accelerate"] * HAS_ACCELERATE, ranks=ranks, cwd=folder)
    job(sharded_ranks.__file__, "ddp", ranks, cwd=folder)
    return lambda name: [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(ranks)]


def check_training(found):
    assert len({len(each["train"]) for each in found}) == len({repr(each["weights"]) for each in found}) == 1
    half = len(found[0]["train"]) // 2
    first, second = ([ids(each["train"][start : start + half]) for each in found] for start in (0, half))
    assert sorted(number for share in first for number in share) == list(range(COUNT))
    assert first != second
    assert list(map(sorted, first)) == list(map(sorted, second))


@pytest.mark.parametrize(
    "name",
    [*(f"{how}-{way}" for how in ("torchrun", "lightning", "module") for way in ("plain", "length")), "module-rows"],
)
def test_ranks_keep_their_shares_see_every_sample_once_and_end_with_equal_weights(reports, name):
    check_training(reports(name))


def test_weighted_draws_take_equal_steps_from_shares_of_the_samples_that_have_weight(reports):
    found = reports("weighted")
    assert len({len(each["train"]) for each in found}) == len({repr(each["weights"]) for each in found}) == 1
    drawn = [set(ids(each["train"])) for each in found]
    assert {number % 2 for number in set.union(*drawn)} == {1}
    assert sum(map(len, drawn)) - len(set.union(*drawn)) < len(found)  # Only a sample at a cut is on two ranks.


def test_a_plan_counts_the_share_before_there_is_a_loader(reports):
    for planned, trained in zip(reports("planned"), reports("torchrun-plain"), strict=True):
        assert planned["before"] == planned["after"] == 12 * sum(map(length_of, set(ids(trained["train"]))))


@pytest.mark.parametrize("way", ["plain", "length"])
def test_validation_and_prediction_cover_each_sample_once(reports, way):
    assert sorted(n for each in reports(f"module-{way}") for n in ids(each["val"])) == sorted([*range(COUNT)] * 2)
    for predicted, trained in zip(reports(f"predicted-{way}"), reports(f"module-{way}"), strict=True):
        assert predicted["credited"] == [batch["id"] for batch in predicted["batches"]]
        assert sorted(ids(predicted["batches"])) == sorted(set(ids(trained["train"])))


def test_every_rank_resumes_from_the_first_ones_checkpoint(reports):
    for unbroken, resumed in zip(reports("unbroken"), reports("resumed"), strict=True):
        assert (resumed["train"], resumed["weights"]) == (unbroken["train"][2:], unbroken["weights"])


@pytest.mark.skipif(not HAS_ACCELERATE, reason="needs accelerate")
def test_accelerate_splits_once_and_says_that_it_does_not_shard(reports):
    found = reports("accelerate")
    steps = zip(*(each["ids"] for each in found), strict=True)
    assert [number for step in steps for batch in step for number in batch][:COUNT] == list(range(COUNT))
    assert all(any("shard=True has no effect" in said for said in each["said"]) for each in found)


def test_spawned_ranks(tmp_path):
    resident(COUNT).save(tmp_path / "train")
    job(sharded_ranks.__file__, "ddp_spawn", cwd=tmp_path)
    check_training([json.loads((tmp_path / f"spawned-{rank}.json").read_text()) for rank in range(2)])


@pytest.mark.parametrize("shard", [False, True])
def test_a_weighted_sampler_that_lightning_wraps_resumes_on_other_ranks(shard, tmp_path):
    resident(COUNT).save(tmp_path / "train")

    def loaders(ranks):
        samplers = [DistributedSamplerWrapper(odd_ones()["sampler"], ranks, rank) for rank in range(ranks)]
        return [DataLoader(GPUDataset.load(tmp_path / "train", shard=shard), 2, sampler=s, seed=0) for s in samplers]

    def taken(job, steps=None):
        return [int(at) for loader in job for at in ids(itertools.islice(loader, steps))]

    first, later = loaders(2), loaders(3)
    before = taken(first, 1)
    for loader in later:
        loader.load_state_dict(first[0].state_dict())
    unbroken = taken(loaders(2))
    assert {at % 2 for at in unbroken} == {1}
    assert sorted(before + taken(later)) == sorted(unbroken)
