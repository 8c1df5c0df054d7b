"""`Gain` and `Reverb`, against numpy, scipy and Lhotse on each sample alone."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.sources import read
from gpuloader.transforms import Gain, Reverb
from tests.audio.oracles import reverberated
from tests.audio.support import dataset, hissing, layouts, room, unpadded
from tests.kernels import native
from tests.support import oracle

WAVES = [hissing(9000), hissing(1), hissing(0), torch.zeros(50), -hissing(20_001, 1) / 100]
executors = pytest.mark.parametrize("executor", ["host", "portable", "torch", "cuda"])


def through(transform, waves=WAVES, layout=None, seed=0):
    (batch,) = DataLoader(dataset(waves, layout), len(waves), transform=transform, seed=seed)
    return unpadded(batch.audio, batch.audio_lengths.tolist(), layout or {})


def rooms(*responses, **options):
    return GPUDataset(responses, {"data": Field(axis=0, **options)}, device="cpu")


@executors
@layouts
@pytest.mark.parametrize(
    ("gain", "factor"),
    [
        (Gain(db=-6), lambda wave: 10 ** (-6 / 20)),
        (Gain(peak=0.95), lambda wave: 0.95 / wave.abs().max()),
        (Gain(rms_db=-20), lambda wave: 0.1 / wave.square().mean().sqrt()),
    ],
    ids=["db", "peak", "rms_db"],
)
def test_each_sample_gets_its_own_level_and_silence_stays_silent(executor, layout, gain, factor):
    with native.in_charge(executor):
        found = through(gain, layout=layout)
    expected = [(wave * factor(wave.double())).float() if wave.any() else wave for wave in WAVES]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@executors
def test_what_no_float_could_raise_to_the_level_is_left(executor):
    with native.in_charge(executor):
        for gain in (Gain(peak=1), Gain(rms_db=0)):
            oracle.assert_same(through(gain, [torch.tensor([0, 1e-42])]), [torch.tensor([0, 1e-42])])


@pytest.mark.parametrize("executor", ["host", "torch", "cuda"])
def test_gains_are_uniform_in_decibels_and_follow_from_the_seed(executor):
    with native.in_charge(executor):
        found = torch.cat(through(Gain(db=(-10, 4)), [torch.ones(1)] * 300, seed=7))
    expected = np.random.default_rng([1, 7, 0, 0, 0]).uniform(-10, 4, 300)
    np.testing.assert_allclose(20 * found.log10(), expected, atol=1e-4)


@pytest.mark.parametrize("executor", ["host", "torch"])
@layouts
@pytest.mark.parametrize("lengths", [(1, 300), (4096, 4097, 17_000), (70_000, 40)], ids=str)
def test_reverb_is_scipys_convolution(executor, layout, lengths):
    responses = [room(length, peak=length // 3) for length in lengths]
    with native.in_charge(executor):
        found = through(Reverb(rooms(*responses), p=0.8), WAVES * 2, layout, seed=1)
    generator = np.random.default_rng([1, 1, 0, 0, 0])
    drawn = [at for at, chance in enumerate(generator.random(10)) if chance < 0.8 and len(WAVES[at % 5])]
    chosen = dict(zip(drawn, generator.integers(len(responses), size=len(drawn)), strict=True))
    assert (len(chosen) < 8, len(set(chosen.values())) > 1) == (True, True)
    for at, (each, wave) in enumerate(zip(found, WAVES * 2, strict=True)):
        if at in chosen:
            torch.testing.assert_close(
                each, reverberated(wave, responses[chosen[at]]), rtol=0, atol=1e-4 * max(wave.abs())
            )
        else:
            assert torch.equal(each, wave)


def test_reverb_is_lhotses_even_where_the_largest_step_is_negative(tmp_path):
    lhotse, soundfile = pytest.importorskip("lhotse"), pytest.importorskip("soundfile")
    response = room(6000, peak=200)
    response[90] = -0.99
    soundfile.write(tmp_path / "room.wav", response.numpy(), 16_000)
    theirs = lhotse.augmentation.ReverbWithImpulseResponse(lhotse.Recording.from_file(tmp_path / "room.wav"))
    stored = GPUDataset(read(tmp_path, audio=True), {"audio": Field(storage_dtype=torch.int16)})
    waves = [hissing(9000), hissing(700)]
    for found, wave in zip(through(Reverb(stored, p=1), waves), waves, strict=True):
        np.testing.assert_allclose(found, theirs(wave[None].numpy(), 16_000)[0], atol=1e-5)


def test_responses_may_be_joined_and_are_transformed_only_once(monkeypatch):
    responses = [room(length) for length in (50, 900, 5000)]
    joined = Subset(rooms(responses[2], room(9), responses[0]) + rooms(responses[1], pad_side="left"), [2, 3, 0])
    expected, reverb = through(Reverb(rooms(*responses), p=1)), pickle.loads(pickle.dumps(Reverb(joined, p=1)))
    oracle.assert_same(through(reverb), expected)
    transformed, rfft = [], torch.fft.rfft
    monkeypatch.setattr(torch.fft, "rfft", lambda frames, *size: transformed.append(frames) or rfft(frames, *size))
    through(reverb)
    assert len(transformed) == sum(len(wave) > 0 for wave in WAVES)


@pytest.mark.parametrize("make", [lambda: Gain(peak=1), lambda: Gain(rms_db=0), lambda: Reverb(rooms(room(99)), p=1)])
def test_in_a_training_step_the_batch_is_kept_and_gradients_reach_the_real_steps(make):
    batch = dataset([hissing(300), hissing(200), torch.zeros(9)]).batch(range(3))
    before, expected = batch.audio.clone(), make()(batch).audio
    assert torch.equal(batch.audio, before)
    batch.audio.requires_grad_()
    found = make()(batch).audio
    torch.testing.assert_close(found.detach(), expected, atol=1e-5, rtol=1e-5)
    found[1, :200].sum().backward()
    assert (batch.audio.grad.isfinite().all(), batch.audio.grad[1, :200].all()) == (True, True)
    assert not batch.audio.grad[1, 200:].any()


def test_responses_at_another_rate_are_refused(tmp_path):
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", room(99).numpy(), 16_000)
    slow, fast = (GPUDataset(read(tmp_path, sample_rate=rate)) for rate in (8000, 16_000))
    with pytest.raises(DataError, match=r"Reverb: .*8,000 Hz, but the responses at 16,000"):
        DataLoader(slow, transform=Reverb(fast))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Gain(), "exactly one of db, peak and rms_db"),
        (lambda: Gain(db=3, peak=1), "exactly one"),
        (lambda: Gain((-3, 3)), "as db="),
        (lambda: Gain(db=(3, -3)), "db must be a number, or a range"),
        (lambda: Gain(db=1000), "within ±200"),
        (lambda: Gain(peak=-3), "not decibels"),
        (lambda: Gain(rms_db=float("nan")), "rms_db must be a number"),
        (lambda: Reverb([room(9)]), "Reverb: responses must be a GPUDataset"),
        (lambda: Reverb(rooms(room(9), torch.zeros(9))), "sample 1 of the responses is silent"),
        (lambda: Reverb(rooms(torch.tensor([1, torch.nan]))), "not finite"),
        (lambda: Reverb(rooms(torch.ones(9, 2))), "one channel"),
        (lambda: Reverb(rooms(room(9)), p=2), "from 0 to 1"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(DataError, match=message):
        use()
