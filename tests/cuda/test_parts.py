"""Several files as one dataset, in each home."""

import pytest

from gpuloader import DataLoader, Field, GPUDataset
from tests.support import oracle
from tests.support.parts import expected, samples, saved_in_parts


@pytest.mark.parametrize("home", ["device", "pinned", "host"])
def test_batches_and_writes(tmp_path, each_executor, home):
    source, order = samples(20), [19, 0, 7, 3, 12, 3, 4, 8]
    fields = {name: Field(home=home) for name in ("mel", "ids", "grid", "vector")}
    data = GPUDataset.load(saved_in_parts(source, tmp_path, [0, 4, 4, 5, 13, 20]), fields)
    loader = DataLoader(data, batch_sampler=[order] * 3)
    oracle.assert_same(list(loader), [expected(source, order)] * 3)
    assert data.plan().places[0].home == home
    source[7]["mel"] += 1
    data.write([7], {"mel": [source[7]["mel"].cuda()]})
    oracle.assert_same(list(loader), [expected(source, order)] * 3)
