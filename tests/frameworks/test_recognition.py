"""The frameworks are known by their own functions and classes, not by names that a user's may share."""

import importlib

import pytest
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader._compat import callers
from tests.frameworks.support import resident

KNOWN = {name: each for name, each in vars(callers).items() if isinstance(each, callers.Known)}


@pytest.mark.parametrize("name", KNOWN)
def test_the_installed_frameworks_define_it(name):
    pytest.importorskip(KNOWN[name].modules[0])
    modules = [module for module in KNOWN[name].modules if importlib.util.find_spec(module.partition(".")[0])]
    for module in modules:
        importlib.import_module(module)
    assert len(KNOWN[name].found()) == len(modules)


def test_a_users_function_is_not_taken_for_a_frameworks(tmp_path):
    resident(8).save(tmp_path / "data")

    def prepare_data_loader():
        data = GPUDataset.load(tmp_path / "data", shard=True)
        return list(DataLoader(data, 2, sampler=DistributedSampler(data, 2, 0)))

    def _load_state_dicts():
        DataLoader(resident(8), 2).load_state_dict(DataLoader(resident(9), 2).state_dict())

    assert len(prepare_data_loader()) == 2
    with pytest.raises(DataError, match="samples is 8 here"):
        _load_state_dicts()
