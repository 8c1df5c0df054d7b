"""A binary file given as a manifest is refused with what is read, and text that starts like one is still text."""

import bz2
import gzip
import pickle

import numpy as np
import pytest

from gpuloader import DataError
from gpuloader.sources import read
from tests.sources.files import saved

LINE = b'{"id": "a"}\n'
WHAT_IS_READ = r"encoding=.*not text.*\.npy.*\.gz"
FILES = {
    "cut.jsonl.gz": (gzip.compress(LINE)[:-6], "gzip data is truncated"),
    "plain.jsonl.gz": (LINE, r"take \.gz off its name"),
    "gzipped.jsonl": (gzip.compress(LINE), WHAT_IS_READ),
    "a.bz2": (bz2.compress(LINE), WHAT_IS_READ),
    "tokens.u16": (np.arange(1, 100, dtype="<u2").tobytes(), WHAT_IS_READ),
    "a.dat": (saved(np.save, np.ones(3)), WHAT_IS_READ),
    "a.pkl": (pickle.dumps([1]), WHAT_IS_READ),
    "a.flac": (b'fLaC\0\0\0"\x10\0', "audio=True"),
    "a.1234.gpuloader-unfinished": (bytes(200), "did not finish"),
    "b.1234.gpuloader-unfinished": (b"\2\0\0\0\0\0\0\0{}", "did not finish"),
}


@pytest.mark.parametrize("name", FILES)
def test_refused(write, name):
    contents, cause = FILES[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read(write(contents, name))


@pytest.mark.parametrize("start", ["ID3", "RIFF", "RIFF1234WAVE", "fLaC", "OggS", "BZh9", "PAR1", "PK"])
def test_text_that_starts_like_a_binary_file(write, start):
    assert read(write(f"{start}|mels/a.npy|1\n" * 2), names=("a", "b", "c"))[0]["a"] == start


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_with_no_mark_needs_its_encoding(write, encoding):
    path = write("id|text\n1|你好\n".encode(encoding))
    with pytest.raises(DataError, match="encoding="):
        read(path)
    assert list(read(path, encoding=encoding)) == [{"id": 1, "text": "你好"}]


def test_a_byte_order_mark_overrides_the_encoding(write):
    assert read(write("id|text\n1|é\n".encode("utf-8-sig")), encoding="cp1252")[0] == {"id": 1, "text": "é"}
