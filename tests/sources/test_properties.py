"""Random tables are read back exactly, and random damage gives a `DataError` or a valid dataset."""

import csv
import io
import random

import numpy as np
import pytest
import torch

from gpuloader import DataError, GPUDataset
from gpuloader.sources import read
from tests.sources.files import columns, mel, saved, torch_saved

SPLICES = [*(bytes([byte]) for byte in b'"|,;\t\n\r\0\xff\\{[(-.#9 '), b"\xef\xbb\xbf", b"\xff" * 4, b"9" * 12]
TABLE = "mel|n|text\nmels/a.npy|1|one\nmels/b.npy|2.5|twö\nmels/c.npy|3|three\n"
MANIFESTS = {
    "list.txt": TABLE.encode(),
    "bare.txt": TABLE.partition("\n")[2].encode(),
    "list.csv": TABLE.replace("|", ",").replace("one", '"o, ""ne"""').encode(),
    "semicolons.csv": ("Title\n" + TABLE.replace("|", ";").replace("2.5", "2,5")).encode(),
    "list.tsv": TABLE.replace("|", "\t").encode("utf-16"),
    "list.jsonl": b'{"mel": "mels/a.npy", "ids": [1, 2]}\n{"mel": "mels/b.npy", "ids": [3]}\n',
}
ARRAYS = {
    "x.npy": saved(np.save, mel(1)),
    "x.npz": saved(np.savez, mel=mel(1), text="hi"),
    "compressed.npz": saved(np.savez_compressed, mel=mel(1), text="hi"),
    "x.pt": torch_saved({"mel": torch.tensor(mel(1)), "text": "hi"}),
    "old.pt": torch_saved(torch.tensor(mel(1)), _use_new_zipfile_serialization=False),
}


def damaged(contents, rng):
    data = bytearray(contents)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        piece = rng.choice([rng.randbytes(1), rng.choice(SPLICES), data[rng.randrange(len(data) + 1) :][:20], b""])
        removed = rng.choices([len(piece), 0, rng.randrange(12), len(data)], weights=[6, 2, 2, 1])[0]
        data[start : start + removed] = piece
    return bytes(data)


def sample_count(path):
    """None if the file is refused, which must be by name."""
    try:
        samples = list(read(path))
    except DataError as error:
        if str(path) not in str(error):
            raise
        return None
    try:
        return GPUDataset(samples).batch(range(len(samples))).batch_size
    except DataError:  # The values may no longer belong together.
        return None


@pytest.mark.filterwarnings("ignore")  # numpy and torch remark on odd headers.
@pytest.mark.parametrize("name", [*MANIFESTS, *ARRAYS])
def test_damage(write, name):
    rng, contents = random.Random(name), (MANIFESTS | ARRAYS)[name]
    counts = {sample_count(write(damaged(contents, rng), name)) for _ in range(300)}
    assert {None, sample_count(write(contents, name))} <= counts
    assert len(counts) > 1


@pytest.mark.parametrize("delimiter", "|\t,;")
def test_damage_to_one_row_never_loses_another(write, delimiter):
    rng, accepted = random.Random(delimiter), 0
    for _ in range(300):
        lines = [f"{name}.wav{delimiter}some words".encode() for name in "abcde"]
        hurt = rng.sample(range(5), 2)
        for n in hurt:
            lines[n] = lines[n][:6] + damaged(lines[n][6:], rng)
        try:
            found = columns(read(write(b"\n".join(lines))))["column1"]
        except DataError:
            continue
        accepted += 1
        assert {f"{name}.wav" for name in "abcde"} <= set(found), lines
    assert accepted > 30


@pytest.mark.parametrize("delimiter", "|\t,;")
def test_what_the_csv_module_writes_is_read_back(write, delimiter):
    rng = random.Random(delimiter)
    for _ in range(100):
        texts = ["a" + "".join(rng.choices('ab é"|\t,;', k=rng.randrange(8))) + "z" for _ in range(rng.randint(1, 5))]
        rows = [(f"{n}.wav", text, rng.uniform(-9, 9)) for n, text in enumerate(texts)]
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("path", "text", "score"), *rows])
        assert [tuple(sample.values()) for sample in read(write(text.getvalue()))] == rows
