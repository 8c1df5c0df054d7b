"""A dataset remembers the rate of its recordings, and says when it meets another."""

import pickle

import pytest

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader.sources import read
from gpuloader.transforms import AddNoise, LogMel, SpeedPerturb
from tests.support.audio import noise, record

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rate in (8000, 16000):
        for n in range(2):
            record(f"{rate}/{n}.wav", noise(4000 + n, n), rate)


def at(rate):
    return GPUDataset(read(str(rate), audio=True))


def first(data, *transform):
    return next(iter(DataLoader(data, 2, transform=transform)))


def saved(data):
    data.save("data")
    return GPUDataset.load("data")


WAYS = {
    "read": lambda data: data,
    "saved": saved,
    "pickled": lambda data: pickle.loads(pickle.dumps(data)),
    "mapped": lambda data: data.map(lambda batch: {"number": [1] * batch.batch_size}),
    "read again": GPUDataset,
}


@pytest.mark.parametrize("way", WAYS)
def test_log_mel_refuses_another_rate(way):
    data = WAYS[way](at(8000))
    first(data, LogMel("kaldi", sample_rate=8000, n_mels=23))
    with pytest.raises(DataError, match="'audio' was recorded at 8,000 Hz, but its sample_rate is 16,000"):
        first(data, SpeedPerturb(), LogMel("kaldi", sample_rate=16000))


def test_the_users_code_may_resample():
    def doubled(batch):
        return {"audio": batch.audio.repeat_interleave(2, 1), "audio_lengths": batch.audio_lengths * 2}

    log_mel = LogMel("kaldi", sample_rate=16000)
    assert first(at(8000), doubled, log_mel).mel.shape == first(at(8000).map(doubled), log_mel).mel.shape == (2, 48, 80)


def test_add_noise_refuses_another_rate():
    first(at(8000), AddNoise(at(8000)))
    with pytest.raises(DataError, match="the noise at 16,000"):
        first(at(8000), AddNoise(at(16000)))


def test_joining_two_rates_draws_a_warning():
    for rate in (8000, 16000):
        at(rate).save(f"part{rate}")
    for join in (
        lambda: GPUDataset(read("8000", audio=True) + read("16000", audio=True)),
        lambda: DataLoader(at(8000) + at(16000), 2),
        lambda: GPUDataset.load("part*"),
    ):
        with pytest.warns(UserWarning, match="joins recordings at 8,000 and 16,000 Hz"):
            join()


def test_corpora_with_other_columns_are_told_which_to_drop():
    labelled = WAYS["mapped"](at(8000))
    with pytest.raises(DataError, match=r"only some have the fields \['number'\].*drop="):
        DataLoader(at(8000) + labelled, max_tokens=20_000)
    assert len(DataLoader(at(8000) + labelled.map(dict, drop=["number"]), max_tokens=20_000)) == 1
