"""Streaming tar shards: the speed beside webdataset and Lhotse, and what a corpus of millions costs to open and hold.

Run it as `python -m benchmarks.corpora FOLDER`, where the folder has recordings of speech. It needs Linux, webdataset
and lhotse. It makes its own shards, so they are read from the page cache. Every loader delivers on the CPU.
"""

import argparse
import io
import itertools
import json
import multiprocessing
import os
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks import corpus_scale
from gpuloader import DataLoader, GPUDataset
from gpuloader._text import table
from gpuloader.sources import read
from gpuloader.transforms import AddNoise, LogMel, SpecAugment, SpeedPerturb

RATE, DISTINCT, SHARDS, BATCH_SIZE, BATCH_SECONDS = 16000, 48, 16, 32, 200
SECONDS = 2, 12
TEXT = "a transcript about as long as one that is read aloud in seven seconds would be"

Epoch = Callable[[], Iterable[tuple[list[str], torch.Tensor, torch.Tensor]]]
"""Starts an epoch, whose batches are ids, padded values with time on axis 1, and lengths."""


class Clip(NamedTuple):
    data: bytes
    decoded: torch.Tensor


class Shards(NamedTuple):
    """The same encoded clips, as WebDataset's shards and as Shar's. The Shar folder has the first half."""

    kind: str
    clips: dict[str, Clip]
    tars: list[str]
    shar: Path
    noise: Path


