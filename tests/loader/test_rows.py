"""Whole epochs in rows. tests/kernels holds the executors to the plain loop, and tests/sampling the plan."""

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import LogMel, Normalize, SpecAugment, SpeedPerturb
from tests.support import oracle
from tests.support.marks import needs_whole_graphs

SAMPLES = [{"x": torch.rand(3, n * 7 % 23), "y": torch.arange(n * 7 % 23), "number": n} for n in range(90)]
FIELDS = {"x": Field(pad_value=-1), "y": Field(aligned_with="x", pad_value=-100)}


def rows_of(data, **options):
    return DataLoader(data, 3, shuffle=True, row_length=50, **options)


@pytest.mark.parametrize("options", [{}, {"drop_last": True, "reuse_buffers": True}], ids=str)
def test_an_epoch_equals_the_plain_loop(options):
    numbers, sizes = [], set()
    for batch in rows_of(GPUDataset(SAMPLES, FIELDS, device="cpu"), **options):
        chosen = [SAMPLES[number] for number in batch.number]
        expected = oracle.rows([each["x"] for each in chosen], 1, 50, -1, fewest=len(batch.x))
        bounds = expected.pop("cu_seqlens")
        assert batch.x_cu_seqlens.tolist() == bounds.tolist() + [bounds[-1]] * (len(batch.x_cu_seqlens) - len(bounds))
        for kind in ("positions", "segments", "max_length"):
            oracle.assert_same(batch[f"x_{kind}"], expected[kind])
        oracle.assert_same(batch.x, expected["values"])
        oracle.assert_same(
            batch.y, oracle.rows([each["y"] for each in chosen], 0, 50, -100, fewest=len(batch.x))["values"]
        )
        assert batch.batch_size == len(chosen) == len(batch.x_lengths)
        numbers += batch.number.tolist()
        sizes.add(len(batch.x_cu_seqlens))
    assert len(sizes) == 1
    assert options or sorted(numbers) == list(range(90))


@pytest.mark.parametrize("listed", [True, False])
def test_built_in_transforms_treat_each_sample_alone(listed):
    steps = [Normalize("x"), SpecAugment("x", freq_masks=0, time_ratio=1, value=99)]
    transform = steps if listed else lambda batch: steps[1](steps[0](batch))
    for batch in rows_of(GPUDataset(SAMPLES, FIELDS, device="cpu"), transform=transform):
        centred = [SAMPLES[number]["x"] - SAMPLES[number]["x"].mean(1, keepdim=True) for number in batch.number]
        plain = [each / (each.square().mean(1, keepdim=True) + 1e-5).sqrt() for each in centred]
        masked, expected = batch.x == 99, oracle.rows(plain, 1, 50, -1)
        torch.testing.assert_close(batch.x[~masked], expected["values"][~masked], atol=1e-4, rtol=0)
        assert masked.any()
        assert not (masked & ~expected["mask"][:, None]).any()


def test_waveforms_in_rows():
    data = GPUDataset([{"audio": torch.rand(n), "number": at} for at, n in enumerate((900, 700, 1500))], device="cpu")
    log_mel = LogMel("kaldi", sample_rate=16_000)
    (batch,) = DataLoader(data, 2, row_length=1700, transform=log_mel)
    torch.testing.assert_close(batch.mel, log_mel(data.batch(batch.number)).mel)
    with pytest.raises(DataError, match="rows cannot follow"):
        list(DataLoader(data, 2, row_length=1700, transform=SpeedPerturb()))


@pytest.mark.parametrize(
    "options",
    [{"pad_side": "left"}, {"batch_first": False}, {"layout": "packed"}, {"pad_to": 30}, {"pad_to_multiple": 8}],
)
def test_options_that_rows_cannot_keep(options):
    with pytest.raises(DataError, match=f"field 'x', which has {next(iter(options))}"):
        rows_of(GPUDataset(SAMPLES, {"x": Field(**options)}), bucket_by="x")


@needs_whole_graphs
def test_it_compiles_once():
    graphs = []

    @torch.compile(dynamic=False, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(batch):
        return (batch["x"].sum(1) * batch["x_positions"] * batch["x_segments"]).sum() + batch["x_cu_seqlens"].sum()

    data = GPUDataset(SAMPLES, FIELDS, outputs=("x", "x_positions", "x_segments", "x_cu_seqlens"))
    loader = rows_of(data, drop_last=True)
    assert len({float(step(batch)) for _ in range(3) for batch in loader}) > 10
    assert len(graphs) == 1


def test_equally_long_samples_need_their_axis():
    samples = [{"x": torch.ones(4)}] * 4
    with pytest.raises(DataError, match=r"no field is a sequence.*Field\(axis"):
        DataLoader(GPUDataset(samples), 2, row_length=8)
    (batch,) = DataLoader(GPUDataset(samples, {"x": Field(axis=0)}), 2, row_length=8)
    assert batch["x"].tolist() == [[1] * 8] * 2
