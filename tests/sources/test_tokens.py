"""Token streams in nanoGPT's, llm.c's and Megatron's formats."""

import os
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader._tools.cli import main
from gpuloader.sources import _tokens, read
from tests.sources.test_costs import peak_of

END = 50256
DOCUMENTS = [[1, 2, END], [END], [65535, 4, 5, END], [6]]
STREAM = [token for document in DOCUMENTS for token in document]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bare(path, tokens=STREAM, dtype="<u2", header=()):
    Path(path).write_bytes(
        np.array(header, "<i4").tobytes().ljust(1024 * bool(header), b"\0") + np.array(tokens, dtype).tobytes()
    )
    return path


def megatron(stem, sequences=DOCUMENTS, code=8, dtype="<u2", modes=b""):
    bare(f"{stem}.bin", [token for each in sequences for token in each], dtype)
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), 3)
    bounds = np.array([0, 1, len(lengths)], "<i8")
    Path(f"{stem}.idx").write_bytes(head + lengths.tobytes() + offsets.tobytes() + bounds.tobytes() + modes)
    return f"{stem}.idx"


def tokens(path, **options):
    found = [sample["tokens"].tolist() for sample in read(path, **options)]
    for source in (read(path, **options, index="i", skip_bad=True) for _ in range(2)):
        assert [sample["tokens"].tolist() for sample in source] == found
        assert source.lengths_of("tokens").tolist() == list(map(len, found))
    return found


@pytest.mark.parametrize("dtype", ["uint16", np.uint16, np.dtype("u2"), torch.uint16])
def test_a_bare_stream_is_one_sequence(dtype):
    assert tokens(bare("train.bin"), dtype=dtype) == [STREAM]
    assert GPUDataset(read("train.bin", dtype=dtype)).lengths_of("tokens").tolist() == [len(STREAM)]


def test_a_separator_ends_each_document(monkeypatch):
    monkeypatch.setattr(_tokens, "_BLOCK_BYTES", 8)
    assert tokens(bare("train.bin"), dtype="uint16", separator=END) == DOCUMENTS
    assert tokens(bare("zero.bin", [3, 0, 4, 0], "<i4"), dtype="int32", separator=0) == [[3, 0], [4, 0]]


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llm_c_gives_its_dtype_and_its_separators_go_first(magic, version, dtype):
    shards = [[END, 1, END, 2], [3, END, 4]]
    for n, shard in enumerate(shards):
        bare(f"train_{n}.bin", shard, dtype, (magic, version, len(shard)))
    assert tokens("train_*.bin") == shards
    assert tokens("train_*.bin", separator=END) == [[END, 1], [END, 2], [3], [END, 4]]
    assert read("train_0.bin")[0]["tokens"].dtype == dtype


@pytest.mark.parametrize(
    ("code", "dtype", "modes"), [(8, "<u2", b""), (4, "<i4", bytes(5)), (6, "<f8", b""), (7, "<f4", b"")]
)
def test_megatron(code, dtype, modes):
    megatron("a", sequences := [[], *DOCUMENTS], code, dtype, modes)
    assert tokens("a.idx") == tokens("a.bin") == tokens("a.*") == sequences
    assert read("a.idx")[1]["tokens"].dtype == dtype


def shortened(path, by, to_read=None):
    os.truncate(path, os.path.getsize(path) - by)
    return to_read or path


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: bare("a.bin"), {}, "a.bin: nothing in a bare stream gives the tokens' type"),
        (lambda: bare("a.bin"), {"dtype": "uint32"}, "its 18 bytes are not one or more tokens of uint32"),
        (lambda: bare("a.bin", []), {"dtype": "uint16"}, "a.bin: it is empty"),
        (lambda: bare("a.bin", list(b"version https://git-lfs."), "u1"), {"dtype": "uint16"}, "Git LFS pointer"),
        (lambda: bare("a.bin"), {"dtype": "uint8", "separator": END}, "none of its tokens, read as uint8, is 50256"),
        (lambda: bare("a.bin"), {"dtype": "float32"}, "dtype must be an integer type"),
        (lambda: bare("a.bin"), {"dtype": "uint16", "separator": "\n"}, "separator must be the token"),
        (lambda: bare("a.bin") and ".", {"dtype": "uint16"}, "a glob of one split's files"),
        (lambda: bare("a.txt"), {"separator": 0}, "give token streams"),
        (lambda: bare("a.bin", header=(20240520, 1, 10)), {}, "counts 10 tokens, but 18 bytes follow"),
        (lambda: bare("a.bin", header=(20240520, 2, 9)), {"dtype": "uint16"}, "version 2 of llm.c's header"),
        (lambda: bare("a.bin", header=(20240520, 1, 9)), {"dtype": "int32"}, "are uint16, but dtype= says int32"),
        (lambda: megatron("a") and megatron("b", code=4, dtype="<i4") and "*.idx", {}, "b.bin: its tokens are int32"),
        (lambda: shortened(megatron("a"), 3), {}, "a.idx: .* does not fit the 4 sequences"),
        (lambda: megatron("a") and shortened("a.bin", 2), {}, "do not end where a.bin does"),
        (lambda: megatron("a", code=9), {}, "not version 1 of Megatron's index"),
        (lambda: megatron("a"), {"separator": END}, "leave separator= out"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(DataError, match=message):
        read(make(), **options)


@pytest.mark.parametrize("flags", [["--workers", "1"], ["--dtype", "int64", "--storage-dtype", "uint16"]])
def test_pack_never_holds_a_stream_whole(flags):
    stream = np.resize(np.arange(50021, dtype=np.uint16), 2**25)
    stream.tofile("train.bin")
    _, peak = peak_of(lambda: main(["pack", "train.bin", "out", "--token-dtype", "uint16", *flags]))
    assert peak < stream.nbytes / 2
    assert np.array_equal(GPUDataset.load("out")[0]["tokens"].cpu().numpy(), stream)
    assert len(DataLoader(GPUDataset.load("out"), 8, row_length=2**12, split_long=True)) == 2**10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_a_stream_are_released_as_it_is_read():
    np.ones(2**24, np.uint16).tofile("train.bin")
    sample = read("train.bin", dtype="uint16")[0]
    GPUDataset([sample])
    resident = re.search(r"train\.bin\n.*?^Rss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.S | re.M)
    assert int(resident[1]) < 4096


def test_a_stream_that_changed_is_refused():
    np.zeros(2**22, np.uint16).tofile("train.bin")
    source = read("train.bin", dtype="uint16")
    shortened("train.bin", 2)
    with pytest.raises(DataError, match=r"^train\.bin: the file has changed"):
        source[0]


def test_an_index_follows_megatrons_and_may_be_named_like_it():
    megatron("a")
    assert len(read("a.bin", index="i")) == 4
    was = os.stat("a.bin")
    megatron("a", [STREAM[:2], STREAM[2:]])
    os.utime("a.bin", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert len(read("a.bin", index="i")) == 2
    bare("train.bin")
    for path, separator, count in [("train.bin", None, 1), ("train*", END, 4), ("train.bin", END, 4)]:
        assert len(read(path, dtype="uint16", separator=separator, index="train.idx")) == count


def test_a_glob_does_not_join_splits():
    bare("train.bin"), bare("val.bin")
    with pytest.raises(DataError, match="splits train, val"):
        read("*.bin", dtype="uint16")
