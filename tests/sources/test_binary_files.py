"""A binary file given as a manifest is called what it is, and text that starts like one is still text."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import wave

import numpy as np
import pytest
import torch

from gpuloader import DataError
from gpuloader._tools.cli import main
from gpuloader.sources import read

LINE = b'{"id": "a"}\n'


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def write_wave(file):
    with wave.open(file, "wb") as audio:
        audio.setparams((1, 2, 16000, 0, "NONE", ""))
        audio.writeframes(bytes(range(256)))


FILES = {
    "a.jsonl.gz": (gzip.compress(LINE)[:-6], "gzip data is truncated"),
    "a.jsonl": (gzip.compress(gzip.compress(LINE)), "gzip.*gunzip"),
    "a.tar.gz": (gzip.compress(tarfile.TarInfo("a.npy").tobuf()), "tar archive"),
    "a.bz2": (bz2.compress(LINE), "bzip2"),
    "a.xz": (lzma.compress(LINE), "xz"),
    "a.lzma": (lzma.compress(b"abc", lzma.FORMAT_ALONE), "LZMA"),
    "a.table": (b"PAR1\x15\0", r"Parquet.*end in \.parquet"),
    "tokens.bin": (np.arange(1, 100, dtype="<u2").tobytes(), "binary data"),
    "a.wav": (written(write_wave), "WAV audio.*audio=True"),
    "a.flac": (b'fLaC\0\0\0"\x10\0', "FLAC audio"),
    "a.mp3": (b"ID3\4\0\0\0\0\0#", "MP3 audio"),
    "a.dat": (written(lambda file: np.save(file, np.ones(3))), "numpy array.*Rename"),
    "a.tensor": (written(lambda file: torch.save(torch.ones(3), file)), r"zip archive.*\.pt"),
    "a.pkl": (pickle.dumps([1]), "pickle"),
    "a.tar": (tarfile.TarInfo("a.npy").tobuf(), "tar archive"),
    "a.raw": (np.random.default_rng(0).random(4000, np.float32).tobytes(), "binary data"),
    "a.bin": (b"\xe9\n\1\2\3", "binary data"),
    "a.1234.gpuloader-unfinished": (bytes(200), "did not finish"),
    "b.1234.gpuloader-unfinished": (b"\2\0\0\0\0\0\0\0{}", "did not finish"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_cause_is_named_and_the_encoding_is_not(write, name, capsys):
    contents, cause = FILES[name]
    path = write(contents, name)
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read(path)
    assert main(["inspect", str(path)]) == 1
    assert "encoding" not in capsys.readouterr().err.replace(str(path), "")


@pytest.mark.parametrize("start", ["ID3", "RIFF", "RIFF1234WAVE", "fLaC", "OggS", "BZh9", "PAR1", "PK"])
def test_text_that_starts_like_a_binary_file(write, start):
    assert read(write(f"{start}|mels/a.npy|1\n" * 2), names=("a", "b", "c"))[0]["a"] == start


def test_wide_text_with_no_mark_is_still_told_to_name_its_encoding(write):
    with pytest.raises(DataError, match="encoding='utf-16-le'"):
        read(write("你好|mels/a.npy\n".encode("utf-16-le")))
