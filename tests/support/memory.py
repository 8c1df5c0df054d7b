"""Which of a mapped file's pages this process has really touched."""

import sys
from pathlib import Path

import pytest
import torch

from gpuloader import GPUDataset
from gpuloader._saved import loading

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/smaps")
AUDIO_BYTES = 24 << 20
"""More than `load` verifies at once, and far more than the system maps in around the few pages that are read."""


def save_speech(path):
    """Save a corpus of 12 samples that is nearly all audio, and return its texts."""
    assert AUDIO_BYTES > loading._VERIFIED_AT_ONCE
    texts = ["word " * n for n in range(1, 13)]
    samples = [{"audio": torch.ones(AUDIO_BYTES // 48 + n), "text": text, "n": n} for n, text in enumerate(texts)]
    GPUDataset(samples, device="cpu").save(path)
    return texts


def resident_bytes(path):
    """The bytes of the file that this process has in its page tables."""
    total, is_the_file = 0, False
    for line in Path("/proc/self/smaps").read_text(encoding="utf-8").splitlines():
        if not line.split()[0].endswith(":"):
            is_the_file = line.endswith(str(path))
        elif is_the_file and line.startswith("Rss:"):
            total += 1024 * int(line.split()[1])
    return total
