"""Tar shards, streamed to the GPU."""

import pytest
import torch

from gpuloader import DataLoader, GPUDataset
from gpuloader.sources import read
from gpuloader.transforms import LogMel, SpeedPerturb
from tests.support import oracle
from tests.support.audio import encoded, noise
from tests.support.tars import tar

CLIPS = [noise(40_000 + 1000 * n, n) for n in range(4)]


@pytest.fixture
def source(tmp_path):
    members = {f"{n}.flac": encoded(clip, kind="FLAC") for n, clip in enumerate(CLIPS)}
    return read(tar(tmp_path / "a.tar", members), audio=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_16_bit_audio_crosses_as_16_bits(source, workers, mock, device):
    loader = DataLoader(source, 4, seed=0, num_workers=workers)
    with mock.counting() as calls:
        (batch,) = loader
    sent = sum(count for name, count in calls.items() if name.startswith("bytes ") and name.endswith(" to device"))
    assert 0 <= sent - 2 * sum(map(len, CLIPS)) < 4096
    assert batch.audio.device == device
    oracle.assert_same(batch.audio.cpu(), oracle.pad(list(map(torch.from_numpy, CLIPS)), (0,), 0))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_audio_kernels_serve_a_stream_as_they_serve_resident_data(source, workers, mock):
    options = {"max_tokens": 90_000, "seed": 0, "transform": [SpeedPerturb(), LogMel("kaldi", sample_rate=16000)]}
    expected = list(DataLoader(GPUDataset(source), **options))
    launches = len(mock.take_launches())
    oracle.assert_same(list(DataLoader(source, num_workers=workers, **options)), expected)
    assert len(mock.take_launches()) == launches + len(expected)  # A gather pads what has crossed.
