"""`CausalLM` and `preview` on a GPU give what they give on the CPU."""

import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset, preview
from gpuloader.transforms import CausalLM
from tests.test_causal import LAYOUTS, plain, samples


def loader(layout, device, transform=None):
    field, options = LAYOUTS[layout]
    given = [each | {"completion_mask": each["input_ids"] % 3 > 0} for each in samples(prompts=True)]
    data = GPUDataset(given, {"input_ids": Field(**field)}, device=device)
    return DataLoader(data, transform=transform, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_causal_batches_never_make_the_host_wait(layout, device):
    list(batches := loader(layout, device, CausalLM()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = list(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda for value in found[0].values() if torch.is_tensor(value))
    assert list(map(plain, found)) == list(map(plain, loader(layout, "cpu", CausalLM())))


@pytest.mark.parametrize("layout", ["left", "rows"])
def test_a_preview(layout, device):
    pytest.importorskip("matplotlib")
    assert preview(next(iter(loader(layout, device)))) == preview(next(iter(loader(layout, "cpu"))))
