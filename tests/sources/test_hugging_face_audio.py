"""A Hugging Face `Audio` column gives the waveforms that `read` gives, resident and streamed."""

import pickle

import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import ConcatDataset, Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import LogMel
from tests.support.audio import encoded, noise, record, soxr

datasets = pytest.importorskip("datasets")
CLIPS = [noise(800 + 100 * n, n) for n in range(3)]


def dataset(cells=None, **options):
    cells = cells or [{"bytes": encoded(clip, 8000, "FLAC"), "path": f"{n}.flac"} for n, clip in enumerate(CLIPS)]
    table = datasets.Dataset.from_dict({"speech": cells, "n": list(range(len(cells)))})
    return table.cast_column("speech", datasets.Audio(**options))


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("rate", [None, 16000])
def test_resident_and_streamed(form, rate):
    source = dataset(sampling_rate=rate).select([2, 0, 1]).with_format(form)
    expected = [soxr.resample(CLIPS[n], 8000, rate, "HQ") if rate else CLIPS[n] for n in (2, 0, 1)]
    data = GPUDataset(source)
    assert data.sample_rate == (rate or 8000)
    streamed = DataLoader(source, 3, fields={"speech": Field(axis=-1)})
    for (batch,) in (
        DataLoader(data, 3),
        streamed,
        DataLoader(pickle.loads(pickle.dumps(streamed.dataset)), 3, fields=streamed.fields),
    ):
        assert batch["n"].tolist() == [2, 0, 1]
        assert batch["speech"].dtype == torch.float32
        for row, length, clip in zip(batch["speech"], batch["speech_lengths"], expected, strict=True):
            assert_array_equal(row[:length].cpu(), clip)
    assert "decode_example" not in vars(source.features["speech"])


def test_paths_joins_and_workers(tmp_path):
    record(tmp_path / "a.wav", CLIPS[1], 8000)
    on_disk = dataset([{"bytes": None, "path": str(tmp_path / "a.wav")}])
    data = GPUDataset(ConcatDataset([Subset(dataset(), [2]), on_disk]), num_workers=1)
    assert (data.sample_rate, data.lengths_of("speech").tolist()) == (8000, [1000, 900])
    assert_array_equal(data[1]["speech"].cpu(), CLIPS[1])


def test_another_rate_is_refused():
    with pytest.raises(DataError, match=r"8,?000"):
        DataLoader(
            dataset(),
            2,
            fields={"speech": Field(axis=-1)},
            transform=LogMel("kaldi", sample_rate=16000, field="speech"),
        )
    with pytest.raises(DataError, match=r"16,?000"):
        GPUDataset(ConcatDataset([dataset(), dataset(sampling_rate=16000)]))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"bytes": encoded(CLIPS[0], 16000), "path": "b.wav"}, "'b.wav': its rate is 16000 Hz.*cast_column"),
        ({"bytes": encoded(noise(9, 0, 2), 8000), "path": None}, "column 'speech': it has 2 channels.*num_channels=1"),
        ({"bytes": encoded(CLIPS[0], 8000)[:-99], "path": "b.wav"}, "column 'speech', 'b.wav': "),
        ({"bytes": None, "path": "nowhere://b.wav"}, "no address is fetched"),
    ],
)
def test_bad_cells(cell, message):
    with pytest.raises(DataError, match=message):
        GPUDataset(dataset([{"bytes": encoded(CLIPS[0], 8000), "path": "a.wav"}, cell]))


def test_declared_channels():
    if not hasattr(datasets.Audio(), "num_channels"):
        pytest.skip("this release of datasets declares no channels")
    stereo = noise(500, 0, 2)
    cells = [{"bytes": encoded(stereo), "path": None}]
    assert_array_equal(GPUDataset(dataset(cells, num_channels=1))[0]["speech"].cpu(), stereo.mean(1))
    assert_array_equal(GPUDataset(dataset(cells, num_channels=2))[0]["speech"].cpu(), stereo.T)


def test_what_the_user_decodes_is_left_alone():
    assert GPUDataset(dataset(decode=False))[0]["speech"]["path"] == "0.flac"
    for source, options in ((dataset(), {"collate_fn": list}), (dataset().with_transform(dict), {})):
        assert DataLoader(source, 2, **options).dataset is source
