"""A loader that streams a source from `read` needs no `fields` and no lengths, and keeps its promises."""

import hashlib
import itertools
import json
import pickle
import random
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, WeightedRandomSampler

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.sources import read
from gpuloader.transforms import LogMel, SpeedPerturb
from tests.support import oracle
from tests.support.audio import encoded, noise, record
from tests.support.tars import clip, speech, tar

BUDGET = 4000


@pytest.fixture
def shards(tmp_path):
    for at in range(3):
        tar(tmp_path / "shards" / f"{at}.tar", speech(range(8 * at, 8 * at + 8)))
    return read(tmp_path / "shards", audio=True)


def checked_ids(loader, budget=BUDGET):
    """Return the ids of an epoch, having held each batch to the clips that were written, and to the budget."""
    ids = []
    for batch in loader:
        clips = [torch.from_numpy(clip(int(name[1:]))) for name in batch.id]
        oracle.assert_same(batch.audio.cpu(), oracle.pad(clips, (0,), 0))
        assert batch.audio_lengths.tolist() == list(map(len, clips))
        assert batch.audio.numel() <= budget
        ids += batch.id
    return ids


def manifest(folder, lengths, durations):
    for n, length in enumerate(lengths):
        record(folder / f"{n}.wav", noise(length, n))
    rows = ({"audio_filepath": f"{n}.wav", "duration": each} for n, each in enumerate(durations))
    (folder / "all.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return folder / "all.jsonl"


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_is_shuffled_whole_and_has_the_batches_of_resident_data(shards, workers):
    loader = DataLoader(shards, shuffle=True, max_tokens=BUDGET, seed=1, num_workers=workers)
    resident = DataLoader(GPUDataset(shards), shuffle=True, max_tokens=BUDGET, seed=1)
    assert len(loader) == len(resident)
    oracle.assert_same(list(loader), list(resident))
    first, second = checked_ids(loader), checked_ids(loader)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(f"u{n}" for n in range(24))


@pytest.mark.parametrize("options", [{"batch_size": 5, "num_workers": 1}, {"batch_sampler": [[3, 1], [0]]}])
def test_clips_of_several_lengths_are_padded_with_torchs_arguments_alone(shards, options):
    for dataset in (shards, Subset(shards, range(2, 20)) + Subset(shards, [0])):
        samples = GPUDataset(list(dataset))
        oracle.assert_same(list(DataLoader(dataset, **options)), list(DataLoader(samples, **options)))
    assert checked_ids(DataLoader(shards, **options), budget=10 * BUDGET)


def test_what_torch_can_collate_is_left_to_torch(shards):
    for dataset, options in (shards, {}), (Subset(shards, [2, 2]), {"batch_size": 2}):
        (ours, *_), (torchs, *_) = (kind(dataset, **options) for kind in (DataLoader, torch.utils.data.DataLoader))
        assert type(ours) is dict
        oracle.assert_same(ours, torchs)
    assert type(next(iter(DataLoader(shards, 2, collate_fn=tuple)))) is tuple


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_values_are_read_without_decoding_and_leave_out_the_skipped_rows(tmp_path, kind):
    rows = [{"wav": f"{n}.wav", "text": "a" * n, "speaker": n, "score": n / 2} for n in range(4)]
    for row in rows:
        record(tmp_path / row["wav"], noise(50, 0))
    (tmp_path / "1.wav").write_bytes(b"damaged")
    if kind == "jsonl":
        (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    else:
        table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "all.parquet")
    source = read(tmp_path / f"all.{kind}", files={"audio": "{wav}"}, skip_bad=True)
    for path in tmp_path.glob("*.wav"):
        path.write_bytes(b"")
    assert source.values_of("text") == ["", "aa", "aaa"]
    oracle.assert_same(source.values_of("speaker"), torch.tensor([0, 2, 3]))
    oracle.assert_same(source.values_of("score"), torch.tensor([0, 1, 1.5], dtype=torch.float64))
    for field, words in ("audio", "Use lengths_of"), ("txt", "Did you mean 'text'"):
        with pytest.raises(ValueError, match=words):
            source.values_of(field)


@pytest.mark.parametrize("form", [torch.as_tensor, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize("build", [GPUDataset, DataLoader, lambda subset: DataLoader(subset, max_tokens=BUDGET)])
def test_a_mask_in_place_of_indices_is_refused(shards, form, build):
    with pytest.raises(ValueError, match="not a mask"):
        build(Subset(shards, form(shards.lengths_of("audio") > 0)))


def test_options_for_a_field_that_no_sample_has_are_refused_by_its_name(shards):
    with pytest.raises(ValueError, match="unknown field 'tokens'"):
        DataLoader(shards, max_tokens=BUDGET, fields={"tokens": Field(pad_value=0)})


def test_subsets_and_joins_take_their_lengths_from_the_sources(shards, tmp_path):
    more = read(tar(tmp_path / "more.tar", speech(range(24, 30), "WAV")), audio=True)
    chosen = Subset(ConcatDataset([Subset(shards, range(4, 24)), more]), [25, 0, 7, -2, 19])
    loader = DataLoader(chosen, max_tokens=BUDGET)
    assert sorted(checked_ids(loader)) == ["u11", "u23", "u28", "u29", "u4"]
    chosen.indices = [20, 21, 22, 23, 1]
    assert sorted(checked_ids(loader)) == ["u24", "u25", "u26", "u27", "u5"]


def test_a_loader_pickles_and_frees_its_source(tmp_path):
    source = read(tar(tmp_path / "a.tar", speech(range(6))), audio=True)
    loader, watched = DataLoader(source, max_tokens=BUDGET), weakref.ref(source)
    assert checked_ids(pickle.loads(pickle.dumps(loader))) == checked_ids(loader)
    del source, loader
    assert watched() is None


def test_weights(shards):
    sampler = WeightedRandomSampler([n % 2 for n in range(24)], 40)
    ids = checked_ids(DataLoader(shards, sampler=sampler, max_tokens=BUDGET))
    assert len(ids) > 30
    assert all(int(name[1:]) % 2 for name in ids)


def test_a_run_resumes_on_other_ranks_and_in_another_folder(shards, tmp_path):
    def loaders(source, ranks, budget):
        samplers = (DistributedSampler(source, ranks, rank) for rank in range(ranks))
        return [DataLoader(source, sampler=sampler, max_tokens=budget) for sampler in samplers]

    before = loaders(shards, 3, 2600)
    ids = [name for loader in before for name in checked_ids(itertools.islice(loader, 1))]
    shutil.copytree(tmp_path / "shards", tmp_path / "copy", copy_function=shutil.copy)
    for loader in loaders(read(tmp_path / "copy", audio=True, index=tmp_path / "index"), 2, BUDGET):
        loader.load_state_dict(before[0].state_dict())
        ids += checked_ids(loader)
    assert sorted(ids) == sorted(f"u{n}" for n in range(24))


@pytest.mark.parametrize("options", [{"max_tokens": BUDGET}, {"batch_size": 4, "seed": 0}, {"collate_fn": len}])
def test_a_state_from_another_corpus_is_refused(shards, tmp_path, options):
    loader = DataLoader(shards, **options)
    next(iter(loader))
    reordered = read([tmp_path / "shards" / f"{at}.tar" for at in (1, 0, 2)], audio=True)
    with pytest.raises(ValueError, match="checksum of the sources"):
        DataLoader(reordered, **options).load_state_dict(loader.state_dict())


def test_a_state_from_other_loose_files_of_the_same_names_is_refused(tmp_path):
    for folder, n in itertools.product((0, 1), range(4)):
        record(tmp_path / str(folder) / f"{n}.wav", noise(100 + n + folder))
    first, second = (DataLoader(read(tmp_path / folder, audio=True), 2, seed=0) for folder in "01")
    with pytest.raises(ValueError, match="checksum of the sources"):
        second.load_state_dict(first.state_dict())


def test_the_rate_and_the_lengths_reach_the_transforms(shards):
    steps = [SpeedPerturb(), LogMel("kaldi", sample_rate=16000)]
    streamed, resident = (
        DataLoader(each, max_tokens=BUDGET, transform=steps, seed=0) for each in (shards, GPUDataset(shards))
    )
    for ours, theirs in zip(streamed, resident, strict=True):
        torch.testing.assert_close(ours.mel, theirs.mel, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match=r"16,?000"):
        DataLoader(shards, max_tokens=BUDGET, transform=LogMel("kaldi", sample_rate=8000))


@pytest.mark.parametrize("field", [Field(), Field(dtype=torch.float64), Field(pad_value=-1, pad_side="left")])
def test_formats_mix_within_and_between_batches(tmp_path, field):
    kinds = [("FLAC", "PCM_16")] * 3 + [("WAV", "FLOAT"), ("MP3", None), ("FLAC", "PCM_24")] + [("WAV", "PCM_16")] * 2
    members = {f"{n}.{kind}": encoded(clip(n), kind=kind, subtype=subtype) for n, (kind, subtype) in enumerate(kinds)}
    source = read(tar(tmp_path / "a.tar", members | {"8.wav": encoded(clip(8), 8000)}), sample_rate=16000)
    fields = {"audio": field}
    oracle.assert_same(list(DataLoader(source, 2, fields=fields)), list(DataLoader(GPUDataset(source, fields), 2)))


@pytest.mark.parametrize("channel", [1, "mean", "all"])
def test_stereo(tmp_path, channel):
    members = {f"{n}.flac": encoded(noise(300 + n, n, 2), kind="FLAC") for n in range(4)}
    source = read(tar(tmp_path / "a.tar", members), channel=channel)
    options = {"max_tokens": 700, "seed": 0}
    oracle.assert_same(list(DataLoader(source, **options)), list(DataLoader(GPUDataset(source), **options)))


def test_lists_and_arrays_that_vary_are_sequences_too(tmp_path):
    for n in range(6):
        np.save(tmp_path / f"{n}.npy", np.full((3, 4 + n), n, np.float32))
    rows = ({"mel": f"{n}.npy", "ids": list(range(1, 2 + n % 3)), "pair": [n, n], "words": ["a"] * n} for n in range(6))
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    source = read(tmp_path / "all.jsonl")
    for options in ({"max_tokens": {"mel": 20, "ids": 6}}, {"batch_size": 2, "bucket_by": "ids", "num_shapes": 2}):
        oracle.assert_same(list(DataLoader(source, **options)), list(DataLoader(GPUDataset(source), **options)))
    for options, words in [
        ({"max_tokens": 20}, "say which field's length"),
        ({"bucket_by": "mell"}, "'mel'"),
        ({"bucket_by": "words"}, "not a sequence"),
    ]:
        with pytest.raises(ValueError, match=words):
            DataLoader(source, **options)


def test_arrays_of_one_shape_are_measured_on_the_declared_axis(tmp_path):
    for n in range(4):
        np.save(tmp_path / f"{n}.npy", np.zeros((2, 10), np.float32))
    assert len(DataLoader(read(tmp_path), max_tokens=20, fields={"data": Field(axis=1)})) == 2
    with pytest.raises(ValueError, match="known to be a sequence"):
        DataLoader(read(tmp_path), max_tokens=20)


@pytest.mark.parametrize(("usual", "odd"), [(1, None), ([1, 2], None), (-1, "a"), ({"a": 1}, None), (True, None)])
def test_a_field_that_some_samples_lack_is_refused_before_the_run_unless_it_is_text(tmp_path, usual, odd):
    def source(value, **options):
        notes = {f"{n}.json": json.dumps({"x": odd if n == 40 else value}).encode() for n in range(42)}
        members = sorted(
            (notes | {f"{n}.wav": encoded(clip(0)) for n in range(42)}).items(), key=lambda m: int(m[0].split(".")[0])
        )
        return read(tar(tmp_path / "a.tar", members), audio=True, **options)

    with pytest.raises(ValueError, match=r"'x' has .* in sample 0 but text or no value in sample 40.*columns="):
        DataLoader(source(usual), 8, seed=0)
    for make in (
        lambda: source("text"),
        lambda: source(usual, columns=["audio"]),
        lambda: Subset(source(usual), range(40)),
    ):
        assert len(list(DataLoader(make(), 21, seed=0))) == 2


def test_joined_sources_with_other_fields_are_refused(shards, tmp_path):
    bare = read(tar(tmp_path / "bare.tar", {"a.wav": encoded(clip(0))}), audio=True)
    with pytest.raises(ValueError, match=r"only some have \['speaker', 'text'\]"):
        DataLoader(shards + bare, max_tokens=BUDGET)


@pytest.mark.parametrize("rounded", [lambda seconds: round(seconds, 2), lambda seconds: int(seconds * 100) / 100])
@pytest.mark.parametrize("options", [{}, {"num_shapes": 3}, {"fields": {"audio": Field(pad_to_multiple=100)}}])
def test_rounded_durations_keep_the_budget_and_every_sample_whole(tmp_path, rounded, options):
    lengths = [*random.Random(0).sample(range(900, 2000), 30), BUDGET, BUDGET - 1]
    source = read(manifest(tmp_path, lengths, [rounded(each / 16000) for each in lengths]), audio=True)
    assert source.lengths_of("audio").tolist() != lengths
    batches = list(DataLoader(source, max_tokens=BUDGET, **options))
    assert max(batch.audio.numel() for batch in batches) == BUDGET
    assert sorted(length for batch in batches for length in batch.audio_lengths.tolist()) == sorted(lengths)


@pytest.mark.parametrize("split_long", [False, True])
def test_rounded_durations_in_rows_lose_no_step_and_add_no_piece(tmp_path, split_long):
    lengths = [*random.Random(0).sample(range(300, 1900), 20), 1999, 2000, *[2001, 3999, 4000, 4500] * split_long]
    source = read(manifest(tmp_path, lengths, [round(each / 16000, 2) for each in lengths]), audio=True)
    found = {}
    for batch in DataLoader(source, 2, row_length=2000, split_long=split_long):
        assert len(batch.audio) <= 2
        pieces = batch.audio[batch.audio_segments > 0].cpu().split(batch.audio_lengths.tolist())
        for path, piece in zip(batch.audio_filepath, pieces, strict=True):
            found.setdefault(int(Path(path).stem), []).append(piece)
    for n, length in enumerate(lengths):
        assert len(found[n]) == -(-length // 2000)
        assert torch.cat(found[n]).sort().values.tolist() == sorted(noise(length, n))


def test_a_clip_that_only_its_rounded_duration_lets_fit_is_refused_at_once(tmp_path):
    source = read(manifest(tmp_path, [1000, BUDGET + 1], [0.06, 0.25]), audio=True)
    with pytest.raises(ValueError, match="sample 1 has length 4001"):
        DataLoader(source, max_tokens=BUDGET)


@pytest.mark.parametrize("options", [{}, {"num_shapes": 1}, {"collate_fn": len}])
def test_a_wrong_duration_that_breaks_the_budget_is_named(tmp_path, options):
    path = manifest(tmp_path, [960, 3200, *[960] * 62], [0.06] * 64)
    with pytest.raises(ValueError, match=r"line 2: .*1\.wav: it lasts 0\.200 s, but .* 0\.060 s.*skip_bad=True"):
        list(DataLoader(read(path, audio=True), max_tokens=BUDGET, **options))
    assert list(DataLoader(read(path, audio=True, skip_bad=True), max_tokens=BUDGET, **options))


def test_a_collate_fn_gets_floats_in_batches_by_length(shards):
    loader = DataLoader(
        shards, max_tokens=BUDGET, collate_fn=lambda samples: {"first": torch.tensor(samples[0]["audio"])}
    )
    oracle.assert_same(next(iter(loader)).first.cpu(), torch.from_numpy(clip(23)))


def test_a_gzipped_tar_streams_in_order_only(tmp_path):
    source = read(tar(tmp_path / "a.tar.gz", speech(range(6)), "w:gz"), audio=True)
    assert checked_ids(DataLoader(source, 2, seed=0)) == [f"u{n}" for n in range(6)]
    assert checked_ids(DataLoader(source, sampler=DistributedSampler(source, 2, 1, False), seed=0)) == [
        "u1",
        "u3",
        "u5",
    ]
    for dataset, options in [
        (source, {"shuffle": True}),
        (source + source, {"sampler": DistributedSampler(source + source, 2, 0), "seed": 0}),
        (source, {"sampler": WeightedRandomSampler([1] * 6, 6)}),
        (source, {"max_tokens": BUDGET}),
        (Subset(source, [3, 1]), {"seed": 0}),
    ]:
        with pytest.raises(ValueError, match=r"a\.tar\.gz is gzipped.*GPUDataset or `gpuloader pack`"):
            DataLoader(dataset, **options)


def damaged_flacs(data):
    """Yield the file without each run of whole blocks, with other lengths in its header, and cut, holed and garbled."""
    starts = [
        at for at in range(len(data)) if data[at : at + 2] == b"\xff\xf8" and data[at + 3] == 8 and data[at + 4] < 9
    ]
    assert len(starts) == 5
    for first, last in itertools.combinations([*starts, len(data)], 2):
        yield data[:first] + data[last:]
    for length in (4096, 16384, 16999, 17001):
        yield data[:22] + length.to_bytes(4, "big") + data[26:]
    yield data + data
    for at in range(starts[0], len(data), 997):
        yield from (data[:at], data[:at] + data[at + 512 :], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])


def test_a_stream_lets_no_damaged_flac_through(tmp_path):
    members = {f"{n}.flac": data for n, data in enumerate(damaged_flacs(encoded(noise(17000), kind="FLAC")))}
    batches = iter(DataLoader(read(tar(tmp_path / "a.tar", members), sample_rate=16000), seed=0))
    for name in members:
        with pytest.raises(ValueError, match=f"member '{name}'"):
            next(batches)


@pytest.mark.parametrize("length", [1, 192, 300, 4096, 4097, 4096 + 576, 4096 + 1024, 9000, 130 * 4096 + 5])
def test_a_stream_spares_sound_flac_its_md5_but_not_silence(tmp_path, monkeypatch, length):
    sounds = {"0.flac": np.full(length, 0.25), "1.flac": np.zeros(4096 + length)}
    source = read(
        tar(tmp_path / "a.tar", {name: encoded(each, kind="FLAC") for name, each in sounds.items()}), audio=True
    )
    md5, calls = hashlib.md5, []
    monkeypatch.setattr(hashlib, "md5", lambda *data, **options: calls.append(1) or md5(*data, **options))
    found = [(int(batch.audio_lengths), len(calls)) for batch in DataLoader(source, seed=0)]
    assert found == [(length, 0), (4096 + length, 1)]
