"""`Crop`: first in a list it is `crop=`, and elsewhere it gives the batch that the gather would."""

import pytest
import torch

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import Crop, Gain, LogMel, SpecAugment, SpeedPerturb
from tests.kernels import native
from tests.support import oracle

LENGTHS = (3, 12, 0, 5, 9, 6)
LAYOUTS = [
    {"pad_value": 0.5, "mask": True},
    {"pad_side": "left", "pad_to_multiple": 4},
    {"batch_first": False, "pad_to": 13},
    {"layout": "packed"},
]


def samples():
    """Each step holds its own number. The audio stops one step short of its leader."""
    return [
        {"mel": torch.arange(n).repeat(2, 1).float(), "ids": torch.arange(n), "audio": torch.arange(1.0, max(3 * n, 1))}
        for n in LENGTHS
    ]


def fields(layout):
    own = {"layout": "packed"} if "layout" in layout else {"pad_value": 77, "mask": True}
    return {
        "mel": Field(axis=1, **layout),
        "ids": Field(aligned_with="mel", **own),
        "audio": Field(aligned_with="mel", rate=3, lengths=True, **own),
    }


def first(data, *steps, **options):
    return next(iter(DataLoader(data, len(data), transform=steps, seed=0, **options)))


def window(sample, where, short):
    """The plain loop, for a window of five frames."""
    extent = len(sample["ids"])
    spare = max(extent - 5, 0)
    skip = {"start": 0, "center": spare // 2, "end": spare}[where]
    if short == "loop" and 0 < extent < 5:
        steps, audio = torch.arange(15), torch.cat([sample["audio"], torch.zeros(1)])
        frames = steps[:5] % extent
        return {"mel": sample["mel"][:, frames], "ids": sample["ids"][frames], "audio": audio[steps % (3 * extent)]}
    return {
        name: each[..., skip * (rate := 3 if name == "audio" else 1) : (skip + 5) * rate]
        for name, each in sample.items()
    }


@pytest.mark.parametrize("executor", ["host", "torch", "cuda"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("where", "short"), [("start", "loop"), ("center", "pad"), ("end", "pad"), ("end", "loop")])
def test_wherever_it_runs_aligned_fields_get_the_matching_window(executor, layout, where, short):
    crop, windows = Crop("mel", 5, where=where, short=short), [window(each, where, short) for each in samples()]
    with native.in_charge(executor):
        data, expected = (
            GPUDataset(samples(), fields(layout)),
            first(GPUDataset(windows, fields(layout)), crop={"mel": 5}),
        )
        streamed = first(samples(), crop, fields=fields(layout))
        found = [first(data, crop), first(data, dict, crop), crop(data.batch(range(6))), streamed]
    oracle.assert_same(found, [expected] * 4)


@pytest.mark.parametrize("streamed", [False, True])
def test_first_in_the_list_it_is_the_loaders_crop(streamed):
    options = {"fields": fields({}), "outputs": {"x": "mel", "n": "mel_lengths", "ids": "ids"}}
    data, more = (samples(), options) if streamed else (GPUDataset(samples(), **options), {})
    more |= {"max_tokens": 10, "bucket_by": LENGTHS if streamed else "mel", "shuffle": True, "seed": 1}
    masks = SpecAugment("x", time_ratio=1, value=-1)
    found = DataLoader(data, transform=[Crop("x", 5), masks], **more)
    oracle.assert_same(list(found), list(DataLoader(data, crop={"mel": 5}, transform=masks, **more)))
    assert len(found) == 3
    with pytest.raises(ValueError, match="crop"):
        DataLoader(data, transform=Crop("x", 4), **more).load_state_dict(found.state_dict())


def test_equally_long_fields_get_one_window_or_are_refused():
    data = GPUDataset([{"noisy": torch.arange(n + 0.0), "clean": torch.arange(n)} for n in (50, 90, 70)])
    batch = first(data, Crop("noisy", 5), Crop("clean", 5))
    assert (torch.equal(batch.noisy.long(), batch.clean), bool(batch.clean[:, 0].any())) == (True, True)
    with pytest.raises(DataError, match="aligned_with"):
        first(data, Gain("noisy", db=1), Crop("noisy", 5), Crop("clean", 5))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("before", [Gain("wave", peak=1), dict], ids=["built-in", "own"])
def test_later_crops_of_a_mel_and_its_audio_are_refused_unless_they_are_independent(streamed, before):
    def cropped(**audio):
        given = [{"mel": torch.ones(n), "audio": torch.ones(3 * n)} for n in (9, 20)]
        options = {"fields": {"mel": Field(axis=0), "audio": Field(axis=0, **audio)}}
        options["outputs"] = {"mel": "mel", "wave": "audio"}
        data, more = (given, options) if streamed else (GPUDataset(given, **options), {})
        return first(data, before, Crop("mel", 2), Crop("wave", 6), **more)

    with pytest.raises(DataError, match=r"aligned_with='mel', rate=3"):
        cropped()
    assert cropped(aligned_with=False).wave.shape == (2, 6)


def test_a_mel_that_a_transform_made_and_its_audio_get_no_separate_windows():
    data = GPUDataset([{"audio": torch.rand(n)} for n in (3000, 4000)])
    mel, target = (LogMel("hifigan", sample_rate=22050, out=out) for out in ("mel", "target"))
    frames, steps = Crop("mel", 4), Crop("audio", 1024)
    for apart in ([mel, frames, steps], [mel, steps, frames], [mel, target, frames, Crop("target", 4)]):
        with pytest.raises(DataError, match="Crop the waveform first"):
            DataLoader(data, transform=apart)
    starts = Crop("mel", 4, where="start"), Crop("audio", 1024, where="start")
    for sound in ([dict, steps, mel, frames], [mel, frames, frames], [mel, *starts], [mel, frames, lambda b: steps(b)]):
        assert first(data, *sound).mel.shape == (2, 80, 4)


@pytest.mark.parametrize("streamed", [False, True])
def test_fields_that_are_equally_long_by_chance_do_not_end_a_run(streamed):
    given = [{"source": torch.ones(a), "target": torch.ones(b)} for a, b in ((9, 2), (8, 8))]
    fields = dict.fromkeys(given[0], Field(axis=0))
    data, more = (given, {"fields": fields}) if streamed else (GPUDataset(given), {})
    loader = DataLoader(data, transform=Crop("source", 5, short="loop"), **more)
    assert [(batch.source.shape[1], batch.target.shape[1]) for batch in loader] == [(5, 2), (5, 8)]


def test_after_a_change_of_speed_each_window_is_equally_likely():
    waves = [{"audio": torch.rand(40)} for _ in range(200)]
    data, slow = GPUDataset(waves, {"audio": Field(axis=0, storage_dtype=torch.int16)}), SpeedPerturb(speeds=[0.8])
    whole, batch = first(data, slow).audio, first(data, slow, Crop("audio", 47))
    found = (whole.unfold(1, 47, 1) == batch.audio[:, None]).all(2)
    assert (found.sum(1).tolist(), batch.audio_lengths.unique().tolist()) == ([1] * 200, [47])
    assert found.sum(0).min() > 30


def test_a_copy_follows_and_labels_keep_their_padding_in_a_batch_that_had_none():
    tokens = [torch.arange(1, 4), torch.arange(1, 99)]
    data = GPUDataset(tokens, outputs={"input_ids": "data", "labels": "data", "attention_mask": "data_mask"})
    short, long = (Crop("input_ids", 5)(data.batch([at])) for at in range(2))
    assert (short.input_ids.tolist(), short.labels.tolist()) == ([[1, 2, 3, 0, 0]], [[1, 2, 3, -100, -100]])
    assert (short.attention_mask.sum(), long.labels.tolist()) == (3, long.input_ids.tolist())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_any_dtype(dtype):
    data = GPUDataset([{"x": torch.arange(n).to(dtype)} for n in (9, 2)], {"x": Field(pad_side="left", pad_value=1)})
    crop = Crop("x", 4, where="end")
    oracle.assert_same(crop(data.batch([0, 1])), first(data, crop))


def test_map_stores_the_windows_and_a_ready_made_batch_is_cropped():
    crop = Crop("mel", 5, where="center")
    data = GPUDataset(samples(), fields({}))
    oracle.assert_same(data.map(crop).batch(range(6)), first(data, crop))
    oracle.assert_same(first(data, crop, collate_fn=lambda each: data.collate(each)), first(data, crop))


def unaligned():
    return GPUDataset([{"mel": torch.ones(n), "audio": torch.ones(3 * n)} for n in (9, 20)])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Crop("mel", 0), "length must be from 1"),
        (lambda: Crop("mel", 2.0), "length must be from 1"),
        (lambda: Crop("mel", 2, where="middle"), "'center'"),
        (lambda: Crop("mel", 2, short="drop"), "'pad' or 'loop'"),
        (lambda: DataLoader(unaligned(), transform=Crop("mels", 2)), "Did you mean 'mel'"),
        (lambda: DataLoader(GPUDataset(samples(), fields({})), transform=Crop("ids", 2)), "follows the crop of 'mel'"),
        (lambda: Crop("ids", 2)(GPUDataset(samples(), fields({})).batch([0])), "follows the crop of 'mel'"),
        (lambda: DataLoader(unaligned(), transform=[Crop("mel", 2), Crop("audio", 6)]), "aligned_with"),
        (lambda: DataLoader(unaligned(), transform=[Gain(peak=1), Crop("mel", 2), Crop("audio", 6)]), "aligned_with"),
        (lambda: first(GPUDataset(samples(), fields({"pad_to": 13})), Crop("mel", 14, short="loop")), "pad_to"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(DataError, match=message):
        use()
