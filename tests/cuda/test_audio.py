"""The waveform transforms on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import AddNoise, LogMel, Normalize, SpecAugment, SpeedPerturb
from tests.audio.oracles import ORACLES
from tests.audio.support import dataset, hissing, layouts

WAVES = [hissing(length) for length in (5000, 1024, 9001, 799)]


def chain(recipe, device, home="auto"):
    recordings = [hissing(300), hissing(20_000)]
    noise = GPUDataset(recordings, {"data": Field(storage_dtype=torch.int16, home=home)}, device=device).upload()
    mel = [LogMel(recipe, sample_rate=16_000), Normalize("mel", eps=1), SpecAugment("mel")]
    return [SpeedPerturb(), AddNoise(noise, p=0.8), *mel]


def assert_as_on_the_cpu(recipe, device, layout, home="auto"):
    layout = {**layout, "storage_dtype": torch.int16, "lengths_device": "same"}
    (found,), (expected,) = (
        DataLoader(dataset(WAVES, layout, each), 4, seed=0, transform=chain(recipe, each, home))
        for each in (device, "cpu")
    )
    assert (found.mel.device, found.audio_lengths.device, found.mel_lengths.is_cpu) == (device, device, True)
    torch.testing.assert_close(dict(found.cpu()), dict(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize("recipe", ORACLES)
def test_each_recipe(recipe, device):
    assert_as_on_the_cpu(recipe, device, {"mask": True})


@layouts
@pytest.mark.parametrize("home", ["pinned", "host"])
def test_any_layout_with_noise_from_any_home(layout, home, device):
    assert_as_on_the_cpu("vits", device, layout, home)


@pytest.mark.parametrize("recipe", ["kaldi", "nemo", "whisper"])
def test_the_host_never_waits(recipe, device):
    data = dataset(WAVES * 3, {"lengths_device": "same", "mask": True}, device).upload()
    loader = DataLoader(data, 4, transform=chain(recipe, device))
    next(iter(loader))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(loader)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_operations_do_not_grow_with_the_batch(device):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += 1
            return op(*args, **(kwargs or {}))

    def operations(size):
        batch = data.batch([at % 4 for at in range(size)])
        with Counting() as counting:
            log_mel(speed(batch))
        return counting.count

    data, speed, log_mel = dataset(WAVES, {}, device), SpeedPerturb(speeds=[0.9]), LogMel("lhotse", sample_rate=16_000)
    operations(4)
    assert operations(4) == operations(200)
