"""Every feature meets every other, and the batches are held to a plain loop.

A combination takes one line from each table, and the test draws combinations until every two lines have met. To add a
feature, add a line. `promises.Case` lists what a line can set, and `plain_loop` is where a new kind of batch is described.

A failure names the simplest combination that still fails. Pass those names to `check` to run it again.
GPULOADER_COMBINATIONS=10 draws ten times as many, and adds the lines that start worker processes.
"""

import collections
import functools
import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader import Field, GPUDataset
from gpuloader.transforms import (
    AddNoise,
    Crop,
    Gain,
    LogMel,
    Normalize,
    Reverb,
    SpecAugment,
    Spectrogram,
    SpeedPerturb,
    rng,
)
from tests.combinations import drawing, promises
from tests.combinations.plain_loop import MASKED
from tests.combinations.sources import (
    RATE,
    arrow,
    axes,
    frame,
    manifest,
    mapped,
    mapped_by_inputs,
    parquet,
    parts,
    saved,
    tars,
    unpickled,
)

ROUNDS = int(os.environ.get("GPULOADER_COMBINATIONS", "1"))


def source(make, **settings):
    return {"source": make, **settings}


def whole(make, samples):
    return make(samples), samples


def halves(make, samples):
    return ConcatDataset([make(samples[: len(samples) // 2]), make(samples[len(samples) // 2 :])]), samples


def subset(join, choose):
    def make_subset(make, samples):
        indices = choose(list(range(len(samples))))
        return Subset(join(make, samples)[0], indices), [samples[index] for index in indices]

    return make_subset


def renamed(names):
    return {name.replace("mel", "x").replace("audio", "wave"): name for name in names if name != "text"}


def normalised(sample, axis):
    mel = sample["mel"]
    centred = mel - mel.mean(axis, keepdim=True)
    return {"mel": centred / (centred.square().mean(axis, keepdim=True) + 1e-5).sqrt()}


def noisy(sample, axis):
    return {"audio": sample["audio"] + sample["audio"].square().mean().sqrt() / 10}


def alone(step, name):
    """Return the model of an audio transform: the sample in a batch of its own. tests/audio checks those values."""

    def model(sample, axis):
        batch = step({"audio": sample["audio"][None], "audio_lengths": torch.tensor([len(sample["audio"])])})
        return {name: batch[name][0][..., : batch[f"{name}_lengths"][0]].cpu()}

    return model


def masking(name):
    return SpecAugment(name, freq_masks=1, freq_width=1, time_width=3, time_ratio=1, value=MASKED)


def drawn(batch):
    batch["draw"] = torch.tensor(rng().random())
    return batch


def slower(name="audio"):
    return SpeedPerturb(name, speeds=(0.9,))


def log_mel(name="audio", **options):
    sizes = {"n_fft": 16, "win_length": 16, "hop_length": 4, "n_mels": 2}
    return LogMel("nemo", sample_rate=16000, field=name, out="frames", **sizes, **options)


def spectrogram(name="audio"):
    return Spectrogram("vits", sample_rate=16000, field=name, out="frames", n_fft=16, hop_length=4)


def reverb(name):
    return Reverb(GPUDataset([torch.tensor([0.5, 1])], {"data": Field(axis=0)}), name, p=1)


def echoed(sample, axis):
    audio = sample["audio"]
    wet = audio + 0.5 * torch.cat([audio[1:], audio[:1] * 0])
    return {"audio": wet * audio.norm() / wet.norm().clamp(min=1e-30)}


def at_half_peak(sample, axis):
    return {"audio": sample["audio"] / 2 / max([*sample["audio"].abs().tolist(), 1e-30])}


def looped_end(sample, axis):
    end = sample["audio"][-50:]
    return {"audio": end.repeat(50)[:50]}


def centred(sample, axis):
    return {"mel": sample["mel"] - sample["mel"].mean(axis, keepdim=True)}


def add_noise(name):
    return AddNoise(GPUDataset([torch.ones(5), torch.ones(150)]), name, snr_db=(20, 20), p=1)


LEFT, PACKED, TIME_MAJOR = {"pad_side": "left"}, {"layout": "packed"}, {"batch_first": False}
PATHS = ("path", "audio_path", "mel_path", "gate_path", "ids_path")
FLOAT32 = {"dtype": torch.float32}
BY_MEL, SHUFFLED = {"bucket_by": "mel"}, {"shuffle": True, "seed": 3}
NORMALISED = {"model": normalised, "changes": ("mel",)}
MASKS = {"changes": ("mel",), "masks": ("mel",)}

# ruff: noqa: E501
# The first line of each table is its simplest. A source gets samples, an empty folder, and `fields` and `outputs`.
# fmt: off
SOURCES = {
    "samples": source(lambda s, folder, **o: GPUDataset(s, **o)),
    "generator": source(lambda s, folder, **o: GPUDataset(iter(s), **o)),
    "DataFrame": source(lambda s, folder, **o: GPUDataset(frame(s), **o)),
    "Arrow": source(lambda s, folder, **o: GPUDataset(arrow(s), **o)),
    "Parquet": source(lambda s, folder, **o: GPUDataset(parquet(s, folder), **o)),
    "manifest": source(lambda s, folder, **o: GPUDataset(manifest(s, folder), **o), unchecked=("path",), gate=FLOAT32, audio=FLOAT32),
    "pickled": source(lambda s, folder, **o: unpickled(GPUDataset(s, **o))),
    "saved": source(lambda s, folder, **o: GPUDataset.load(saved(GPUDataset(s, **o), folder))),
    "parts": source(lambda s, folder, **o: GPUDataset.load(parts(s, folder, o["fields"]), **o)),
    "shards": source(lambda s, folder, **o: GPUDataset.load(parts(s, folder, o["fields"]), shard=True, **o), sharded=True, ranks=2),
    "another dataset": source(lambda s, folder, **o: GPUDataset(GPUDataset(s, axes(o["fields"])), **o)),
    "result of map": source(lambda s, folder, **o: GPUDataset(mapped(s, o["fields"]), **o)),
    "result of map with inputs": source(lambda s, folder, **o: GPUDataset(mapped_by_inputs(s, o["fields"]), **o)),
    "options on the loader": source(lambda s, folder, **o: GPUDataset(s, **o), on_loader=True),
    "shards, options on the loader": source(lambda s, folder, **o: GPUDataset.load(parts(s, folder, o["fields"]), shard=True, **o), sharded=True, ranks=2, on_loader=True),
    "streamed": source(lambda s, folder, **o: s, streamed=True),
    "tars": source(lambda s, folder, **o: GPUDataset(tars(s, folder), **o), unchecked=PATHS),
    "streamed tars": source(lambda s, folder, **o: tars(s, folder), streamed=True, declared=True, unchecked=PATHS),
    "streamed Parquet": source(lambda s, folder, **o: parquet(s, folder), streamed=True, declared=True),
}
if ROUNDS > 1:
    SOURCES["streamed by workers"] = source(lambda s, folder, **o: s, streamed=True, loader={"num_workers": 2})
JOINS = {
    "whole": {"join": whole},
    "Subset": {"join": subset(whole, lambda indices: indices[:0:-1])},
    "Subset with repeats": {"join": subset(whole, lambda indices: indices[::2] + indices[:3])},
    "ConcatDataset": {"join": halves},
    "Subset of ConcatDataset": {"join": subset(halves, lambda indices: indices[:0:-1])},
}
LENGTHS = {
    "varied lengths": {"lengths": tuple(3 + 7 * at % 19 for at in range(17))},
    "equal lengths": {"lengths": (11,) * 14},
    "an outlier and an empty sample": {"lengths": (3, 4, 0, 3, 24, 2, 3, 1, 4, 4, 2)},
    "three samples": {"lengths": (9, 4, 13)},
}
AXES = {"time first": {}, "time last": {"mel": {"axis": 1}}}
LAYOUTS = {
    "padded": {},
    "left": {"mel": LEFT},
    "time-major": {"mel": TIME_MAJOR, "audio": TIME_MAJOR},
    "packed": {"mel": PACKED},
}
PADDING = {
    "default padding": {},
    "pad_value and mask": {"mel": {"pad_value": -1.5, "mask": True}, "gate": {"pad_value": 1}},
    "pad_to_multiple": {"mel": {"pad_to_multiple": 4}},
    "pad_to": {"mel": {"pad_to": 28}},
}
STORAGE = {
    "default storage": {},
    "narrow storage": {"mel": {"storage_dtype": torch.float16}, "audio": {"storage_dtype": torch.int16}, "ids": {"storage_dtype": torch.int16}},
    "other dtypes": {"mel": {"dtype": torch.float64}, "ids": {"dtype": torch.int32}},
    "on the host": {"mel": {"home": "host"}, "audio": {"home": "pinned"}},
}
GATES = {
    "equally long gate": {},
    "aligned gate": {"gate": {"aligned_with": "mel", "mask": True}},
    "independent gate": {"gate": {"aligned_with": False}},
}
AUDIO = {
    "independent audio": {},
    "left audio": {"audio": {**LEFT, "mask": True}},
    "aligned audio": {"audio": {"aligned_with": "mel", "rate": RATE, "lengths": True}},
}
IDS = {
    "padded ids": {},
    "left ids": {"ids": {**LEFT, "pad_value": 7}},
    "packed ids": {"ids": PACKED},
    "fixed ids": {"ids": {"pad_to": 8, "mask": True}},
}
OUTPUTS = {
    "default outputs": {},
    "renamed outputs": {"outputs": renamed},
    "labels and sample_index": {"outputs": lambda names: {name: name for name in [*names, "sample_index"]} | {"labels": "ids"}},
    "no lengths": {"outputs": lambda names: {name: name for name in names if "_" not in name}},
}
ORDERS = {
    "in order": {"loader": {"batch_size": 5}},
    "shuffled": {"loader": {"batch_size": 5, "shuffle": True}},
    "seeded": {"loader": {"batch_size": 4, **SHUFFLED}},
    "sorted within batches": {"loader": {"batch_size": 5, "sort_within_batch": "mel", **SHUFFLED}},
    "buckets": {"loader": {"batch_size": 4, **BY_MEL}},
    "shuffled buckets": {"loader": {"batch_size": 4, "shuffle": True, **BY_MEL}},
    "budget": {"loader": {"max_tokens": 90, **BY_MEL, **SHUFFLED}},
    "budget and batch_size": {"loader": {"max_tokens": 60, "batch_size": 4, "sort_within_batch": "ids", **BY_MEL}},
    "num_shapes": {"loader": {"batch_size": 4, "num_shapes": 2, **BY_MEL, **SHUFFLED}},
    "num_shapes and budget": {"loader": {"max_tokens": 90, "num_shapes": 3, **BY_MEL}},
    "two budgets": {"loader": {"max_tokens": {"mel": 90, "ids": 24}, **SHUFFLED}},
    "two budgets and num_shapes": {"loader": {"max_tokens": {"mel": 90, "ids": 24}, "num_shapes": 2}},
    "rows": {"loader": {"batch_size": 2, "row_length": 28, **BY_MEL}},
    "shuffled rows": {"loader": {"batch_size": 2, "row_length": 28, **BY_MEL, **SHUFFLED}},
    "split rows": {"loader": {"batch_size": 2, "row_length": 8, "split_long": True, **BY_MEL, **SHUFFLED}},
}
DRAWS = {"each sample": {}, "drop_last": {"loader": {"drop_last": True}}, "weights": {"weighted": True, "loader": SHUFFLED}}
RANKS = {"one rank": {}, "two ranks": {"ranks": 2}, "three ranks": {"ranks": 3}}
BUFFERS = {"new buffers": {}, "reuse_buffers": {"loader": {"reuse_buffers": True}}}
CROPS = {
    "no crop": {},
    "crop of mel": {"loader": {"crop": {"mel": 6}}},
    "crop of mel and gate": {"loader": {"crop": {"mel": 5, "gate": 5}}},
    "crop of audio": {"loader": {"crop": {"audio": 30}}},
    "Crop of mel, first": {"loader": {"crop": {"mel": 6}}, "crops_as_transforms": True},
}
TRANSFORMS = {
    "no transform": {},
    "Normalize": {"transform": lambda names: Normalize(names["mel"]), **NORMALISED},
    "SpecAugment": {"transform": lambda names: masking(names["mel"]), **MASKS},
    "Normalize and SpecAugment": {"transform": lambda names: [Normalize(names["mel"]), masking(names["mel"])], **NORMALISED, **MASKS},
    "own, then Normalize": {"transform": lambda names: [drawn, Normalize(names["mel"])], "draws": ("draw",), **NORMALISED},
    "AddNoise": {"transform": lambda names: add_noise(names["audio"]), "model": noisy, "changes": ("audio",)},
    "SpeedPerturb": {"transform": lambda names: slower(names["audio"]), "model": alone(slower(), "audio"), "changes": ("audio",), "resizes": ("audio",)},
    "LogMel": {"transform": lambda names: log_mel(names["audio"]), "model": alone(log_mel(), "frames"), "changes": ("frames",), "adds": ("frames", "frames_lengths")},
    "LogMel with a mask": {"transform": lambda names: log_mel(names["audio"], mask=True), "model": alone(log_mel(), "frames"), "changes": ("frames",), "adds": ("frames", "frames_lengths", "frames_mask")},
    "Spectrogram": {"transform": lambda names: spectrogram(names["audio"]), "model": alone(spectrogram(), "frames"), "changes": ("frames",), "adds": ("frames", "frames_lengths")},
    "Normalize the mean alone": {"transform": lambda names: Normalize(names["mel"], variance=False), "model": centred, "changes": ("mel",)},
    "Gain": {"transform": lambda names: Gain(names["audio"], peak=0.5), "model": at_half_peak, "changes": ("audio",)},
    "Reverb": {"transform": lambda names: reverb(names["audio"]), "model": echoed, "changes": ("audio",)},
    "Gain, then Crop": {"transform": lambda names: [Gain(names["audio"], db=0), Crop(names["audio"], 50, where="end", short="loop")], "model": looped_end, "resizes": ("audio",), "widths": {"audio": 50}},
}
RESUMES = {
    "unbroken": {},
    "resumed at the start": {"stops": lambda steps: [0]},
    "resumed in an epoch": {"stops": lambda steps: [(steps + 1) // 2]},
    "resumed between epochs": {"stops": lambda steps: [steps]},
    "resumed twice": {"stops": lambda steps: [1, steps]},
    "all ranks resumed, without workers": {"resumed_with": {"loader": {"num_workers": 0}}},
    "resumed on two ranks": {"loader": {"seed": 3}, "resumed_with": {"ranks": 2}},
    "resumed on one rank with another batch_size": {"loader": {"seed": 3}, "resumed_with": {"ranks": 1, "loader": {"batch_size": 3}}},
}
TABLES = [SOURCES, JOINS, LENGTHS, AXES, LAYOUTS, PADDING, STORAGE, GATES, AUDIO, IDS, OUTPUTS, ORDERS, DRAWS, RANKS, BUFFERS, CROPS, TRANSFORMS, RESUMES]

# Why a combination is refused: when it is, and words of the message.
Refusal = collections.namedtuple("Refusal", "applies words")
REFUSALS = {
    "a packed field has no padding": Refusal(lambda c: c.mel.get("layout") and c.mel.keys() & {"pad_value", "pad_to", "pad_to_multiple"}, "packed"),
    "a packed field has no fixed shape": Refusal(lambda c: c.has("num_shapes") and (c.mel.get("layout") or c.ids.get("layout")), "packed"),
    "an aligned field follows its leader's crop": Refusal(lambda c: any(c.fields[name].get("aligned_with") for name in c.loader.get("crop", ())), "follows the crop"),
    "rows are batch-first and padded on the right": Refusal(lambda c: c.has("row_length") and c.mel.keys() & {"pad_side", "batch_first", "layout"}, "pad_side|batch_first|layout"),
    "a crop leaves out the steps that split_long keeps": Refusal(lambda c: c.has("split_long") and "mel" in c.loader.get("crop", ()), "split_long"),
    "rows have one length": Refusal(lambda c: c.has("split_long") and "pad_to" in c.mel, "pad_to=28"),
    "a stream has one list of lengths": Refusal(lambda c: c.streamed and not c.declared and isinstance(c.loader.get("max_tokens"), dict), "max_tokens names"),
    "a shard needs a sample": Refusal(lambda c: c.sharded and c.ranks > len(c.join(list, c.lengths)[1]), "shard"),
    "a stream's other lengths are unknown": Refusal(lambda c: c.streamed and not c.declared and c.has("num_shapes") and not all(c.fields[name].get("aligned_with") or c.fields[name].get("pad_to") or (name,) == tuple(c.loader.get("crop", ())) for name in ("gate", "audio", "ids")), "num_shapes"),
    "a stream has no buffers to reuse": Refusal(lambda c: c.streamed and c.has("reuse_buffers"), "reuse_buffers"),
    "new lengths would undo an alignment": Refusal(lambda c: c.resizes and c.audio.get("aligned_with"), "aligned|follows the crop"),
}
# Faults that are not mended yet: which combinations they spoil, and one of those. Delete a line with its fault.
Fault = collections.namedtuple("Fault", "applies example")
FAULTS = {
}
# fmt: on
CHOICES = {name: choice for table in TABLES for name, choice in table.items()}


def case_of(names):
    """Return the case with these choices, and the first choice of every other table."""
    chosen = (next((name for name in names if name in table), next(iter(table))) for table in TABLES)
    return promises.Case().changed(*map(CHOICES.get, chosen))


def reasons(names):
    case = case_of(names)
    return [reason for reason, refusal in REFUSALS.items() if refusal.applies(case)]


def is_spoilt(names):
    case = case_of(names)
    return any(fault.applies(case) for fault in FAULTS.values())


def runs(names):
    return not reasons(names) and not is_spoilt(names)


def check(*names):
    """Check that the combination is refused, if `REFUSALS` says so, and otherwise that it keeps every promise."""
    assert set(names) <= set(CHOICES)
    with tempfile.TemporaryDirectory() as folder:
        case, refused = case_of(names), reasons(names)
        if refused:
            with pytest.raises(ValueError, match="|".join(REFUSALS[reason].words for reason in refused)):
                promises.build(case, Path(folder))
        else:
            promises.check(case, Path(folder))


def failure(names):
    try:
        check(*names)
    except (Exception, pytest.fail.Exception) as error:
        return error
    return None


def check_and_simplify(names):
    if error := failure(names):
        names = drawing.simplest(TABLES, names, lambda n: not is_spoilt(n) and type(failure(n)) is type(error))
        names = [name for name, table in zip(names, TABLES, strict=True) if name != next(iter(table))]
        raise AssertionError(f"check({', '.join(map(repr, names))}) fails") from failure(names)


@functools.cache
def combinations():
    return [each for seed in range(ROUNDS) for each in drawing.every_pair(TABLES, runs, seed)]


@pytest.mark.parametrize("name", SOURCES)
def test_combinations_keep_every_promise(name):
    for names in combinations():
        if name in names and not is_spoilt(names):
            check_and_simplify(names)


@pytest.mark.parametrize("reason", REFUSALS)
def test_each_refusal_still_happens(reason):
    generator = random.Random(0)
    drawn = (drawing.at_random(TABLES, generator) for _ in range(50_000 * ROUNDS))
    only_for_this_reason = (names for names in drawn if reasons(names) == [reason] and not is_spoilt(names))
    for _ in range(4 * ROUNDS):
        check_and_simplify(next(only_for_this_reason))


@pytest.mark.xfail(strict=True, reason="a known fault")
@pytest.mark.parametrize("fault", FAULTS)
def test_known_faults(fault):
    check(*FAULTS[fault].example)


def test_most_combinations_run_and_every_choice_is_in_them():
    running = list(filter(runs, combinations()))
    assert len(running) > 0.7 * len(combinations())
    assert {name for names in running for name in names} == set(CHOICES)
    assert len(CHOICES) == sum(map(len, TABLES))
