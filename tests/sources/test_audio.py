"""Recordings decode to what soundfile and soxr give, and a file that would come out wrong is refused."""

import io
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from gpuloader import DataError, Field, GPUDataset
from gpuloader.sources import read
from gpuloader.sources._audio import Decoder, Segment
from tests.sources.test_costs import peak_of
from tests.support.audio import encoded, noise, record, soundfile, soxr

KINDS = {
    "16.wav": ("WAV", "PCM_16"),
    "8.wav": ("WAV", "PCM_U8"),
    "24.WAV": ("WAVEX", "PCM_24"),
    "float.wav": ("WAV", "FLOAT"),
    "ulaw.wav": ("WAV", "ULAW"),
    "gsm.wav": ("WAV", "GSM610"),
    "rf64.wav": ("RF64", None),
    "timit.wav": ("NIST", None),
    "a.sph": ("NIST", "ULAW"),
    "a.aiff": ("AIFF", None),
    "a.au": ("AU", None),
    "a.caf": ("CAF", None),
    "a.w64": ("W64", None),
    "a.flac": ("FLAC", None),
    "a.ogg": ("OGG", "VORBIS"),
    "a.opus": ("OGG", "OPUS"),
    "a.mp3": ("MP3", None),
}
kinds = pytest.mark.parametrize("name", KINDS)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(data, name="a.wav", **options):
    Path(name).write_bytes(data)
    return read(name, audio=True, **options)[0]["audio"]


def by_soundfile(data):
    with soundfile.SoundFile(io.BytesIO(data)) as sound:
        return sound.read(sound.frames, "float32")


def patched(data, start, value, size=4, order="little"):
    return data[:start] + value.to_bytes(size, order) + data[start + size :]


@kinds
def test_every_format_from_a_path_and_from_memory(name):
    data = encoded(noise(20_000), 16000, *KINDS[name])
    found = load(data, name)
    assert found.dtype == np.float32
    assert_array_equal(found, by_soundfile(data))
    decoder = Decoder.starting_with(file := lambda: io.BytesIO(data), "cell", None)
    assert_array_equal(decoder.waveform(decoder.decode(file, "cell")), found)


@kinds
def test_a_segment_is_a_slice_of_the_whole(name):
    data = encoded(noise(64_000), 16000, *KINDS[name])
    for offset in (0, 0.3, 1.7, 3.5):
        found = Decoder(16000, None).decode(lambda: io.BytesIO(data), name, Segment(offset, 0.5)).samples
        expected = by_soundfile(data)[round(offset * 16000) :][:8000]
        assert_allclose(found, expected, atol=1e-3 if KINDS[name][0] in ("OGG", "MP3") else 0, rtol=0)


