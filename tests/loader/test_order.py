"""The same samples in the same order as torch's loader, and the same random state afterwards."""

import inspect
import itertools

import pytest
import torch
from torch.utils import data as torch_data

from gpuloader import DataLoader, GPUDataset

WAYS = {
    "sequential": lambda data, generator: {"batch_size": 5},
    "short last batch": lambda data, generator: {"batch_size": 5, "shuffle": True},
    "full last batch": lambda data, generator: {"batch_size": 3, "shuffle": True},
    "drop_last": lambda data, generator: {"batch_size": 5, "shuffle": True, "drop_last": True},
    "unbatched": lambda data, generator: {"batch_size": None, "shuffle": True},
    "replacement": lambda data, generator: {"sampler": torch_data.RandomSampler(data, True, 7, generator)},
    "weighted": lambda data, generator: {"sampler": torch_data.WeightedRandomSampler([1] * 24, 9, True, generator)},
    "distributed": lambda data, generator: {"batch_size": 4, "sampler": torch_data.DistributedSampler(data, 2, 1)},
    "batch sampler": lambda data, generator: {"batch_sampler": EagerBatches(generator)},
}
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}]


class EagerBatches:
    """Draws as soon as it is asked for an iterator."""

    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(torch.randperm(24, generator=self.generator).view(4, 6).tolist())


def history(loader_class, data, way, workers, own_generator):
    """Epochs run out, stopped at the last batch as Lightning does, and abandoned, with draws in between."""
    torch.manual_seed(3)
    generator = torch.Generator().manual_seed(4) if own_generator else None
    loader = loader_class(data, generator=generator, **WAYS[way](data, generator), **workers)
    events = []
    for stop in (None, len(loader), 1, None):
        batches = iter(loader)
        events += [len(batches), torch.rand((), generator=generator).item()]
        for batch in itertools.islice(batches, stop):
            events += [batch.tolist(), torch.rand((), generator=generator).item()]
    return [*events, torch.rand(()).item()]


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("workers", WORKERS, ids=["no workers", "workers", "persistent workers"])
@pytest.mark.parametrize("way", WAYS)
def test_it_matches_torch_over_several_epochs(way, workers, own_generator):
    numbers = list(torch.arange(24))
    expected = history(torch_data.DataLoader, numbers, way, workers, own_generator)
    assert history(DataLoader, GPUDataset(numbers), way, workers, own_generator) == expected


def test_it_has_torchs_arguments_and_defaults():
    ours, theirs = (inspect.signature(cls.__init__).parameters for cls in (DataLoader, torch_data.DataLoader))
    described = [[(each.name, each.default, each.kind) for each in side.values()] for side in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"persistent_workers": True},
        {"prefetch_factor": 2},
        {"num_workers": 1, "multiprocessing_context": "telepathy"},
    ],
)
def test_it_has_torchs_errors(options):
    with pytest.raises(ValueError) as expected:  # noqa: PT011
        torch_data.DataLoader([1], **options)
    with pytest.raises(ValueError) as found:  # noqa: PT011
        DataLoader(GPUDataset([1]), **options)
    assert str(found.value) == str(expected.value)
