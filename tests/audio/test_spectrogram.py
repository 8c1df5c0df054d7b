"""`Spectrogram`, against `torch.stft` on each sample alone, and the mask that `LogMel` adds."""

import numpy as np
import pytest
import torch

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader._kernels.recipe import filters_of
from gpuloader.transforms import LogMel, Spectrogram, SpeedPerturb
from tests.audio.oracles import stft_magnitude
from tests.audio.support import dataset, hissing, layouts
from tests.kernels import native
from tests.support import oracle

WAVES = [hissing(length) for length in (5000, 1024, 2559)]
executors = pytest.mark.parametrize("executor", ["host", "portable", "torch", "cuda"])


def batch_of(*steps, waves=WAVES, layout=None):
    return next(iter(DataLoader(dataset(waves, layout), len(waves), transform=steps, seed=0)))


@executors
@layouts
@pytest.mark.parametrize(
    ("recipe", "sizes"), [("vits", {}), ("tacotron2", {"n_fft": 240, "win_length": 200, "hop_length": 77})], ids=str
)
def test_it_is_torchs_stft_of_each_clip(executor, layout, recipe, sizes):
    with native.in_charge(executor):
        batch = batch_of(Spectrogram(recipe, sample_rate=8000, pad_value=-7, **sizes), layout=layout)
    own = {"margin": 384, "epsilon": 1e-6} if recipe == "vits" else {"margin": 120}
    expected = [stft_magnitude(wave, **own, **sizes) for wave in WAVES]
    torch.testing.assert_close(batch.spec, oracle.pad(expected, (1,), -7), atol=1e-4, rtol=1e-4)
    assert batch.spec_lengths.tolist() == [each.shape[1] for each in expected]


@executors
@pytest.mark.parametrize("recipe", ["hifigan", "vocos", "kaldi", "lhotse", "whisper", "nemo"])
def test_the_recipes_filters_turn_it_into_the_log_mel(executor, recipe):
    log_mel = LogMel(recipe, sample_rate=16_000)
    with native.in_charge(executor):
        batch = batch_of(Spectrogram(recipe, sample_rate=16_000), log_mel, waves=[*WAVES, hissing(0)])
    filters = torch.from_numpy(filters_of(log_mel._recipe)).float()
    specs, mels = (each if recipe in ("kaldi", "lhotse") else each.mT for each in (batch.spec, batch.mel))
    assert (specs.shape[2], batch.spec_lengths.tolist()) == (log_mel._recipe.n_fft // 2 + 1, batch.mel_lengths.tolist())
    for spec, mel, count in zip(specs, mels, batch.spec_lengths[:3], strict=False):
        expected = (spec[:count, : len(filters)] @ filters + 2**-24 * (recipe == "nemo")).log()
        if recipe == "nemo":
            expected = (expected - expected.mean(0)) / expected.std(0)
        np.testing.assert_allclose(
            mel[:count], expected / np.log(10) / 4 + 1 if recipe == "whisper" else expected, atol=2e-3
        )


def test_map_stores_it_and_gradients_pass():
    spectrogram = Spectrogram("vits", sample_rate=22_050)
    oracle.assert_same(dataset(WAVES).map(spectrogram).batch(range(3)).spec, batch_of(spectrogram).spec)
    batch = batch_of()
    batch.audio.requires_grad_()
    spectrogram(batch).spec.sum().backward()
    assert (batch.audio.grad[1, :1024].all(), batch.audio.grad[1, 1024:].any()) == (True, False)


@pytest.mark.parametrize("recipe", ["kaldi", "vits", "whisper"])
@pytest.mark.parametrize(("mask", "name"), [(True, "mel_mask"), ("attention_mask", "attention_mask")])
def test_log_mels_mask_marks_its_real_frames_wherever_it_runs(recipe, mask, name):
    log_mel = LogMel(recipe, sample_rate=16_000, mask=mask)
    stored = dataset(WAVES).map(log_mel, batch_size=2)
    for batch in (batch_of(SpeedPerturb(), log_mel), log_mel(log_mel(batch_of())), stored.batch(range(3))):
        width = batch.mel.shape[1 if recipe == "kaldi" else 2]
        oracle.assert_same(batch[name], torch.arange(width) < batch.mel_lengths[:, None])
    assert batch_of(log_mel).to("meta")[name].is_meta


def with_tokens():
    samples = [{"audio": wave, "ids": [1] * n} for n, wave in enumerate(WAVES)]
    return GPUDataset(samples, outputs={"audio": "audio", "attention_mask": "ids_mask"})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Spectrogram("vits", sample_rate=22_050, n_mels=80), "Spectrogram: unknown size 'n_mels'"),
        (lambda: Spectrogram("vits", sample_rate=22_050, win_length=2000), "win_length must be from 2 to n_fft"),
        (lambda: LogMel("vits", sample_rate=22_050, mask="mel_lengths"), "a name of its own"),
        (lambda: LogMel("vits", sample_rate=22_050, mask=1), "mask must be True, False"),
        (
            lambda: DataLoader(with_tokens(), transform=LogMel("vits", sample_rate=22_050, mask="attention_mask")),
            "already has 'attention_mask', which is no mask of 'mel'",
        ),
    ],
)
def test_misuse(use, message):
    with pytest.raises(DataError, match=message):
        use()
