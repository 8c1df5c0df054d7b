"""A built-in transform does the same wherever it runs, and leaves nothing in the batch stale."""

import dataclasses
import math

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler, WeightedRandomSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._ops import run
from gpuloader._ops.context import next_draws
from gpuloader._ops.op import Op
from gpuloader.transforms import AddNoise, LogMel, Normalize, SpecAugment, SpeedPerturb
from tests.audio.support import hissing
from tests.support import audio_cases, oracle
from tests.support.transform_cases import LAYOUTS

LENGTHS = (900, 2000, 1300)
KALDI, WHISPER, SLOW = (
    LogMel("kaldi", sample_rate=16_000),
    LogMel("whisper", sample_rate=16_000),
    SpeedPerturb(speeds=[0.5]),
)


def clips(*lengths, names=("audio",)):
    return [{name: hissing(n, at) for at, name in enumerate(names)} for n in lengths]


def first(data, *steps, **options):
    return next(iter(DataLoader(data, len(data), transform=steps, seed=0, **options)))


def flipped(batch):
    return {name: value.flip(0) for name, value in batch.items()}


@pytest.mark.parametrize(
    ("field", "outputs", "options"),
    [
        ({"pad_value": 0.5, "pad_to_multiple": 64, "mask": True}, None, {}),
        ({"pad_side": "left", "pad_to": 5000, "lengths": "steps"}, None, {}),
        ({"pad_side": "left"}, ["audio", "audio_mask"], {}),
        ({"batch_first": False}, {"audio": "audio", "real": "audio_mask"}, {}),
        ({"layout": "packed"}, ["audio", "audio_cu_seqlens"], {}),
        ({"storage_dtype": torch.int16}, None, {"crop": {"audio": 1500}}),
        ({}, None, {"num_shapes": 1}),
        ({"dtype": torch.float64}, None, {}),
    ],
    ids=str,
)
def test_the_chain_is_the_same_in_a_loader_after_the_users_code_and_in_a_step(field, outputs, options, monkeypatch):
    data = GPUDataset(clips(*LENGTHS), {"audio": Field(**field)}, outputs=outputs)
    steps = [SpeedPerturb(), AddNoise(GPUDataset(clips(50, 7000)), p=0.8), KALDI, Normalize("mel"), SpecAugment("mel")]
    drawn = []
    monkeypatch.setattr(run, "next_draws", lambda context: drawn.append(next_draws(context)) or drawn[-1])
    expected = first(data, *steps, **options)
    monkeypatch.setattr(run, "next_draws", lambda context: drawn.append(drawn.pop(0)) or drawn[-1])
    oracle.assert_same(first(data, lambda batch: batch.to("cpu", copy=True), *steps, **options), expected)
    batch = first(data, **options)
    for step in steps:
        batch = step(batch)
    oracle.assert_same(batch, expected)


@pytest.mark.parametrize("rate", [1, 2])
def test_an_aligned_field_is_read_by_what_the_batch_holds_now(rate):
    samples = [{"mel": torch.randn(n, 4), "pitch": torch.randn(rate * n) + 5} for n in (3, 9, 5)]
    fields = {"mel": Field(pad_side="left"), "pitch": Field(aligned_with="mel", rate=rate, lengths=rate > 1)}
    data = GPUDataset(samples, fields)
    oracle.assert_same(first(data, flipped, Normalize("pitch")), first(data, Normalize("pitch"), flipped))


def test_a_mask_tells_the_real_steps_after_a_reordering():
    data = GPUDataset(clips(*LENGTHS), outputs={"input_values": "audio", "attention_mask": "audio_mask"})
    step = Normalize("input_values")
    oracle.assert_same(first(data, flipped, step), first(data, step, flipped))


