"""What a rank's device holds under `load(shard=True)`."""

import gc
import warnings

import pytest
import torch
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support import oracle
from tests.support.parts import expected, samples, saved_in_parts

pytestmark = pytest.mark.usefixtures("no_garbage")


@pytest.mark.parametrize("peeks", [False, True])
@pytest.mark.parametrize(("rank", "ranks"), [(0, 2), (2, 3), (5, 8)])
def test_a_rank_holds_its_share(tmp_path, rank, ranks, peeks):
    GPUDataset([torch.full((100 + n * 37 % 900, 8), float(n)) for n in range(301)]).save(tmp_path / "all")
    before, share = torch.cuda.memory_allocated(), (tmp_path / "all").stat().st_size / ranks
    data = GPUDataset.load(tmp_path / "all", shard=True, memory_limit=0.5 if peeks else int(1.05 * share))
    if peeks:
        data.batch([0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(DataLoader(data, sampler=DistributedSampler(data, ranks, rank), max_tokens=5000))) > 3
        assert data.batch(range(301))[:, 0, 0].tolist() == list(range(301))
    assert torch.cuda.memory_allocated() - before == pytest.approx(share, rel=0.05)
    assert data.plan().bytes_on(torch.device("cuda", 0)) == pytest.approx(share, rel=0.05)
    data.close()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("home", ["device", "pinned", "host"])
def test_batches_and_writes_in_each_home(tmp_path, each_executor, home):
    source, fields = samples(20), {name: Field(home=home) for name in ("mel", "ids", "grid", "vector")}
    data = GPUDataset.load(saved_in_parts(source, tmp_path, [0, 7, 20]), fields, shard=True)
    for batch in DataLoader(data, 3, sampler=DistributedSampler(data, 2, 1)):
        oracle.assert_same(batch, expected(source, batch["label"].tolist()))
        for sample in source:
            sample["mel"] += 1
        data.write(range(20), {"mel": expected(source, range(20))["mel"].cuda()})
    assert data.plan().places[0].home == home
    oracle.assert_same(data.batch(range(20)), expected(source, range(20)))


def test_a_map_of_uploaded_data_keeps_only_its_share(tmp_path):
    GPUDataset([{"x": torch.ones(1000 + n, 8)} for n in range(100)]).save(tmp_path / "all")
    before = torch.cuda.memory_allocated()
    data = GPUDataset.load(tmp_path / "all", shard=True).upload().map(lambda batch: {"n": batch["x_lengths"]})
    gc.collect()
    list(DataLoader(data, 5, sampler=DistributedSampler(data, 4, 1)))
    assert torch.cuda.memory_allocated() - before == pytest.approx(data.nbytes / 4, rel=0.05)


@pytest.mark.parametrize("bad_is_own", [False, True])
def test_a_refused_write_changes_no_share_and_is_told_once(bad_is_own, tmp_path, device):
    samples = [{"x": torch.zeros(6), "number": number} for number in range(8)]
    GPUDataset(samples, {"x": Field(storage_dtype=torch.float16)}).save(tmp_path / "data")
    data = GPUDataset.load(tmp_path / "data", shard=True)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0))
    own = next(iter(loader)).number.tolist()
    bad = own[1] if bad_is_own else min(set(range(8)) - set(own))

    def write_and_use():
        data.write([own[0], bad], {"x": torch.tensor([[1.0] * 6, [1e9] * 6], device=device)})
        torch.cuda.synchronize()
        next(iter(loader))

    with pytest.raises(DataError, match=f"refused.*sample {bad}"):
        write_and_use()
    assert not next(iter(loader)).x.any()
    assert not data[own[0]]["x"].any()