def encode(speech: np.ndarray[Any, Any], kind: str) -> list[Clip]:
    """Cut windows of evenly spread lengths from the speech."""
    random, clips = np.random.default_rng(0), []
    for steps in (np.linspace(*SECONDS, DISTINCT) * RATE).astype(int):
        window = speech.take(np.arange(steps) + random.integers(len(speech)), mode="wrap")
        soundfile.write(file := io.BytesIO(), window, RATE, format=kind)
        decoded, _ = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")
        clips.append(Clip(file.getvalue(), torch.from_numpy(decoded)))
    return clips


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> str:
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def make(folder: Path, speech: np.ndarray[Any, Any], kind: str, count: int) -> Shards:
    from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment

    distinct, random = encode(speech, kind), np.random.default_rng(0)
    clips = {f"clip{n:06}": distinct[at] for n, at in enumerate(random.integers(DISTINCT, size=count))}
    shards = Shards(kind, clips, [], folder / "shar", folder / "noise")
    shards.shar.mkdir(parents=True), shards.noise.mkdir()
    for n in range(4):
        soundfile.write(shards.noise / f"{n}.wav", random.uniform(-0.2, 0.2, 30 * RATE), RATE)

    def members(notes: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
        for name, note in notes.items():
            yield from ((f"{name}.{kind}", clips[name].data), (f"{name}.json", json.dumps(note).encode()))

    for at, names in enumerate(part.tolist() for part in np.array_split(list(clips), SHARDS)):
        shards.tars.append(write_tar(folder / f"{at:03}.tar", members({name: {"text": TEXT} for name in names})))
        if at < SHARDS // 2:  # Lhotse's own writer would encode each clip again, which takes minutes for mp3.
            cuts = []
            for name in names:
                seconds = (steps := len(clips[name].decoded)) / RATE
                recording = Recording(name, [AudioSource("shar", [0], "")], RATE, steps, seconds)
                words = SupervisionSegment(name, name, 0, seconds, text=TEXT)
                cuts.append(MonoCut(name, 0, seconds, 0, [words], recording=recording))
            CutSet.from_cuts(cuts).to_file(shards.shar / f"cuts.{at:06}.jsonl.gz")
            write_tar(shards.shar / f"recording.{at:06}.tar", members({c.id: c.recording.to_dict() for c in cuts}))
    return shards


def kept(workers: int) -> dict[str, Any]:
    """Return the options for workers that last, since starting them would weigh on so short an epoch."""
    return {"num_workers": workers, "persistent_workers": workers > 0}


# To padded waveforms.


def our_waveforms(shards: Shards, workers: int) -> Epoch:
    source = read(shards.tars, audio=True)
    loader = DataLoader(source, BATCH_SIZE, shuffle=True, seed=0, device="cpu", **kept(workers))
    return lambda: ((batch.id, batch.audio, batch.audio_lengths) for batch in loader)


def webdatasets_waveforms(shards: Shards, workers: int) -> Epoch:
    """Decode and batch inside the workers, which split the shards between them."""
    import webdataset

    def decoded(sample: dict[str, Any]) -> tuple[str, torch.Tensor, str]:
        audio, _ = soundfile.read(io.BytesIO(sample[shards.kind]), dtype="float32")
        return sample["__key__"], torch.from_numpy(audio), json.loads(sample["json"])["text"]

    def padded(samples: list[Any]) -> tuple[Any, ...]:
        ids, clips, texts = map(list, zip(*samples, strict=True))
        return ids, pad_sequence(clips, batch_first=True), torch.tensor(list(map(len, clips))), texts

    dataset = webdataset.WebDataset(shards.tars, shardshuffle=False).map(decoded).batched(BATCH_SIZE, padded)
    loader = webdataset.WebLoader(dataset, batch_size=None, **kept(workers))
    return lambda: (batch[:3] for batch in loader)


def check_waveforms(shards: Shards, epoch: Epoch) -> None:
    seen = []
    for ids, audio, lengths in epoch():
        expected = [shards.clips[name].decoded for name in ids]
        torch.testing.assert_close(audio, pad_sequence(expected, batch_first=True), atol=1e-6, rtol=0)
        assert lengths.tolist() == list(map(len, expected))
        seen += ids
    assert sorted(seen) == list(shards.clips)


# To augmented log-mels.


def our_mels(shards: Shards, workers: int, *, augments: bool = True) -> Epoch:
    steps: list[Any] = [LogMel("lhotse", sample_rate=RATE)]
    if augments:
        noise = GPUDataset(read(shards.noise, audio=True), device="cpu", progress=False)
        steps = [SpeedPerturb(speeds=(0.9, 1, 1.1)), AddNoise(noise), *steps, SpecAugment("mel")]
    source = read(shards.tars[: SHARDS // 2], audio=True)
    options: dict[str, Any] = {"transform": steps, "device": "cpu", **kept(workers)}
    loader = DataLoader(source, shuffle=True, seed=0, max_tokens=BATCH_SECONDS * RATE, **options)
    return lambda: ((batch.id, batch.mel, batch.mel_lengths) for batch in loader)


def lhotses_mels(shards: Shards, workers: int, *, augments: bool = True, batched: bool = False) -> Epoch:
    """Read, sample, augment and extract inside the workers, as Lhotse advises for Shar. `batched` is its option."""
    from lhotse import CutSet, Fbank, Recording
    from lhotse import dataset as parts

    cuts = CutSet.from_shar(in_dir=shards.shar, shuffle_shards=True, split_for_dataloading=True)
    # Given no bins, the sampler would read the whole corpus once more to estimate them.
    bins = np.linspace(*SECONDS, 11)[1:-1].tolist()
    sampler = parts.DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, shuffle=True, duration_bins=bins)
    noise = CutSet.from_cuts(Recording.from_file(path).to_cut() for path in sorted(shards.noise.iterdir()))
    changes = [
        parts.PerturbSpeed([0.9, 1.1], p=2 / 3, preserve_id=True),
        parts.CutMix(noise, pad_to_longest=False, preserve_id=True, random_mix_offset=True),
    ]
    masks = [parts.SpecAugment(time_warp_factor=None, num_frame_masks=2, max_frames_mask_fraction=0.4, p=1)]
    features = parts.OnTheFlyFeatures(Fbank(), use_batch_extract=batched)
    dataset = parts.K2SpeechRecognitionDataset(True, changes * augments, masks * augments, features)

    def without_cuts(batch: dict[str, Any]) -> tuple[Any, ...]:
        """Keep the cuts, which hold the encoded audio, from being sent to the main process."""
        spans = batch["supervisions"]
        return [cut.id for cut in spans["cut"]], batch["inputs"], spans["num_frames"], spans["text"]

    iterable = parts.IterableDatasetWrapper(dataset, sampler, auto_increment_epoch=True)
    loader = torch.utils.data.DataLoader(iterable, batch_size=None, collate_fn=without_cuts, **kept(workers))
    return lambda: (batch[:3] for batch in loader)


def check_plain_mels(shards: Shards) -> None:
    """Check that without augmentation, Lhotse's first batch has the mels that gpuloader gives for those clips."""
    ids, mels, lengths = next(iter(lhotses_mels(shards, 0, augments=False)()))
    ours = {
        name: mel[:length]
        for batch in our_mels(shards, 0, augments=False)()
        for name, mel, length in zip(*batch, strict=True)
        if name in ids
    }
    for name, mel, length in zip(ids, mels, lengths, strict=True):
        assert (mel[:length] - ours[name]).abs().mean() < 0.01


def check_augmented(shards: Shards, batches: list[tuple[list[str], torch.Tensor]]) -> None:
    """Check an epoch's ids and frames: each clip came once, and all three speeds occur."""
    frames = {name: length for ids, lengths in batches for name, length in zip(ids, lengths.tolist(), strict=True)}
    assert sum(len(ids) for ids, _ in batches) == len(frames) == len(first_half(shards))
    speeds = {round(len(shards.clips[name].decoded) * 100 / RATE / frames[name], 1) for name in first_half(shards)}
    assert speeds == {0.9, 1, 1.1}


def first_half(shards: Shards) -> list[str]:
    return list(itertools.chain(*np.array_split(list(shards.clips), SHARDS)[: SHARDS // 2]))


# Timing.


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    batches: list[tuple[list[str], torch.Tensor]]


def cpu_seconds() -> float:
    """Return the CPU time of this process and its workers."""
    stats = (Path(f"/proc/{each.pid}/stat").read_text().split() for each in multiprocessing.active_children())
    return time.process_time() + sum(int(each[13]) + int(each[14]) for each in stats) / os.sysconf("SC_CLK_TCK")


def timed(epoch: Epoch) -> Timing:
    began, cpu = time.perf_counter(), cpu_seconds()
    batches = [(ids, lengths.clone()) for ids, _, lengths in epoch()]
    return Timing(time.perf_counter() - began, cpu_seconds() - cpu, batches)


def compared(ours: Epoch, peers: list[Epoch], rounds: int, check: Callable[[Timing], None]) -> list[str]:
    """Return the cells for gpuloader's best epoch and the best of any peer, from interleaved rounds."""
    found = [[timed(epoch) for epoch in (ours, *peers)] for _ in range(rounds)]
    for timing in itertools.chain(*found):
        check(timing)
    own, others = [each[0] for each in found], [timing for each in found for timing in each[1:]]
    (seconds, cpu), (peers_seconds, peers_cpu) = (np.min([t[:2] for t in each], axis=0) for each in (own, others))
    clips = sum(len(ids) for ids, _ in own[0].batches)
    return [
        f"{clips / seconds:,.0f}",
        f"{clips / peers_seconds:,.0f}",
        f"{peers_seconds / seconds:.2f}",
        f"{peers_cpu / cpu:.2f}",
    ]


def speed_rows(shards: Shards, workers: int, rounds: int) -> Iterator[list[str]]:
    def has_every_clip(timing: Timing) -> None:
        assert sorted(name for ids, _ in timing.batches for name in ids) == list(shards.clips)

    ours, peer = our_waveforms(shards, workers), webdatasets_waveforms(shards, workers)
    check_waveforms(shards, ours), check_waveforms(shards, peer)
    yield ["padded waveforms", shards.kind, "webdataset", *compared(ours, [peer], rounds, has_every_clip)]
    check_plain_mels(shards)
    peers = [lhotses_mels(shards, workers, batched=batched) for batched in (False, True)]
    cells = compared(our_mels(shards, workers), peers, rounds, lambda timing: check_augmented(shards, timing.batches))
    yield ["augmented log-mels", shards.kind, "Lhotse", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="recordings of speech, from which the clips are cut")
    parser.add_argument("--only", choices=("speed", "scale"))
    parser.add_argument("--clips", type=int, default=960)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", nargs="+", type=int, default=[1_000_000, 10_000_000], help="in each index")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="lhotse")
    if arguments.only != "scale":
        recordings = read(arguments.folder, sample_rate=RATE, channel="mean")
        speech = np.concatenate([recordings[at]["audio"] for at in range(min(len(recordings), DISTINCT))])
        rows: list[list[str]] = []
        for kind in ("flac", "mp3"):
            with tempfile.TemporaryDirectory() as folder:
                rows += speed_rows(
                    make(Path(folder), speech, kind, arguments.clips), arguments.workers, arguments.rounds
                )
        header = "an epoch to", "format", "peer", "clips a second", "the peer's", "times as fast", "in CPU time"
        print(table(header, sorted(rows, reverse=True)), end="\n\n", flush=True)
    if arguments.only != "speed":
        print(corpus_scale.report(arguments.samples))


if __name__ == "__main__":
    main()