def test_lengths_that_the_batch_no_longer_holds_are_not_used():
    with pytest.raises(DataError, match="add 'audio_lengths' to the outputs"):
        first(GPUDataset(clips(*LENGTHS), outputs=["audio"]), flipped, Normalize("audio"))
    data = GPUDataset(clips(*LENGTHS), outputs=["audio", "audio_lengths"])
    oracle.assert_same(first(data, lambda b: flipped(dict(b)), SLOW)["audio"], first(data, SLOW).audio.flip(0))


def test_a_leader_that_the_user_shortened_tells_nothing_of_its_follower():
    samples = [{"mel": torch.randn(n), "pitch": torch.randn(n)} for n in (4, 8)]
    data = GPUDataset(samples, {"pitch": Field(aligned_with="mel")})

    def halved(batch):
        return {"mel": batch.mel[:, ::2], "mel_lengths": batch.mel_lengths // 2, "pitch": batch.pitch + 1}

    with pytest.raises(DataError, match="cannot tell which steps of 'pitch'"):
        first(data, halved, Normalize("pitch"))


def test_two_batches_in_one_keep_their_own_lengths():
    data = GPUDataset(clips(*LENGTHS))
    both = SpeedPerturb("b.audio", [0.5])({"a": data.batch([0, 1]), "b": data.batch([2, 0])})
    oracle.assert_same([both["a"], both["b"]], [data.batch([0, 1]), SLOW(data.batch([2, 0]))])


@pytest.mark.parametrize("options", [{}, {"pad_to_multiple": 7}, {"layout": "packed"}], ids=str)
def test_all_that_describes_a_field_is_what_a_gather_would_give(options):
    kinds = ["lengths", "positions", "cu_seqlens", "max_length", *([] if "layout" in options else ["mask", "segments"])]
    outputs, fields = ["audio", *(f"audio_{kind}" for kind in kinds)], {"audio": Field(**options)}
    data, slowed = (GPUDataset(clips(n, 0, 3 * n), fields, outputs=outputs) for n in (5, 10))
    for found in (first(data, SLOW), SLOW(data.batch(range(3)))):
        oracle.assert_same(*({**each, "audio": each.audio.shape[-1]} for each in (found, slowed.batch(range(3)))))


@pytest.mark.parametrize(
    "outputs", [None, ["noisy", "clean", "clean_mask"], ["clean", "noisy_lengths", "noisy"]], ids=str
)
@pytest.mark.parametrize("named", ["noisy", "clean"])
def test_an_aligned_waveform_follows_at_the_same_speed(named, outputs):
    samples = [{"noisy": each["audio"], "clean": each["audio"] / 2} for each in clips(*LENGTHS * 3)]
    data = GPUDataset(samples, {"clean": Field(aligned_with="noisy")}, outputs=outputs)
    alone = first(GPUDataset(clips(*LENGTHS * 3), {"audio": Field(mask=True)}), SpeedPerturb())
    batch = first(data, SpeedPerturb(named))
    torch.testing.assert_close([batch.noisy, batch.clean], [alone.audio, alone.audio / 2])
    told = {"noisy_lengths": alone.audio_lengths, "clean_mask": alone.audio_mask}
    assert [torch.equal(batch[name], told[name]) for name in told if name in dict(batch)] == [True]
    outside = SpeedPerturb(named, [0.5])(data.batch([0, 1]))
    torch.testing.assert_close(outside.clean * 2, outside.noisy)


def test_an_equally_long_waveform_must_say_whether_it_follows():
    samples, step = clips(*LENGTHS, names=("audio", "clean")), SLOW
    with pytest.raises(DataError, match=r"fields=\{'clean': Field\(aligned_with='audio'\)\}.*aligned_with=False"):
        DataLoader(GPUDataset(samples), transform=step)
    with pytest.raises(DataError, match="as long in every sample"):
        step(GPUDataset(samples).batch([0]))
    with pytest.raises(DataError, match="as long in every sample"):
        first(samples, step, fields={"audio": Field(axis=0), "clean": Field(axis=0)})
    found = [first(GPUDataset(samples, {"clean": Field(aligned_with=each)}), step) for each in ("audio", False)]
    assert [each.clean.shape[1] for each in found] == [4000, 2000]


def test_log_mel_replaces_a_leader_only_while_its_followers_stay_in_step():
    samples = [{"audio": hissing(256 * n), "mel": torch.zeros(80, n), "pitch": torch.rand(n)} for n in (4, 7)]
    data, log_mel = GPUDataset(samples, {"pitch": Field(aligned_with="mel")}), LogMel("vits", sample_rate=16_000)
    oracle.assert_same(Normalize("pitch")(first(data, log_mel)).pitch, first(data, Normalize("pitch")).pitch)
    for use in (lambda: DataLoader(data, transform=[SLOW, log_mel]), lambda: log_mel(SLOW(data.batch([0, 1])))):
        with pytest.raises(DataError, match=r"out of step with 'pitch'.*out="):
            use()
    assert first(data, SLOW, LogMel("vits", sample_rate=16_000, out="new")).new_lengths.tolist() == [8, 14]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_in_a_training_step(dtype):
    data = GPUDataset(clips(500, 700, 450, 900, 600), {"audio": Field(dtype=dtype)})
    steps, options = (
        [AddNoise(GPUDataset([torch.ones(n) for n in (1, 2)]), snr_db=9, p=1), Normalize("audio"), KALDI],
        {"row_length": 1300},
    )
    batch = plain = first(data, **options)
    for step in steps:
        batch = step(batch)
    oracle.assert_same(batch, first(data, *steps, **options))
    for at, length in enumerate(plain.audio_lengths.tolist()):
        alone = first(GPUDataset(clips(length), {"audio": Field(axis=0, dtype=dtype)}), *steps)
        torch.testing.assert_close(batch.mel[at, : alone.mel.shape[1]], alone.mel[0], atol=0.01, rtol=0)
    plain.audio, plain.audio_segments = plain.audio.flip(0), plain.audio_segments.flip(0)
    with pytest.raises(DataError, match="no longer fit"):
        Normalize("audio")(plain)


def long_clip(seconds):
    rows = [{"audio": torch.zeros(seconds * 16_000 if n == 7 else 800 + n), "path": f"{n}.wav"} for n in range(9)]
    return GPUDataset(rows)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(long_clip(31), transform=WHISPER), r"sample 7 \(7.wav\) lasts 31.00 s"),
        (lambda: DataLoader(Subset(long_clip(31), [1, 7]), transform=WHISPER), r"sample 1 \(7.wav\)"),
        (
            lambda: DataLoader(long_clip(29), transform=[SpeedPerturb(), WHISPER]),
            r"7.wav\), played at a speed of 0.9, lasts 32.22",
        ),
        (lambda: DataLoader(long_clip(1), transform=[KALDI, Normalize("mels")]), "Did you mean 'mel'"),
        (lambda: DataLoader(long_clip(1), transform=[KALDI, Normalize("mel", mean=[0] * 40, std=1)]), r"shape \[80\]"),
        (lambda: DataLoader(long_clip(1), row_length=16_000, transform=SLOW), "rows cannot follow"),
        (
            lambda: DataLoader(
                GPUDataset([{"audio": {"array": each["audio"]}} for each in clips(9, 8)]), transform=KALDI
            ),
            "field='audio.array'",
        ),
    ],
)
def test_what_the_loader_can_know_is_refused_when_it_is_built(make, message):
    with pytest.raises(DataError, match=message):
        make()


