"""`LogMel`: in a padded batch, each utterance gets what other libraries give it alone."""

import pickle

import numpy as np
import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset, TupleBatch
from gpuloader.sources import read
from gpuloader.transforms import LogMel, Normalize, SpecAugment, SpeedPerturb
from tests.audio.oracles import ORACLES
from tests.audio.support import dataset, hissing, layouts
from tests.kernels import native
from tests.support import oracle

recipes = pytest.mark.parametrize("recipe", ORACLES)
WAVES = [hissing(length) for length in (5000, 1024, 90_001, 2559, 2560, 799)]


def batch_of(transform, waves=WAVES, layout=None):
    (batch,) = DataLoader(dataset(waves, layout), len(waves), transform=transform, seed=0)
    return batch


def assert_matches(recipe, rate, waves, sizes, oracle_options):
    batch = batch_of(LogMel(recipe, sample_rate=rate, pad_value=-7, **sizes), waves)
    is_kaldi = recipe in ("kaldi", "lhotse")
    assert batch.mel.is_contiguous()
    for wave, mel, length in zip(waves, batch.mel if is_kaldi else batch.mel.mT, batch.mel_lengths, strict=True):
        expected = ORACLES[recipe](wave.numpy(), rate, **oracle_options)
        assert length == (len(wave) // 160 if recipe == "whisper" else len(expected))
        np.testing.assert_allclose(mel[: len(expected)], expected, rtol=0, atol=0.03 if is_kaldi else 0.005)
        assert (mel[len(expected) :] == -7).all()
    assert len(mel) == (3000 if recipe == "whisper" else batch.mel_lengths.max())


@recipes
def test_each_recipe(recipe):
    assert_matches(recipe, 16_000 if recipe in ("whisper", "nemo", "kaldi", "lhotse") else 22_050, WAVES, {}, {})


@pytest.mark.parametrize(
    ("recipe", "rate", "sizes", "oracle_options"),
    [
        ("tacotron2", 24_000, {"n_fft": 2048, "win_length": 1200, "hop_length": 300, "f_min": 80}, {"fmin": 80}),
        ("tacotron2", 16_000, {"n_fft": 511, "hop_length": 128, "n_mels": 40}, {}),
        ("hifigan", 44_100, {"n_fft": 512, "win_length": 401, "hop_length": 125, "f_max": None}, {"fmax": None}),
        ("whisper", 16_000, {"n_mels": 128}, {}),
        ("kaldi", 8000, {"n_mels": 40}, {}),
        ("kaldi", 22_050, {}, {}),
        ("lhotse", 22_050, {}, {}),
    ],
)
def test_other_rates_and_sizes(recipe, rate, sizes, oracle_options):
    shared = {name: value for name, value in sizes.items() if not name.startswith("f_")}
    assert_matches(recipe, rate, WAVES, sizes, shared | oracle_options)


@pytest.mark.parametrize(("recipe", "lengths"), [("tacotron2", (1, 2, 300)), ("lhotse", (80, 100)), ("vits", (256,))])
def test_a_clip_shorter_than_its_margin_is_reflected_again(recipe, lengths):
    assert_matches(recipe, 16_000, [hissing(length) for length in lengths], {}, {})


def test_whisper_on_silence_and_up_to_30_seconds():
    assert_matches("whisper", 16_000, [hissing(480_000), hissing(479_900), torch.zeros(900), hissing(100)], {}, {})
    with pytest.raises(DataError, match=r"sample 1 lasts 30\.01 s in field 'audio'"):
        batch_of(LogMel("whisper", sample_rate=16_000), [hissing(9), hissing(480_160)])


@recipes
@pytest.mark.parametrize("lengths", [(0, 0), (0, 79), (79, 0, 170, 3000)], ids=str)
def test_a_clip_too_short_for_a_frame_has_none(recipe, lengths):
    batch = batch_of(LogMel(recipe, sample_rate=16_000), [hissing(length) for length in lengths])
    centred = recipe in ("tacotron2", "vocos")
    assert batch.mel_lengths[:2].tolist() == [int(centred and length > 0) for length in lengths[:2]]
    assert batch.mel.isfinite().all()


@layouts
@pytest.mark.parametrize("recipe", ["tacotron2", "nemo"])
@pytest.mark.parametrize("axis", [0, 1])
def test_any_layout_and_a_channel_axis(recipe, layout, axis):
    log_mel = LogMel(recipe, sample_rate=16_000)
    found = batch_of(log_mel, [wave.unsqueeze(1 - axis) for wave in WAVES], {**layout, "axis": axis})
    oracle.assert_same(found.mel, batch_of(log_mel).mel)


@recipes
def test_padding_is_never_read_and_autocast_changes_nothing(recipe):
    log_mel, batch = LogMel(recipe, sample_rate=16_000), batch_of(None)
    expected = log_mel(batch)
    batch.audio[torch.arange(batch.audio.shape[1]) >= batch.audio_lengths[:, None]] = torch.nan
    with torch.autocast("cpu"):
        oracle.assert_same(pickle.loads(pickle.dumps(log_mel))(batch).mel, expected.mel)
    assert "mel" not in batch
    assert expected.to("meta").mel_lengths.is_cpu


@recipes
def test_gradients_reach_the_real_steps_even_after_inference_mode(recipe):
    log_mel = LogMel(recipe, sample_rate=16_000, n_mels=23)
    batch = batch_of(None, [hissing(2000), hissing(900), torch.zeros(2000)])
    with torch.inference_mode():
        log_mel(batch)
    batch.audio.requires_grad_()
    log_mel(batch).mel.exp().sum().backward()
    assert batch.audio.grad.isfinite().all()
    assert batch.audio.grad[1, 200:700].all()
    assert not batch.audio.grad[1, 900:].any()


CHAIN = [SpeedPerturb(), LogMel("kaldi", sample_rate=16_000), Normalize("mel"), SpecAugment("mel", time_masks=0)]


def composed(batch):
    for step in CHAIN:
        batch = step(batch)
    return batch


@pytest.mark.parametrize("transform", [CHAIN, composed, [CHAIN[0], dict, CHAIN[1], dict, *CHAIN[2:]]])
@pytest.mark.parametrize("outputs", [None, ["audio"]])
def test_each_step_sees_the_lengths_that_the_one_before_left(transform, outputs):
    (batch,) = DataLoader(dataset(WAVES, outputs=outputs), 6, transform=transform, seed=0)
    faster = batch_of(CHAIN[0])
    assert faster.audio_lengths.tolist() != list(map(len, WAVES))
    for wave, steps, mel, frames in zip(faster.audio, faster.audio_lengths, batch.mel, batch.mel_lengths, strict=True):
        plain = torch.from_numpy(ORACLES["kaldi"](wave[:steps].numpy(), 16_000)).float()
        expected = (plain - plain.mean(0)) / (plain.var(0, correction=0) + 1e-5).sqrt()
        kept = mel[:frames].any(0)
        assert 20 < kept.sum() < 80
        torch.testing.assert_close(mel[:frames, kept], expected[:, kept], atol=0.03, rtol=0)
        assert not mel[frames:].any()


def test_a_normalised_waveform_is_gathered_once():
    steps = [Normalize("audio"), LogMel("vits", sample_rate=16_000), Normalize("mel")]
    oracle.assert_same(batch_of(steps), steps[2](steps[1](steps[0](batch_of(None)))))


def test_tuples_bare_tensors_nested_fields_and_plain_dicts():
    expected = batch_of(LogMel("vits", sample_rate=16_000))

    def through(samples, field):
        (batch,) = DataLoader(GPUDataset(samples), 6, transform=LogMel("vits", sample_rate=16_000, field=field))
        oracle.assert_same([batch.mel, batch.mel_lengths], [expected.mel, expected.mel_lengths])
        return batch

    pairs = through([(wave, 1) for wave in WAVES], 0)
    assert (type(pairs).__base__, pairs.keys()) == (TupleBatch, ("0", "1", "mel", "mel_lengths"))
    assert list(through(WAVES, "audio")) == ["data", "mel", "mel_lengths"]
    through([{"clean": {"wave": wave}} for wave in WAVES], "clean.wave")
    plain = {"audio": expected.audio, "audio_lengths": expected.audio_lengths}
    oracle.assert_same(LogMel("vits", sample_rate=16_000)(plain).mel, expected.mel)
    generated = plain | {"audio": expected.audio[:, None]}
    oracle.assert_same(LogMel("vits", sample_rate=16_000)(generated).mel, expected.mel)


@pytest.mark.parametrize("out", ["mel", "audio"])
def test_the_mask_and_lengths_of_a_field_that_it_replaces_follow(out):
    samples = [{"audio": hissing(256 * n), "mel": torch.zeros(80, 2 * n)} for n in (2, 3)]
    data = GPUDataset(samples, {out: Field(mask="real", lengths="steps", pad_side="left")})
    (batch,) = DataLoader(data, 2, transform=(step := LogMel("vits", sample_rate=16_000, out=out)))
    assert batch.steps.tolist() == batch[f"{out}_lengths"].tolist() == [2, 3]
    assert batch.real.tolist() == [[True, True, False], [True, True, True]]
    assert data.map(step).lengths_of(out).tolist() == [2, 3]
    with pytest.raises(DataError, match="rows cannot follow"):
        list(DataLoader(GPUDataset(samples), row_length=999, bucket_by=out, transform=step))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("move", [lambda mel: mel.mT, lambda mel: mel[:, None]], ids=["transposed", "with a channel"])
def test_a_time_axis_that_the_user_moved_is_not_taken_for_another(stored, move):
    data, steps = dataset([hissing(n) for n in (900, 2000)]), CHAIN[1:2]
    if stored:
        data, steps = data.map(steps), []

    def through(*more):
        return next(iter(DataLoader(data, 2, transform=[*steps, *more]))).mel

    def moved(batch):
        return {**batch, "mel": move(batch.mel)}

    with pytest.raises(DataError, match=r"moved the time axis of 'mel'.*axis="):
        through(moved, Normalize("mel"))
    torch.testing.assert_close(through(moved, Normalize("mel", axis=1)), move(through(Normalize("mel"))))


def test_stacked_frames_are_not_taken_for_a_moved_axis():
    def stacked(batch):
        return {"mel": batch.mel.reshape(1, 80, 160), "mel_lengths": batch.mel_lengths // 2}

    assert batch_of([CHAIN[1], stacked, Normalize("mel")], [hissing(400 + 159 * 160)]).mel.shape == (1, 80, 160)


def test_waveforms_of_few_shapes_give_as_few():
    data, steps = dataset([hissing(3000 + 400 * n) for n in range(24)]), CHAIN[:2]
    loader = DataLoader(data, 3, shuffle=True, num_shapes=2, drop_last=True, transform=steps)
    assert len({(batch.audio.shape, batch.mel.shape) for _ in range(3) for batch in loader}) == 2


def equally_long():
    return GPUDataset([{"audio": torch.zeros(900)}] * 2).batch([0, 1])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: LogMel("hifi-gan", sample_rate=22_050), "Did you mean 'hifigan'"),
        (lambda: LogMel("vits", sample_rate=22_050, fmax=8000), "Did you mean 'f_max'"),
        (lambda: LogMel("vits", sample_rate=22.05), "sample_rate must be a positive integer"),
        (lambda: LogMel("vits", sample_rate=22_050, hop_length=0), "hop_length must be a positive integer"),
        (lambda: LogMel("vits", sample_rate=22_050, win_length=2000), "win_length must be from 2 to n_fft"),
        (lambda: LogMel("whisper", sample_rate=22_050), "sample_rate=16000"),
        (lambda: LogMel("tacotron2", sample_rate=8000), "nothing above 4000"),
        (lambda: LogMel("vocos", sample_rate=24_000, n_fft=256), "would be empty"),
        (lambda: batch_of(LogMel("vits", sample_rate=8000, field="wav")), "unknown field 'wav'.* 'audio'"),
        (lambda: batch_of(CHAIN[1], [torch.zeros(9, 2)]), "one channel"),
        (lambda: CHAIN[1](equally_long()), r"Field\(axis="),
        (lambda: CHAIN[1](GPUDataset([{"audio": [1]}], {"audio": Field(axis=0)}).batch([0])), "needs floats"),
        (lambda: batch_of([lambda b: {**b, "audio": b.audio[:, :9]}, CHAIN[1]]), "does not fit its lengths"),
        (lambda: CHAIN[1]({"audio": torch.ones(2, 900), "audio_lengths": torch.tensor([1, 0.5])}), "as integers"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(DataError, match=message):
        use()


def test_recordings_that_are_equally_long_are_still_a_sequence(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", hissing(800).numpy(), 16_000)
    for source in (clips := read(tmp_path, audio=True), torch.utils.data.Subset(clips + clips, [3, 0])):
        (batch,) = DataLoader(GPUDataset(source), max_tokens=1600, transform=CHAIN[1])
        assert batch.mel_lengths.tolist() == [3, 3]


KALDI = LogMel("kaldi", sample_rate=16000)


@pytest.mark.parametrize(
    "transform",
    [lambda batch: dict(KALDI(batch)), [dict, KALDI, dict], [dict, SpeedPerturb(), KALDI], [KALDI, dict]],
)
def test_lengths_stay_held_through_plain_dicts(transform):
    data = GPUDataset([{"audio": torch.rand(n)} for n in (900, 2000)], device="cpu")
    batch = next(iter(DataLoader(data, 2, transform=transform))).to("meta")
    assert {name for name, value in batch.items() if value.is_cpu} == {"audio_lengths", "mel_lengths"}


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("recipe", ["tacotron2", "whisper", "kaldi", "lhotse", "nemo"])
def test_the_torch_form_neither_reads_the_padding_nor_writes_the_waveforms(recipe, needs_grad):
    lengths, step = torch.tensor([1500, 0, 3, 2100]), LogMel(recipe, sample_rate=16000, pad_value=-7)
    padding = torch.arange(2100) >= lengths[:, None]
    clean = torch.rand(4, 2100, generator=torch.Generator().manual_seed(0)).masked_fill(padding, 0)
    given = clean.masked_fill(padding, torch.nan).requires_grad_(needs_grad)
    with native.in_charge("torch"):
        found, expected = (step({"audio": each, "audio_lengths": lengths})["mel"] for each in (given, clean))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(given.nan_to_num(), clean)
    if needs_grad:
        assert torch.autograd.grad(found.square().sum(), given)[0].isfinite().all()
