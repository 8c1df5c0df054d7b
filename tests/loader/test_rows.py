"""Whole epochs in rows. tests/kernels holds the executors to the plain loop, and tests/sampling the plan."""

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import Crop, LogMel, Normalize, SpecAugment, SpeedPerturb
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
        expected["max_length"] = 50 if options else expected["max_length"]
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
@pytest.mark.parametrize("options", [{}, {"row_length": 16, "split_long": True}, {"crop": {"x": 9}}], ids=str)
def test_variable_length_attention_compiles_once(options):
    graphs = []

    def one_shape(batch):  # As in the manual.
        batch["number"] = torch.nn.functional.pad(batch.number, (0, len(batch.x_cu_seqlens) - len(batch.number)))
        return batch

    @torch.compile(dynamic=False, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(batch):
        attended = batch["x_cu_seqlens"].diff().sum() * torch.ones(batch["x_max_length"]).sum()
        return (batch["x"].sum(1) * batch["x_positions"] * batch["x_segments"]).sum() + attended + batch["number"].sum()

    torch.compiler.reset()
    data = GPUDataset(SAMPLES, FIELDS, device="cpu")
    loader = DataLoader(data, 3, True, drop_last=True, transform=one_shape, **{"row_length": 50, **options})
    batches = [batch for _ in range(3) for batch in loader]
    assert len({float(step(batch)) for batch in batches}) > 10
    assert len({len(batch.x_lengths) for batch in batches}) > 1
    assert all(batch.x_cu_seqlens.diff().max() <= batch.x_max_length for batch in batches)
    assert len(graphs) == 1


def test_a_crop_of_a_twin_crops_the_rows():
    samples = [{"x": torch.arange(n), "y": -torch.arange(n), "z": torch.arange(99 + n)} for n in range(1, 60)]
    for crop in ({"y": 7}, {"x": 7, "y": 7, "z": 5}):
        batches = list(DataLoader(GPUDataset(samples, device="cpu"), 2, bucket_by="x", row_length=14, crop=crop))
        assert all(batch.x.equal(-batch.y) for batch in batches)
        assert sorted(torch.cat([batch.x_lengths for batch in batches])) == [min(n, 7) for n in range(1, 60)]
        assert max(batch.x.max() for batch in batches) > 30


def test_a_leading_crop_of_a_twin_keeps_its_place():
    data = GPUDataset([{"x": torch.arange(n), "y": torch.arange(n)} for n in (9, 5)], device="cpu")
    (batch,) = DataLoader(data, 1, row_length=6, transform=Crop("y", 3, where="end"))
    assert batch.x.tolist() == batch.y.tolist() == [[6, 7, 8, 2, 3, 4]]


def test_a_crop_that_is_longer_than_the_rows_and_the_samples_changes_nothing():
    data = GPUDataset(SAMPLES, FIELDS, device="cpu")
    oracle.assert_same(list(rows_of(data, seed=1, crop={"x": 99})), list(rows_of(data, seed=1)))


LENGTHS = [len(sample["y"]) for sample in SAMPLES]
DECLARED = {"x": Field(axis=1, pad_value=-1), "y": FIELDS["y"]}


@pytest.mark.parametrize("options", [{}, {"split_long": True, "row_length": 8, "num_workers": 2}], ids=str)
def test_a_stream_gives_the_resident_rows(options):
    options = {"batch_size": 3, "shuffle": True, "seed": 1, "row_length": 50, **options}
    streamed = DataLoader(SAMPLES, fields=DECLARED, bucket_by=LENGTHS, device="cpu", **options)
    oracle.assert_same(list(streamed), list(DataLoader(GPUDataset(SAMPLES, FIELDS, device="cpu"), **options)))


def test_streamed_tuples_in_cropped_rows():
    samples = [(torch.arange(n), n) for n in range(1, 20)]
    options = {"fields": {0: Field(axis=0)}, "crop": {0: 4}, "bucket_by": range(1, 20), "device": "cpu"}
    batches = list(DataLoader(samples, 2, row_length=8, **options))
    assert {batch[0].shape[1] for batch in batches} == {8}
    assert sorted(torch.cat([batch[1] for batch in batches])) == list(range(1, 20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"x": Field(axis=1), "y": Field(axis=0)}}, r"'y' is as long as 'x'.*aligned_with='x'"),
        ({"fields": None}, r"Declare the rows' field"),
        ({"bucket_by": [n + 1 for n in LENGTHS]}, "the length 23, but its sequences have"),
        ({"fields": {**DECLARED, "x": Field(axis=1, pad_side="left")}}, "pad_side='left'"),
        ({"transform": SpeedPerturb("x")}, "rows cannot follow"),
        ({"split_long": True, "num_workers": 1, "in_order": False}, "in_order"),
        ({"split_long": True, "bucket_by": [10**9] * 90}, "20,000,000 times over.*gpuloader.pack"),
    ],
)
def test_what_a_stream_cannot_have_in_rows_is_refused_up_front(options, message):
    with pytest.raises((DataError, TypeError), match=message):
        rows_of(SAMPLES, **{"fields": DECLARED, "bucket_by": LENGTHS, **options})


@pytest.mark.parametrize(("split_long", "message"), [(False, "sequences|batch_size"), (True, "pieces")])
def test_lengths_that_are_too_short_lose_nothing_in_silence(split_long, message):
    lengths = [n if n == 22 else n // 2 for n in LENGTHS]
    with pytest.raises(DataError, match=f"({message}).*true length"):
        list(rows_of(SAMPLES, fields=DECLARED, bucket_by=lengths, split_long=split_long))


def test_equally_long_samples_need_their_axis():
    samples = [{"x": torch.ones(4)}] * 4
    with pytest.raises(DataError, match=r"no field is a sequence.*Field\(axis"):
        DataLoader(GPUDataset(samples), 2, row_length=8)
    (batch,) = DataLoader(GPUDataset(samples, {"x": Field(axis=0)}), 2, row_length=8)
    assert batch["x"].tolist() == [[1] * 8] * 2