def test_a_long_clip_that_is_cropped_or_never_drawn_is_no_obstacle():
    data = long_clip(31)
    for options in (
        {"crop": {"audio": 1000}},
        {"sampler": SubsetRandomSampler([0, 8])},
        {"sampler": WeightedRandomSampler([1] * 7 + [0, 1], 2)},
        {"sampler": [0, 8]},
    ):
        assert next(iter(DataLoader(data, 2, transform=WHISPER, **options))).mel.shape == (2, 80, 3000)


def test_a_streamed_clip_is_named_by_its_index_or_else_by_its_row_and_file():
    samples, fields = list(long_clip(31)), {"audio": Field(axis=0)}
    with pytest.raises(DataError, match=r"sample 7 \(7.wav\)"):
        list(DataLoader(samples, 3, fields=fields, transform=WHISPER))
    with pytest.raises(DataError, match=r"sample 1 of the batch \(7.wav\)"):
        list(DataLoader(samples, 3, fields=fields, transform=[dict, WHISPER]))
    lengths = [len(each["audio"]) for each in samples]
    with pytest.raises(DataError, match="sample 7 lasts 31"):
        DataLoader(samples, fields=fields, bucket_by=lengths, max_tokens=10**6, transform=WHISPER)


def test_noise_may_be_a_subset_or_a_concatenation():
    speech, noise = GPUDataset(clips(*LENGTHS * 3)), clips(40, 9000, 700, 3000)
    joined = ConcatDataset(
        [Subset(GPUDataset(noise[1::-1]), [1, 0]), GPUDataset([{**each, "n": 1} for each in noise[2:]])]
    )
    oracle.assert_same(first(speech, AddNoise(joined, p=1)), first(speech, AddNoise(GPUDataset(noise), p=1)))
    narrow = GPUDataset(noise, {"audio": Field(storage_dtype=torch.int16)})
    with pytest.raises(DataError, match=r"Field\(axis=0, storage_dtype=torch.int16\)"):
        AddNoise(narrow + GPUDataset(noise))


