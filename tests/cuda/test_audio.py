"""The waveform transforms on a GPU."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._kernels import stages
from gpuloader.sources import read
from gpuloader.transforms import AddNoise, Crop, Gain, LogMel, Normalize, Reverb, SpecAugment, Spectrogram, SpeedPerturb
from tests.audio.oracles import ORACLES
from tests.audio.support import dataset, hissing, layouts, room
from tests.support import audio_cases

WAVES = [hissing(length) for length in (5000, 1024, 9001, 799)]


def chain(recipe, device, home="auto"):
    recordings = [hissing(300), hissing(20_000)]
    noise = GPUDataset(recordings, {"data": Field(storage_dtype=torch.int16, home=home)}, device=device).upload()
    mel = [LogMel(recipe, sample_rate=16_000), Normalize("mel", eps=1), SpecAugment("mel")]
    return [SpeedPerturb(), AddNoise(noise, p=0.8), *mel]


def assert_same_mels(found, expected):
    """Slowing a clip leaves its top bins all but empty, and there the logarithm shows each FFT's own rounding."""
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)
    assert (found - expected).abs().mean() < 1e-4


def assert_as_on_the_cpu(recipe, device, layout, home="auto"):
    layout = {**layout, "storage_dtype": torch.int16, "lengths_device": "same"}
    (found,), (expected,) = (
        DataLoader(dataset(WAVES, layout, each), 4, seed=0, transform=chain(recipe, each, home))
        for each in (device, "cpu")
    )
    assert (found.mel.device, found.audio_lengths.device, found.mel_lengths.is_cpu) == (device, device, True)
    found, expected = dict(found.cpu()), dict(expected)
    assert_same_mels(found.pop("mel"), expected.pop("mel"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("recipe", ORACLES)
def test_each_recipe(recipe, device):
    assert_as_on_the_cpu(recipe, device, {"mask": True})


@layouts
@pytest.mark.parametrize("home", ["pinned", "host"])
def test_any_layout_with_noise_from_any_home(layout, home, device):
    assert_as_on_the_cpu("vits", device, layout, home)


@pytest.mark.parametrize("recipe", ["kaldi", "nemo", "whisper"])
def test_the_host_never_waits(recipe, device):
    data = dataset(WAVES * 3, {"lengths_device": "same", "mask": True}, device).upload()
    loader = DataLoader(data, 4, transform=chain(recipe, device))
    next(iter(loader))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(loader)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.usefixtures("each_executor")
@settings(max_examples=20)
@given(case=audio_cases.cases(1200))
def test_any_chain_is_the_plain_loops(device, case):
    audio_cases.check(case, device)


def reverb(device, **options):
    return Reverb(GPUDataset([room(300, 20), room(9000, 150)], device=device, **options), p=0.8)


def speaker_chain(device, short, **options):
    gains = [Gain(rms_db=-20), Gain(db=(-6, 6)), Gain(peak=0.9)]
    features = [Spectrogram("vits", sample_rate=16_000), LogMel("kaldi", sample_rate=16_000, mask=True)]
    return [
        *gains,
        Crop("audio", 4000, short=short),
        reverb(device, **options),
        *features,
        Normalize("mel", variance=False),
    ]


@layouts
@pytest.mark.parametrize(("short", "responses_on_cpu"), [("pad", False), ("loop", True)])
def test_gain_crop_reverb_and_spectrogram_give_what_the_cpu_gives(layout, short, responses_on_cpu, device):
    waves = [*WAVES, torch.zeros(900), hissing(0)]
    (found,), (expected,) = (
        DataLoader(
            dataset(waves, layout, each), 6, seed=0, transform=speaker_chain("cpu" if responses_on_cpu else each, short)
        )
        for each in (device, "cpu")
    )
    assert {found[name].device for name in ("audio", "spec", "mel", "mel_mask")} == {device}
    found, expected = dict(found.cpu()), dict(expected)
    assert_same_mels(found.pop("mel"), expected.pop("mel"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_with_gradients_their_torch_forms_give_what_the_kernels_give(device):
    def chained(batch):
        torch.manual_seed(0)
        for step in steps:
            batch = step(batch)
        return batch

    batch, steps = dataset(WAVES, {}, device).batch(range(4)), speaker_chain(device, "pad")
    expected = chained(batch)
    batch.audio.requires_grad_()
    found = chained(batch)
    assert found.spec.requires_grad
    torch.testing.assert_close(found.spec.detach().cpu(), expected.spec.cpu(), atol=1e-4, rtol=1e-4)
    assert_same_mels(found.mel.detach().cpu(), expected.mel.cpu())


@pytest.mark.parametrize("short", ["pad", "loop"])
def test_nor_does_the_host_wait_for_those(short, device):
    loader = DataLoader(dataset(WAVES * 3, {"mask": True}, device), 4, seed=0, transform=speaker_chain(device, short))
    next(iter(loader))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(loader)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


def work_for(loader, mock):
    """The torch operations on the GPU other than views, and gpuloader's own launches, in a second epoch."""

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if not op.is_view and any(getattr(each, "is_cuda", 0) for each in tree_leaves((args, result))):
                on_gpu.append(op.__name__)
            return result

    on_gpu = []
    list(loader), mock.take_launches()
    with Counting():
        list(loader)
    return on_gpu, len(mock.take_launches())


@pytest.mark.parametrize("layout", [{}, {"layout": "packed"}], ids=str)
def test_reverbs_launches_do_not_grow_with_the_batch(layout, device, mock):
    def work(size, length):
        data = dataset([hissing(length + n) for n in range(size)], layout, device)
        return work_for(DataLoader(data, size, seed=0, transform=step), mock)

    step = reverb(device)
    few, many = work(4, 5000), work(40, 13_000)
    assert few == many
    assert (few[0].count("_fft_r2c.default"), few[0].count("_fft_c2r.default")) == (1, 1)


def test_gain_and_a_crop_are_one_launch_each_after_the_copy(device, mock):
    loader = DataLoader(dataset(WAVES, {}, device), 4, seed=0, transform=[Gain(peak=1), Crop("audio", 900)])
    assert work_for(loader, mock) == (["empty.memory_format"] * 2, 3)


def test_joined_datasets_are_read_where_each_lies(device):
    joined, order = dataset(WAVES[:1], {}, device) + dataset(WAVES[1:], {}, device), [2, 0, 3]
    (batch,) = DataLoader(joined, batch_sampler=[order], transform=SpeedPerturb(speeds=[1]))
    assert batch.audio_lengths.tolist() == [len(WAVES[at]) for at in order]
    for row, at in zip(batch.audio.cpu(), order, strict=True):
        assert torch.equal(row[: len(WAVES[at])], WAVES[at])


def test_what_autograd_or_vmap_follows_is_kept_from_the_kernels(device):
    def note(tensor):
        seen.append(stages.is_ordinary(tensor))
        return tensor

    seen, plain = [], torch.ones(2, 3, device=device)
    note(plain), note(plain.clone().requires_grad_()), torch.vmap(note)(plain)
    assert seen == [True, False, False]


def test_more_clips_than_a_launchs_arguments_hold(device):
    lengths = [n % 70 for n in range(1100)]
    audio_cases.check(audio_cases.Case(lengths, {}, True, (0.9, 1), (), "vits", audio_cases.SIZES[1]), device)


@pytest.mark.parametrize("size", [4, 130])
def test_the_chain_is_four_operations_and_five_launches(size, device, mock):
    samples = [{"audio": hissing(500 + n), "text": [1] * (n + 1)} for n in range(size)]
    fields = {"audio": Field(storage_dtype=torch.int16), "text": Field(device="cpu")}
    loader = DataLoader(GPUDataset(samples, fields), size, seed=0, transform=chain("kaldi", device))
    assert work_for(loader, mock) == (["empty.memory_format"] * 3 + ["_fft_r2c.default"], 5)


def test_a_column_that_is_closed_stays_until_its_kernels_have_run(device, mock):
    data, stream, step = dataset(WAVES, {}, device).upload(), torch.cuda.Stream(), SpeedPerturb(speeds=[1])
    with mock.setting("lag", 0):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)
            (batch,) = DataLoader(data, 4, transform=step)
        data.close()
        others = [torch.full((sum(map(len, WAVES)),), 7.0, device=device) for _ in range(8)]
    torch.cuda.synchronize()
    assert (len(others), torch.equal(batch.audio[2].cpu(), WAVES[2])) == (8, True)


def test_real_speech_gives_what_the_cpu_gives(device):
    folder = Path(os.environ.get("GPULOADER_TEST_DATA", "nowhere"), "ljspeech")
    if not folder.is_dir() or not importlib.util.find_spec("soundfile"):
        pytest.skip("needs soundfile, and LJ Speech under GPULOADER_TEST_DATA")
    clips, fields = read(f"{folder}/**/*.wav", sample_rate=16_000), {"audio": Field(storage_dtype=torch.int16)}
    (found,), (expected,) = (
        DataLoader(GPUDataset(clips, fields, device=each), 8, seed=0, transform=chain("kaldi", each))
        for each in (device, "cpu")
    )
    torch.testing.assert_close(found.audio.cpu(), expected.audio, atol=1e-5, rtol=0)
    assert_same_mels(found.mel.cpu(), expected.mel)
