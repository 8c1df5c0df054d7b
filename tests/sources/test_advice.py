"""Each call that an error of `read` quotes is made as it is quoted, and works."""

import re
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch

from gpuloader import DataError, GPUDataset
from gpuloader.sources import read
from tests.sources.files import saved, torch_saved
from tests.support.audio import encoded, noise

WAV, STEREO, NPY = encoded(noise(9)), encoded(noise(9, channels=2)), saved(np.save, np.ones(2))
OPTION = re.compile(r"\b(\w+)=(True|False|\d+|'[^']*'|\{.*?'\})")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(path, field, **options):
    with pytest.raises(DataError) as caught:
        read(path, **options)[0]
    advice = OPTION.findall(str(caught.value))
    assert advice, caught.value
    for name, value in advice:
        assert field in GPUDataset(read(path, **options | {name: eval(value)}))[0]


@pytest.mark.parametrize(
    ("files", "options", "field"),
    [
        ({"a.wav": WAV}, {}, "audio"),
        ({"a.wav": STEREO}, {"audio": True}, "audio"),
        ({"a.npy": saved(np.save, np.array(PurePosixPath("a")))}, {}, "data"),
        ({"a.pt": torch_saved({"x": np.ones(2)})}, {}, "x"),
        ({"a.csv": "id,text\n1,café\n".encode("cp1252")}, {}, "text"),
        ({"a.csv": "имя,text\n1,b\n2,c\n".encode("utf-16-le")}, {}, "text"),
        ({"a.csv": b"id,text\n1,b\n", "wavs/1.wav": WAV}, {"audio": True}, "audio"),
        ({"a.csv": b"audio,wav\n1,a.wav\n", "a.wav": WAV}, {"audio": True}, "wave"),
    ],
    ids=range(8),
)
def test_options(files, options, field):
    for name, contents in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(contents)
    follow(next(iter(files)), field, **options)


@pytest.mark.parametrize("column", ["path", "audio", "wav"])
def test_paths_in_parquet(column):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path("a.wav").write_bytes(WAV)
    pq.write_table(pa.table({column: ["a.wav"]}), "a.parquet")
    follow("a.parquet", "audio", audio=True)


def test_a_tensor_that_was_expanded():
    tensor = torch.ones(1).expand(2**27)
    torch.save(tensor, "a.pt")
    with pytest.raises(DataError, match=r"tensor\.contiguous\(\)"):
        read("a.pt")[0]
    torch.save(tensor[:9].contiguous(), "a.pt")
    assert read("a.pt")[0]["data"].tolist() == [1] * 9


def test_columns_that_pandas_wrote():
    frame = pytest.importorskip("pandas").DataFrame(rows := [{"text": "a", "n": 1}, {"text": "b", "n": 2}])
    frame.to_json("a.json")
    with pytest.raises(DataError, match=r"to_json\(path, orient='records'\)"):
        read("a.json")
    frame.to_json("a.json", orient="records")
    assert list(read("a.json")) == rows
