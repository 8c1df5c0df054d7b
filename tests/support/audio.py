"""Making recordings. Importing this skips the test module if soundfile or soxr is missing."""

import io
from pathlib import Path

import numpy as np
import pytest

soundfile = pytest.importorskip("soundfile")
soxr = pytest.importorskip("soxr")


def noise(count, seed=0, channels=None):
    """Float32 that 16 bits hold exactly."""
    shape = count if channels is None else (count, channels)
    return (np.random.default_rng(seed).integers(-8000, 8000, shape) / 32768).astype(np.float32)


def encoded(samples, rate=16000, kind="WAV", subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return file.getvalue()


def record(path, samples, rate=16000, subtype=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype)
    return samples
