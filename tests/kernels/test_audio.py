"""The audio kernels and torch forms against a plain loop. test_sanitizers.py runs this again, instrumented."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._gather.request import Request
from gpuloader.transforms import AddNoise, Crop, Gain, LogMel, Spectrogram, SpeedPerturb
from gpuloader.transforms._recipes import RECIPES
from tests.kernels import native
from tests.support import audio_cases, oracle
from tests.support.audio_cases import Case

executors = pytest.mark.parametrize("executor", ["host", "portable", "torch", "cuda"], scope="session")


@executors
@settings(max_examples=25 if native.SANITIZED else 60)
@given(case=audio_cases.cases())
def test_any_chain_in_any_layout(executor, case):
    with native.in_charge(executor):
        audio_cases.check(case, "cpu")


@executors
@pytest.mark.parametrize("recipe", RECIPES)
def test_clips_of_no_steps_and_up(executor, recipe):
    lengths = [0, 1, 2, 3, 80, 159, 160, 255, 256, 399, 400, 513, 2100][:: 6 if recipe == "whisper" else 1]
    with native.in_charge(executor):
        audio_cases.check(Case(lengths, {}, recipe=recipe), "cpu")
        audio_cases.check(Case([0, 0], {}, False, (0.9,), (7,), recipe), "cpu")


@executors
def test_more_clips_than_a_launchs_arguments_hold(executor):
    with native.in_charge(executor):
        audio_cases.check(
            Case([n % 130 for n in range(150)], {}, True, (0.9, 1.1), (7, 99), "vits", audio_cases.SIZES[1]), "cpu"
        )


@pytest.mark.parametrize("executor", ["host", "portable"], scope="session")
@pytest.mark.parametrize("n_fft", [16, 24, 40, 96, 128, 256, 360, 800, 2048, 4096])
def test_every_kind_of_pass_in_the_fft(executor, n_fft):
    with native.in_charge(executor):
        sizes = {"n_fft": n_fft, "hop_length": n_fft // 4, "n_mels": 2}
        audio_cases.check(Case([3 * n_fft + 5], {}, recipe="vocos", sizes=sizes), "cpu")


@pytest.mark.parametrize("executor", ["host", "portable", "cuda"], scope="session")
@pytest.mark.parametrize("recipe", ["vits", "lhotse"])
def test_gains_windows_and_spectra_stay_within_clips_of_any_length(executor, recipe):
    """tests/audio holds the torch forms, which are the reference here, to other libraries."""

    def batch(name):
        with native.in_charge(name):
            data = GPUDataset(
                [{"audio": audio_cases.hiss(n, 0).astype("f4")} for n in (0, 1, 7, 33, 2049, 4100)], device="cpu"
            )
            return dict(next(iter(DataLoader(data, 6, seed=0, transform=steps))))

    spectrogram = Spectrogram(recipe, sample_rate=16_000, n_fft=40, win_length=36, hop_length=30)
    steps = [Gain(peak=2), Gain(db=(-3, 3)), Crop("audio", 2060, where="end"), Gain(rms_db=-9), spectrogram]
    torch.testing.assert_close(batch(executor), batch("torch"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_pcm", [False, True])
def test_threads_that_share_one_clip_give_the_same_bits(is_pcm):
    def batch(threads):
        torch.set_num_threads(threads)
        return next(iter(DataLoader(data, 2, seed=0, transform=steps)))

    field, usual = Field(storage_dtype=torch.int16 if is_pcm else None), torch.get_num_threads()
    data = GPUDataset([{"audio": torch.rand(n) - 0.5} for n in (150_000, 90_001)], {"audio": field}, device="cpu")
    steps = [SpeedPerturb(speeds=[0.937, 1.1]), AddNoise(data, p=1), LogMel("nemo", sample_rate=16_000)]
    try:
        with native.in_charge("host"):
            oracle.assert_same(batch(3), batch(1))
    finally:
        torch.set_num_threads(usual)


@executors
@pytest.mark.parametrize("recipe", ["kaldi", "tacotron2"])
def test_a_nan_stays_in_its_own_frames(executor, recipe):
    waves = [torch.rand(n) for n in (9000, 8000)]
    waves[0][4000] = torch.nan
    with native.in_charge(executor):
        data = GPUDataset([{"audio": wave} for wave in waves], device="cpu")
        mel = next(iter(DataLoader(data, 2, transform=LogMel(recipe, sample_rate=16_000)))).mel
    spoilt = mel.isnan().any(2 if recipe == "kaldi" else 1).sum(1).tolist()
    assert (2 <= spoilt[0] <= 4, spoilt[1]) == (True, 0)


@pytest.mark.parametrize(
    "key", [(), (0,), (7, 0, 3, 2**32 - 1), (2**32, 5, 2**63 + 1), (2**70, 1), tuple(range(12))], ids=str
)
def test_the_draws_are_numpys(key):
    with native.in_charge("host"):
        words = np.frombuffer(Request(key=key).random_words(1, 50), np.uint64)
    assert (words >> np.uint64(2)).tolist() == np.random.default_rng([1, *key]).integers(0, 2**62, 50).tolist()
    assert ((words >> np.uint64(11)) / 2**53).tolist() == np.random.default_rng([1, *key]).random(50).tolist()
