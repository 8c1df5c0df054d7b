"""Floats stored as 16-bit audio. tests/kernels holds the executors to every value."""

import pickle

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support import oracle

PCM = {"data": Field(axis=0, storage_dtype=torch.int16)}
WAVES = [torch.tensor([0.0, 0.3, -1.0, 1e-5]), torch.tensor([0.999, 3 / 65536])]
ROUNDED = [torch.tensor([0, 9830, -32768, 0]) / 32768, torch.tensor([32735, 2]) / 32768]

pytestmark = pytest.mark.filterwarnings("error")


def test_every_way_out_gives_the_rounded_floats(tmp_path):
    data = GPUDataset(WAVES, PCM, device="cpu")
    assert data.nbytes == 2 * 6 + 8 * 3
    data.save(tmp_path / "file")
    for each in (data, GPUDataset.load(tmp_path / "file", device="cpu"), pickle.loads(pickle.dumps(data))):
        oracle.assert_same([each[0], each[1]], ROUNDED)
        oracle.assert_same(next(iter(DataLoader(each, 2, collate_fn=list))), ROUNDED)
        oracle.assert_same(each.batch([0, 1]), oracle.pad(ROUNDED))
    oracle.assert_same(list(DataLoader(WAVES * 2, 2, fields=PCM, device="cpu")), [oracle.pad(ROUNDED)] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats(dtype):
    wave = torch.tensor([-1, 0.5, 0.25], dtype=dtype)
    oracle.assert_same(GPUDataset([wave], PCM, device="cpu").batch([0]), wave[None])


def test_python_ints_before_floats_are_on_the_same_scale():
    data = GPUDataset([[0, -1], [0.5], [-1]], PCM, device="cpu")
    assert data.batch([0, 1, 2]).tolist() == [[0, -1], [0.5, 0], [-1, 0]]
    with pytest.raises(DataError, match=r"sample 0: the value 300\.0"):
        GPUDataset([[300], [0.5]], PCM)


def _loaded(samples, fields, tmp_path):
    GPUDataset(samples).save(tmp_path / "file")
    return GPUDataset.load(tmp_path / "file", fields).batch([0, 1])


def _written(samples, fields, tmp_path):
    data = GPUDataset([each * 0 for each in samples], fields)
    data.write([0, 1], {"data": samples})
    return data.batch([0, 1])


WAYS_IN = {
    "read": lambda samples, fields, _: GPUDataset(samples, fields).batch([0, 1]),
    "streamed": lambda samples, fields, _: next(iter(DataLoader(samples, 2, fields=fields))),
    "shared": lambda samples, fields, _: GPUDataset(GPUDataset(samples), fields).batch([0, 1]),
    "loaded": _loaded,
    "written": _written,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", WAYS_IN)
def test_clipping_may_take_a_hundredth_of_each_samples_energy(way, tmp_path):
    def stored(peak, storage=torch.int16):
        samples = [torch.full((9000,), 0.9), torch.tensor([peak] + [0.5] * 396)]  # Clipped, its energy is 100.
        return WAYS_IN[way](samples, {"data": Field(axis=0, storage_dtype=storage)}, tmp_path)

    assert stored(-1.4)[1, :2].tolist() == [-1, 0.5]
    with pytest.raises(DataError, match=r"'data', sample 1.* 1.2% of its energy.*storage_dtype=torch.float16"):
        stored(-1.5)
    assert stored(-1.5, torch.float16)[1, 0] == -1.5


def test_clipping_is_judged_over_the_whole_of_a_large_sample():
    wave = torch.cat([torch.full((1 << 21,), 0.5), torch.full((10,), -1.5)])
    assert GPUDataset([wave], PCM)[0][-1] == -1
    with pytest.raises(DataError, match=r"sample 0.*energy"):
        GPUDataset([[2], [0.5]], PCM)


@pytest.mark.parametrize("value", [2.001, -12345.0, float("nan"), float("inf")])
def test_another_scale_is_refused(value):
    samples = [{"data": torch.zeros(2), "path": "a.wav"}, {"data": torch.tensor([0, value]), "path": "b.wav"}]
    with pytest.raises(DataError, match=r"'data', sample 1 \(b.wav\): .* 16-bit audio from -1 to 1"):
        GPUDataset(samples, PCM)


@pytest.mark.parametrize(
    ("samples", "saved", "override", "expected", "bytes_each"),
    [
        (WAVES, PCM, Field(dtype=torch.float64), ROUNDED[0].double(), 2),
        (WAVES, PCM, Field(storage_dtype=torch.float32), ROUNDED[0], 4),
        (WAVES, None, Field(storage_dtype=torch.int16), ROUNDED[0], 2),
        ([[1, 2, 3, 4], [5, 6]], PCM, Field(dtype=torch.float32), torch.tensor([1.0, 2, 3, 4]), 4),
        ([[0, -1, 0, 0], [0, 0]], PCM, Field(dtype=torch.float32, storage_dtype=torch.int16), -torch.eye(4)[1] + 0, 2),
    ],
)
def test_loading_with_other_dtypes_keeps_the_values(tmp_path, samples, saved, override, expected, bytes_each):
    GPUDataset(samples, saved).save(tmp_path / "file")
    data = GPUDataset.load(tmp_path / "file", {"data": override}, device="cpu")
    oracle.assert_same(data[0], expected)
    assert data.nbytes == bytes_each * 6 + 8 * 3
