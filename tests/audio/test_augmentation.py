"""`SpeedPerturb` and `AddNoise`."""

import pickle

import numpy as np
import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import AddNoise, Normalize, SpeedPerturb
from tests.audio.support import PAD, dataset, layouts, speech, unpadded
from tests.support import oracle

LENGTHS = [9000, 1, 300_001, 0, 2345]
WAVES = [speech(length) for length in LENGTHS]


def through(transform, layout=None, waves=WAVES, seed=0):
    (batch,) = DataLoader(dataset(waves, layout), len(waves), transform=transform, seed=seed)
    assert batch.audio.is_contiguous()
    return unpadded(batch.audio, batch.audio_lengths.tolist(), layout or {})


def decibels(signal, noise):
    return float(20 * (signal.double().norm() / noise.double().norm()).log10())


@pytest.mark.parametrize("speed", [0.9, 1.1, 0.937, 0.5, 2, 1 / 3])
def test_each_speed_agrees_with_soxr(speed):
    soxr = pytest.importorskip("soxr")
    waves = [speech(n, top=0.85 / max(speed, 1)) * torch.hann_window(n) for n in (9000, 700, 2345)]
    for found, wave in zip(through(SpeedPerturb(speeds=[speed]), waves=waves), waves, strict=True):
        expected = torch.from_numpy(soxr.resample(wave.numpy(), 16_000 * speed, 16_000))
        assert len(found) == len(expected)
        assert decibels(expected, found - expected) > 70


def test_what_would_alias_is_removed():
    whistle = torch.sin(torch.arange(8000, dtype=torch.float64) * np.pi * 0.92).float() * torch.hann_window(8000)
    assert decibels(whistle, through(SpeedPerturb(speeds=[1.1]), waves=[whistle])[0]) > 70


@layouts
def test_each_sample_is_as_if_alone_at_a_speed_of_its_own(layout):
    alone = [[through(SpeedPerturb(speeds=[speed]), waves=[wave])[0] for speed in (0.9, 1.1)] for wave in WAVES]
    drawn = set()
    for seed in range(4):
        for found, wave, others in zip(through(SpeedPerturb(), layout, seed=seed), WAVES, alone, strict=True):
            if len(wave) > 1:
                choice = [len(each) for each in (wave, *others)].index(len(found))
                torch.testing.assert_close(found, (wave, *others)[choice], rtol=0, atol=1e-6 * (choice > 0))
                drawn.add(choice)
    assert drawn == {0, 1, 2}


@pytest.mark.parametrize("side", ["left", "right"])
def test_lengths_and_masks_follow_under_any_name(side):
    layout = {"pad_side": side, "mask": "real", "lengths": "steps", "pad_to_multiple": 64}
    (batch,) = DataLoader(dataset(WAVES[:2], layout), 2, transform=SpeedPerturb(speeds=[0.5]))
    assert (batch.steps.tolist(), batch.audio.shape) == ([18_000, 2], (2, 18_048))
    oracle.assert_same(batch.real, batch.audio != PAD)
    assert batch.to("meta").steps.is_cpu


def test_a_packed_fields_boundaries_follow():
    batch = SpeedPerturb(speeds=[2])(dataset(WAVES, {"layout": "packed"}).batch([0, 3, 4]))
    assert (batch.audio_cu_seqlens.tolist(), batch.audio_max_length) == ([0, 4500, 4500, 5673], 4500)
    assert batch.audio_cu_seqlens.dtype == torch.int32


def test_positions_and_every_copy_of_the_lengths_follow():
    outputs = {"audio": "audio", "at": "audio_positions", "n": "audio_lengths", "m": "audio_lengths"}
    data = dataset([torch.ones(n) for n in (2, 0, 1)], {"layout": "packed"}, outputs=outputs)
    (batch,) = DataLoader(data, 3, transform=SpeedPerturb(speeds=[0.5]))
    assert (batch.at.tolist(), batch.n.tolist(), batch.m.tolist()) == ([0, 1, 2, 3, 0, 1], [4, 0, 2], [4, 0, 2])
    plain = SpeedPerturb(speeds=[0.5])({"audio": torch.ones(2, 3), "audio_lengths": [3, 1]})
    assert plain["audio_lengths"].tolist() == [6, 2]


@pytest.mark.parametrize("where", ["list", "lambda", "outside"])
def test_two_copies_of_a_field_keep_lengths_of_their_own(where):
    slow, fast = SpeedPerturb("a", [0.5]), SpeedPerturb("b", [2])

    def both(**outputs):
        data = dataset([torch.ones(8), torch.ones(4)], outputs={"a": "audio", "b": "audio", **outputs})
        if where == "outside":
            return fast(slow(data.batch([0, 1])))
        return next(iter(DataLoader(data, 2, transform=[slow, fast] if where == "list" else lambda b: fast(slow(b)))))

    batch = both(a_lengths="audio_lengths", b_lengths="audio_lengths")
    assert (batch.a_lengths.tolist(), batch.b_lengths.tolist()) == ([16, 8], [4, 2])
    with pytest.raises(DataError, match="'n' also describes its copy 'b'"):
        both(n="audio_lengths")


@pytest.mark.parametrize("layout", [{}, {"pad_side": "left"}], ids=str)
def test_outside_a_loader_it_keeps_the_padding_and_the_dtype(layout):
    batch = dataset([wave.half() for wave in WAVES], {**layout, "mask": True}).batch([4, 0])
    slower = SpeedPerturb(speeds=[0.5])(batch)
    assert (slower.audio.dtype, batch.audio_lengths.tolist()) == (torch.float16, [2345, 9000])
    oracle.assert_same(slower.audio_mask, slower.audio != PAD)