def test_the_kernels_read_joined_cropped_and_streamed_samples_where_they_lie():
    samples, steps = clips(*LENGTHS, 10, 5000), [SpeedPerturb(), KALDI]
    options = {"crop": {"audio": 1000}, "sort_within_batch": "audio"}
    expected = first(GPUDataset(samples), dict, *steps, **options)
    oracle.assert_same(first(GPUDataset(samples[:2]) + GPUDataset(samples[2:]), *steps, **options), expected)
    oracle.assert_same(first(samples, *steps, fields={"audio": Field(axis=0)}, **options), expected)


def test_kaldis_filters_may_be_empty():
    mel = first(GPUDataset(clips(2000, 900)), LogMel("kaldi", sample_rate=16_000, n_mels=128)).mel[0]
    assert mel[:, mel.std(0) == 0].tolist() == [[pytest.approx(-23 * math.log(2))]] * 11
    audio_cases.check(audio_cases.Case([2000, 900], {}, recipe="kaldi", sizes={"n_mels": 128}), "cpu")


def test_stored_whisper_features_are_masked_only_in_their_real_frames():
    data = GPUDataset(clips(8000, 16_000)).map(WHISPER, drop=["audio"])
    plain, masked = first(data), first(data, SpecAugment("mel", axis=1))
    assert (masked.mel != plain.mel).any(1).nonzero()[:, 1].max() in range(40, 100)


def test_gradients_pass_through_the_whole_chain():
    batch = GPUDataset(clips(*LENGTHS)).batch([0, 1])
    batch.audio.requires_grad_()
    result = batch
    for step in (SLOW, AddNoise(GPUDataset(clips(50, 60)), p=1), KALDI, Normalize("mel", mean=0, std=2)):
        result = step(result)
    result.mel.sum().backward()
    assert (batch.audio.grad[0, :800].all(), batch.audio.grad[0, 900:].any()) == (True, False)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older releases cannot compile through a batch")
def test_under_torch_compile():
    batch = GPUDataset(clips(*LENGTHS)).batch([0, 1])
    compiled = torch.compile(lambda each: Normalize("audio", eps=0.1)(each).audio * 2, backend="eager")
    torch.testing.assert_close(compiled(batch), Normalize("audio", eps=0.1)(batch).audio * 2)
    masked = torch.compile(lambda each: SpecAugment("audio", freq_masks=0, value=9)(each).audio, backend="eager")
    assert 0 < (masked(batch) == 9).sum(1).max() <= 200


