"""All three executors against the plain loop. test_sanitizers.py runs this file again, instrumented."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Rows, Shaping
from gpuloader._order.plan import Pieces
from tests.kernels import native
from tests.support import corpora, hostile, oracle
from tests.support.cases import INTEGERS, cases, in_rows, random_bits, row_cases

skews = st.integers(0, 15)


@settings(max_examples=400)
@given(case=cases(), source_skew=skews, out_skew=skews)
def test_any_fields_with_any_options(executor, case, source_skew, out_skew):
    with hostile.running(executor, source_skew, out_skew):
        batch = GPUDataset(case.samples, case.fields, device="cpu").batch(case.indices)
    oracle.assert_same(batch, case.expected)
    assert batch.batch_size == len(case.indices)


@settings(max_examples=100)
@given(case=cases(), cut=st.integers(0, 6), source_skew=skews)
def test_a_batch_across_joined_datasets(executor, case, cut, source_skew):
    first, second = (GPUDataset(part, case.fields, device="cpu") for part in (case.samples[:cut], case.samples[cut:]))
    with hostile.running(executor, source_skew) as calls:
        (batch,) = DataLoader(first + second, batch_sampler=[case.indices])
    oracle.assert_same(batch, case.expected)
    assert len(calls) <= 1


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("count", [1, 5])
def test_mels_large_enough_for_several_threads_and_tiles(executor, count, axis, batch_first):
    mels = [torch.randn(80, length).movedim(1, axis) for length in (1201, 97, 870, 583, 2)]
    field = Field(axis=axis, pad_value=-11.5, pad_side="left", batch_first=batch_first)
    with hostile.running(executor, 1):
        batch = GPUDataset(mels, {"data": field}, device="cpu").batch(range(count))
    oracle.assert_same(batch, oracle.pad(mels[:count], (axis,), -11.5, left=True, batch_first=batch_first))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.complex128])
@pytest.mark.parametrize("side", ["left", "right"])
def test_lines_and_padding_of_every_length_around_a_cache_line(executor, dtype, side):
    value = 2 - 3j if dtype.is_complex else 7
    rows = [random_bits(np.random.default_rng(n), [3, n], dtype) for n in range(200 // dtype.itemsize)]
    data = GPUDataset(rows, {"data": Field(axis=1, pad_value=value, pad_side=side)}, device="cpu")
    with hostile.running(executor, 1, 3):
        for last in range(len(rows)):  # The last sample has the output's end and the poison behind it.
            chosen = [len(rows) - 1 - last, last]
            expected = oracle.pad([rows[index] for index in chosen], (1,), value, left=side == "left")
            oracle.assert_same(data.batch(chosen), expected)


def test_more_samples_than_a_grid_axis_or_the_kernel_arguments_hold(executor):
    rows = [[1], [], [2, 3]]
    indices = np.arange(70_000) % 3
    with hostile.running(executor):
        batch = GPUDataset(rows, {"data": Field(pad_value=-1)}, device="cpu").batch(indices)
    assert batch.tolist() == [[*rows[index], -1, -1][:2] for index in indices]


def test_many_fields_are_one_call(executor):
    samples = [{f"f{k}": torch.arange(k + n) for k in range(40)} for n in (1, 3)]
    with hostile.running(executor) as calls:
        batch = GPUDataset(samples, device="cpu").batch([1, 0])
    assert calls == [80]  # With their lengths.
    for name in samples[0]:
        oracle.assert_same(batch[name], oracle.pad([samples[1][name], samples[0][name]]))


@pytest.mark.parametrize("storage", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_widens_exactly(executor, storage):
    narrow = torch.arange(-(2**15), 2**15).to(torch.int16).view(storage)
    with hostile.running(executor):
        (out,) = GPUDataset([narrow.float()], {"data": Field(storage_dtype=storage)}, device="cpu").batch([0])
    numbers = ~narrow.isnan()
    oracle.assert_same(out[numbers], narrow[numbers].float())
    assert out[~numbers].isnan().all()


@pytest.mark.parametrize("batch_first", [True, False])
def test_every_pcm_value_is_exact(executor, batch_first):
    waves = [(torch.arange(-(2**15), 2**15) / 32768).view(8, -1), torch.zeros(8, 3)]
    field = Field(axis=1, storage_dtype=torch.int16, pad_value=7.5, batch_first=batch_first)
    with hostile.running(executor):
        batch = GPUDataset(waves, {"data": field}, device="cpu").batch([1, 0])
    oracle.assert_same(batch, oracle.pad(waves[::-1], (1,), 7.5, batch_first=batch_first))


@pytest.mark.parametrize(
    ("storage", "dtype"), [(a, b) for a in INTEGERS for b in INTEGERS if a.itemsize < b.itemsize and b.is_signed]
)
def test_every_integer_widening(executor, storage, dtype):
    rows = [random_bits(np.random.default_rng(n), [n], storage).to(dtype) for n in (99, 40)]
    with hostile.running(executor, 3, 1):
        batch = GPUDataset(rows, {"data": Field(storage_dtype=storage, pad_value=-1)}, device="cpu").batch([0, 1])
    oracle.assert_same(batch, oracle.pad(rows, value=-1))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("planes", "storage"), [(8, None), (13, None), (45, None), (13, torch.float16)])
def test_time_major_lines_of_every_length_around_a_tile(executor, side, planes, storage):
    rows = [torch.randn(planes, n).half().float() for n in (0, 1, 15, 16, 17, 31, 32, 33, 70)]
    field = Field(axis=1, pad_value=3, pad_side=side, batch_first=False, storage_dtype=storage)
    with hostile.running(executor, 1, 3):
        batch = GPUDataset(rows, {"data": field}, device="cpu").batch(range(len(rows)))
    oracle.assert_same(batch, oracle.pad(rows, (1,), 3, left=side == "left", batch_first=False))


@settings(max_examples=100)
@given(case=cases())
def test_streamed_samples_are_read_where_they_lie(executor, case):
    with hostile.running(executor):
        batches = list(DataLoader(case.samples, batch_sampler=[case.indices] * 2, fields=case.fields, device="cpu"))
    oracle.assert_same(batches, [case.expected] * 2)  # The first batch is copied, and tells what to expect of the next.


def test_crops_and_packing_over_several_launches(executor):
    samples = [{"mel": torch.arange(n) + 100 * n, "audio": torch.arange(2 * n) + 200 * n} for n in range(9)]
    fields = {"mel": Field(layout="packed"), "audio": Field(aligned_with="mel", rate=2, layout="packed")}
    indices = (np.arange(900) % 9).tolist()
    with hostile.running(executor):
        (batch,) = DataLoader(GPUDataset(samples, fields, device="cpu"), batch_sampler=[indices], crop={"mel": 3})
    assert batch.mel_cu_seqlens.diff().tolist() == [min(index, 3) for index in indices]
    assert batch.audio.tolist() == [2 * step + k for step in batch.mel.tolist() for k in (0, 1)]
    for index, window in zip(indices, batch.mel.split(batch.mel_lengths.tolist()), strict=True):
        assert f"{window.tolist()}"[1:-1] in f"{samples[index]['mel'].tolist()}"


def test_offsets_above_2_to_the_31(executor):
    far, rows = 2**31 + 5, [torch.randint(1, 255, (2, length), dtype=torch.uint8) for length in (70, 33)]
    with native.in_charge(executor):
        batch = corpora.after_a_gap(rows, far, "cpu").batch([2, 1])
    oracle.assert_same(batch, oracle.pad(rows[::-1], (1,)))


def test_a_batch_of_no_samples(executor):
    samples = [{"a": torch.ones(2), "b": torch.ones(6), "c": torch.ones(3, 2), "d": 1}]
    fields = {
        "a": Field(pad_to=20, mask=True),
        "b": Field(aligned_with="a", rate=3),
        "c": Field(axis=0, layout="packed"),
    }
    with hostile.running(executor):
        batch = GPUDataset(samples, fields, device="cpu").batch([])
    assert [list(batch[name].shape) for name in ("a", "a_mask", "b", "c", "d")] == [
        [0, 20],
        [0, 20],
        [0, 60],
        [0, 2],
        [0],
    ]
    assert batch.c_cu_seqlens.tolist() == [0]


@settings(max_examples=200)
@given(drawn=row_cases(), cut=st.integers(0, 6), source_skew=skews, out_skew=skews)
def test_any_fields_in_rows(executor, drawn, cut, source_skew, out_skew):
    case, request = drawn
    datasets = [GPUDataset(part, case.fields, device="cpu") for part in (case.samples[:cut], case.samples[cut:])]
    with hostile.running(executor, source_skew, out_skew):
        oracle.assert_same(in_rows(datasets, case.indices, request), dict(sorted(case.expected.items())))


@pytest.mark.parametrize(
    ("shape", "lengths", "count", "length"), [((), (5, 0, 9), 900, 64), ((80,), (1500, 3, 700), 9, 2500)]
)
@pytest.mark.parametrize("is_split", [False, True])
def test_rows_over_several_launches_tiles_and_threads(executor, shape, lengths, count, length, is_split):
    samples, indices = [torch.randn(*shape, n) for n in lengths], np.arange(count) % 3
    wholes, chosen = np.array(lengths)[indices], [samples[index] for index in indices]
    pieces = Pieces(indices, np.arange(count) % (wholes // 2 + 1), wholes // 2, wholes) if is_split else None
    if is_split:
        chosen = [each.narrow(-1, *window) for each, *window in zip(chosen, pieces.starts, pieces.lengths, strict=True)]
    expected = oracle.rows(chosen, len(shape), length, -1)
    request = Request(Shaping(rows=Rows("x", length, len(expected["cu_seqlens"]) - 1)), pieces=pieces)
    data = GPUDataset([{"x": each} for each in samples], {"x": Field(pad_value=-1, mask=True)}, device="cpu")
    with hostile.running(executor):
        found = in_rows([data], indices, request)
    oracle.assert_same({kind: found["x" if kind == "values" else f"x_{kind}"] for kind in expected}, expected)


def test_row_outputs_without_rows_and_a_packed_fields_positions(executor):
    samples = [{"x": [1.0] * n, "y": [2] * n} for n in (2, 0, 3)]
    outputs = ("x_positions", "x_segments", "x_cu_seqlens", "x_max_length", "y_positions")
    data = GPUDataset(samples, {"y": Field(aligned_with="x", layout="packed")}, outputs=outputs, device="cpu")
    with hostile.running(executor):
        found = [each if isinstance(each, int) else each.tolist() for each in data.batch([0, 1, 2]).values()]
    rows = [[0, 1, 0], [0, 1, 2], [0, 1, 2]], [[1, 1, 0], [0, 0, 0], [1, 1, 1]]
    assert found == [*rows, [0, 2, 3, 3, 6, 9, 9], 3, [0, 1, 0, 1, 2]]
