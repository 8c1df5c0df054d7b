"""Files that other people made. They are not part of the repository: GPULOADER_TEST_DATA names their folder."""

import numpy as np
import pytest
import torch

from gpuloader import GPUDataset
from gpuloader.sources import read
from tests.support import processes

DATA = processes.REAL_DATA
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="set GPULOADER_TEST_DATA to the folder of real data")


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("ljs_audio_text_test_filelist.txt", (str, str)),
        ("ljs_audio_text_test_filelist.txt.cleaned", (str, str)),
        ("vctk_audio_sid_text_val_filelist.txt", (str, int, str)),
    ],
)
def test_filelists_keep_every_row_and_every_quote(name, kinds):
    path = DATA / "filelists" / name
    rows = [line.split("|") for line in path.read_text(encoding="utf-8").splitlines()]
    expected = [[kind(cell.strip()) for kind, cell in zip(kinds, row, strict=True)] for row in rows]
    assert [list(sample.values()) for sample in read(path)] == expected


def test_a_folder_of_mels_for_each_speaker():
    paths = sorted((DATA / "vctk_mels").glob("*/*.npy"))
    data = GPUDataset(read(DATA / "vctk_mels"), device="cpu")
    assert len(data) == len(paths) == 20
    for n, path in enumerate(paths):
        assert data[n]["path"] == str(path)
        np.testing.assert_array_equal(data[n]["data"], np.load(path))


def test_a_tensor_saved_on_cuda():
    expected = torch.load(DATA / "saved_on_cuda/mel.pt", map_location="cpu", weights_only=True)
    batch = GPUDataset(read(DATA / "saved_on_cuda"), device="cpu").batch([0])
    assert batch["data"].shape == (1, 1, 80, 780)
    assert torch.equal(batch["data"][0], expected)


def test_every_codec():
    soundfile = pytest.importorskip("soundfile")
    paths = sorted(path for path in (DATA / "codecs").iterdir() if path.suffix != ".txt")
    assert len(GPUDataset(read(DATA / "codecs", sample_rate=16000, channel="mean"))) == len(paths) == 5
    for path in paths:
        expected = soundfile.read(path, dtype="float32", always_2d=True)[0][:, 0]
        np.testing.assert_allclose(read(path, channel=0)[0]["audio"], expected, atol=1e-6)


def test_lj_speech():
    soundfile = pytest.importorskip("soundfile")
    source = read(DATA / "ljspeech/metadata.csv", names=("id", "raw", "text"), files={"audio": "wavs/{id}.wav"})
    assert (len(source), source.sample_rate) == (8, 22050)
    for sample in source:
        np.testing.assert_array_equal(sample["audio"], soundfile.read(DATA / f"ljspeech/wavs/{sample['id']}.wav")[0])