@kinds
def test_truncation_is_refused_wherever_it_falls(name):
    data = encoded(noise(40_000), 16000, *KINDS[name])
    for size in [*range(0, 60, 7), *range(60, len(data), len(data) // 37), len(data) - 2]:
        with pytest.raises(DataError, match=f"^{name}: .*again"):
            load(data[:size], name)


@kinds
def test_damage_gives_a_waveform_or_a_data_error(name):
    data, random = encoded(noise(3000), 16000, *KINDS[name]), np.random.default_rng(0)
    refused = 0
    for _ in range(60):
        try:
            found = load(patched(data, random.integers(60), int(random.integers(2**32))), name, sample_rate=8000)
            assert found.ndim == 1
        except DataError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.opus", "a.mp3"])
def test_silence_is_not_taken_for_a_false_header(name):
    assert len(load(encoded(np.zeros(400_000), 16000, *KINDS[name]), name)) == 400_000


@pytest.mark.parametrize(
    ("kind", "start", "claim", "order"),
    [("WAV", 40, 2**32 - 256, "little"), ("FLAC", 22, 2**32 - 1, "big"), ("FLAC", 22, 10**8, "big")],
)
def test_a_header_that_claims_too_much_allocates_nothing(kind, start, claim, order):
    data = patched(encoded(noise(20_000), kind=kind), start, claim, order=order)

    def refused():
        with pytest.raises(DataError, match=r"a\.wav: its header claims"):
            load(data)

    assert peak_of(refused)[1] < 10**6


def test_wavs_as_programs_write_them():
    data = encoded(samples := noise(1000))
    for unknown in (0xFFFFFFFF, 0x7FFFF000, 0x7FFFEFFF, 0x7FFFFFFF, 0x80000000):
        assert_array_equal(load(patched(patched(data, 4, min(unknown + 36, 2**32 - 1)), 40, unknown)), samples)
    assert_array_equal(load(data[:36] + b"note\3\0\0\0abc\0" + data[36:] + b"id3 \2\0\0\0ab"), samples)
    assert_array_equal(load(patched(data, 4, len(data))), samples)
    assert_array_equal(load(encoded(samples, endian="BIG")), samples)
    assert load(encoded(samples[:0]), sample_rate=8000).shape == (0,)
    with pytest.raises(DataError, match="claims no audio, but 2,000 bytes follow"):
        load(patched(patched(data, 4, 36), 40, 0))


ID3V1, ID3V2 = b"TAG" + bytes(125), b"ID3\3\0\0\0\0\x10\0" + bytes(2048)


def test_audio_beyond_the_end_that_a_wav_declares():
    data = encoded(samples := noise(9000))
    for surplus in (ID3V1, ID3V2, bytes(5000), b"LIST\0\x10\0\0" + bytes(4096)):
        assert_array_equal(load(data + surplus), samples)
    with pytest.raises(DataError, match="leaves out the last 16,000 of its 18,044 bytes"):
        load(encoded(samples[:1000])[:44] + data[44:])


@pytest.mark.parametrize("name", ["16.wav", "a.aiff", "a.flac", "a.ogg", "a.opus", "a.mp3"])
@pytest.mark.parametrize("tag", [b"", ID3V1, ID3V2], ids=len)
def test_files_that_were_joined_are_not_cut_to_the_first(name, tag):
    first, second = (encoded(noise(length), 16000, *KINDS[name]) for length in (20_000, 9000))
    if not name.endswith((".ogg", ".opus")) or soundfile.__libsndfile_version__ != "1.2.0":  # It refuses their tags.
        assert len(load(first + tag, name)) == 20_000
    if not tag or name.endswith((".flac", ".ogg", ".opus", ".mp3")):
        with pytest.raises(DataError, match=name):
            load(first + tag + second, name)


@pytest.mark.parametrize("name", ["a.ogg", "a.opus", "a.mp3"])
def test_a_hole_never_makes_a_recording_shorter(name):
    data = encoded(noise(80_000), 16000, *KINDS[name])
    if name == "a.mp3":
        data = data[data.index(data[:2], 4) :]  # With no tag to give its length.
    for start in range(1000, len(data) - 3000, 1500):
        with pytest.raises(DataError, match=name):
            load(data[:start] + bytes(700) + data[start + 700 :], name)


def test_an_mp3_whose_length_is_a_guess():
    def untagged(samples):
        data = encoded(samples, kind="MP3")
        return data[data.index(data[:2], 4) :]

    quiet, loud = np.zeros(16000, np.float32), noise(16000)
    data = untagged(np.concatenate([quiet, loud]))
    assert 32_000 <= len(load(data, "a.mp3")) < soundfile.info("a.mp3").frames
    with pytest.raises(DataError, match=r"lets only .* be decoded"):
        load(untagged(np.concatenate([loud, quiet, quiet])), "a.mp3")
    with pytest.raises(DataError, match=r"lets only .* be decoded"):
        load(encoded(loud, kind="MP3") * 2, "a.mp3")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.wav", b"<html>Not found</html>", "not audio"),
        ("a.wav", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.m4a", b"\0\0\0\x20ftypM4A " + bytes(99), "ffmpeg"),
        ("a.sph", b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\n", "sph2pipe"),
        ("a.webm", b"\x1a\x45\xdf\xa3" + bytes(99), "ffmpeg"),
        ("a.wav", encoded(noise(9), rate=2), "rate of 2 Hz"),
    ],
    ids=range(6),
)
def test_foreign_files(name, data, cause):
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        load(data, name, sample_rate=16000)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_no_file_stays_open():
    before = os.listdir("/proc/self/fd")
    load(encoded(noise(9)))
    with pytest.raises(DataError):
        load(b"not audio at all")
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
def test_channels(subtype):
    data = encoded(samples := noise(100, channels=3), subtype=subtype)
    assert_array_equal(load(data, channel=0), samples[:, 0])
    assert_array_equal(load(data, channel=np.int64(2)), samples[:, 2])
    assert_allclose(load(data, channel="mean"), samples.mean(axis=1), atol=1e-7)
    with pytest.raises(DataError, match=r"a\.wav: it has 3 channels.*channel="):
        load(data)
    with pytest.raises(DataError, match="no channel 3"):
        load(data, channel=3)


def test_rates():
    first, second = record("x/a.wav", noise(800), 8000), record("x/b.flac", noise(2205), 22050)
    source = read("x", audio=True)
    assert source.sample_rate == 8000
    with pytest.raises(DataError, match=r"b\.flac: its rate is 22050 Hz.*8000 Hz.*a\.wav.*sample_rate="):
        GPUDataset(source)
    source = read("x", sample_rate=8000)
    assert source.sample_rate == 8000
    assert_array_equal(source[0]["audio"], first)
    assert_array_equal(source[1]["audio"], soxr.resample(second, 22050, 8000))


@pytest.mark.parametrize(("path", "workers"), [("x", 0), ("x/**/*.wav", 2)])
def test_a_folder_is_stored_exactly_as_pcm(path, workers, monkeypatch):
    names = [os.path.join("x", "p", "a.WAV"), os.path.join("x", "q", "b.wav")]
    clips = [record(name, noise(50 + n, n)) for n, name in enumerate(names)]
    Path("x/p/._a.wav").write_text("hidden")
    source = pickle.loads(pickle.dumps(read(path, audio=True)))
    monkeypatch.chdir("x")
    data = GPUDataset(source, {"audio": Field(storage_dtype=torch.int16)}, device="cpu", num_workers=workers)
    batch = data.batch([0, 1])
    assert list(data[0]) == ["audio", "path"]
    assert batch["path"] == names
    assert_array_equal(batch["audio"], [np.pad(clips[0], (0, 1)), clips[1]])


def test_audio_is_only_decoded_when_asked_for():
    record("x/a.wav", noise(9))
    for path in ("x", "x/*.wav", "x/a.wav"):
        with pytest.raises(DataError, match="pass audio=True"):
            read(path)
    np.save("x/b.npy", np.ones(2))
    assert (len(read("x")), read("x")[0]["data"].tolist(), read("x").sample_rate) == (1, [1, 1], None)
    with pytest.raises(DataError, match="leave the options for audio out"):
        read("x/*.npy", audio=True)


@pytest.mark.parametrize("library", ["soundfile", "soxr"])
def test_a_missing_library(monkeypatch, library):
    record("a.wav", noise(9))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"needs {library}.*pip install soundfile soxr"):
        read("a.wav", sample_rate=8000)


@pytest.mark.parametrize(
    "options",
    [{"audio": "wav"}, {"sample_rate": 0}, {"sample_rate": 22.05}, {"channel": -1}, {"channel": True}, {"files": "a"}],
)
def test_bad_options(options):
    with pytest.raises(DataError, match=f"^{next(iter(options))} must"):
        read(".", **options)