def test_the_padding_of_a_field_that_the_user_made_is_written_before_it_is_read():
    def made(batch):
        return {"w": batch.audio.masked_fill(~batch.audio_mask, 5), "w_lengths": batch.audio_lengths}

    data = GPUDataset(clips(900, 900, 900, 900, 900, 300), {"audio": Field(mask=True)})
    batch = first(data, made, SpeedPerturb("w", [2]), SpeedPerturb("w", [0.5, 0.25]))
    padding = torch.arange(batch.w.shape[1]) >= batch.w_lengths[:, None]
    assert padding[:5].any()
    assert (batch.w[padding] == 5).all()


def test_names_and_positions_count_the_fields_that_earlier_ops_added():
    waves = [each["audio"] for each in clips(*LENGTHS)]
    with pytest.raises(DataError, match="Did you mean 'mel'"):
        first(GPUDataset(waves), KALDI, Normalize("mell"))
    pairs, log_mel = GPUDataset([(wave, 1) for wave in waves]), LogMel("kaldi", sample_rate=16_000, field=0)
    for position in (2, -2):
        oracle.assert_same(first(pairs, log_mel, Normalize(position)), first(pairs, log_mel, Normalize("mel")))


@dataclasses.dataclass(frozen=True)
class Negate(Op):
    field: str | int = "audio"

    def _apply(self, seq, draws):
        return seq._replace(values=1 - seq.tensor)


@dataclasses.dataclass(frozen=True)
class Stutter(Op):
    _changes_lengths = True
    field: str | int = "audio"

    def _plan(self, spec):
        return spec._replace(longest=2 * spec.longest)

    def _apply(self, seq, draws):
        return seq._replace(values=seq.tensor.repeat_interleave(2, 1), lengths=2 * seq.lengths)


@pytest.mark.parametrize("options", [*LAYOUTS, {"layout": "packed"}, {"pad_to_multiple": 4, "mask": True}], ids=str)
@pytest.mark.parametrize(("step", "axis"), [((), 0), ((3,), 0), ((3,), 1)])
def test_an_op_of_one_method_serves_every_layout(step, axis, options):
    def dataset(samples):
        field = Field(axis=axis, **options, **({} if "layout" in options else {"pad_value": 7}))
        return GPUDataset([{"audio": each.movedim(0, axis)} for each in samples], {"audio": field})

    samples = [torch.randn(n, *step) for n in (5, 0, 2)]
    for op, change in ((Negate(), lambda x: 1 - x), (Stutter(), lambda x: x.repeat_interleave(2, 0))):
        expected = dataset(map(change, samples)).batch(range(3))
        oracle.assert_same([first(dataset(samples), op), op(dataset(samples).batch(range(3)))], [expected] * 2)


def test_an_op_of_one_method_serves_rows_and_is_planned():
    data, rows = GPUDataset(clips(*LENGTHS)), {"row_length": 2500}
    expected = first(GPUDataset([{"audio": 1 - each["audio"]} for each in clips(*LENGTHS)]), **rows)
    oracle.assert_same(first(data, Negate(), **rows), expected)
    with pytest.raises(DataError, match="Stutter: sample 1 has 4000 steps in field 'audio', which exceeds pad_to=3000"):
        DataLoader(GPUDataset(clips(*LENGTHS), {"audio": Field(pad_to=3000)}), transform=Stutter())


def test_other_values_stay_as_they_are_whatever_their_names():
    batch = KALDI({**GPUDataset(clips(*LENGTHS)).batch([0]), "a.b": 1, "a": {"b": 2}, 1: "int", "1": "str"})
    assert [batch["a.b"], batch["a"], batch[1], batch["1"]] == [1, {"b": 2}, "int", "str"]
