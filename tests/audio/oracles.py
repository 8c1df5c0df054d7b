"""The transforms on one utterance, by other people's libraries. Each of `ORACLES` gives `[T, n_mels]`."""

import functools

import numpy as np
import pytest
import torch


def reverberated(wave, response):
    """Lhotse's rule, by scipy: shifted to the response's peak, as long as the wave, and with its power."""
    if not wave.any():
        return wave
    convolved = pytest.importorskip("scipy.signal").fftconvolve(wave.double(), response.double())
    wet = torch.from_numpy(convolved[response.argmax() :][: len(wave)])
    return (wet * wave.norm() / wet.norm()).float()


def stft_magnitude(wave, *, margin, epsilon=0, n_fft=1024, win_length=1024, hop_length=256):
    wave = torch.nn.functional.pad(wave.double()[None], (margin, margin), "reflect")[0]
    window = torch.hann_window(win_length, dtype=torch.float64)
    spectrum = torch.stft(wave, n_fft, hop_length, win_length, window, center=False, return_complex=True)
    return (spectrum.abs().square() + epsilon).sqrt().float()


def _librosa(wave, rate, *, margin, epsilon, floor, n_fft=1024, win_length=None, hop_length=256, n_mels=80, **filters):
    librosa = pytest.importorskip("librosa")
    padded = np.pad(wave, margin(n_fft, hop_length), "reflect")
    spectrum = librosa.stft(padded, n_fft=n_fft, hop_length=hop_length, win_length=win_length, center=False)
    filters = librosa.filters.mel(sr=rate, n_fft=n_fft, n_mels=n_mels, **filters)
    return np.log(np.maximum(filters @ np.sqrt(np.abs(spectrum) ** 2 + epsilon), floor)).T


_centred = functools.partial(_librosa, margin=lambda n_fft, hop: n_fft // 2, epsilon=0)
_between_hops = functools.partial(_librosa, margin=lambda n_fft, hop: (n_fft - hop) // 2, floor=1e-5)


def _kaldi(wave, rate, *, scale, snip_edges, high_freq, n_mels=80):
    kaldi = pytest.importorskip("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither, options.frame_opts.snip_edges = rate, 0, snip_edges
    options.mel_opts.num_bins, options.mel_opts.high_freq = n_mels, high_freq
    fbank = kaldi.OnlineFbank(options)
    fbank.accept_waveform(rate, (wave * scale).tolist())
    fbank.input_finished()
    return np.array([fbank.get_frame(at) for at in range(fbank.num_frames_ready)]).reshape(-1, n_mels)


def _whisper(wave, rate, n_mels=80):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(feature_size=n_mels)
    return np.asarray(extractor(wave, sampling_rate=rate)["input_features"][0]).T


def _nemo(wave, rate):
    pytest.importorskip("librosa")
    features = pytest.importorskip("transformers").ParakeetFeatureExtractor()(wave, sampling_rate=rate)
    return np.asarray(features["input_features"][0])[: int(np.asarray(features["attention_mask"]).sum())]


ORACLES = {
    "tacotron2": functools.partial(_centred, floor=1e-5, fmax=8000),
    "hifigan": functools.partial(_between_hops, epsilon=1e-9, fmax=8000),
    "vits": functools.partial(_between_hops, epsilon=1e-6),
    "vocos": functools.partial(_centred, floor=1e-7, n_mels=100, htk=True, norm=None),
    "whisper": _whisper,
    "kaldi": functools.partial(_kaldi, scale=32768, snip_edges=True, high_freq=0),
    "lhotse": functools.partial(_kaldi, scale=1, snip_edges=False, high_freq=-400),
    "nemo": _nemo,
}
