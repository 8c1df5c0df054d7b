"""Made-up speech, and batches of it in every layout."""

import numpy as np
import pytest
import torch

from gpuloader import Field, GPUDataset

PAD = 0.75
layouts = pytest.mark.parametrize(
    "layout", [{}, {"pad_side": "left"}, {"batch_first": False}, {"layout": "packed"}], ids=str
)


def speech(length, seed=0, top=0.8):
    """Tones below `top` times the Nyquist frequency that swell and fade, and are loud at both ends."""
    rng, steps = np.random.default_rng([seed, length]), np.arange(length)
    tones = sum(np.sin(np.pi * f * steps + rng.uniform(0, 7)) / (1 + 20 * f) for f in rng.uniform(0, top, 60))
    return torch.from_numpy(tones * (0.06 + 0.04 * np.cos(steps / 700))).float()


def hissing(length, seed=0):
    """With something in every mel bin, as in a real recording."""
    return speech(length, seed) + 0.01 * torch.randn(length, generator=torch.Generator().manual_seed(seed))


def room(length, peak=0):
    """An impulse response: a direct sound at `peak`, and echoes that die away."""
    echoes = torch.rand(length, generator=torch.Generator().manual_seed(length)) - 0.5
    response = 0.4 * echoes * torch.exp(-5 * (torch.arange(length) - peak).abs() / length)
    response[peak] = 0.9
    return response


def dataset(waves, layout=None, device="cpu", **options):
    layout = {"axis": 0, **(layout or {})}
    field = Field(**layout, **({} if "layout" in layout else {"pad_value": PAD}))
    return GPUDataset([{"audio": wave} for wave in waves], {"audio": field}, device=device, **options)


def unpadded(audio, lengths, layout):
    """Each waveform, once the rest is shown to be padding."""
    if "layout" in layout:
        return list(audio.split(lengths))
    rows = audio.T if "batch_first" in layout else audio
    assert (rows == PAD).sum() == rows.numel() - sum(lengths)
    return [row[len(row) - n :] if "pad_side" in layout else row[:n] for row, n in zip(rows, lengths, strict=True)]
