"""What people were trying to do when other loaders failed them."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from tests.support import corpora, oracle, processes

VCTK = processes.REAL_DATA / "vctk_mels"


def test_tacotron_mels_with_eight_outputs():
    rng = np.random.default_rng(0)
    samples = [
        {
            "text": rng.integers(1, 148, 2 * tokens)[::2],
            "mel": rng.standard_normal((frames, 80)).T,
            "gate": torch.arange(frames).eq(frames - 1).float(),
            "speaker": tokens % 3,
            "id": np.int64(2**40 + frames),
            "name": f"LJ-{frames} «ʃ»",
        }
        for tokens, frames in [(11, 97), (30, 211), (5, 33), (17, 140), (9, 64)]
    ]
    outputs = ("text", "text_lengths", "mel", "gate", "mel_lengths", "speaker", "id", "name")
    data = GPUDataset(samples, {"gate": Field(pad_value=1, aligned_with="mel")}, outputs=outputs)
    for batch, chosen in zip(DataLoader(data, batch_size=3), (samples[:3], samples[3:]), strict=True):
        column = {name: [sample[name] for sample in chosen] for name in chosen[0]}
        expected = {
            "text": oracle.pad([torch.tensor(text) for text in column["text"]]),
            "text_lengths": torch.tensor([len(text) for text in column["text"]]),
            "mel": oracle.pad([torch.tensor(mel) for mel in column["mel"]], (1,)),
            "gate": oracle.pad(column["gate"], value=1),
            "mel_lengths": torch.tensor([mel.shape[1] for mel in column["mel"]]),
            "speaker": torch.tensor(column["speaker"]),
            "id": torch.tensor(column["id"]),
            "name": column["name"],
        }
        oracle.assert_same(batch, expected)
        assert batch["mel"].dtype == torch.float64


def test_time_major_speech_with_a_batch_larger_than_the_dataset_and_workers():
    rng = np.random.default_rng(0)
    samples = {f"utt{n}": (f"utt{n}", rng.standard_normal((9 * n, 40)), list(range(n))) for n in range(1, 6)}
    data = GPUDataset(
        list(samples.values()),
        {"x": Field(dtype=torch.float32, batch_first=False), "labels": Field(pad_value=-1)},
        names=("key", "x", "labels"),
        outputs=("key", "x", "labels", "x_lengths", "labels_lengths"),
    )
    loader = DataLoader(data, batch_size=40, shuffle=True, num_workers=2)
    for _ in range(20):
        batches = iter(loader)
        keys, x, labels, x_lengths, label_lengths = next(batches)
        assert not multiprocessing.active_children()
        assert next(batches, None) is None
        assert sorted(keys) == list(samples)
        oracle.assert_same(x, oracle.pad([torch.tensor(samples[key][1]).float() for key in keys], batch_first=False))
        oracle.assert_same(labels, oracle.pad([torch.tensor(samples[key][2]) for key in keys], value=-1))
        assert x_lengths.tolist() == [len(samples[key][1]) for key in keys]
        assert label_lengths.tolist() == [len(samples[key][2]) for key in keys]


def test_fortran_order_comes_back_right_through_numpy():
    arrays = [np.asfortranarray(np.arange(3.0 * n).reshape(3, n)) for n in (4, 2)]
    batch = GPUDataset([{"x": array} for array in arrays]).batch([0, 1]).numpy()
    np.testing.assert_array_equal(batch["x"][0], arrays[0])
    np.testing.assert_array_equal(batch["x"][1], np.pad(arrays[1], ((0, 0), (0, 2))))


def test_use_after_close_is_a_python_error():
    with corpora.resident() as data:
        batches, joined = iter(DataLoader(data, 2)), iter(DataLoader(data + corpora.resident(), 2))
        kept, pending = next(batches), data.__getitems__([0])
        next(joined)
    data.close()
    for use in (
        lambda: data[0],
        lambda: data.batch([0]),
        lambda: data.collate(pending),
        lambda: pending[0],
        lambda: data.lengths_of("mel"),
        lambda: next(batches),
        lambda: next(joined),
        data.upload,
    ):
        with pytest.raises(RuntimeError, match="closed"):
            use()
    assert data.nbytes == 0
    oracle.assert_same(kept, corpora.collated(corpora.utterances(2)))


def test_leaving_the_interpreter_in_mid_epoch_prints_nothing():
    done = processes.script(
        """
        import torch, gpuloader
        data = gpuloader.GPUDataset([{"x": torch.ones(80, 500 + n)} for n in range(64)])
        batches = iter(gpuloader.DataLoader(data, 8, shuffle=True, num_workers=2, pin_memory=True))
        batch = next(batches)
        """
    )
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.skipif(not VCTK.is_dir(), reason="set GPULOADER_TEST_DATA to the folder of real data")
def test_an_epoch_of_real_mels():
    data = GPUDataset({"mel": np.load(path, mmap_mode="r"), "path": path} for path in sorted(VCTK.rglob("*.npy")))
    seen = []
    for batch in DataLoader(data, batch_size=6, shuffle=True):
        mels = [torch.from_numpy(np.load(path)) for path in batch["path"]]
        oracle.assert_same(batch["mel"], oracle.pad(mels))
        assert batch["mel_lengths"].tolist() == [len(mel) for mel in mels]
        seen += batch["path"]
    assert sorted(seen) == sorted(Path(VCTK).rglob("*.npy"))
    assert len(seen) == 20
