"""Several files as one dataset, in each home."""

import pickle

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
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


def test_reading_ahead_does_not_swallow_a_refused_write(tmp_path):
    fields = {"mel": Field(device="cpu"), "vector": Field(storage_dtype=torch.float16)}
    data = GPUDataset.load(saved_in_parts(samples(20), tmp_path, [0, 7, 20]), fields)
    batches = iter(DataLoader(data, 2, shuffle=True, crop={"mel": 2}))
    next(batches)

    def write_and_go_on():  # The write itself raises if the GPU is done by its end.
        data.write([0], {"vector": torch.full((1, 6), 1e9, device="cuda")})
        torch.cuda.synchronize()
        next(batches)

    with pytest.raises(DataError, match="an earlier write was refused"):
        write_and_go_on()


def test_a_pickle_has_what_was_written_after_the_upload(tmp_path):
    data = GPUDataset.load(saved_in_parts(samples(20), tmp_path, [0, 7, 20])).upload()
    data.write([3], {"label": [77]})
    assert pickle.loads(pickle.dumps(data))[3]["label"] == 77
