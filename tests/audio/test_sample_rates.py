"""A dataset remembers the rate of its recordings, and refuses another."""

import pickle

import pytest
import torch
from torch.utils.data import Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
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
    "shared": GPUDataset,
    "copied": lambda data: GPUDataset(Subset(data + data, [0, 3])),
    "perturbed": lambda data: data.map(SpeedPerturb(), batch_size=1),
    "scaled": lambda data: data.map(lambda batch: {"audio": batch.audio / 2}),
    "restyled": lambda data: data.map(dict, {"audio": Field(storage_dtype=torch.float16)}),
}


@pytest.mark.parametrize("way", WAYS)
def test_log_mel_refuses_another_rate(way):
    data = WAYS[way](at(8000))
    assert data.sample_rate == 8000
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


def test_features_and_plain_arrays_have_no_rate():
    mels = at(8000).map(LogMel("kaldi", sample_rate=8000, n_mels=23), drop=["audio"])
    assert (mels.sample_rate, GPUDataset([[0.5]]).sample_rate) == (None, None)
    mels.sample_rate = 8000  # A subclass may have an attribute of this name.
    assert pickle.loads(pickle.dumps(mels)).sample_rate == 8000


@pytest.mark.parametrize("name", ["audio", "wave"])
def test_a_stream_at_another_rate_is_refused_when_the_loader_is_built(name):
    def loader(rate, *steps):
        options = {"fields": {"audio": Field(axis=0)}, "outputs": {name: "audio", f"{name}_lengths": "audio_lengths"}}
        return DataLoader(Subset(read("8000", sample_rate=rate), [0, 1]), 2, transform=steps, **options)

    log_mel = LogMel("kaldi", sample_rate=16000, field=name)
    for step in (log_mel, AddNoise(at(16000), field=name)):
        with pytest.raises(DataError, match="recorded at 8,000 Hz"):
            loader(8000, SpeedPerturb(field=name), step)
    with pytest.raises(DataError, match="recorded at 8,000 Hz"):
        list(loader(8000, lambda batch: batch, log_mel))
    assert next(iter(loader(16000, log_mel))).mel.shape == (2, 48, 80)


def test_a_join_has_the_rate_that_any_part_knows():
    unknown = GPUDataset(list(read("8000", audio=True)))
    narrow = GPUDataset(at(8000), {"audio": Field(storage_dtype=torch.float16)})
    for other in (at(8000), narrow):
        with pytest.raises(DataError, match="recorded at 8,000 Hz"):
            DataLoader(unknown + other, 2, transform=LogMel("kaldi", sample_rate=16000))


def test_joining_two_rates_is_refused():
    for rate in (8000, 16000):
        at(rate).save(f"part{rate}")
    low, high = read("8000", audio=True), read("16000", audio=True)
    for join in (
        lambda: GPUDataset(low + high),
        lambda: DataLoader(low + high, 2, fields={"audio": Field(axis=0)}),
        lambda: DataLoader(at(8000) + at(16000), 2),
        lambda: GPUDataset.load("part*"),
    ):
        with pytest.raises(DataError, match=r"at 8,000 and 16,000 Hz.*read\(\.\.\., sample_rate=8000\)"):
            join()
    assert GPUDataset(low + read("16000", sample_rate=8000)).sample_rate == 8000


def cells(*rates):
    return [{"audio": {"array": torch.zeros(900 + n), "sampling_rate": rate}} for n, rate in enumerate(rates)]


def test_cells_carry_their_rate():
    log_mel, fields = LogMel("kaldi", sample_rate=16000, field="audio.array"), {"audio.array": Field(axis=0)}
    assert saved(GPUDataset(cells(48000, 48000))).sample_rate == 48000
    for source, options in ((GPUDataset(cells(48000, 48000)), {}), (cells(48000, 48000), {"fields": fields})):
        with pytest.raises(DataError, match="recorded at 48,000 Hz"):
            list(DataLoader(source, 2, transform=log_mel, **options))
    mixed = cells(16000, 16000, 8000)
    for use in (lambda: GPUDataset(mixed), lambda: list(DataLoader(mixed, 2, fields=fields))):
        with pytest.raises(DataError, match="sampling_rate is 8,000 Hz, but earlier samples have 16,000"):
            use()


def test_corpora_with_other_columns_are_told_which_to_drop():
    labelled = WAYS["mapped"](at(8000))
    with pytest.raises(DataError, match=r"only some have, with data.map\(dict, drop=\['number'\]\)"):
        DataLoader(at(8000) + labelled, max_tokens=20_000)
    assert len(DataLoader(at(8000) + labelled.map(dict, drop=["number"]), max_tokens=20_000)) == 1


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"transform": lambda batch: batch}])
def test_a_collate_fn_of_the_users_may_join_two_rates(options):
    for join in (at(8000) + at(16000), read("8000", audio=True) + read("16000", audio=True)):
        (batch,) = DataLoader(join, 4, collate_fn=lambda samples: torch.tensor(len(samples)), **options)
        assert batch == 4
    with pytest.raises(DataError, match="at 8,000 and 16,000 Hz"):
        DataLoader(at(8000) + at(16000), 4, collate_fn=at(8000).collate, **options)


def test_a_map_that_resamples_cells_is_told_to_return_their_rate():
    def resampled(**rate):
        def halve(batch):
            cell = batch["audio"]
            return {"audio": {"array": cell["array"][:, ::2], "array_lengths": cell["array_lengths"] // 2, **rate}}

        return GPUDataset(cells(32000, 32000, 32000)).map(halve)

    log_mel = LogMel("kaldi", sample_rate=16000, field="audio.array")
    with pytest.raises(DataError, match="map, which must also return the new sampling_rate"):
        first(resampled(), log_mel)
    assert first(resampled(sampling_rate=torch.full((3,), 16000)), log_mel).mel.shape == (2, 1, 80)
