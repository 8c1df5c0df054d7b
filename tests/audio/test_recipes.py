"""The audio recipes in docs/recipes.md, run as they are written, against other libraries on each clip alone."""

import numpy as np
import pytest
import torch

from gpuloader import DataLoader
from gpuloader.transforms import SpeedPerturb
from tests.audio.oracles import ORACLES, reverberated, stft_magnitude
from tests.support.pages import blocks_in
from tests.support.processes import ROOT


def run(*headings):
    """Return the variables after the page's first block, and the blocks under these headings."""
    first, *sections = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8").split("\n## ")
    by_heading, variables = {each.partition("\n")[0]: each for each in sections}, {"print": lambda *values: None}
    text = first + "".join(by_heading[heading] for heading in headings)
    torch.manual_seed(0)
    exec("from gpuloader.transforms import *", variables)
    for block in blocks_in(text):
        exec(block, variables)
    variables["clips"] = {each["text"]: each["audio"].cpu() for each in variables["corpus"]}
    return variables


def start_of(window, clip):
    """Return the one step of `clip` at which the window begins."""
    head = window[:40]
    (start,) = ((clip.unfold(0, len(head), 1) - head).abs().amax(1) < 1e-5).nonzero().flatten().tolist()
    return start


def is_reverberated(found, dry, rooms):
    return any(torch.allclose(found, reverberated(dry, room.cpu()), atol=1e-4) for room in rooms)


def decibels(signal, noise):
    return float(20 * (signal.norm() / noise.norm()).log10())


def test_vits():
    page = run("VITS")
    batch = page["batch"].cpu()
    assert batch.spec_lengths.tolist() == sorted(batch.spec_lengths.tolist(), reverse=True)
    for text, spec, frames in zip(batch.text, batch.spec, batch.spec_lengths, strict=True):
        expected = stft_magnitude(page["clips"][text], margin=384, epsilon=1e-6)
        torch.testing.assert_close(spec[:, :frames], expected, atol=1e-4, rtol=1e-4)
        assert not spec[:, frames:].any()


def test_hifi_gan():
    librosa, page, were_short = pytest.importorskip("librosa"), run("HiFi-GAN"), set()
    for batch in (each.cpu() for each in page["loader"]):
        for text, audio, mel, target in zip(batch.text, batch.audio, batch.mel, batch.target, strict=True):
            clip = librosa.util.normalize(page["clips"][text].numpy()) * 0.95
            window = clip[start_of(audio, torch.from_numpy(clip)) :][:8192]
            were_short.add(len(window) < 8192)
            window = np.pad(window, (0, 8192 - len(window)))
            np.testing.assert_allclose(audio, window, atol=1e-6)
            np.testing.assert_allclose(mel.T, ORACLES["hifigan"](window, 22_050), atol=0.005)
            np.testing.assert_allclose(target.T, ORACLES["hifigan"](window, 22_050, fmax=None), atol=0.005)
    assert were_short == {True, False}


def test_ctc_with_wav2vec2():
    transformers, page = pytest.importorskip("transformers"), run("CTC with wav2vec2")
    batch = page["batch"].cpu()
    texts = [bytes(each[each != -100].tolist()).decode() for each in batch.labels]
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    clips = [page["clips"][text].numpy() for text in texts]
    theirs = extractor(clips, sampling_rate=16_000, padding=True, return_tensors="pt")
    assert not theirs.attention_mask.all()
    torch.testing.assert_close(batch.input_values, theirs.input_values, atol=1e-5, rtol=0)
    assert torch.equal(batch.attention_mask, theirs.attention_mask.bool())
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(vocab_size=256, conv_dim=[4] * 7, feat_extract_norm="layer", **sizes)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    torch.testing.assert_close(loss := model(**batch).loss, model(**theirs, labels=batch.labels).loss)
    assert loss.isfinite()


def test_speaker_verification():
    page = run("Speaker verification")
    cropped, wet, noisy, last = (
        next(iter(DataLoader(page["corpus"], 8, seed=0, transform=page["steps"][:count]))).cpu()
        for count in (1, 2, 3, 5)
    )
    changed = set()
    for at, text in enumerate(last.text):
        np.testing.assert_array_equal(cropped.audio[at], np.resize(page["clips"][text].numpy(), 32_000))
        is_dry, is_clean = torch.equal(wet.audio[at], cropped.audio[at]), torch.equal(noisy.audio[at], wet.audio[at])
        assert is_dry or is_reverberated(wet.audio[at], cropped.audio[at], page["rooms"])
        assert is_clean or 0 <= decibels(wet.audio[at], noisy.audio[at] - wet.audio[at]) <= 15
        changed |= {("dry", is_dry), ("clean", is_clean)}
        features = ORACLES["kaldi"](noisy.audio[at].numpy(), 16_000)
        np.testing.assert_allclose(last.mel[at], features - features.mean(0), atol=0.03)
    assert len(changed) == 4


def test_speech_enhancement():
    def played(clip, speed):
        return SpeedPerturb(speeds=[speed])({"audio": clip[None], "audio_lengths": [len(clip)]})["audio"][0]

    page = run("Speaker verification", "Speech enhancement")
    batch = next(iter(DataLoader(page["pairs"], 8, seed=0, transform=page["steps"]))).cpu()
    for at, (pair, length) in enumerate(zip(page["recorded"], batch.noisy_lengths, strict=True)):
        heads = {speed: played(pair["noisy"], speed).unfold(0, 40, 1) for speed in (0.9, 1, 1.1)}
        speed = min(heads, key=lambda each: (heads[each] - batch.noisy[at, :40]).abs().amax(1).min())
        start = start_of(batch.noisy[at], played(pair["noisy"], speed))
        for name in ("noisy", "clean"):
            window = played(pair[name], speed)[start : start + 16_000]
            torch.testing.assert_close(batch[name][at, :length], window)
            expected = stft_magnitude(window, margin=256, n_fft=512, win_length=512)
            torch.testing.assert_close(
                batch[f"{name}_spec"][at, :, : expected.shape[1]], expected, atol=1e-4, rtol=1e-4
            )

    wet, mixed = (
        next(
            iter(DataLoader(page["corpus"], 8, seed=0, outputs=page["outputs"], transform=page["spoiling"][:count]))
        ).cpu()
        for count in (2, 3)
    )
    for at, (clip, length) in enumerate(zip(page["clips"].values(), mixed.lengths, strict=True)):
        clean, heard, noisy = (each[at, :length] for each in (mixed.clean, wet.noisy, mixed.noisy))
        assert torch.equal(clean, clip[start_of(clean, clip) :][:16_000])
        assert torch.equal(heard, clean) or is_reverberated(heard, clean, page["rooms"])
        assert 0 <= decibels(heard, noisy - heard) <= 20