def test_two_views_of_a_batch_without_lengths():
    def views(batch):
        slow, fast = (SpeedPerturb(speeds=[speed])(batch) for speed in (0.5, 2))
        return [Normalize("audio")(each).audio for each in (slow, fast, batch)]

    (batch,) = DataLoader(dataset([WAVES[0], WAVES[4]], outputs=["audio"]), 2, transform=views)
    assert [int((each[1] != PAD).sum()) for each in batch] == [4690, 1173, 2345]


def test_a_left_padded_waveform_that_stops_short_of_its_leader():
    waves = [speech(180), speech(370)]
    samples = [{"audio": wave, "pitch": torch.ones(n)} for wave, n in zip(waves, (2, 4), strict=True)]
    fields = {"pitch": Field(pad_side="left"), "audio": Field(aligned_with="pitch", rate=100, pad_value=PAD)}
    slow, normalize = SpeedPerturb(speeds=[0.5]), Normalize("audio")

    def views(batch):
        return [
            each.audio for each in (normalize(slow(slow(batch))), normalize(batch), AddNoise(hum, p=1)(batch), batch)
        ]

    hum = noise_of(torch.ones(5))
    ((slower, same, noisy, plain),) = DataLoader(GPUDataset(samples, fields, outputs=["audio"]), 2, transform=views)
    expected = through([slow, slow, normalize], waves=waves)
    torch.testing.assert_close(unpadded(slower, [720, 1480], {"pad_side": "left"}), expected)
    oracle.assert_same([same == PAD, noisy == PAD], [plain == PAD] * 2)


def noise_of(*recordings, **options):
    return GPUDataset([{"hum": each, "path": "a.wav"} for each in recordings], {"hum": Field(axis=0, **options)})


@layouts
def test_noise_hits_its_ratio_in_short_and_long_samples(layout):
    generator = torch.Generator().manual_seed(0)
    noise = noise_of(*(torch.rand(n, generator=generator) - 0.5 for n in (50, 5000, 400_000)), pad_side="left")
    for seed in range(3):
        for found, wave in zip(through(AddNoise(noise, snr_db=13, p=1), layout, seed=seed), WAVES, strict=True):
            assert not len(wave) or abs(decibels(wave, found - wave) - 13) < 0.01


@pytest.mark.parametrize("length", [7, 25, 1000])
def test_the_noise_is_a_window_that_is_looped_only_if_it_is_short(length):
    noise, firsts = noise_of(torch.arange(1.0, length + 1) / 1024, storage_dtype=torch.int16, batch_first=False), set()
    for seed in range(30):
        for found in through(AddNoise(noise, p=1), waves=[torch.ones(20), torch.ones(30)], seed=seed):
            added = found.double() - 1
            steps = (added / added.diff().median()).round()
            scale = (added[-1] - added[0]) / (len(added) - 1)
            steps = steps if length < len(added) else (added / scale).round()
            assert ((steps.diff() == 1) | ((steps.diff() == 1 - length) & (length < len(added)))).all()
            firsts.add(int(steps[0]))
    assert len(firsts) >= min(length, 20)


def test_the_chance_and_the_range():
    wave, add = speech(100), pickle.loads(pickle.dumps(AddNoise(noise_of(speech(300, 1)), snr_db=(0, 30), p=0.25)))
    found = through(add, waves=[wave] * 800)
    ratios = [decibels(wave, each - wave) for each in found if not torch.equal(each, wave)]
    assert 160 < len(ratios) < 240
    assert (round(min(ratios)), round(max(ratios))) == (0, 30)
    oracle.assert_same(through(add, waves=[wave] * 800), found)
    oracle.assert_same(through(AddNoise(noise_of(wave), p=0)), WAVES)


def test_silence_on_either_side_adds_nothing():
    oracle.assert_same(through(AddNoise(noise_of(torch.zeros(9)), p=1)), WAVES)
    assert not through(AddNoise(noise_of(speech(9)), p=1), waves=[torch.zeros(50)])[0].any()


def aligned():
    samples = [{"audio": torch.ones(2 * n), "pitch": torch.ones(n)} for n in (1, 2)]
    return GPUDataset(samples, {"audio": Field(aligned_with="pitch", rate=2)})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: SpeedPerturb(speeds=(90, 100, 110)), "factors from 0.25 to 4"),
        (lambda: SpeedPerturb(speeds=1.1), "such as"),
        (lambda: SpeedPerturb([0.9, 1.1]), "as speeds="),
        (lambda: SpeedPerturb(2)(GPUDataset([(torch.ones(n), 0) for n in (1, 2)]).batch([0])), "unknown field 2"),
        (lambda: list(DataLoader(aligned(), transform=SpeedPerturb())), "out of step with 'pitch'"),
        (lambda: through(SpeedPerturb(speeds=[0.9]), {"pad_to": 9000}, WAVES[:1]), "10000 steps.*pad_to=9000"),
        (lambda: AddNoise([torch.ones(3)]), "must be a GPUDataset"),
        (lambda: AddNoise(aligned()), "exactly one sequence"),
        (lambda: AddNoise(GPUDataset([torch.ones(3)])), r"Field\(axis=0\)"),
        (lambda: AddNoise(noise_of(torch.ones(3, 2))), "one channel"),
        (lambda: AddNoise(noise_of(torch.ones(3), torch.ones(0))), "sample 1 of the noise is empty"),
        (lambda: AddNoise(noise_of(torch.ones(3)), snr_db=(20, 10)), "snr_db"),
        (lambda: AddNoise(noise_of(torch.ones(3)), p=50), "from 0 to 1"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(DataError, match=message):
        use()
